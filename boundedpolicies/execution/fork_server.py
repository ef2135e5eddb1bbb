"""A Linux process that imports torch once, and then forks a worker for each request.

It is a new interpreter, so it has none of the caller's threads, CUDA state or modules.
`multiprocessing`'s fork server does not fit: each of its children runs the caller's `__main__`
again, it keeps its first environment variables, and the caller's own code shares it.

Standard input is a Unix socket. A request is one byte with the `RequestDescriptors` attached.
"""

import contextlib
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

from . import worker


class RequestDescriptors(NamedTuple):
    """The file descriptors of one request.

    Attributes:
        channel: A socket for the worker's jobs and messages.
        monitor: A socket that carries one byte once the request is accepted, and later the exit
            code as text. Shutting it down, or closing it, kills the worker's process group.
        context: A file with a pickled `ProcessContext`.
        run_index: The file that `worker.serve_jobs` maps.
        stderr: The coordinator's current standard error.
    """

    channel: int
    monitor: int
    context: int
    run_index: int
    stderr: int


class ProcessContext(NamedTuple):
    """What a worker would inherit if the coordinator had spawned it."""

    working_directory: Path
    import_paths: list[str]
    environment: dict[str, str]


def serve_requests(module_names: list[str]) -> None:
    """Import `module_names`, then fork a worker for each request until standard input closes."""
    worker.preload_modules(module_names)
    # `getattr(module, "__file__")` would make a lazy module load.
    paths = [getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]]
    modification_times = _get_modification_times(filter(None, paths))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the monitors.
    with socket.socket(fileno=os.dup(0)) as control:
        while control.recv(1, socket.MSG_PEEK):
            if _get_modification_times(modification_times) != modification_times:
                # A preloaded module was edited or upgraded. The request stays in the socket.
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.execv(sys.executable, sys.orig_argv)
            _, descriptors, _, _ = socket.recv_fds(control, 1, len(RequestDescriptors._fields))
            if os.fork() == 0:
                control.close()
                _call_and_exit(_monitor_worker, RequestDescriptors(*descriptors))
            for descriptor in descriptors:
                os.close(descriptor)


def _get_modification_times(paths: Iterable[str]) -> dict[str, int]:
    times = {}
    for path in paths:
        with contextlib.suppress(OSError):
            times[path] = os.stat(path).st_mtime_ns  # noqa: PTH116 (There are thousands.)
    return times


def _call_and_exit(
    function: Callable[[RequestDescriptors], None], descriptors: RequestDescriptors
) -> NoReturn:
    """Run a forked process, which must never return into its parent's stack."""
    try:
        function(descriptors)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _monitor_worker(descriptors: RequestDescriptors) -> None:
    """Fork the worker, and kill its process group when either it or the coordinator ends.

    A separate process can do that even while a hung call in the worker holds the GIL.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(descriptors.stderr, 1)
    os.dup2(descriptors.stderr, 2)
    os.close(descriptors.stderr)
    try:
        os.write(descriptors.monitor, b"\0")
    except BrokenPipeError:
        return  # The coordinator withdrew the request while this server was loading.
    pid = os.fork()
    if pid == 0:
        _call_and_exit(_run_worker, descriptors)
    os.setpgid(pid, pid)
    os.close(descriptors.channel)

    def kill_on_disconnect() -> None:
        with contextlib.suppress(OSError):
            os.read(descriptors.monitor, 1)
        os.killpg(pid, signal.SIGKILL)

    threading.Thread(target=kill_on_disconnect, daemon=True).start()
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # Unreaped, its pid cannot be reused.
    os.killpg(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    with contextlib.suppress(OSError):
        os.write(descriptors.monitor, str(os.waitstatus_to_exitcode(status)).encode())


def _run_worker(descriptors: RequestDescriptors) -> None:
    os.setpgid(0, 0)  # The monitor does this too, as either process may run first.
    os.close(descriptors.monitor)
    with os.fdopen(descriptors.context, "rb") as file:
        context: ProcessContext = pickle.load(file)
    os.chdir(context.working_directory)
    os.environ.clear()
    os.environ.update(context.environment)
    sys.path[:] = context.import_paths
    importlib.invalidate_caches()
    _reseed_global_generators()
    os.dup2(descriptors.channel, 0)
    os.dup2(descriptors.channel, 1)
    os.close(descriptors.channel)
    worker.serve_jobs(descriptors.run_index)


def _reseed_global_generators() -> None:
    """Otherwise all workers would share one unseeded stream. `random` reseeds itself on fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


if __name__ == "__main__":
    serve_requests(sys.argv[1:])
    os._exit(0)  # Finalising torch takes about a second.
