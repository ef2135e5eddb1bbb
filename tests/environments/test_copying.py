"""An environment instance is refused exactly when its copies would differ from it."""

import threading

import gymnasium as gym
import pytest

from boundedpolicies.environments import Task
from boundedpolicies.errors import DeadlineError, InputError
from tests.envs import TargetEnv


def edit_object_mass(env):
    env.model.body("object").mass[:] *= 100  # No short rollout touches the object.


def edit_height_limit(env):
    env._healthy_z_range = (0.9, 2.0)


def replace_method(env):
    env.control_cost = lambda action: 0.0


@pytest.mark.parametrize(
    ("env_id", "edit_env", "attribute"),
    [
        ("Pusher-v5", edit_object_mass, "model"),
        ("Hopper-v5", edit_height_limit, "_healthy_z_range"),
        ("Hopper-v5", replace_method, "control_cost"),
    ],
)
def test_an_edit_that_a_copy_loses_is_refused_by_name(env_id, edit_env, attribute):
    env = gym.make(env_id)
    edit_env(env.unwrapped)
    with pytest.raises(InputError, match=f"a copy differs in env.unwrapped.{attribute}"):
        Task.from_env(env)
    assert Task.from_env(env, copy_instance=False).make().unwrapped is env.unwrapped


@pytest.mark.parametrize("env_id", ["Hopper-v5", "Reacher-v5", "Pendulum-v1"])
def test_an_unedited_instance_is_accepted_before_and_after_use(env_id):
    env = gym.wrappers.NormalizeObservation(gym.make(env_id))
    assert Task.from_env(env).spaces[1] == env.action_space
    env.reset(seed=5)
    env.step(env.action_space.sample())
    assert Task.from_env(env).make().unwrapped is not env.unwrapped


def test_an_instance_of_plain_data_is_not_stepped():
    env = TargetEnv()
    Task.from_env(env, deadline=0)
    assert env.actions == []


def test_a_closure_over_the_original_instance_is_refused():
    inner_env = TargetEnv()
    inner_env.reset(seed=0)
    env = gym.wrappers.TransformReward(inner_env, lambda reward: reward + inner_env.steps)
    with pytest.raises(InputError, match="its observations or rewards"):
        Task.from_env(env)


def test_an_instance_that_cannot_be_pickled_is_refused():
    env = TargetEnv()
    env.lock = threading.Lock()
    with pytest.raises(InputError, match="copying it fails"):
        Task.from_env(env)


def test_the_copy_check_raises_after_its_deadline():
    with pytest.raises(DeadlineError):
        Task.from_env(gym.make("Hopper-v5"), deadline=0)


@pytest.mark.filterwarnings("ignore:.*DISPLAY", "ignore::DeprecationWarning")
def test_an_edit_that_a_copy_keeps_is_accepted():
    pytest.importorskip("dm_control")
    env = Task.from_env("dm_control/cartpole-swingup-v0").make()
    env.reset(seed=0)
    env.unwrapped.physics.model.opt.gravity[2] = -1.6
    assert Task.from_env(env).make().unwrapped.physics.model.opt.gravity[2] == -1.6
