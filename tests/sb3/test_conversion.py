"""`convert` preserves a model's actions and its training state."""

import copy
import io

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from boundedpolicies.engines.algorithms import ALGORITHMS, get_algorithm_classes
from boundedpolicies.sb3 import conversion, convert
from boundedpolicies.sb3.agent import Agent
from tests.envs import TargetEnv
from tests.models import BUILT_IN, OFF_POLICY, SETTINGS, compute_action_error, make_model

ACTION_BOUNDS = ([0, -5, -0.3], [10, 5, 0.1])
OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


@pytest.fixture(autouse=True)
def _reduce_fit_states(monkeypatch):
    monkeypatch.setattr(conversion, "_FIT_STATE_COUNT", 512)


def make_stock_model(algorithm, env, **settings):
    policy = "MlpLstmPolicy" if algorithm == "recurrent-ppo" else "MlpPolicy"
    settings = SETTINGS[algorithm] | {"gamma": 0.0, "seed": 0} | settings
    algorithm_class, _ = get_algorithm_classes(algorithm)
    return algorithm_class(policy, env, policy_kwargs={"net_arch": [16]}, **settings)


@pytest.mark.parametrize("use_sde", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_conversion_is_exact_where_the_distributions_agree(algorithm, use_sde, capsys):
    model = make_stock_model(
        algorithm, TargetEnv(*ACTION_BOUNDS), use_sde=use_sde, learning_rate=1e-3
    ).learn(40)
    if use_sde and algorithm not in OFF_POLICY:
        model.policy.log_std.data -= 2  # Keep log σ within the family's log_scale_range.
    converted = convert(model, distribution="tanh" if algorithm in OFF_POLICY else "clipped")
    assert "exactly" in capsys.readouterr().out
    expected, _ = Agent(model.policy.eval()).get_distribution(OBSERVATIONS)
    actual, _ = Agent(converted.policy.eval()).get_distribution(OBSERVATIONS)
    torch.testing.assert_close(actual.parameters, expected.parameters, atol=1e-5, rtol=1e-5)
    weights = copy.deepcopy(model.get_parameters()["policy"])
    assert converted.learn(40, reset_num_timesteps=False).num_timesteps >= model.num_timesteps + 40
    torch.testing.assert_close(model.get_parameters()["policy"], weights, atol=0, rtol=0)


def test_sac_keeps_its_critics_temperature_replay_and_normalisation():
    env = VecNormalize(make_vec_env(lambda: TargetEnv(*ACTION_BOUNDS)))
    model = make_stock_model("sac", env, ent_coef="auto").learn(200)
    converted = convert(model, "beta")
    expected = model.get_parameters()
    actual = converted.get_parameters()
    for name in ("critic.optimizer", "ent_coef_optimizer"):
        torch.testing.assert_close(actual[name]["state"], expected[name]["state"])
    torch.testing.assert_close(
        converted.critic_target.state_dict(), model.critic_target.state_dict()
    )
    torch.testing.assert_close(
        actual["actor.optimizer"]["state"][0], expected["actor.optimizer"]["state"][0]
    )
    assert converted.log_ent_coef == model.log_ent_coef != 0
    assert converted.get_vec_normalize_env() is env
    np.testing.assert_array_equal(converted.replay_buffer.actions, model.replay_buffer.actions)
    file = io.BytesIO()
    converted.learn(10, reset_num_timesteps=False).save(file)
    assert (model.replay_buffer.pos, converted.replay_buffer.pos) == (200, 210)
    assert SAC.load(file).conversion == converted.conversion


@pytest.fixture(scope="module", params=["sac", "ppo"])
def trained_model(request):
    step_count = 400 if request.param == "sac" else 2000
    return make_stock_model(request.param, TargetEnv([-1, -3], [1, 3])).learn(step_count)


@pytest.mark.parametrize(
    "distribution", [*BUILT_IN, "beta-wide", "student", ["beta", "clipped"]], ids=str
)
def test_a_fit_matches_actions_and_reports_its_error(trained_model, distribution):
    converted = convert(trained_model, distribution)
    expected, _ = trained_model.predict(OBSERVATIONS, deterministic=True)
    actual, _ = converted.predict(OBSERVATIONS, deterministic=True)
    action_error = (np.abs(actual - expected) / [2, 6]).mean(0).max()
    assert action_error < 0.01
    assert converted.conversion["action_gap"] == pytest.approx(action_error, abs=0.003)
    spreads = (
        Agent(model.policy).get_distribution(OBSERVATIONS)[0].stddev.mean(0)
        for model in (trained_model, converted)
    )
    torch.testing.assert_close(*spreads, rtol=0.15, atol=0, check_dtype=False)
    converted.learn(64, reset_num_timesteps=False)
    assert compute_action_error(converted, TargetEnv([-1, -3], [1, 3])) < 0.05


@pytest.mark.parametrize("algorithm", ["sac", "recurrent-ppo"])
def test_a_bounded_model_converts_with_gsde_and_frozen_statistics(algorithm):
    env = VecNormalize(make_vec_env(lambda: TargetEnv([0, 1, -5], [10, 1, 5]), 4))
    model = make_model(
        algorithm, env, {"use_sde": True}, distribution="tanh", log_std_init=-2
    ).learn(64)
    count = env.obs_rms.count
    assert convert(model, "truncated", bounded_location=True).policy.head.bounded_location
    assert convert(model, "clipped").conversion["action_gap"] < 0.01
    assert (env.obs_rms.count, env.training) == (count, True)


def test_unsupported_models_raise_an_error_with_the_cause():
    with pytest.raises(ValueError, match="TD3Policy"):
        convert(TD3("MlpPolicy", TargetEnv()), "tanh")
    file = io.BytesIO()
    make_stock_model("ppo", TargetEnv()).save(file)
    with pytest.raises(ValueError, match="needs states to fit on"):
        convert(PPO.load(file), "beta")


def test_an_explicit_spread_replaces_the_learned_one(trained_model):
    converted = convert(trained_model, "clipped", spread=0.01, learn_spread=False)
    assert Agent(converted.policy).get_distribution(OBSERVATIONS)[0].scale.numpy() == pytest.approx(
        0.02
    )
    assert converted.conversion["action_gap"] < 0.01 < converted.conversion["spread_gap"]
