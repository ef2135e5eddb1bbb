"""The call of `pick` that `diagnose` prints runs, and rebuilds the model's own settings."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from boundedpolicies.diagnose.next_call import format_pick_call
from boundedpolicies.engines.algorithms import ALGORITHMS, get_algorithm_classes
from boundedpolicies.environments import Task
from boundedpolicies.pick import pick
from boundedpolicies.sb3 import BoundedActorCriticPolicy
from boundedpolicies.sb3.agent import Agent
from boundedpolicies.sb3.loading import load_model
from tests.envs import TargetEnv


@pytest.fixture(autouse=True)
def _skip_probe(monkeypatch):
    monkeypatch.setattr("boundedpolicies.pick._MAX_PROBE_SECONDS", 0)


def rebuild_model(model, task=None):
    """Run the printed call without a budget, and then the code that it answers with."""
    call = format_pick_call(model, Agent.from_model(model), task)
    choice = eval(call.replace('"10m"', "None"), {"pick": pick, "env": TargetEnv, "model": model})
    scope = {"make_env": TargetEnv}
    exec(choice.code, scope)
    return call, scope["model"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_default_settings_give_a_call_without_hyperparameters(algorithm, tmp_path):
    algorithm_class = get_algorithm_classes(algorithm)[0]
    model = algorithm_class(next(iter(algorithm_class.policy_aliases)), TargetEnv())
    model.num_timesteps = 500
    model.save(tmp_path / "model.zip")
    call, rebuilt = rebuild_model(load_model(tmp_path / "model.zip"))
    assert call == f'pick(env, "10m", algorithm="{algorithm}", steps=500)'
    assert (type(rebuilt), rebuilt.policy_kwargs) == (type(model), model.policy_kwargs)


def test_an_off_policy_model_keeps_its_settings_through_its_file(tmp_path):
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.5))
    settings = {"buffer_size": 500, "n_steps": 3, "gamma": 0.9, "target_entropy": -3.0}
    SAC("MlpPolicy", make_vec_env(TargetEnv, 2), action_noise=noise, **settings).learn(4).save(
        tmp_path / "sac.zip"
    )
    call, rebuilt = rebuild_model(load_model(tmp_path / "sac.zip"))
    assert "#" not in call
    assert {name: getattr(rebuilt, name) for name in settings} == settings
    assert (rebuilt.n_envs, rebuilt.action_noise._sigma) == (2, 0.5)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rms_prop": False},
        {"rms_prop_eps": 1e-3},
        {"policy_kwargs": {"optimizer_class": torch.optim.SGD}},
    ],
)
def test_a2c_keeps_its_optimizer(settings):
    model = A2C("MlpPolicy", TargetEnv(), **settings)
    optimizer = rebuild_model(model)[1].policy.optimizer
    assert type(optimizer) is type(model.policy.optimizer)
    assert optimizer.defaults == model.policy.optimizer.defaults


def test_a_schedule_with_equal_ends_and_a_bounded_policy_are_kept():
    policy_kwargs = {"distribution": "beta", "spread": 0.2, "activation_fn": torch.nn.LeakyReLU}
    model = PPO(
        BoundedActorCriticPolicy,
        TargetEnv(),
        clip_range=lambda remaining: 0.1 + remaining * (1 - remaining),
        policy_kwargs=policy_kwargs,
    )
    _, rebuilt = rebuild_model(model)
    assert (rebuilt.clip_range(0.5), rebuilt.policy_kwargs) == (0.35, policy_kwargs)


def test_the_task_keeps_its_arguments_and_wrappers():
    task = Task.from_env("Pendulum-v1", {"g": 2.0}, [gym.wrappers.TimeAwareObservation])
    _, rebuilt = rebuild_model(PPO("MlpPolicy", task.make()), task)
    assert (rebuilt.observation_space.shape, rebuilt.env.envs[0].unwrapped.g) == ((4,), 2.0)


class CustomBuffer(ReplayBuffer):
    pass


def test_frame_stacking_outside_normalization_is_kept():
    model = PPO("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env(TargetEnv)), 3))
    call, rebuilt = rebuild_model(model)
    assert call.endswith("frame_stack=3)")
    assert (rebuilt.observation_space.shape, type(rebuilt.env.venv)) == ((3,), VecNormalize)


def test_settings_that_pick_cannot_take_are_named():
    env = VecNormalize(VecFrameStack(make_vec_env(TargetEnv), 2), clip_obs=5.0)
    model = SAC("MlpPolicy", env, buffer_size=9, replay_buffer_class=CustomBuffer)
    call, rebuilt = rebuild_model(model)
    assert call.endswith("# This call cannot keep: VecNormalize's clip_obs=5.0, VecFrameStack.")
    assert type(rebuilt.replay_buffer) is CustomBuffer
    model = TD3("MlpPolicy", TargetEnv(), buffer_size=9)
    assert format_pick_call(model, Agent.from_model(model)) is None
