"""Every algorithm, with every family and kind of space."""

import io

import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from boundedpolicies import TanhGaussian
from boundedpolicies.engines.algorithms import ALGORITHMS
from boundedpolicies.sb3 import SACv1
from boundedpolicies.sb3.agent import Agent
from tests.envs import DICT, IMAGE, TargetEnv
from tests.models import BUILT_IN, OFF_POLICY, compute_action_error, make_model

OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


def save_and_load(model, env=None):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return type(model).load(file, env)


def predict_actions(model, observations=OBSERVATIONS):
    torch.manual_seed(0)
    return [model.predict(observations, deterministic=flag)[0] for flag in (True, False)]


@pytest.mark.parametrize("distribution", BUILT_IN)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_training_converges_and_the_model_round_trips(algorithm, distribution):
    env = TargetEnv([0, -5], [10, -3])
    model = make_model(algorithm, env, distribution=distribution, spread=0.2)
    model.learn(300 if algorithm in OFF_POLICY else 1500)
    assert compute_action_error(model, env) < 0.02  # No constant action gets below 0.09.
    np.testing.assert_array_equal(predict_actions(save_and_load(model)), predict_actions(model))


def test_training_does_not_converge_without_the_path_gradient(monkeypatch):
    original_method = TanhGaussian.rsample_and_log_prob

    def sample_without_path_gradient(self, **options):
        action, log_prob = original_method(self, **options)
        return action.detach(), log_prob

    monkeypatch.setattr(TanhGaussian, "rsample_and_log_prob", sample_without_path_gradient)
    assert (
        compute_action_error(
            make_model("sac", distribution="tanh", spread=0.2).learn(300), TargetEnv()
        )
        > 0.09
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("distribution", ["kumaraswamy", "student", "clipped-naive", "tanh-naive"])
def test_plugins_and_treatments_train_every_layer(algorithm, distribution):
    model = make_model(algorithm, distribution=distribution)
    before = {name: value.clone() for name, value in model.policy.named_parameters()}
    after = dict(model.learn(64).policy.named_parameters())
    trained = [name for name in before if "target" not in name]
    assert all(after[name].isfinite().all() for name in trained)
    assert [name for name in trained if torch.equal(before[name], after[name])] == []


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "box",
    [
        ([[-2.2, 0, 1]] * 2, [[2.9, 0.1, 7]] * 2, np.float32),
        ([-0.1, 100.3], [0.7, 101.1], np.float64),
        ([0, 3, -5], [10, 3, -3], np.float32),
    ],
    ids=["matrix", "float64", "constant"],
)
def test_actions_stay_within_and_span_any_box(algorithm, box):
    env = TargetEnv(*box)
    model = make_model(algorithm, env, {"learning_rate": 1e-4}, distribution="clipped", spread=1.0)
    model.learn(64)
    space = env.action_space
    for actions in (np.array(env.actions[30:]), model.predict(np.zeros((300, 1)))[0]):
        assert ((space.low <= actions) & (actions <= space.high)).all()
        if len(actions) < 300:
            np.testing.assert_allclose(actions.min(0), space.low, atol=1e-5)
            np.testing.assert_allclose(actions.max(0), space.high, atol=1e-5)
    assert all(parameter.isfinite().all() for parameter in model.policy.parameters())


@pytest.mark.parametrize("algorithm", ["sac", "sac-v1", "ppo", "recurrent-ppo"])
@pytest.mark.parametrize("space", [IMAGE, DICT], ids=["image", "dict"])
def test_image_and_dict_observations_select_their_extractor(algorithm, space):
    env = TargetEnv(observations=space)
    model = make_model(algorithm, env, distribution="beta").learn(34)
    assert any(isinstance(module, torch.nn.Conv2d) for module in model.policy.modules())
    observation = env.reset(seed=0)[0]
    np.testing.assert_array_equal(
        *(predict_actions(m, observation) for m in (model, save_and_load(model)))
    )


@pytest.mark.parametrize("algorithm", ["sac", "sac-v1"])
def test_training_resumes_with_normalised_envs_and_a_callback(algorithm):
    def make_envs():
        return VecNormalize(make_vec_env(TargetEnv, n_envs=3), norm_reward=False)

    env = make_envs()
    model = save_and_load(
        make_model(algorithm, env, distribution="beta", spread=0.2).learn(60), env
    )
    callback = EvalCallback(make_envs(), eval_freq=100, n_eval_episodes=10, verbose=0)
    model.learn(900, callback, reset_num_timesteps=False)
    assert model.num_timesteps == 960
    assert callback.best_mean_reward > -0.1


@pytest.mark.parametrize("algorithm", ["sac", "crossq", "ppo", "trpo"])
@pytest.mark.parametrize("distribution", BUILT_IN)
def test_spread_is_std_over_range_in_every_algorithm(algorithm, distribution):
    env = TargetEnv([0, -5], [10, -3])
    model = make_model(algorithm, env, distribution=distribution, spread=0.02, learn_spread=False)
    location_layer = model.actor.mu if algorithm in OFF_POLICY else model.policy.action_net
    for parameter in location_layer.parameters():
        torch.nn.init.zeros_(parameter)
    actions, _ = model.predict(np.zeros((20_000, 1), np.float32))
    np.testing.assert_allclose(actions.std(0) / [10, 2], 0.02, rtol=0.05)
    # Off-policy, σ is on [−1, 1]. On-policy, it is in the task's units.
    expected_std = 0.02 * np.array([2, 2] if algorithm in OFF_POLICY else [10, 2])
    for name, value in model.learn(64).policy.state_dict().items():
        if name.endswith(("log_std", "log_std.bias")):
            np.testing.assert_allclose(value.exp(), expected_std, rtol=1e-6)
        assert not (name.endswith("log_std.weight") and value.any())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_policy_save_keeps_every_option(algorithm, tmp_path):
    options = {
        "spread": 0.1,
        "learn_spread": False,
        "deterministic": "mode",
        "action_resolution": 0.1,
    }
    policy = make_model(
        algorithm, distribution="beta", share_features_extractor=False, **options
    ).policy
    policy.save(tmp_path / "policy.pth")
    loaded = type(policy).load(tmp_path / "policy.pth")
    assert loaded.head == policy.head
    np.testing.assert_array_equal(predict_actions(loaded), predict_actions(policy))


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
@pytest.mark.parametrize(("choice", "statistic"), [(None, "mean"), ("median",) * 2, ("mode",) * 2])
def test_deterministic_action_is_selectable(algorithm, choice, statistic):
    model = make_model(algorithm, distribution="beta", deterministic=choice)
    distribution, _ = Agent(model.policy).get_distribution(OBSERVATIONS)
    np.testing.assert_allclose(
        predict_actions(model)[0], getattr(distribution, statistic), atol=1e-6
    )


def test_sac_v1_learns_the_soft_value_through_its_target_copy():
    # With a constant reward of 1, the uniform policy's soft value is (1 + α log 2) / (1 − γ).
    env = TargetEnv()
    env.compute_error = lambda action, cue: -1.0
    model = make_model(
        "sac-v1", env, {"gamma": 0.5, "ent_coef": 0.5, "tau": 0.1}, distribution="beta"
    )
    value = save_and_load(model.learn(500)).value_target(torch.tensor(OBSERVATIONS))
    assert value.mean().item() == pytest.approx((1 + 0.5 * np.log(2)) / 0.5, rel=0.03)
    with pytest.raises(ValueError, match="fixed temperature"):
        SACv1("MlpPolicy", env, ent_coef="auto")
