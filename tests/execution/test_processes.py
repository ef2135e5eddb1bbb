"""What a worker process inherits, and when it ends, whether it is forked or spawned."""

import contextlib
import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from boundedpolicies.execution import processes
from boundedpolicies.execution.pool import LocalPool
from boundedpolicies.study import run_study
from tests.execution.helpers import get_fork_server, run_job
from tests.studies import LONGER, MEASURES, wait_for_exit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server needs Linux")


def call_in_new_worker(function):
    with contextlib.closing(LocalPool(1)) as pool:
        values, ended = run_job(pool, lambda *_: [function()], Path.cwd())
    assert ended.error == ""
    return values[0]


@pytest.fixture
def force_spawn(monkeypatch):
    monkeypatch.setattr(processes, "can_fork", lambda _: False)


STUB_MODULES = """
import sys, types

class Stub:
    def __init__(self, *_): pass
    def __getattr__(self, _): return lambda *_: None

class StubModule(types.ModuleType):
    __path__ = []
    def __getattr__(self, _): return Stub

for name in ("boundedpolicies.engines", "boundedpolicies.execution.supervisor"):
    sys.modules[name] = StubModule(name)
"""


@pytest.fixture
def stub_engines(tmp_path_factory, monkeypatch):
    """New interpreters get stubs for the modules that import torch, and so start quickly."""
    directory = tmp_path_factory.mktemp("stubs")
    (directory / "sitecustomize.py").write_text(STUB_MODULES)
    monkeypatch.syspath_prepend(directory)


@pytest.fixture
def minimal_server(stub_engines, monkeypatch):
    """A separate fork server, for tests that restart it. It does not preload torch."""

    class MinimalServer(processes.ForkServer):
        module_names = ()

        def ensure_running(self):
            super().ensure_running(self.module_names)

    server = MinimalServer()
    monkeypatch.setattr(processes, "FORK_SERVER", server)
    yield server
    server.stop()


def test_a_forked_worker_starts_with_torch_loaded():
    def measure_cpu_seconds():
        torch.zeros(1)
        return time.process_time()

    assert call_in_new_worker(measure_cpu_seconds) < 0.5
    assert get_fork_server().num_threads() == 1  # Forking a threaded process can deadlock.


def test_a_worker_sees_the_current_code_directory_and_environment(tmp_path, monkeypatch):
    def get_context():
        import edited_module

        variables = [os.environ.get(name) for name in ("TASK_LEVEL", "TASK_REMOVED")]
        return edited_module.VALUE, Path.cwd(), variables

    monkeypatch.setenv("TASK_REMOVED", "set")
    call_in_new_worker(lambda: None)
    server = get_fork_server()
    monkeypatch.delenv("TASK_REMOVED")
    monkeypatch.syspath_prepend(tmp_path)
    for value in (1, 22):
        (tmp_path / "edited_module.py").write_text(f"VALUE = {value}")
        directory = tmp_path / str(value)
        directory.mkdir()
        monkeypatch.chdir(directory)
        monkeypatch.setenv("TASK_LEVEL", str(value))
        assert call_in_new_worker(get_context) == (value, directory, [str(value), None])
    assert get_fork_server() == server


def test_workers_do_not_share_unseeded_random_streams():
    def draw_numbers():
        return random.random(), np.random.random(), torch.rand(2).tolist()  # noqa: NPY002

    first_draws = call_in_new_worker(draw_numbers)
    second_draws = call_in_new_worker(draw_numbers)
    assert all(a != b for a, b in zip(first_draws, second_draws, strict=True))


def test_a_worker_prints_to_the_current_standard_error(capfd):
    call_in_new_worker(lambda: print("from the environment"))
    assert capfd.readouterr() == ("", "from the environment\n")


def test_a_default_socket_timeout_does_not_end_a_job():
    socket.setdefaulttimeout(0.01)
    try:
        assert call_in_new_worker(lambda: time.sleep(0.1) or "finished") == "finished"
    finally:
        socket.setdefaulttimeout(None)


def test_the_server_reloads_after_an_edit_or_a_load_time_setting(
    minimal_server, tmp_path, monkeypatch
):
    def get_value():
        return sys.modules["preloaded_module"].VALUE

    module_path = tmp_path / "preloaded_module.py"
    module_path.write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    minimal_server.module_names = ["preloaded_module"]
    assert call_in_new_worker(get_value) == 1

    module_path.write_text("import os; VALUE = os.environ.get('NUMBA_EXAMPLE', 'unset')")
    assert call_in_new_worker(get_value) == "unset"
    monkeypatch.setenv("NUMBA_EXAMPLE", "set")
    assert call_in_new_worker(get_value) == "set"

    minimal_server._process.kill()
    minimal_server._process.wait()
    assert call_in_new_worker(get_value) == "set"


