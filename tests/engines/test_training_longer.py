"""A run that continues a shorter run's checkpoint, against one that trains from the start."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from boundedpolicies.engines import Run, Setup
from boundedpolicies.engines.extension import get_unextensible_reason
from boundedpolicies.environments import Task
from boundedpolicies.environments.batch import TrainingBatch
from boundedpolicies.environments.episodes import SeededEpisodes
from boundedpolicies.execution.extension import link_shorter_checkpoint
from boundedpolicies.execution.keys import replace_steps
from boundedpolicies.execution.messages import Options
from boundedpolicies.heads import Head
from boundedpolicies.sb3.agent import Agent
from tests.engines.runs import TERMINATING_TASK, make_supervisor
from tests.models import train_runs
from tests.zoo.envs import GoalEnv

TASK = dataclasses.replace(TERMINATING_TASK, normalize_observations=True, normalize_rewards=True)
OFF_POLICY = {"net_arch": [8], "batch_size": 8, "learning_starts": 20, "train_freq": 4}
ON_POLICY = {"net_arch": [8], "batch_size": 10, "n_steps": 10, "n_envs": 2, "n_epochs": 1}
NOISE = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.3))


def train_with_kept_checkpoints(runs, engine, directory):
    return list(train_runs(runs, engine, make_supervisor(directory, keep_checkpoints=True)))


def spy_on_step(cls):
    return mock.patch.object(cls, "step", autospec=True, side_effect=cls.step)


def continue_runs(runs, earlier_steps, engine, directory):
    """Return the outcomes, and the step that the runs started from."""
    ledger = mock.Mock(get_lengths=lambda env: {earlier_steps})
    options = Options(directory, engine=engine)
    (start_step,) = {link_shorter_checkpoint(run, ledger, options) for run in runs}
    with spy_on_step(SeededEpisodes) as env_step, spy_on_step(TrainingBatch) as batch_step:
        outcomes = train_with_kept_checkpoints(runs, engine, directory)
    env_count = len(runs) * runs[0].setup.settings["n_envs"]
    step_count = env_step.call_count + env_count * batch_step.call_count
    assert step_count == len(runs) * (outcomes[0].measures["steps"] - start_step)
    return outcomes, start_step


def assert_equal_to_fresh_runs(outcomes, runs, engine):
    for outcome, expected in zip(outcomes, train_runs(runs, engine), strict=True):
        expected.measures["seconds"] = outcome.measures["seconds"]
        assert outcome == expected


@pytest.mark.parametrize(
    ("engines", "algorithm", "changes", "evaluations", "lengths", "expected_start"),
    [
        ("lockstep sb3", "sac", {}, 1, (42, 61), 40),
        ("lockstep sb3", "sac", {"buffer_size": 30}, 4, (40, 80), 40),  # It has wrapped around.
        ("lockstep sb3", "sac", {"buffer_size": 60, "n_envs": 2}, 3, (42, 84), 40),  # It will.
        ("lockstep sb3", "ppo", {}, 4, (60, 120), 60),
        ("lockstep sb3", "ppo", {}, 1, (60, 66), 40),  # The longer run's last rollout is longer.
        ("lockstep sb3", "ppo", {}, 5, (54, 108), 40),  # The shorter run's was shorter.
        ("lockstep", "ppo", {}, 2, (40, 90), 40),  # Its first evaluation is still to come.
        ("sb3", "sac", {"use_sde": True}, 1, (40, 60), 40),
        ("sb3", "sac", {"action_noise": NOISE, "n_steps": 3}, 1, (40, 60), 40),
        ("sb3", "sac", {"replay_buffer_class": HerReplayBuffer}, 1, (42, 50), 40),
        ("sb3", "ppo", {"use_sde": True}, 1, (40, 80), 40),
        ("sb3", "recurrent-ppo", {"lstm_hidden_size": 4}, 1, (46, 60), 20),
    ],
)
def test_a_continued_run_equals_a_fresh_run(
    engines, algorithm, changes, evaluations, lengths, expected_start, tmp_path
):
    hyperparameters = (OFF_POLICY if algorithm == "sac" else ON_POLICY) | changes
    task = Task("goal", GoalEnv) if "replay_buffer_class" in changes else TASK
    setup = Setup(task, lengths[1], algorithm, hyperparameters, 1, evaluations=evaluations)
    for engine in engines.split():
        heads = [Head("tanh"), Head("beta")] if engine == "lockstep" else [Head("tanh")]
        runs = [Run(setup, head, seed) for seed, head in enumerate(heads)]
        shorter_runs = [replace_steps(run, lengths[0]) for run in runs]
        train_with_kept_checkpoints(shorter_runs, engine, tmp_path / engine)
        outcomes, start_step = continue_runs(runs, lengths[0], engine, tmp_path / engine)
        assert start_step == expected_start
        assert_equal_to_fresh_runs(outcomes, runs, engine)


@pytest.mark.parametrize("engine", ["lockstep", "sb3"])
@pytest.mark.parametrize(("was_kept", "expected_start"), [(True, 40), (False, 0)])
def test_only_a_checkpoint_with_its_replay_buffer_is_continued(
    engine, was_kept, expected_start, tmp_path
):
    """The shorter run is interrupted in its evaluation, and resumed with `keep_checkpoints`."""
    run = Run(Setup(TASK, 48, "sac", OFF_POLICY, 1), Head("tanh"), 0)
    shorter_run = replace_steps(run, 40)
    supervisor = make_supervisor(tmp_path, keep_checkpoints=was_kept)
    with (
        mock.patch.object(Agent, "get_distribution", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        list(train_runs([shorter_run], engine, supervisor))
    train_with_kept_checkpoints([shorter_run], engine, tmp_path)
    outcomes, start_step = continue_runs([run], 40, engine, tmp_path)
    assert start_step == expected_start
    assert_equal_to_fresh_runs(outcomes, [run], engine)


@pytest.mark.parametrize(
    ("hyperparameters", "evaluations", "expected_name"),
    [
        ({"learning_rate": "lin_1e-3"}, 1, "schedule of learning_rate"),
        ({"learning_rate": lambda progress: progress}, 1, "schedule of learning_rate"),
        ({"train_freq": (1, "episode")}, 1, "train_freq"),
        ({}, 4, "evaluations = 4"),
    ],
)
def test_a_setting_that_depends_on_steps_is_named(hyperparameters, evaluations, expected_name):
    setup = Setup(Task("t", "Pendulum-v1"), 150, "sac", hyperparameters, evaluations=evaluations)
    assert expected_name in get_unextensible_reason(Run(setup, Head("tanh"), 0), 100)
