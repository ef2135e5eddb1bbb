"""A pool on a Dask cluster. It needs no shared file system, as files are sent in messages."""

import math
import pickle
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from distributed import Client, Future, Queue

from ..errors import InputError
from .checkpoints import get_checkpoint_directory, replace_directory_contents
from .dask_task import MAX_QUEUE_LENGTH, run_dask_task
from .messages import FileWritten, Job, JobEnded, JobResult, Message

_UNLIMITED_MEMORY_BYTES = 2**40
_INSTALLATION_HINT = "The scheduler and every Dask worker need this version of boundedpolicies."


@dataclass
class _RunningJob:
    output_directory: Path
    future: Future[None]
    claim_queue: Queue
    file_chunks: list[bytes] = field(default_factory=list)

    def write_file(self, relative_path: str) -> None:
        """Write the chunks that have arrived since the last file."""
        path = self.output_directory / relative_path
        if relative_path.startswith("checkpoints/"):
            replace_directory_contents(path, lambda file: file.writelines(self.file_chunks))
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(b"".join(self.file_chunks))
        self.file_chunks.clear()


class DaskPool:
    """A `Pool` in which each job is one Dask task, at the scheduler with this `address`."""

    def __init__(self, address: str) -> None:
        try:
            self._client = Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
        self._queue_name = f"boundedpolicies-{uuid.uuid4().hex}"
        self._message_queue = Queue(self._queue_name, self._client, maxsize=MAX_QUEUE_LENGTH)
        self._running_jobs: dict[int, _RunningJob] = {}
        self._client.wait_for_workers(1)
        self._memory_by_thread: list[int] = []
        self._last_refresh_time = -math.inf

    def _get_memory_by_thread(self) -> list[int]:
        """The bytes of each Dask thread. Workers join and leave, so this is cached for a second."""
        if time.monotonic() - self._last_refresh_time > 1:
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            if workers:
                self._memory_by_thread = [
                    (worker["memory_limit"] or _UNLIMITED_MEMORY_BYTES) // worker["nthreads"]
                    for worker in workers
                    for _ in range(worker["nthreads"])
                ]
            self._last_refresh_time = time.monotonic()
        return self._memory_by_thread

    @property
    def size(self) -> int:
        return len(self._get_memory_by_thread())

    @property
    def memory(self) -> int:
        return sum(self._get_memory_by_thread())

    @property
    def memory_per_job(self) -> int:
        return min(self._get_memory_by_thread())

    def warm_up(self, job_count: int) -> None:
        """Do nothing: each Dask task starts its own worker process."""

    def submit(self, job_id: int, job: Job) -> None:
        pickled_job = job.pickle()
        output_directory = job.options.output_directory
        checkpoints = {
            path.relative_to(output_directory).as_posix(): path.read_bytes()
            for run in job.runs
            for path in get_checkpoint_directory(output_directory, run).glob("*.pickle")
        }
        claim_queue = Queue(f"{self._queue_name}-{job_id}", self._client)
        claim_queue.put(job_id)
        arguments = (pickled_job, job_id, checkpoints, self._queue_name, claim_queue.name)
        future = self._client.submit(run_dask_task, *arguments, pure=False)
        self._running_jobs[job_id] = _RunningJob(output_directory, future, claim_queue)

    def receive(self) -> tuple[int, Message] | None:
        for job_id, job in self._running_jobs.items():
            if job.future.done() and job.future.status != "finished":
                status = job.future.status
                cause = repr(job.future.exception()) if status == "error" else status
                self._remove_job(job_id)
                return job_id, JobEnded(f"Its Dask task ended with {cause}. {_INSTALLATION_HINT}")
        try:
            job_id, message = pickle.loads(self._message_queue.get(timeout=1))
        except TimeoutError:
            return None
        if job_id not in self._running_jobs:
            return None
        match message:
            case bytes():
                self._running_jobs[job_id].file_chunks.append(message)
                return None
            case FileWritten(path):
                self._running_jobs[job_id].write_file(path)
            case JobResult():
                message = message.unpickle_value()
            case JobEnded():
                self._remove_job(job_id)
        return job_id, message

    def _remove_job(self, job_id: int) -> None:
        self._running_jobs.pop(job_id).claim_queue.close()

    def close(self) -> None:
        self._message_queue.close()
        self._client.close()
