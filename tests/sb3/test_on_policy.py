"""The PPO family of policies against stock SB3 and known values."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.distributions import kl_divergence
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from boundedpolicies import families
from boundedpolicies.heads import Head
from boundedpolicies.sb3 import BoundedActorCriticPolicy
from tests.envs import TargetEnv, WideRangeEnv
from tests.models import BUILT_IN, ON_POLICY, SETTINGS, make_model

STATE = torch.zeros(1, 1)


def create_policy(location, distribution, env=None, **options):
    policy = make_model("ppo", env, distribution=distribution, **options).policy
    torch.nn.init.constant_(policy.action_net.bias, location)
    return policy


def test_clipped_naive_is_stock_ppo_on_a_unit_box():
    settings = {"n_steps": 64, "batch_size": 32, "ent_coef": 0.01, "seed": 3}
    stock = PPO("MlpPolicy", TargetEnv([-1] * 3, [1] * 3), **settings).learn(192)
    options = {"distribution": "clipped-naive"}
    bounded = PPO(
        BoundedActorCriticPolicy, TargetEnv([-1] * 3, [1] * 3), policy_kwargs=options, **settings
    )
    weights = bounded.learn(192).policy.state_dict()
    for name, expected in stock.policy.state_dict().items():
        torch.testing.assert_close(weights[name], expected, atol=1e-5, rtol=0)


def test_clipped_log_prob_on_a_bound_is_the_tail_mass():
    policy = create_policy(0.5, "clipped", TargetEnv(-2.2, 2.9), spread=0.25)
    _, log_probs, _ = policy.evaluate_actions(STATE.repeat(2, 1), torch.tensor([[-2.2], [2.9]]))
    assert log_probs.tolist() == pytest.approx(stats.norm.logsf([3, 1]), abs=1e-5)


@pytest.mark.parametrize("distribution", families())
def test_the_initial_importance_ratio_is_one_even_when_saturated(distribution):
    policy = create_policy(12, distribution, TargetEnv([0, -5], [10, -3]), spread=0.05)
    states = torch.rand(200, 1)
    actions, _, old_log_probs = policy(states)
    assert old_log_probs.isfinite().all()
    assert torch.equal(policy.evaluate_actions(states, actions.detach())[1], old_log_probs)


def test_the_score_has_zero_mean_when_tanh_saturates():
    policy = create_policy(9, "tanh")
    _, _, log_prob = policy(STATE.repeat(50_000, 1))
    actions = policy(STATE.repeat(50_000, 1))[0].detach()
    policy.evaluate_actions(STATE.repeat(50_000, 1), actions)[1].mean().backward()
    assert (log_prob < 0).float().mean() > 0.9  # Most log-probs are of a tail mass.
    assert abs(policy.action_net.bias.grad) < 0.02


@pytest.mark.parametrize("distribution", families())
def test_log_prob_gradient_points_towards_a_demonstration_on_a_bound(distribution):
    policy = create_policy(0, distribution, TargetEnv([0, -5], [10, -3]), spread=0.1)
    _, log_prob, _ = policy.evaluate_actions(STATE, torch.tensor([[10.0, -5.0]]))
    log_prob.backward()
    assert log_prob.isfinite()
    assert policy.action_net.bias.grad.sign().tolist() == [1, -1]


def test_the_entropy_bonus_has_its_gradient():
    policy = create_policy(2, "tanh")
    policy.evaluate_actions(STATE, STATE)[2].backward()
    expected = -2 * stats.norm(2).expect(math.tanh)
    assert policy.action_net.bias.grad.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("distribution", BUILT_IN)
def test_kl_divergence_has_one_value_per_variable_dimension(distribution):
    def create_distribution(location, env):
        return create_policy(location, distribution, env, spread=0.5).get_distribution(STATE)

    scalar_env = TargetEnv()
    vector_env = TargetEnv([-1, 0, 0, 5], [1, 0, 9, 6])
    expected = kl_divergence(
        create_distribution(0.3, scalar_env), create_distribution(0, scalar_env)
    ).expand(1, 3)
    torch.testing.assert_close(
        kl_divergence(create_distribution(0.3, vector_env), create_distribution(0, vector_env)),
        expected,
    )


def test_recurrent_ppo_trains_on_the_actions_that_it_predicts():
    env = TargetEnv([0, -5], [10, -3])
    model = make_model("recurrent-ppo", env, distribution="truncated", spread=0.01)
    predicted, _ = model.predict(np.zeros(1), deterministic=True)
    model.learn(64)
    np.testing.assert_allclose([predicted, np.mean(env.actions, 0)], [[5, -4]] * 2, atol=0.1)


@pytest.mark.parametrize("learn_spread", [True, False])
def test_logged_std_matches_the_spread(learn_spread):
    model = make_model("ppo", distribution="beta", spread=0.2, learn_spread=learn_spread).learn(64)
    assert model.logger.name_to_value["train/std"] == pytest.approx(0.4, abs=0.03)


def test_a_box_that_float32_cannot_resolve_is_rejected():
    with pytest.raises(ValueError, match=r"dimension 0.*RescaleAction"):
        make_model("ppo", TargetEnv(1e7, 1e7 + 1, np.float64), distribution="tanh")


@pytest.mark.parametrize("algorithm", ON_POLICY)
@pytest.mark.parametrize("distribution", BUILT_IN)
def test_default_actions_in_a_wide_box_match_stock_ppo(algorithm, distribution):
    model = make_model(
        algorithm, TargetEnv([-100, -20, -0.1], [100, 180, 0.1]), distribution=distribution
    )
    torch.nn.init.zeros_(model.policy.action_net.weight)
    states = np.zeros((20_000, 1), np.float32)
    actions, _ = model.predict(states)
    np.testing.assert_allclose(actions[:, :2].mean(0), 0, atol=0.1)
    np.testing.assert_allclose(actions[:, :2].std(0), 1, rtol=0.03)
    assert actions[:, 2].std() < 0.5 * 0.2 * 0.73  # The std of spread 0.5 after clipping.
    torch.nn.init.constant_(model.policy.action_net.bias, 2)
    np.testing.assert_allclose(model.predict(states[0], deterministic=True)[0][:2], 2, atol=0.15)


@pytest.mark.parametrize(
    "distribution", [name for name, cls in families().items() if not cls.is_discrete]
)
def test_a_box_that_excludes_zero_starts_near_it_with_unit_gradient(distribution):
    policy = make_model("ppo", TargetEnv(1000, 1200), distribution=distribution).policy
    action = policy(STATE, deterministic=True)[0]
    action.backward()
    assert 1000 < action < 1005
    assert policy.action_net.bias.grad.item() == pytest.approx(1, abs=0.1)


def test_a_family_learns_a_wide_box_as_well_as_stock():
    settings = SETTINGS["ppo"] | {"gamma": 0, "seed": 0}
    stock = PPO("MlpPolicy", WideRangeEnv(), policy_kwargs={"net_arch": [16]}, **settings)
    bounded = make_model("ppo", WideRangeEnv(), distribution="tanh")
    stock_return, _ = evaluate_policy(stock.learn(2000), Monitor(WideRangeEnv()), 50)
    bounded_return, _ = evaluate_policy(bounded.learn(2000), Monitor(WideRangeEnv()), 50)
    assert bounded_return > stock_return - 0.5  # A random policy's return is 15 lower.


@pytest.mark.parametrize(("start", "sign"), [(2.5, 1), (-21, -1)])
def test_a_clamped_log_scale_receives_only_inward_gradients(start, sign):
    log_scale = torch.full((2,), float(start), requires_grad=True)
    scale = Head("tanh").create_distribution(torch.zeros(2), log_scale).scale
    scale.log().backward(torch.tensor([1.0, -1]) * sign)
    assert scale.log().tolist() == pytest.approx([min(max(start, -20), 2)] * 2)
    assert log_scale.grad.tolist() == pytest.approx([sign, 0])


def test_a_wide_beta_reaches_a_bound_as_stock_does():
    action, _ = create_policy(5, "beta", WideRangeEnv()).predict(np.zeros(1), deterministic=True)
    np.testing.assert_allclose(action, [1, 5], atol=0.01)  # Its mean throttle is 0.67.


def test_cloning_an_expert_on_the_bounds_needs_a_family_that_does_not_squash():
    observations = torch.linspace(-1, 1, 201).unsqueeze(1)
    expert = (2 * observations).clamp(-1, 1)

    def compute_cloning_error(distribution):
        policy = make_model("ppo", distribution=distribution, net_arch=[]).policy
        policy.optimizer.param_groups[0]["lr"] = 0.1
        for _ in range(400):
            policy.optimizer.zero_grad()
            (-policy.evaluate_actions(observations, expert)[1].mean()).backward()
            policy.optimizer.step()
        return (policy(observations, deterministic=True)[0] - expert).abs().mean().item()

    def compute_least_squares_error(transform, inverse):
        coefficient = np.polyfit(
            observations.ravel(), transform(expert.ravel().double().numpy()), 1
        )[0]
        return np.abs(inverse(coefficient * observations.numpy()) - expert.numpy()).mean()

    clipped_error = compute_least_squares_error(np.asarray, lambda action: action.clip(-1, 1))
    assert max(compute_cloning_error("clipped"), compute_cloning_error("truncated")) < clipped_error
    squashed_error = compute_least_squares_error(
        lambda action: np.arctanh(action * (1 - 1e-6)), np.tanh
    )
    assert compute_cloning_error("tanh") == pytest.approx(squashed_error, rel=0.15)
    assert squashed_error > clipped_error
