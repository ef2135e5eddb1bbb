"""Starts and stops worker processes: forked from the fork server, or else spawned."""

import atexit
import contextlib
import multiprocessing.connection
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Protocol

from .fork_server import ProcessContext, RequestDescriptors

_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise glibc returns each large temporary to the system, and faults it in again.
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}

#: What the fork server imports. None of these may import user code, start a thread or call CUDA.
COMMON_MODULES = (
    ".supervisor",
    ".fingerprint_job",
    "..engines.lockstep.fused",
    "numba.np.arraymath",  # Numba imports it, with scipy.linalg, at the first kernel call.
)
# The sb3 engine's first optimiser step imports torch's compiler, which is nearly as slow as torch.
_ALL_MODULES = (*COMMON_MODULES, "torch._dynamo")

# Environment variables that the interpreter or a preloaded library reads only as it loads.
_LOAD_TIME_VARIABLE = re.compile(
    r"PYTHON(?!PATH$)|(LD|GLIBC|MALLOC|LC|OMP|GOMP|KMP|MKL|OPENBLAS|NPY|NUMPY|NUMBA|TORCH|PYTORCH"
    r"|ATEN|DNNL|ONEDNN|CUDA|MUJOCO|PYOPENGL|XDG)_|(LANG|TZ|HOME|TMPDIR)$"
)


class WorkerProcess(Protocol):
    """A process that runs `worker.serve_jobs`, with the streams that lead to and from it."""

    requests: IO[bytes]
    responses: IO[bytes]

    def is_alive(self) -> bool:
        """Whether the process can take a job. It is asked only between jobs."""

    def kill(self) -> int | None:
        """Kill its process group, and return its exit code if it is known."""


def start_process(run_index_file: IO[bytes], device: str) -> WorkerProcess:
    """Start a worker for `device` that maps `run_index_file`. This does not wait for imports."""
    if can_fork(device):
        return ForkedProcess(run_index_file)
    return SpawnedProcess(run_index_file)


def can_fork(device: str) -> bool:
    """Windows has no fork. macOS's system libraries and the CUDA driver do not survive one."""
    return sys.platform == "linux" and device == "cpu"


def _get_worker_context() -> ProcessContext:
    import_paths = [str(Path(entry).absolute()) for entry in sys.path]
    environment = os.environ | _WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(import_paths)}
    return ProcessContext(Path.cwd(), import_paths, environment)


class SpawnedProcess:
    """A worker in a new interpreter, which imports torch itself."""

    def __init__(self, run_index_file: IO[bytes]) -> None:
        # A temporary file's `name` is its descriptor on POSIX, and its path on Windows.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", str(run_index_file.name)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[run_index_file.fileno()] if os.name == "posix" else [],
            env=_get_worker_context().environment,
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        self.requests = self._process.stdin
        self.responses = self._process.stdout

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> int:
        with contextlib.suppress(OSError), self._process:
            if os.name == "posix":
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        return self._process.wait()


class ForkedProcess:
    """A worker that the fork server starts as soon as it has loaded."""

    def __init__(self, run_index_file: IO[bytes]) -> None:
        self._channel, remote_channel = _create_socket_pair()
        self._monitor, remote_monitor = _create_socket_pair()
        self.requests: IO[bytes] = self._channel.makefile("wb")
        self.responses: IO[bytes] = self._channel.makefile("rb")
        with remote_channel, remote_monitor, tempfile.TemporaryFile() as context_file:
            pickle.dump(_get_worker_context(), context_file)
            context_file.seek(0)
            descriptors = RequestDescriptors(
                channel=remote_channel.fileno(),
                monitor=remote_monitor.fileno(),
                context=context_file.fileno(),
                run_index=run_index_file.fileno(),
                stderr=2,
            )
            FORK_SERVER.send_request(descriptors)

    def is_alive(self) -> bool:
        # Between jobs, only the end of the stream makes the channel readable.
        return not multiprocessing.connection.wait([self._channel], timeout=0)

    def kill(self) -> int | None:
        self._channel.shutdown(socket.SHUT_RDWR)  # Wakes any thread that is using the streams.
        self._monitor.shutdown(socket.SHUT_WR)
        exit_code = b""
        with contextlib.suppress(OSError), self._monitor:
            # This raises, and so does not wait, if the server has yet to accept the request.
            self._monitor.recv(1, socket.MSG_DONTWAIT)
            exit_code = self._monitor.recv(16)
        with contextlib.suppress(OSError), self._channel, self.responses:
            self.requests.close()
        return int(exit_code) if exit_code else None


def _create_socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for endpoint in pair:
        endpoint.setblocking(True)  # Overrides the caller's `socket.setdefaulttimeout`.
    return pair


class ForkServer:
    """The handle of a fork server, which outlasts a study and ends with this process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket
        self._settings: list[str] = []

    def ensure_running(self, module_names: Sequence[str] = _ALL_MODULES) -> None:
        """Start the server, or replace one that has died or has outdated settings.

        This does not wait for a new server to import `module_names`.
        """
        environment = _get_worker_context().environment
        settings = _get_load_time_settings(environment)
        with self._lock:
            if self._process and self._process.poll() is None and settings == self._settings:
                return
            self.stop()
            self._settings = settings
            self._control, remote_control = _create_socket_pair()
            with remote_control:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.fork_server", *module_names],
                    stdin=remote_control.fileno(),
                    stdout=2,
                    env=environment,
                    start_new_session=True,
                )

    def send_request(self, descriptors: RequestDescriptors) -> None:
        with self._lock:
            self.ensure_running()
            socket.send_fds(self._control, [b"\0"], descriptors)

    def stop(self) -> None:
        """End the server. The workers that it has already forked are unaffected."""
        with self._lock:
            if self._process:
                self._control.close()
                self._process.kill()
                self._process.wait()
                self._process = None


def _get_load_time_settings(environment: dict[str, str]) -> list[str]:
    """The settings that a forked worker takes from the server, and not from a request."""
    variables = [
        f"{name}={value}"
        for name, value in sorted(environment.items())
        if _LOAD_TIME_VARIABLE.match(name)
    ]
    status = Path("/proc/self/status").read_text(errors="replace")
    return variables + re.findall(r"^(?:Umask|Uid|Gid|Cpus_allowed):.*", status, re.MULTILINE)


FORK_SERVER = ForkServer()
atexit.register(FORK_SERVER.stop)
