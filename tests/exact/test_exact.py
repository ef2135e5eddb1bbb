import io
import itertools
import math

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from typer.testing import CliRunner

from boundedpolicies.cli import app
from boundedpolicies.engines import Run, Setup
from boundedpolicies.environments import Task
from boundedpolicies.exact import SoftPlanner, best_values, bias_map, compute_candidates, write_map
from boundedpolicies.heads import Head
from boundedpolicies.tasks import ENV_ID
from tests.models import BUILT_IN, make_model, train_runs

approx = pytest.approx
PLANNER = SoftPlanner(optimum=0.8)


def compute_estimator_table(distribution, loc, spread, **options):
    table = bias_map([loc], [spread], distributions=[distribution], **options).estimators
    return table.assign(mean=table["gradient"] + table["bias"]).set_index("estimator")


@pytest.mark.parametrize(
    ("spread", "bias", "variance_ratio"),
    [(0.25, (-0.0340, 0.0993), 1.11), (0.5, (-0.1666, 0.6049), 2.20), (1, (-0.1978, 1.0186), 6.73)],
)
def test_clipped_gaussian_biases_match_known_values(spread, bias, variance_ratio):
    csv_text = CliRunner().invoke(app, f"bias --loc 0 --spread {spread} --optimum 0.5 --csv").stdout
    assert csv_text.startswith("distribution,estimator,parameter,gradient,bias,variance\n")
    table = (
        pd.read_csv(io.StringIO(csv_text)).query("distribution == 'clipped'").set_index("estimator")
    )
    assert table.loc["score-clipped", "bias"].tolist() == approx(bias, abs=5e-5)
    assert table.loc[["score", "score-latent", "pathwise", "importance"], "bias"].abs().max() < 1e-7
    variances = table.query("parameter == 'log_scale'")["variance"]
    assert variances["score-latent"] / variances["score"] == approx(variance_ratio, abs=0.005)


def assert_samples_match(samples, exact, check_variance=True):
    samples = samples.double()
    standard_error = samples.std(1) / math.sqrt(samples.shape[1])
    assert (abs(samples.mean(1).numpy() - exact["mean"]) < 4.5 * standard_error.numpy()).all()
    if check_variance:
        assert samples.var(1).tolist() == approx(exact["variance"].tolist(), rel=0.08)


def make_policy_with_outputs(algorithm, distribution, scale=0.6, sample_count=200_000):
    """Build a policy whose output layers return `outputs`, of shape (2, sample_count)."""
    policy = make_model(algorithm, distribution=distribution).policy
    outputs = torch.tensor([[0.6], [math.log(scale)]]).repeat(1, sample_count).requires_grad_()
    location, log_scales = outputs.unsqueeze(2)
    if algorithm == "sac":
        policy.actor.mu.register_forward_hook(lambda *_: location)
        policy.actor.log_std.register_forward_hook(lambda *_: log_scales)
    else:
        policy.action_net.register_forward_hook(lambda *_: location)
        del policy.log_std
        policy.log_std = log_scales
    return policy, outputs, torch.zeros(sample_count, 1)


@pytest.mark.parametrize(
    ("behaviour_family", "target_family", "estimator"),
    [
        *((name, name, "score") for name in BUILT_IN),
        *((name, name, "importance") for name in ("clipped", "beta")),
        ("clipped-naive", "clipped-naive", "score-latent"),
        ("clipped", "clipped-naive", "score-clipped"),
    ],
)
def test_sampled_ppo_gradients_match_the_exact_map(behaviour_family, target_family, estimator):
    behaviour_scale = 1.2 if estimator == "importance" else 0.6
    behaviour, _, states = make_policy_with_outputs("ppo", behaviour_family, behaviour_scale)
    actions, _, old_log_prob = (value.detach() for value in behaviour(states))
    policy, outputs, _ = make_policy_with_outputs("ppo", target_family)
    _, log_prob, _ = policy.evaluate_actions(states, actions)
    rewards = -(actions.squeeze().clamp(-1, 1) - 0.5).square()
    surrogate = (log_prob - old_log_prob).exp() if estimator == "importance" else log_prob
    (samples,) = torch.autograd.grad((rewards * surrogate).sum(), outputs)
    assert_samples_match(
        samples,
        compute_estimator_table(behaviour_family.removesuffix("-naive"), 0.6, 0.3).loc[estimator],
    )


@pytest.mark.parametrize("distribution", BUILT_IN)
def test_sampled_sac_gradients_match_the_exact_map(distribution):
    policy, outputs, states = make_policy_with_outputs("sac", distribution)
    action, log_prob = policy.actor.action_log_prob(states)
    exact = compute_estimator_table(distribution, 0.6, 0.3)
    samples_by_quantile = distribution != "beta"  # Beta's sampler has another variance.
    (samples,) = torch.autograd.grad(-(action - 0.5).square().sum(), outputs, retain_graph=True)
    assert_samples_match(samples, exact.loc["pathwise"], samples_by_quantile)
    if distribution != "clipped":  # The clipped family uses its closed-form entropy.
        (samples,) = torch.autograd.grad(-log_prob.sum(), outputs)
        assert_samples_match(samples, exact.loc["pathwise-total"], samples_by_quantile)


