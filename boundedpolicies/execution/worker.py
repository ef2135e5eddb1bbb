"""A worker process: it reads jobs from standard input and writes messages to standard output."""

import errno
import faulthandler
import gc
import importlib
import mmap
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from typing import BinaryIO, NoReturn

from .messages import JobEnded, JobResult, Message, PickledJob, Progress

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def preload_modules(names: Iterable[str]) -> None:
    """Import modules by `names`, which are absolute or relative to this package."""
    gc.disable()  # Imports create a million long-lived objects, which each collection would visit.
    for name in names:
        importlib.import_module(name, __package__)
    gc.freeze()
    gc.enable()


def serve_jobs(run_index_descriptor: int) -> NoReturn:
    """Run jobs until standard input closes.

    Args:
        run_index_descriptor: A file of one C int, to hold the index of the run whose environment
            is executing. The coordinator reads it after a hang or a crash.
    """
    # Move the protocol off the standard streams, so that an environment's output cannot corrupt it.
    requests = os.fdopen(os.dup(0), "rb")
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    jobs: queue.SimpleQueue[PickledJob] = queue.SimpleQueue()
    threading.Thread(target=_receive_jobs, args=(requests, jobs), daemon=True).start()
    active_run_index = memoryview(mmap.mmap(run_index_descriptor, 0)).cast("i")
    preload_modules([".supervisor"])

    def send_message(message: Message) -> None:
        try:
            responses.write(pickle.dumps(message))
            responses.flush()
        except ConnectionError:
            _kill_process_group()

    while True:
        send_message(_run_job(jobs.get(), active_run_index, send_message))


def _run_job(
    job: PickledJob, active_run_index: memoryview, send_message: Callable[[Message], None]
) -> JobEnded:
    from ..engines import Failure
    from .supervisor import DirectorySupervisor

    def restart_timeout() -> None:
        # This timer fires even if a hung call holds the GIL, and prints that call's traceback.
        faulthandler.dump_traceback_later(job.options.timeout_seconds, exit=True)

    def send_from_supervisor(message: Message) -> None:
        if isinstance(message, Progress):
            restart_timeout()
        send_message(message)

    try:
        supervisor = DirectorySupervisor(job.options, send_from_supervisor)
        supervisor.active_run_index = active_run_index  # type: ignore[assignment]
        supervisor.send_heartbeat()
        work, runs = job.unpickle()
        restart_timeout()
        for index, value in enumerate(work(runs, supervisor)):
            send_message(JobResult(index, value).pickle_value())
    except Exception as error:
        is_disk_full = isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS
        return JobEnded(Failure.from_exception(error).error, is_disk_full=is_disk_full)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return JobEnded()


def _receive_jobs(requests: BinaryIO, jobs: queue.SimpleQueue[PickledJob]) -> None:
    """`requests` closes however the coordinator ends, and this process then ends too."""
    try:
        while True:
            jobs.put(pickle.load(requests))
    finally:
        _kill_process_group()


def _kill_process_group() -> NoReturn:
    """End this process, and on POSIX any process that an environment has started."""
    if os.name == "posix":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    if sys.platform == "win32":
        serve_jobs(os.open(sys.argv[1], os.O_RDWR | os.O_TEMPORARY))
    serve_jobs(int(sys.argv[1]))
