"""Real processes that are killed or cannot write. The same command must then finish the study."""

import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

from boundedpolicies.cli import app
from boundedpolicies.environments.episodes import derive_episode_seed
from boundedpolicies.errors import InputError
from boundedpolicies.study import read_results, run_study
from tests.execution.helpers import get_workers
from tests.studies import (
    MEASURES,
    TINY,
    create_gated_study,
    read_trials,
    start_gated_study,
    wait_for_exit,
    wait_until,
    write_study,
)

# Enough for a step on a busy machine, once `uninterrupted_results` has had the kernels compiled.
TIMEOUT_SECONDS = 3

needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


def assert_study_complete(directory, expected_results):
    results = read_results(directory / "results.csv")
    pd.testing.assert_frame_equal(results[MEASURES], expected_results)
    states = [trial.state.name for trial in read_trials(directory)]
    assert states == ["COMPLETE"] * len(expected_results)
    assert not any(directory.glob("checkpoints/*"))


def invoke_run(directory, study, worker_count):
    """Call the `run` command in this process."""
    arguments = ["run", write_study(directory, study), "--out", directory]
    arguments += ["--workers", worker_count]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_with_worker_fault(directory, inject_fault):
    """Call `inject_fault(worker)` once all four runs have a checkpoint from mid-run."""
    gate = directory / "gate"
    gate.touch()

    def inject_and_open_gate():
        try:
            wait_until(lambda: len(list(directory.glob("checkpoints/*/*-1??.pickle"))) >= 4)
            workers = get_workers()
            inject_fault(workers[0])
            return workers
        finally:
            gate.unlink()

    with ThreadPoolExecutor(1) as executor:
        workers = executor.submit(inject_and_open_gate)
        result = invoke_run(directory, create_gated_study(directory), worker_count=2)
    assert wait_for_exit(workers.result())
    return result


def make_writes_fail(pid):
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (100, 100))


@pytest.mark.parametrize(
    ("signal_number", "exit_code"),
    [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)],
    ids=["ctrl-c", "kill"],
)
@pytest.mark.usefixtures("skip_reports")
def test_an_interrupted_study_resumes(signal_number, exit_code, tmp_path, uninterrupted_results):
    def restore_interrupt_handler():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    process = start_gated_study(tmp_path, "--workers", 2, preexec_fn=restore_interrupt_handler)
    assert len(get_workers(process.pid)) == 2
    descendants = psutil.Process(process.pid).children(recursive=True)
    with pytest.raises(InputError, match="already running"):
        run_study(create_gated_study(tmp_path), tmp_path)
    process.send_signal(signal_number)
    output = process.communicate()[0]
    assert process.returncode == exit_code
    assert "Traceback" not in output
    assert wait_for_exit(descendants)
    (tmp_path / "gate").unlink()
    run_study(create_gated_study(tmp_path), tmp_path, workers=2, quiet=True)
    assert_study_complete(tmp_path, uninterrupted_results)


@pytest.mark.usefixtures("skip_reports")
def test_a_killed_worker_is_replaced(tmp_path, uninterrupted_results):
    result = run_with_worker_fault(tmp_path, psutil.Process.kill)
    assert "died, with exit code -9" in result.output
    assert result.exit_code == 0
    assert_study_complete(tmp_path, uninterrupted_results)


@needs_prlimit
@pytest.mark.usefixtures("skip_reports")
def test_a_study_resumes_after_a_worker_cannot_write(tmp_path, uninterrupted_results):
    def fill_disk(worker):
        make_writes_fail(worker.pid)
        wait_for_exit([worker])  # The gate stays closed until its next checkpoint has failed.

    result = run_with_worker_fault(tmp_path, fill_disk)
    assert result.exit_code == 1
    assert "write" in result.output
    assert "Traceback" not in result.output
    run_study(create_gated_study(tmp_path), tmp_path, workers=2, quiet=True)
    assert_study_complete(tmp_path, uninterrupted_results)


@needs_prlimit
@pytest.mark.usefixtures("skip_reports")
def test_a_study_resumes_after_the_coordinator_cannot_write(tmp_path, uninterrupted_results):
    process = start_gated_study(tmp_path, "--workers", 2)
    descendants = psutil.Process(process.pid).children(recursive=True)
    make_writes_fail(process.pid)
    (tmp_path / "gate").unlink()  # The coordinator writes only when a run ends.
    output = process.communicate()[0]
    assert process.returncode == 1
    assert "write" in output
    assert "Traceback" not in output
    assert wait_for_exit(descendants)
    run_study(create_gated_study(tmp_path), tmp_path, workers=2, quiet=True)
    assert_study_complete(tmp_path, uninterrupted_results)


def create_faulty_study(**env_kwargs):
    return TINY | {
        "envs": ["tests.envs:Faulty-v0"],
        "distributions": ["tanh"],
        "env_kwargs": env_kwargs,
    }


@pytest.mark.usefixtures("uninterrupted_results", "skip_reports")
@pytest.mark.parametrize("fault", ["raise", "hang", "die"])
def test_a_transient_fault_is_retried(fault, tmp_path):
    marker = tmp_path / "fault-occurred"
    study = create_faulty_study(fault=fault, once=str(marker))
    study["timeout_seconds"] = TIMEOUT_SECONDS
    results = run_study(study, tmp_path, workers=1, quiet=True)
    assert marker.exists()
    assert results["status"].tolist() == ["ok", "ok"]
    assert len(read_trials(tmp_path)) == 2


def test_a_persistent_fault_is_reported_and_fails_only_its_run(tmp_path):
    study = create_faulty_study(fault="raise", seed=derive_episode_seed(2, 0, 0)) | {"seeds": 4}
    result = invoke_run(tmp_path, study, worker_count=1)
    assert result.exit_code == 1
    assert result.output.count("seed 2 failed") == 3
    assert read_results(tmp_path / "results.csv")["status"].tolist() == ["ok", "ok", "failed", "ok"]
    assert "the simulator &lt;b&gt;broke" in (tmp_path / "report.html").read_text()

    run_study(study, tmp_path, workers=1, quiet=True)  # Only the failed run is tried again.
    states = [trial.state.name for trial in read_trials(tmp_path)]
    assert (states.count("COMPLETE"), states.count("FAIL")) == (3, 2)


@pytest.mark.usefixtures("uninterrupted_results", "skip_reports")
def test_a_hung_run_is_identified_at_the_first_timeout(tmp_path, capfd):
    marker = tmp_path / "fault-occurred"
    study = create_faulty_study(fault="hang", seed=derive_episode_seed(5, 0, 0), once=str(marker))
    study |= {"seeds": 16, "stack_size": 16, "timeout_seconds": TIMEOUT_SECONDS}
    results = run_study(study, tmp_path)
    assert results["status"].eq("ok").all()
    (error_line,) = [line for line in capfd.readouterr().err.splitlines() if "It hung" in line]
    assert "seed 5 failed" in error_line
