"""The interface of a pool of workers, and the pool on this machine."""

import dataclasses
import mmap
import pickle
import queue
import struct
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Protocol

import psutil

from .machine import get_gpu_memory, get_parallel_job_count, get_usable_memory
from .messages import Job, JobEnded, JobResult, Message, PickledJob
from .processes import start_process

_RECEIVE_TIMEOUT_SECONDS = 0.2
_TIMEOUT_EXIT_CODE = 1  # That of `faulthandler.dump_traceback_later`.


class Pool(Protocol):
    """Runs jobs concurrently. Each job's last message is `JobEnded`."""

    @property
    def size(self) -> int:
        """The number of jobs that can run at once."""

    @property
    def memory(self) -> int:
        """The bytes of memory that running jobs share."""

    @property
    def memory_per_job(self) -> int:
        """The bytes to plan a batch for. It does not depend on `size`, so that results do not."""

    def warm_up(self, job_count: int) -> None:
        """Start workers in advance for `job_count` jobs."""

    def submit(self, job_id: int, job: Job) -> None:
        """Start `job`, or raise an `InputError` if it cannot be pickled."""

    def receive(self) -> tuple[int, Message] | None:
        """The next message with its job's id, or None if none arrives within about a second."""

    def close(self) -> None:
        """Kill the workers, and release the pool's resources."""


class Worker:
    """The coordinator's handle of one worker process, which runs one job at a time."""

    def __init__(self, device: str) -> None:
        self.device = device
        # The system deletes this file when its last handle closes, even after a SIGKILL.
        self._run_index_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._run_index_file.truncate(struct.calcsize("i"))
        self._active_run_index = memoryview(mmap.mmap(self._run_index_file.fileno(), 0)).cast("i")
        self._process = start_process(self._run_index_file, device)
        self._stop_lock = threading.Lock()
        self._is_stopped = False
        self._exit_code: int | None = None

    def is_alive(self) -> bool:
        return not self._is_stopped and self._process.is_alive()

    def run_job(self, job: PickledJob) -> Iterator[Message]:
        """Yield the job's messages up to `JobEnded`. The values of results stay pickled."""
        self._active_run_index[0] = -1
        last_message_time = time.monotonic()
        try:
            pickle.dump(job, self._process.requests)
            self._process.requests.flush()
            message = pickle.load(self._process.responses)
            while not isinstance(message, JobEnded):
                last_message_time = time.monotonic()
                yield message
                message = pickle.load(self._process.responses)
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            self.stop()
            timeout = job.options.timeout_seconds
            is_overdue = time.monotonic() - last_message_time >= 0.9 * timeout
            if is_overdue and self._exit_code == _TIMEOUT_EXIT_CODE:
                message = JobEnded(
                    f"It hung: there was no progress for timeout_seconds={timeout:g}."
                )
            else:
                exit_code = "unknown" if self._exit_code is None else self._exit_code
                message = JobEnded(
                    f"The worker died, with exit code {exit_code}.", is_worker_lost=True
                )
        yield message._replace(active_run_index=self._active_run_index[0])

    def stop(self) -> None:
        """Kill the process and those that it started. Any thread may call this, repeatedly."""
        with self._stop_lock:
            if not self._is_stopped:
                self._is_stopped = True
                self._exit_code = self._process.kill()
                self._run_index_file.close()


class LocalPool:
    """A `Pool` of up to `size` processes, started on demand, that train on `device`.

    With device="cuda", each worker keeps to one GPU, and a job goes to the GPU with the fewest.
    """

    def __init__(self, size: int, device: str = "cpu") -> None:
        self.size = size
        self.memory = min(psutil.virtual_memory().available, get_usable_memory())
        self.memory_per_job = get_usable_memory() // get_parallel_job_count(device)
        gpu_memory = get_gpu_memory(device)
        if gpu_memory:  # A run must fit the host too, which holds its checkpoint.
            self.memory = min(self.memory, sum(gpu_memory.values()))
            self.memory_per_job = min(self.memory_per_job, *gpu_memory.values())
        self._devices = list(gpu_memory) or [device]
        self._idle_workers: list[Worker] = []
        self._busy_workers: dict[int, Worker] = {}
        self._messages: queue.SimpleQueue[tuple[int, Message | BaseException]] = queue.SimpleQueue()

    def warm_up(self, job_count: int) -> None:
        while len(self._idle_workers) + len(self._busy_workers) < min(job_count, self.size):
            device = self._choose_device([*self._idle_workers, *self._busy_workers.values()])
            self._idle_workers.append(Worker(device))

    def _choose_device(self, workers: Iterable[Worker]) -> str:
        """Return the first device that the fewest of `workers` use."""
        used_devices = [worker.device for worker in workers]
        return min(self._devices, key=used_devices.count)

    def submit(self, job_id: int, job: Job) -> None:
        device = self._choose_device(self._busy_workers.values())
        pickled_job = job._replace(options=dataclasses.replace(job.options, device=device)).pickle()
        worker = self._acquire_worker(device)
        self._busy_workers[job_id] = worker
        arguments = (worker, job_id, pickled_job)
        threading.Thread(target=self._relay_messages, args=arguments, daemon=True).start()

    def _acquire_worker(self, device: str) -> Worker:
        candidates = [worker for worker in self._idle_workers if worker.device == device]
        for worker in reversed(candidates):
            self._idle_workers.remove(worker)
            if worker.is_alive():
                return worker
            worker.stop()
        return Worker(device)

    def _relay_messages(self, worker: Worker, job_id: int, job: PickledJob) -> None:
        try:
            for message in worker.run_job(job):
                self._messages.put((job_id, message))
        except BaseException as error:  # Without a last message, `receive` would wait forever.
            self._messages.put((job_id, error))

    def receive(self) -> tuple[int, Message] | None:
        try:
            job_id, message = self._messages.get(timeout=_RECEIVE_TIMEOUT_SECONDS)
        except queue.Empty:
            return None
        if isinstance(message, BaseException):
            raise message
        if isinstance(message, JobResult):
            return job_id, message.unpickle_value()
        if isinstance(message, JobEnded):
            self._idle_workers.append(self._busy_workers.pop(job_id))
        return job_id, message

    def close(self) -> None:
        for worker in (*self._idle_workers, *self._busy_workers.values()):
            worker.stop()
