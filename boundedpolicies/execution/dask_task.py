"""The task that a Dask worker runs for one job. Neither it nor the scheduler imports torch."""

import contextlib
import dataclasses
import pickle
import tempfile
from collections.abc import Generator
from pathlib import Path

from distributed import Queue

from .messages import FileWritten, JobEnded, Message, PickledJob
from .pool import Worker

MAX_QUEUE_LENGTH = 16
_CHUNK_BYTES = 2**23
_PUT_TIMEOUT_SECONDS = 60


def run_dask_task(
    job: PickledJob,
    job_id: int,
    checkpoints: dict[str, bytes],
    message_queue_name: str,
    claim_queue_name: str,
) -> None:
    """Run `job` in a worker process, and forward its messages and files to the coordinator.

    Args:
        job: The job to run.
        job_id: Identifies the job's messages to the coordinator.
        checkpoints: The content of each checkpoint, by its path in the output directory.
        message_queue_name: The queue for pickled pairs of `job_id` and a message or file chunk.
        claim_queue_name: A queue with one token, which the task's first execution takes.
    """
    message_queue = Queue(message_queue_name, maxsize=MAX_QUEUE_LENGTH)
    claim_queue = Queue(claim_queue_name)

    def send_message(message: Message | bytes) -> None:
        # If the coordinator is gone, the queue fills, this times out, and the worker is stopped.
        message_queue.put(pickle.dumps((job_id, message)), timeout=_PUT_TIMEOUT_SECONDS)

    if claim_queue.get(batch=True):
        with contextlib.closing(_stream_messages(job, checkpoints)) as messages:
            for message in messages:
                send_message(message)
    else:
        # Dask reruns a lost task with its original arguments. The coordinator has newer
        # checkpoints, so let it submit the job again.
        send_message(JobEnded("Its Dask worker was lost.", is_worker_lost=True))
    claim_queue.close()
    message_queue.close()


def _stream_messages(job: PickledJob, checkpoints: dict[str, bytes]) -> Generator[Message | bytes]:
    """Yield the job's messages. The chunks of a file precede its `FileWritten`."""
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        worker = Worker(job.options.device)
        stack.callback(worker.stop)
        for relative_path, content in checkpoints.items():
            path = directory / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        options = dataclasses.replace(job.options, output_directory=directory)
        for message in worker.run_job(job._replace(options=options)):
            if isinstance(message, FileWritten):
                try:
                    file = (directory / message.path).open("rb")
                except FileNotFoundError:
                    continue  # A newer checkpoint has replaced it.
                with file:
                    while chunk := file.read(_CHUNK_BYTES):
                        yield chunk
            yield message
