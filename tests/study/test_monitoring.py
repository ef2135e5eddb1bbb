"""`keep_checkpoints` and `tensorboard`, through `run_study`."""

import sys
from unittest import mock

import pandas as pd
import pytest
from distributed import LocalCluster

from boundedpolicies.errors import InputError
from boundedpolicies.execution.coordinator import Coordinator
from boundedpolicies.study import run_study
from tests.engines.event_files import read_scalars
from tests.studies import TINY, read_trials

pytestmark = pytest.mark.usefixtures("skip_reports")

KEPT = TINY | {"keep_checkpoints": True, "steps": 30, "seeds": 1, "eval_episodes": 1}


def run_quietly(study, directory, **options):
    """Return the results without their times."""
    return run_study(study, directory, workers=1, quiet=True, **options).drop(columns="seconds")


def read_checkpoints(directory):
    return {path: path.read_bytes() for path in directory.glob("checkpoints/*/*")}


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def traced_study(trace):
    return KEPT | {
        "envs": ["tests.study.traced_env:Traced-v0"],
        "env_kwargs": {"trace": str(trace)},
    }


def test_an_interrupted_extension_gives_the_results_of_a_fresh_study(
    traced_study, trace, tmp_path, monkeypatch
):
    directory = tmp_path / "study"
    study = traced_study | {"seeds": 2, "stack_size": 2, "evaluations": 3, "save_models": True}
    longer_study = study | {"overrides": {study["envs"][0]: {"steps": 60}}}
    shorter_results = run_quietly(study, directory)

    handle_result = Coordinator._handle_result

    def interrupt_after_two_results(coordinator, *arguments):
        handle_result(coordinator, *arguments)
        if len(coordinator.ledger.read_outcomes()) == 6:
            monkeypatch.setattr(Coordinator, "_handle_result", handle_result)
            raise KeyboardInterrupt

    monkeypatch.setattr(Coordinator, "_handle_result", interrupt_after_two_results)
    with pytest.raises(KeyboardInterrupt):
        run_quietly(longer_study, directory)
    pd.testing.assert_frame_equal(run_quietly(study, directory), shorter_results)
    results = run_quietly(longer_study, directory)

    assert trace.stat().st_size == 4 * 60
    assert [trial.user_attrs["steps"] for trial in read_trials(directory)] == 4 * [30] + 4 * [60]
    assert [path.stem[-3:] for path in read_checkpoints(directory)] == 4 * ["-60"]
    assert all((directory / path).exists() for path in [*shorter_results.model, *results.model])
    pd.testing.assert_frame_equal(results, run_quietly(longer_study, tmp_path / "fresh"))


def test_a_study_on_dask_is_extended_and_logged(traced_study, trace, tmp_path):
    hyperparameters = {"net_arch": [8], "n_steps": 10, "batch_size": 10, "n_epochs": 1}
    study = traced_study | {"algorithm": "ppo", "hyperparameters": hyperparameters}
    study |= {"distributions": ["tanh"], "tensorboard": True}
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster:
        for steps in (28, 50):
            results = run_quietly(
                study | {"steps": steps}, tmp_path / "study", scheduler=cluster.scheduler_address
            )
    assert trace.stat().st_size == 50 + 8  # The shorter run's resized last rollout is repeated.
    expected = run_quietly(study | {"steps": 50}, tmp_path / "fresh")
    pd.testing.assert_frame_equal(results, expected)
    (log,) = tmp_path.glob("study/tensorboard/*")
    scalars = read_scalars(log)
    expected_scalars = read_scalars(tmp_path / "fresh/tensorboard" / log.name)
    assert [step for step, _ in scalars["train/loss"]] == [20, 50]  # That of step 28 is replaced.
    assert {tag: values[-1:] for tag, values in scalars.items()} == expected_scalars
    assert scalars["eval/mean_reward"] == [(50, pytest.approx(results.mean_action_return[0]))]


def test_an_impossible_extension_is_refused_by_name(tmp_path, monkeypatch):
    study = KEPT | {"evaluations": 3}
    longer_study = study | {"steps": 60}
    results = run_quietly(study, tmp_path)
    checkpoints = read_checkpoints(tmp_path)
    for changes, options, message in [
        ({"steps": 45}, {}, "from 30 to 45 .* evaluations = 3 .* multiple of 30"),
        ({"steps": 25}, {}, "steps was 30 and is now 25"),
        ({"keep_checkpoints": False}, {}, "steps was 30 and is now 60.*keep_checkpoints = true"),
        ({"eval_episodes": 2}, {}, "settings: eval_episodes was 1 and is now 2. Change"),
        ({}, {"engine": "sb3"}, "trained in the lockstep engine"),
    ]:
        with pytest.raises(InputError, match=message):
            run_quietly(longer_study | changes, tmp_path, **options)
    with monkeypatch.context() as patch:
        for module in ("checkpoints", "extension"):
            name = f"boundedpolicies.execution.{module}.get_package_versions"
            patch.setattr(name, lambda: results.versions[0].replace("torch ", "torch 1"))
        with pytest.raises(InputError, match=r"trained with torch [\d.]+[^,]*, which"):
            run_quietly(longer_study, tmp_path)
    assert read_checkpoints(tmp_path) == checkpoints
    pd.testing.assert_frame_equal(run_quietly(study, tmp_path), results)


@pytest.mark.parametrize(
    ("changes", "reason", "is_announced"),
    [
        ({"hyperparameters": {"learning_rate": "lin_1e-3"}}, "schedule of learning_rate", True),
        ({"tune": {"budget": 1, "space": {"gamma": [0.9, 0.95]}}}, "[tune]", True),
        ({"keep_checkpoints": False}, "trained without keep_checkpoints = true", False),
    ],
)
def test_a_study_that_cannot_be_extended_says_why(changes, reason, is_announced, tmp_path, capsys):
    study = KEPT | {"distributions": ["tanh"], "steps": 8} | changes
    run_study(study, tmp_path, workers=1)
    assert (reason in capsys.readouterr().err) == is_announced
    with pytest.raises(InputError, match="Cannot raise steps from 8 to 16") as error:
        run_quietly(study | {"steps": 16, "keep_checkpoints": True}, tmp_path)
    assert reason in str(error.value)


def test_a_run_without_a_checkpoint_starts_again(traced_study, trace, tmp_path, capsys):
    run_quietly(traced_study, tmp_path)
    min(read_checkpoints(tmp_path)).unlink()
    run_study(traced_study | {"steps": 40, "seeds": 2}, tmp_path, workers=1)
    assert "1 continue from a checkpoint, and 1 start again" in capsys.readouterr().err
    assert trace.stat().st_size == 2 * 30 + 10 + 3 * 40


def test_a_mistyped_length_can_be_corrected(traced_study, trace, tmp_path):
    run_quietly(traced_study, tmp_path)
    with (
        mock.patch.object(Coordinator, "_drain_queue", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run_quietly(traced_study | {"steps": 400}, tmp_path)
    run_quietly(traced_study | {"steps": 40}, tmp_path)
    assert trace.stat().st_size == 2 * 40


def test_tensorboard_is_required_before_any_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"tensorboard = true .*boundedpolicies\[tensorboard\]"):
        run_quietly(TINY | {"tensorboard": True}, tmp_path / "study")
    assert not (tmp_path / "study").exists()
