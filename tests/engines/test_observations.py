"""Normalised observations: integer spaces, and the terminal observations of SAC."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from boundedpolicies.engines import Run, Setup
from boundedpolicies.engines.algorithms import ALGORITHMS
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.environments import Task
from boundedpolicies.environments.float_observations import FloatObservations
from boundedpolicies.errors import InputError
from boundedpolicies.execution.supervisor import get_model_path
from boundedpolicies.heads import Head
from tests.engines.reference import (
    assert_lockstep_matches_sb3,
    assert_models_match,
    train_and_load_models,
)
from tests.engines.runs import make_setup
from tests.envs import DICT, IMAGE, TargetEnv
from tests.models import SETTINGS


class IntegerTarget(gym.Env):
    """Observes whole numbers from 0 to `high`, in any dtype. Episodes are truncated at 5 steps."""

    action_space = spaces.Box(-1, 1)

    def __init__(self, dtype, high=100, use_dict=False):
        self.box = spaces.Box(0, high, (2,), dtype)
        self.high = high
        self.use_dict = use_dict
        self.observation_space = spaces.Dict({"target": self.box}) if use_dict else self.box

    def _sample_observation(self):
        self.target = self.np_random.integers(0, self.high + 1, 2)
        observation = self.target.astype(self.box.dtype)
        return {"target": observation} if self.use_dict else observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation(), {}

    def step(self, action):
        self.step_count += 1
        reward = -((action.item() - self.target[0] / self.high) ** 2)
        return self._sample_observation(), reward, False, self.step_count == 5, {}


def make_normalized_task(dtype, **kwargs):
    return Task("target", IntegerTarget, {"dtype": dtype, **kwargs}, normalize_observations=True)


def train_reference_model(run, steps):
    """Train in SB3 with no cast, which is right for a task whose space is float32 or float64."""
    return build_model(run, make_envs(run), cast_observations=False).learn(steps)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_sb3_engine_trains_on_integer_observations_as_on_floats(algorithm, tmp_path):
    hyperparameters = SETTINGS[algorithm] | {"net_arch": [8]}
    if "n_steps" in hyperparameters:
        hyperparameters["n_steps"] = 32
    if "batch_size" in hyperparameters:
        hyperparameters["batch_size"] = 32
    integer_run, float_run = (
        Run(Setup(make_normalized_task(dtype), 32, algorithm, hyperparameters, 1), Head("tanh"), 0)
        for dtype in (np.uint8, np.float32)
    )
    (actual,) = train_and_load_models([integer_run], tmp_path, "sb3")
    expected = train_reference_model(float_run, 32)
    assert expected._n_updates > 0
    torch.testing.assert_close(actual.policy.state_dict(), expected.policy.state_dict())


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
@pytest.mark.parametrize(
    ("dtype", "kwargs"),
    [(np.uint8, {}), (np.int64, {"use_dict": True}), (np.float16, {}), (np.bool_, {"high": 1})],
)
def test_both_engines_match_sb3_on_float_observations(algorithm, dtype, kwargs, tmp_path):
    run, float_run = (
        Run(make_setup(make_normalized_task(x, **kwargs), algorithm=algorithm), Head("tanh"), 0)
        for x in (dtype, np.float64)
    )
    expected = train_reference_model(float_run, 60)
    for engine in ("lockstep", "sb3"):
        output_directory = tmp_path / engine
        (actual,) = train_and_load_models([run], output_directory, engine)
        assert_models_match(actual, expected)

        # The saved files load with the unmodified environment, and act as the reference does.
        path = output_directory / get_model_path(run)
        vec_env = make_vec_env(run.setup.task.make, seed=0)
        vec_env = VecNormalize.load(path.with_suffix(".vecnormalize.pkl"), vec_env)
        vec_env.training = False
        model = type(actual).load(path, env=vec_env)
        actions, _ = model.predict(vec_env.reset(), deterministic=True)
        float_observations = make_vec_env(float_run.setup.task.make, seed=0).reset()
        normalized = expected.get_vec_normalize_env().normalize_obs(float_observations)
        expected_actions, _ = expected.predict(normalized, deterministic=True)
        np.testing.assert_allclose(actions, expected_actions, atol=1e-4)


class DivideObservation(gym.ObservationWrapper):
    """Scales observations to floats, without updating the observation space."""

    def observation(self, observation):
        return observation.astype(np.float32) / 128


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
@pytest.mark.parametrize("wrapper", [DivideObservation, gym.wrappers.NormalizeObservation])
def test_observations_from_a_normalizing_wrapper_are_not_truncated(algorithm, wrapper, tmp_path):
    tasks = [
        Task("target", IntegerTarget, {"dtype": dtype}, ((wrapper, {}),))
        for dtype in (np.uint8, np.float32)
    ]
    run, float_run = (Run(make_setup(x, algorithm=algorithm), Head("tanh"), 0) for x in tasks)
    expected = train_reference_model(float_run, 60)
    for engine in ("lockstep", "sb3"):
        (actual,) = train_and_load_models([run], tmp_path / engine, engine)
        assert_models_match(actual, expected)


def test_an_integer_space_is_kept_if_nothing_normalizes_it():
    run = Run(make_setup(Task("target", IntegerTarget, {"dtype": np.uint8})), Head("tanh"), 0)
    assert build_model(run, make_envs(run)).observation_space.dtype == np.uint8


def test_images_and_discrete_observations_are_not_cast():
    env = FloatObservations(TargetEnv(observations=DICT))
    assert env.observation_space == DICT
    assert env.reset()[0]["picture"].dtype == np.uint8


def test_fractional_values_in_an_image_space_are_rejected():
    task = Task("image", TargetEnv, {"observations": IMAGE}, ((DivideObservation, {}),))
    run = Run(make_setup(task), Head("tanh"), 0)
    with pytest.raises(InputError, match="returns fractional float32 values"):
        build_model(run, make_envs(run))


class TerminalOutlier(IntegerTarget):
    """Each episode ends on an outlier, and later observations have a wider distribution."""

    total_step_count = 0

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.total_step_count += 1
        if truncated or self.total_step_count > 30:
            values = observation["target"] if self.use_dict else observation
            values *= 100
        return observation, reward, terminated, truncated, info


@pytest.mark.parametrize(("use_dict", "n_envs"), [(False, 1), (True, 1), (False, 2)])
def test_lockstep_sac_clips_terminal_observations_as_sb3_does(use_dict, n_envs, tmp_path):
    kwargs = {"dtype": np.float64, "use_dict": use_dict}
    task = Task("outlier", TerminalOutlier, kwargs, normalize_observations=True)
    setup = make_setup(task, steps=50 * n_envs, n_envs=n_envs, learning_starts=35 * n_envs)
    runs = [Run(setup, Head("tanh"), seed) for seed in range(2)]
    expected = assert_lockstep_matches_sb3(runs, tmp_path)
    stored = expected.replay_buffer.next_observations
    first_terminal_observations = (stored["target"] if use_dict else stored)[4]
    assert np.any(np.abs(first_terminal_observations / 100 % 1 - 0.5) < 0.49)  # SB3 clipped them.
