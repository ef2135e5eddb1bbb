"""The dry run: its counts against real studies, and its times against a task of known speed."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from boundedpolicies.cli import app
from boundedpolicies.errors import InputError
from boundedpolicies.execution.cost_model import simulate_schedule
from boundedpolicies.execution.timing import count_directory_bytes
from boundedpolicies.study import estimate_study, run_study
from boundedpolicies.study.overhead import Overhead
from tests.envs import TargetEnv
from tests.studies import TINY, read_trials, write_study

STEP_SECONDS = 0.02
STUDY = TINY | {"steps": 4, "eval_episodes": 1}


class SlowEnv(TargetEnv):
    def step(self, action):
        time.sleep(STEP_SECONDS)
        return super().step(action)


@pytest.fixture
def skip_overhead(monkeypatch):
    """Omit the sample report, as its figures take most of a small dry run's time."""
    overhead = Overhead(0, 0, 0, 0, 0, 0)
    monkeypatch.setattr("boundedpolicies.study.estimate.measure_overhead", lambda *_: overhead)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("settings", "warmup_steps"),
    [
        ({"hyperparameters": TINY["hyperparameters"] | {"learning_starts": 300}}, 300),
        ({"algorithm": "ppo", "hyperparameters": {"n_steps": 8, "batch_size": 8, "n_envs": 2}}, 0),
    ],
    ids=["sac", "ppo"],
)
def test_phases_match_a_task_of_known_speed(settings, warmup_steps, skip_overhead):
    study = TINY | {"envs": [SlowEnv], "distributions": ["tanh"], "seeds": 1, "steps": 1000}
    phases = estimate_study(study | settings, workers=1, quiet=True).maximum.phase_seconds
    # Three rollouts of two episodes and two random episodes, of five steps each.
    expected_steps = {"warm-up": warmup_steps, "collection": 1000 - warmup_steps, "evaluation": 40}
    for name, step_count in expected_steps.items():
        # A sleep gives a strict lower bound, and a busy machine only adds to it.
        assert 0.95 * step_count <= phases[name] / STEP_SECONDS <= 2 * step_count, name


def test_the_command_prints_a_range_and_creates_nothing(tmp_path):
    path = write_study(tmp_path, STUDY | {"seeds": {"min": 2, "max": 8}})
    storage = f"sqlite:///{tmp_path}/other.db"
    arguments = ["run", str(path), "--out", str(tmp_path / "out"), "--storage", storage]
    result = CliRunner().invoke(app, [*arguments, "--workers", "1", "--dry-run"])
    assert result.exit_code == 0, result.output
    assert "Runs        4 to 16\n" in result.output
    assert "report" in result.output
    assert list(tmp_path.iterdir()) == [path]

    result = CliRunner().invoke(app, ["run", str(path)])
    assert result.exit_code == 2
    assert "--out is required" in result.output


def test_stored_results_are_subtracted_and_unchanged(tmp_path, skip_overhead, skip_reports):
    study = STUDY | {"seeds": 3, "save_models": True}
    run_study(study, tmp_path, workers=1, quiet=True)
    files = read_files(tmp_path)

    estimate = estimate_study(study | {"seeds": 6}, tmp_path, workers=1, quiet=True)
    assert (estimate.finished_run_count, estimate.maximum.run_count) == (6, 6)
    model_bytes = count_directory_bytes(tmp_path / "models")
    assert estimate.maximum.disk_bytes == pytest.approx(model_bytes, rel=0.3)
    assert estimate.seed_requirements[["seeds", "planned_seeds"]].to_numpy().tolist() == [[3, 6]]
    assert "a margin of 5% needs" in str(estimate)

    assert estimate_study(study, tmp_path, workers=1, quiet=True).maximum.run_count == 0
    with pytest.raises(InputError, match="steps was 4 and is now 5"):
        estimate_study(study | {"steps": 5}, tmp_path, quiet=True)
    assert read_files(tmp_path) == files


def test_kept_checkpoints_are_counted(tmp_path, skip_overhead, skip_reports):
    study = STUDY | {"algorithm": "ppo", "steps": 16, "seeds": 1, "keep_checkpoints": True}
    study["hyperparameters"] = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
    estimate = estimate_study(study | {"distributions": ["tanh"]}, workers=1, quiet=True)
    run_study(study | {"distributions": ["tanh"]}, tmp_path, workers=1, quiet=True)
    expected_bytes = count_directory_bytes(tmp_path / "checkpoints")
    assert estimate.maximum.disk_bytes == pytest.approx(expected_bytes, rel=0.1)


def test_tuning_is_counted_until_it_is_stored(tmp_path, skip_overhead, skip_reports):
    tune = {"budget": 2, "space": {"tau": [0.01, 0.02]}}
    study = STUDY | {"distributions": ["tanh"], "seeds": 1, "tune": tune}
    estimate = estimate_study(study, workers=1, quiet=True)
    run_study(study, tmp_path, workers=1, quiet=True)
    trial_seeds = {trial.params["seed"] for trial in read_trials(tmp_path)} - {0}
    assert (estimate.trial_count, estimate.maximum.run_count) == (len(trial_seeds), 1)
    assert estimate_study(study, tmp_path, workers=1, quiet=True).trial_count == 0


def test_invalid_settings_and_failing_tasks_are_reported(tmp_path):
    with pytest.raises(InputError, match="workers must be at least 1"):
        estimate_study(STUDY, workers=0)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is not a writable directory"):
        estimate_study(STUDY, tmp_path / "file/out")
    faulty_task = {"envs": ["tests.envs:Faulty-v0"], "env_kwargs": {"fault": "raise", "at": 20}}
    with pytest.raises(InputError, match="the simulator <b>broke"):
        estimate_study(STUDY | faulty_task, workers=1, quiet=True)


@given(st.lists(st.integers(1, 100), min_size=1), st.integers(1, 8))
def test_a_schedule_is_within_the_bounds_of_list_scheduling(durations, worker_count):
    jobs = [(seconds, 1) for seconds in durations]
    makespan, peak_bytes = simulate_schedule(jobs, worker_count, memory_bytes=100)
    mean_load = sum(durations) / worker_count
    assert max(mean_load, *durations) <= makespan <= mean_load + max(durations)
    assert peak_bytes == min(worker_count, len(jobs))
    assert simulate_schedule(jobs, worker_count, memory_bytes=1) == (sum(durations), 1)
