import math
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boundedpolicies.environments import Task
from boundedpolicies.evaluation import SerialEnvBatch
from boundedpolicies.pick.audit import describe_dimensions
from boundedpolicies.pick.probe import probe_dimensions
from boundedpolicies.pick.space import create_default_heads
from tests.envs import TargetEnv, WideRangeEnv


class ClampedMotorEnv(gym.Env):
    """Clamps actions to [low, high], penalises their magnitude, and is optimal near the middle."""

    observation_space = gym.spaces.Box(-np.inf, np.inf)
    action_space = gym.spaces.Box(-100, 100)

    def __init__(self, low, high, noise=0):
        self.low = low
        self.high = high
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.low + (self.high - self.low) * self.np_random.uniform(0.3, 0.7)
        return np.float32([0]), {}

    def step(self, action):
        angle = action.clip(self.low, self.high) + self.noise * np.random.default_rng().random()
        return angle, -abs(angle.item() - self.goal) - 1e-3 * abs(action.item()), False, True, {}


def probe_env(env, **kwargs):
    return probe_dimensions(Task.from_env(env, kwargs), math.inf)


@settings(max_examples=15)
@given(st.floats(-60, 30), st.floats(1, 30))
def test_the_probe_finds_the_limits_that_a_task_clamps_to(low, width):
    (dimension,) = probe_env(ClampedMotorEnv, low=low, high=low + width)
    assert dimension.effective_bounds == pytest.approx((low, low + width), abs=0.07 * width)
    assert all(0.29 < (value - low) / width < 0.71 for value in dimension.best_constant_actions)
    assert not dimension.is_optimum_on_bound


def test_a_box_without_flat_regions_keeps_its_bounds():
    for env in ("Pendulum-v1", TargetEnv):
        (dimension,) = probe_env(env)
        assert dimension.effective_bounds == dimension.bounds
    assert describe_dimensions(probe_env(TargetEnv)) == []


def test_a_nondeterministic_task_is_not_probed():
    (dimension,) = probe_env(ClampedMotorEnv, low=-2, high=2, noise=1)
    assert (dimension.effective_bounds, dimension.best_constant_actions) == ((-100, 100), ())
    assert "nothing was probed" in describe_dimensions([dimension])[0]


def test_the_probe_stops_at_its_deadline():
    dimensions = probe_dimensions(Task.from_env(WideRangeEnv), deadline=0)
    assert dimensions[1].best_constant_actions == ()
    assert "[0, 1], the probe did not finish" in describe_dimensions(dimensions)[0]


def test_a_dimension_with_its_optimum_on_a_bound_gets_a_family_that_reaches_it():
    class ThrottleEnv(TargetEnv):
        def compute_error(self, action, cue):
            return (action[0] - cue / 2) ** 2 - action[2]

    dimensions = probe_env(ThrottleEnv, low=[-1, 3, 0], high=[1, 3, 0.4])
    assert [dimension.is_optimum_on_bound for dimension in dimensions] == [False, False, True]
    families = [head.distribution for head in create_default_heads("sac", dimensions)]
    assert ("tanh", "tanh", "clipped") in families
    on_bound, off_centre = describe_dimensions(dimensions)
    assert "[2], the best constant action over the first 20 steps" in on_bound
    assert "was 0.4, which is a bound." in on_bound
    assert "[2], the box is centred on 0.2" in off_centre


class ThrusterEnv(TargetEnv):
    """The engine is off at or below 0, and at half thrust or more above it. Off is best."""

    def step(self, action):
        thrust = 0.5 + action.item() / 2 if action.item() > 0 else 0.0
        return np.float32([thrust]), -thrust, False, False, {}


def test_a_flat_region_is_reported_as_a_measurement_and_not_as_unused_range():
    (dimension,) = probe_env(ThrusterEnv)
    assert dimension.flat_regions == [(-1, 0)]
    flat_note, optimum_note = describe_dimensions([dimension])
    assert "actions tried in [-1, 0] gave the same observations" in flat_note
    assert "first 3 steps of 3 episodes" in flat_note
    assert "dead zone" in flat_note
    assert "was 0, which is next to a flat region." in optimum_note


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Reacher-v5"])
def test_a_vectorized_task_has_the_dimensions_of_a_serial_one(env_id):
    """In this box, Pendulum has flat regions, and Reacher's control cost overflows float32."""

    def make_env():
        env = gym.make(env_id, max_episode_steps=4)
        high = 5 if env_id == "Pendulum-v1" else 3e19
        env.unwrapped.action_space = gym.spaces.Box(-high, high, env.action_space.shape)
        return env

    expected = probe_env(lambda: gym.Wrapper(make_env()))
    with mock.patch.object(SerialEnvBatch, "step", None):
        assert probe_env(make_env) == expected