def test_a_server_that_cannot_load_ends_the_job(minimal_server, tmp_path, capfd):
    minimal_server.module_names = ["missing_module"]
    with contextlib.closing(LocalPool(1)) as pool:
        _, ended = run_job(pool, zip, tmp_path)
    assert "The worker died" in ended.error
    assert "No module named 'missing_module'" in capfd.readouterr().err


def test_closing_a_pool_does_not_wait_for_the_server_to_load(minimal_server, tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("import time; time.sleep(60)")
    monkeypatch.syspath_prepend(tmp_path)
    minimal_server.module_names = ["slow_module"]
    start_time = time.monotonic()
    with contextlib.closing(LocalPool(2)) as pool:
        pool.warm_up(2)
    assert time.monotonic() - start_time < 10


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_timeout_reports_the_run_index_and_kills_subprocesses(start_method, tmp_path, request):
    def hang(_, supervisor):
        yield subprocess.Popen(["sleep", "60"]).pid
        supervisor.active_run_index[0] = 3
        ctypes.PyDLL(None).sleep(60)  # Holds the GIL.

    if start_method == "spawn":
        request.getfixturevalue("force_spawn")
        request.getfixturevalue("stub_engines")
    with contextlib.closing(LocalPool(1)) as pool:
        (pid,), ended = run_job(pool, hang, tmp_path, timeout_seconds=1)
    assert "It hung" in ended.error
    assert (ended.active_run_index, ended.is_worker_lost) == (3, False)
    with contextlib.suppress(psutil.NoSuchProcess):
        assert wait_for_exit([psutil.Process(pid)])


def test_a_crash_is_reported_while_a_forked_subprocess_holds_the_channel(tmp_path):
    def crash(_, supervisor):
        if os.fork() == 0:
            time.sleep(1000)
        supervisor.active_run_index[0] = 2
        os._exit(7)

    with contextlib.closing(LocalPool(1)) as pool:
        _, ended = run_job(pool, crash, tmp_path)
    assert ended.error == "The worker died, with exit code 7."
    assert (ended.active_run_index, ended.is_worker_lost) == (2, True)


UNGUARDED_SCRIPT = """
import ctypes, pathlib, subprocess, sys, time
from boundedpolicies.execution import processes
from boundedpolicies.execution.messages import JobResult, Job, Options
from boundedpolicies.execution.pool import LocalPool

print("script started", file=sys.stderr)
if sys.argv[1] == "spawn":
    processes.can_fork = lambda _: False
    sleep = time.sleep
else:
    processes.FORK_SERVER.ensure_running([])
    sleep = lambda seconds: ctypes.PyDLL(None).sleep(seconds)  # Holds the GIL.

def work(*_):
    yield subprocess.Popen(["sleep", "1000"]).pid
    sleep(1000)

pool = LocalPool(1)
pool.submit(0, Job(work, [], Options(pathlib.Path())))
while True:
    match pool.receive():
        case _, JobResult(_, pid):
            print(pid, flush=True)
"""


@pytest.mark.usefixtures("stub_engines")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_all_processes_exit_when_a_script_without_a_main_guard_is_killed(start_method, tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(UNGUARDED_SCRIPT)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    with subprocess.Popen(
        [sys.executable, script_path, start_method],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(temporary_directory)},
    ) as script:
        try:
            subprocess_pid = int(script.stdout.readline())
            descendants = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.send_signal(signal.SIGKILL)
        assert subprocess_pid in [process.pid for process in descendants]
        assert wait_for_exit(descendants)
        assert script.stderr.read() == "script started\n"
    assert list(temporary_directory.iterdir()) == []


@pytest.mark.usefixtures("force_spawn")
@pytest.mark.usefixtures("skip_reports")
def test_spawned_workers_give_the_results_of_forked_ones(tmp_path, uninterrupted_results):
    results = run_study(LONGER, tmp_path, workers=1, quiet=True)
    pd.testing.assert_frame_equal(results[MEASURES], uninterrupted_results, check_exact=True)


def test_no_file_is_unlinked_while_it_is_mapped(monkeypatch):
    """Windows refuses to."""
    real_unlink = os.unlink

    def unlink_unless_mapped(path, **options):
        assert str(path) not in Path("/proc/self/maps").read_text()
        real_unlink(path, **options)

    monkeypatch.setattr(os, "unlink", unlink_unless_mapped)
    assert call_in_new_worker(os.getpid) != os.getpid()
