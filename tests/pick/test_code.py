"""`Choice.code` builds exactly the setup that was raced."""

import math
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.environments import Task
from boundedpolicies.heads import Head
from boundedpolicies.pick import pick
from boundedpolicies.pick.candidate import Candidate
from boundedpolicies.pick.code import format_program
from boundedpolicies.pick.control import create_control_run
from tests.environments.vector_envs import ENV_COUNT, make_sync_env
from tests.envs import TargetEnv


def run_code(code, **variables):
    exec(code, variables)
    return variables["model"]


@pytest.fixture(autouse=True)
def _skip_probe(monkeypatch):
    monkeypatch.setattr("boundedpolicies.pick._MAX_PROBE_SECONDS", 0)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("sac", {"learning_rate": lambda remaining: 1e-3 * remaining, "train_freq": (2, "step")}),
        ("tqc", {"policy_kwargs": {"net_arch": {"pi": [8], "qf": [4]}, "n_quantiles": 3}}),
        ("ppo", {"n_envs": 2, "clip_range": lambda remaining: remaining**2, "log_std_init": -2}),
        ("a2c", {"policy_kwargs": {"activation_fn": torch.nn.ELU, "distribution": "beta"}}),
    ],
)
@pytest.mark.parametrize("is_changed", [False, True])
def test_the_code_builds_the_same_model_as_the_race(algorithm, settings, is_changed):
    wrappers = [
        gym.wrappers.TimeAwareObservation,
        ("gymnasium.wrappers:ClipReward", {"min_reward": -1}),
    ]
    task = Task.from_env("Pendulum-v1", None, wrappers)
    task = Task(**vars(task) | {"normalize_observations": True})
    run = create_control_run(task, algorithm, settings | {"gamma": 0.9}, 100)
    if is_changed:
        run = Candidate(Head(["truncated"], 0.2), ((-0.5,), (1.5,))).create_run(run, 0)
    expected = build_model(run, make_envs(run))
    torch.manual_seed(0)
    model = run_code(format_program(run, False), env=gym.make("Pendulum-v1"))

    assert (type(model), type(model.policy)) == (type(expected), type(expected.policy))
    torch.testing.assert_close(model.policy.state_dict(), expected.policy.state_dict())
    for name in ("action_space", "observation_space", "n_envs", "gamma", "train_freq"):
        assert vars(model).get(name) == vars(expected).get(name)
    assert str(model.policy) == str(expected.policy)
    assert getattr(model.policy, "head", None) == getattr(expected.policy, "head", None)
    for name in {"lr_schedule", "clip_range"} & vars(expected).keys():
        assert getattr(model, name)(0.3) == pytest.approx(getattr(expected, name)(0.3))
    assert (model.env.norm_obs, model.env.norm_reward) == (True, False)
    model.env.reset()
    assert model.env.step(np.ones((model.n_envs, 1)))[1].min() >= -1


def get_unwrapped_envs(model):
    envs = [env.unwrapped for env in model.env.unwrapped.envs]
    assert len(set(map(id, envs))) == model.n_envs
    return envs


@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_factory_is_called_so_that_its_edits_are_kept(n_envs):
    def make_env(gravity):
        env = gym.make("InvertedPendulum-v5")
        env.unwrapped.model.opt.gravity[2] = gravity
        env.unwrapped.lock = threading.Lock()
        return env

    options = {"hyperparameters": {"n_envs": n_envs}, "env_kwargs": {"gravity": -1.6}}
    model = run_code(pick(make_env, algorithm="ppo", **options).code, make_env=make_env)
    assert [env.model.opt.gravity[2] for env in get_unwrapped_envs(model)] == [-1.6] * n_envs


@pytest.mark.parametrize("n_envs", [1, 2])
def test_an_id_keeps_its_env_kwargs(n_envs):
    options = {"hyperparameters": {"n_envs": n_envs}, "env_kwargs": {"g": 2.0}}
    code = pick("Pendulum-v1", algorithm="ppo", **options).code
    model = run_code(code, env=gym.make("Pendulum-v1"))
    assert [env.g for env in get_unwrapped_envs(model)] == [2.0] * n_envs


def test_copies_of_an_instance_keep_its_edits():
    env = gym.make("Pendulum-v1")
    env.unwrapped.m = 3.0
    model = run_code(pick(env, algorithm="ppo", hyperparameters={"n_envs": 2}).code, env=env)
    assert [env.m for env in get_unwrapped_envs(model)] == [3.0, 3.0]


def test_infinity_a_step_schedule_and_action_noise_are_exact():
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 1 / 3), theta=0.4)
    hyperparameters = {
        "buffer_size": 10,
        "learning_rate": lambda remaining: 1e-3 if remaining > 0.52 else 1e-5,
        "action_noise": noise,
    }
    wrappers = [(gym.wrappers.ClipReward, {"min_reward": -1.0, "max_reward": math.inf})]
    code = pick(TargetEnv, hyperparameters=hyperparameters, wrappers=wrappers).code
    assert "pickle" not in code
    model = run_code(code, make_env=TargetEnv)
    assert [model.lr_schedule(remaining) for remaining in (0.52, 0.5201)] == [1e-5, 1e-3]
    assert (model.action_noise._theta, model.action_noise._sigma) == (0.4, 1 / 3)


class IntegerObservationEnv(TargetEnv):
    def __init__(self):
        super().__init__(observations=gym.spaces.Box(0, 9, (1,), np.int32))

    def _sample_observation(self):
        return np.int32([3])


def test_normalised_integer_observations_are_not_truncated():
    code = pick(IntegerObservationEnv, algorithm="ppo", normalize_observations=True).code
    assert (
        run_code(code, make_env=IntegerObservationEnv).rollout_buffer.observations.dtype.kind == "f"
    )


def test_a_vector_factory_is_printed_with_its_size_and_range():
    def make_env():
        return make_sync_env(env_fn=TargetEnv)

    model = run_code(pick(make_env, algorithm="ppo").code, make_env=make_env)
    assert model.n_envs == ENV_COUNT
    control = create_control_run(Task.from_env(make_env).inspect_vectorization(), "ppo", {}, 100)
    run = Candidate(Head("beta"), ((-0.5,), (0.25,))).create_run(control, 0)
    model = run_code(format_program(run, False), make_env=make_env)
    assert (model.n_envs, model.action_space.high.item()) == (ENV_COUNT, 0.25)
