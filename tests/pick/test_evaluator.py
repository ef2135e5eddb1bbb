"""Real runs continue from their checkpoints, across stages, calls and a deadline."""

import contextlib
import dataclasses
import math
import time

import numpy as np
import pytest

from boundedpolicies.engines import ENGINES, Supervisor
from boundedpolicies.environments import Task
from boundedpolicies.execution.messages import Options
from boundedpolicies.execution.supervisor import DirectorySupervisor
from boundedpolicies.execution.workspace import create_log_console, open_coordinator
from boundedpolicies.heads import Head
from boundedpolicies.pick.candidate import Candidate
from boundedpolicies.pick.control import create_control_run
from boundedpolicies.pick.evaluator import TrainingEvaluator
from boundedpolicies.pick.proxy import Fidelity
from boundedpolicies.pick.speed import SpeedModel
from boundedpolicies.pick.stage import Stage
from tests.envs import TargetEnv

FIDELITY = Fidelity((64, 96, 128, 1000), (64, 128, 1000))
NARROW_CANDIDATE = Candidate(Head("beta"), ((-0.5,), (0.5,)))


class UnstableEnv(TargetEnv):
    """Raises an error at the action 0.5, which only a policy that clips there takes."""

    def step(self, action):
        if action.item() == 0.5:
            raise RuntimeError("the simulator is unstable")
        return super().step(action)


@pytest.fixture(autouse=True)
def _estimate_steps(monkeypatch):
    """Replace the timing with a count of the steps that remain."""

    def count_steps(_, batches):
        return sum(batch.steps - len(batch.runs) * first_step for batch, first_step in batches)

    monkeypatch.setattr(SpeedModel, "estimate_seconds", count_steps)


@contextlib.contextmanager
def open_evaluator(directory, env=TargetEnv):
    hyperparameters = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "net_arch": [4]}
    control = create_control_run(Task.from_env(env), "ppo", hyperparameters, 1000)
    with open_coordinator([control], Options(directory), 1, quiet=True) as coordinator:
        coordinator.ledger.check_settings({}, [])
        yield TrainingEvaluator(coordinator, control, 0, create_log_console(quiet=False))


def create_stage(steps, candidate=NARROW_CANDIDATE):
    return Stage((candidate,), range(1), FIDELITY, steps)


def test_a_later_call_continues_a_run_as_if_it_had_not_paused(tmp_path):
    with open_evaluator(tmp_path / "paused") as evaluator:
        evaluator.train(create_stage(64))
    with open_evaluator(tmp_path / "paused") as evaluator:
        assert [evaluator.estimate_seconds(create_stage(steps)) for steps in (64, 128)] == [0, 64]
        evaluator.train(create_stage(128))
        assert evaluator.estimate_seconds(create_stage(96)) == math.inf
        (scores,) = evaluator.get_scores(create_stage(128)).values()
    with open_evaluator(tmp_path / "uninterrupted") as evaluator:
        evaluator.train(create_stage(128))
        (expected_scores,) = evaluator.get_scores(create_stage(128)).values()
    np.testing.assert_allclose(scores.returns, expected_scores.returns, rtol=1e-5)
    assert scores.bound_masses.shape == (2, 1)


def test_a_candidate_that_fails_is_reported_and_has_no_scores(tmp_path, capfd):
    stage = create_stage(64, Candidate(Head("clipped"), NARROW_CANDIDATE.action_range))
    with open_evaluator(tmp_path, UnstableEnv) as evaluator:
        evaluator.train(stage)
        assert evaluator.get_scores(stage) == {}
    assert "Do not use clipped within [-0.5, 0.5], which fails" in capfd.readouterr().err


@pytest.mark.parametrize("family", ["clipped", "discretized", "mixture"])
def test_evaluating_one_action_gives_the_same_return_and_bound_mass(family):
    hyperparameters = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "net_arch": [4]}
    task = Task.from_env(TargetEnv, {"length": 100})
    run = Candidate(Head(family)).create_run(
        create_control_run(task, "ppo", hyperparameters, 32), 0
    )
    full_setup = dataclasses.replace(run.setup, evaluates_all_actions=True)
    (outcome,) = ENGINES["lockstep"].train([run], Supervisor())
    (expected,) = ENGINES["lockstep"].train(
        [dataclasses.replace(run, setup=full_setup)], Supervisor()
    )
    assert outcome.measures["return"] == expected.measures["return"]
    assert expected.measures.keys() - outcome.measures.keys() == {
        "mean_action_return",
        "stochastic_return",
    }
    assert outcome.histogram[0] == pytest.approx(expected.histogram[0], abs=0.06)


def test_one_checkpoint_is_due_at_the_checkpoint_time(tmp_path, monkeypatch):
    now = time.monotonic()
    supervisor = DirectorySupervisor(Options(tmp_path, checkpoint_time=now + 50))
    assert not supervisor.is_checkpoint_due()
    monkeypatch.setattr(time, "monotonic", lambda: now + 51)
    assert supervisor.is_checkpoint_due()
    run = create_control_run(Task.from_env(TargetEnv), "ppo", {}, 1000)
    supervisor.save_checkpoint(run, "lockstep", 1, {})
    assert not supervisor.is_checkpoint_due()
