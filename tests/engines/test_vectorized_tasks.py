"""Lockstep training on tasks whose environments are stepped as arrays."""

import dataclasses
from unittest import mock

import gymnasium as gym
import pytest

from boundedpolicies.engines import Run
from boundedpolicies.engines.run import Failure
from boundedpolicies.environments import Task
from boundedpolicies.environments.batch import opening
from boundedpolicies.environments.batch.vectorized import VectorizedEnvBatch
from boundedpolicies.evaluation import SerialEnvBatch
from boundedpolicies.heads import Head
from tests.engines.reference import assert_lockstep_matches_sb3
from tests.engines.runs import make_setup, make_supervisor
from tests.models import train_runs

PENDULUM = Task("pendulum", "Pendulum-v1", {"max_episode_steps": 13})
HOPPER = Task("hopper", "Hopper-v5", {"max_episode_steps": 17})
ANT = Task("ant", "Ant-v5", {"max_episode_steps": 7}, normalize_observations=True)


def create_runs(task, algorithm="ppo", **hyperparameters):
    setup = make_setup(task, algorithm=algorithm, **hyperparameters)
    setup = dataclasses.replace(setup, eval_episodes=3)
    return [Run(setup, Head("tanh"), seed) for seed in range(3)]


def train_without_timings(runs, *supervisor):
    results = list(train_runs(runs, "lockstep", *supervisor))
    for result in results:
        if not isinstance(result, Failure):
            del result.measures["seconds"]
    return results


def train_vectorized(runs, *supervisor):
    with mock.patch.object(SerialEnvBatch, "step", None):
        return train_without_timings(runs, *supervisor)


def train_serially(runs, *supervisor):
    with (
        mock.patch.object(opening, "MIN_VECTORIZED_ENV_COUNT", 99),
        mock.patch.object(VectorizedEnvBatch, "step", None),
    ):
        return train_without_timings(runs, *supervisor)


@pytest.mark.parametrize(("task", "algorithm"), [(PENDULUM, "sac"), (HOPPER, "ppo")])
def test_a_vectorized_stack_matches_sb3(task, algorithm, tmp_path):
    with mock.patch.object(SerialEnvBatch, "step", None):
        assert_lockstep_matches_sb3(create_runs(task, algorithm), tmp_path)


@pytest.mark.parametrize(
    ("task", "train_first", "train_last"),
    [
        (ANT, train_vectorized, train_vectorized),
        (HOPPER, train_serially, train_vectorized),  # As when a stack is regrouped.
        (PENDULUM, train_vectorized, train_serially),
    ],
)
def test_outcomes_are_independent_of_the_batch_and_of_resuming(
    task, train_first, train_last, tmp_path
):
    runs = create_runs(task, n_envs=2, n_steps=10)
    train_first([dataclasses.replace(run, pause_at=40) for run in runs], make_supervisor(tmp_path))
    assert train_last(runs, make_supervisor(tmp_path)) == train_serially(runs)


def make_wide_cheetah():
    env = gym.make("HalfCheetah-v5", max_episode_steps=5)
    env.unwrapped.action_space = gym.spaces.Box(-1e20, 1e20, (6,))
    return env


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
def test_a_non_finite_reward_fails_only_its_run():
    wide_task = Task("cheetah", make_wide_cheetah)
    runs = create_runs(wide_task.narrow_actions(((-1,) * 6, (1,) * 6)))
    # The control cost of these actions overflows float32.
    runs[1] = create_runs(wide_task.narrow_actions(((2e19,) * 6, (3e19,) * 6)))[1]
    first, failure, last = train_vectorized(runs)
    assert first.status == last.status == "ok"
    assert failure.error.startswith("cheetah gave the reward -inf")
    assert [first, failure, last] == train_serially(runs)