def test_sampled_clipped_entropy_gradient_has_the_wrong_sign():
    row = compute_estimator_table("clipped", 0.9, 0.05).loc["pathwise-total"].iloc[0]
    assert (row["mean"], row["gradient"]) == approx((-2.42, 4.17), abs=0.005)


def test_reward_may_be_discontinuous_but_must_be_finite():
    table = compute_estimator_table("clipped", 0.2, 0.25, reward=lambda action: action > 0.5)
    assert table.loc["score", "gradient"].iloc[0] == approx(stats.norm(0.2, 0.5).pdf(0.5))
    with pytest.raises(ValueError, match="finite number"):
        compute_estimator_table("clipped", 0.2, 0.25, reward=torch.log)


def test_thresholds_match_known_values_and_figures_are_written(tmp_path):
    exact = bias_map([0.0, 0.5], np.geomspace(0.05, 1, 25), distributions=["clipped"])
    thresholds = exact.thresholds().set_index(["effect", "loc"])["spread"]
    assert thresholds["boundary_mass", 0] == approx(0.99 / 1.96 / 2, rel=0.01)
    assert thresholds["zero_pathwise_share", 0] == approx(1 / 1.96 / 2, rel=0.01)
    assert thresholds["mean_shift", 0] == math.inf
    assert exact.unbiased()["reward: score-latent"] == ["clipped"]
    assert exact.unbiased()["reward: score-clipped"] == []
    write_map(exact, tmp_path)
    assert len(list(tmp_path.glob("figures/*.png"))) == 5


def apply_soft_bellman_operator(policy, q_values):
    entropy = special.entr(policy).sum(axis=1) + math.log(2 / policy.shape[1])
    values = (policy * q_values).sum(axis=1) + PLANNER.temperature * entropy
    return PLANNER.compute_q_values(values)


@given(st.integers(0, 1000))
def test_policy_evaluation_is_the_fixed_point_of_a_gamma_contraction(seed):
    rng = np.random.default_rng(seed)
    policy = rng.dirichlet(np.full(200, 0.05), 41)
    first_q, second_q = rng.normal(0, 10, (2, 41, 200))
    first_backup = apply_soft_bellman_operator(policy, first_q)
    second_backup = apply_soft_bellman_operator(policy, second_q)
    distance = np.abs(first_backup - second_backup).max()
    assert distance <= PLANNER.gamma * np.abs(first_q - second_q).max()
    # A constant offset attains that bound, so gamma is the exact contraction rate.
    offset = apply_soft_bellman_operator(policy, first_q + 1) - first_backup
    np.testing.assert_allclose(offset, PLANNER.gamma)
    fixed_point = PLANNER.compute_q_values(PLANNER.evaluate_policy(policy))
    np.testing.assert_allclose(apply_soft_bellman_operator(policy, fixed_point), fixed_point)


@pytest.mark.parametrize(("distribution", "spread"), list(itertools.product(BUILT_IN, (0.05, 0.4))))
def test_policy_iteration_never_decreases_the_soft_value(distribution, spread):
    values = [
        step.values for step in PLANNER.iterate_policies(compute_candidates(distribution, spread))
    ]
    assert (np.diff(values, axis=0) >= -1e-12).all()
    assert (values[-1] > values[0] + 1e-3).all()
    assert (values[-1] < PLANNER.find_optimal_policy().values).all()


def test_unrestricted_optimum_at_gamma_zero_is_a_gaussian_integral():
    best = best_values(0.0, spreads=[], temperature=0.02, gamma=0)["soft_value"].item()
    assert best == approx(-1 / 3 + 0.02 * math.log(math.sqrt(0.02 * math.pi)), abs=1e-3)


def test_sac_reaches_the_planned_return():
    settings = {"net_arch": [32, 32], "batch_size": 64, "learning_rate": 3e-3, "tau": 0.02}
    task = Task("drift", ENV_ID, {"optimum": 0.8})
    setup = Setup(task, 2000, "sac", settings | {"gamma": 0.9, "ent_coef": 0.1}, eval_episodes=300)
    (outcome,) = train_runs([Run(setup, Head("tanh", 0.15, learn_spread=False), 0)], "lockstep")
    expected = PLANNER.summarise_solution(
        PLANNER.find_optimal_policy(compute_candidates("tanh", 0.15))
    )["stochastic_return"]
    assert outcome.measures["stochastic_return"] == approx(expected, abs=0.2)


def test_drift_is_a_valid_environment():
    env = gym.make(f"boundedpolicies.tasks:{ENV_ID}", optimum=1.0)
    check_env(env.unwrapped, skip_render_check=True)
    (position,), _ = env.reset(seed=0)
    (next_position,), reward, *_ = env.step(np.float32([0.5]))
    assert (next_position, reward) == approx(
        (0.8 * position - 0.15, -(position**2) - 0.25), abs=1e-6
    )
