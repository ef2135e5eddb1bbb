"""`discretized` and `mixture` in SB3's policies."""

import io
import math

import numpy as np
import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

from boundedpolicies.sb3 import conversion, convert, export_module
from boundedpolicies.sb3.agent import Agent
from tests.envs import TargetEnv
from tests.models import compute_action_error, make_model

BOX = ([-2.2, 3, 0], [2.9, 3, 0.3])
OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
CASES = [("ppo", "discretized"), ("ppo", "mixture"), ("sac", "mixture")]


def get_distribution(model, observations=OBSERVATIONS):
    return Agent(model.policy).get_distribution(observations)[0]


def perturb_extra_outputs(model, std=1.0):
    if (layer := Agent(model.policy).network.extra_output_layer) is not None:
        torch.nn.init.normal_(layer.weight, std=std)
    return model


@pytest.mark.parametrize("learn_spread", [True, False])
@pytest.mark.parametrize(("algorithm", "distribution"), CASES)
def test_realised_spread_starts_at_the_setting_and_stays_if_fixed(
    algorithm, distribution, learn_spread
):
    options = {"distribution": distribution, "spread": 0.01, "learn_spread": learn_spread}
    model = make_model(algorithm, TargetEnv(*BOX), **options)
    torch.nn.init.zeros_(Agent(model.policy).location_layer.weight)
    torch.nn.init.zeros_(Agent(model.policy).location_layer.bias)
    expected = torch.full((9, 2), 0.01)
    assert_close(get_distribution(model).stddev / 2, expected, rtol=0.022, atol=0)
    spread = get_distribution(perturb_extra_outputs(model, std=3.0)).stddev / 2
    assert torch.allclose(spread, expected, rtol=0.05, atol=0) != learn_spread


@pytest.mark.parametrize("n_bins", [2, 5])
def test_executed_actions_are_the_bins_with_both_bounds_exact(n_bins):
    env = TargetEnv(*BOX)
    options = {"distribution": "discretized", "distribution_kwargs": {"n_bins": n_bins}}
    make_model("ppo", env, spread=1.0, **options).learn(64)
    for index in (0, 2):
        low = env.action_space.low[index]
        high = env.action_space.high[index]
        actions = np.unique(np.array(env.actions)[:, index])
        np.testing.assert_allclose(actions, np.linspace(low, high, n_bins), atol=1e-6)
        assert (actions[0], actions[-1]) == (low, high)


@pytest.mark.parametrize(
    "distribution", ["discretized", "mixture", ["mixture", "tanh", "discretized"]], ids=str
)
def test_ratio_is_one_at_the_first_epoch_and_any_demonstration_is_finite(distribution):
    policy = perturb_extra_outputs(
        make_model("ppo", TargetEnv(*BOX), distribution=distribution)
    ).policy
    policy.action_net.bias.data.copy_(torch.tensor([9.0, 0, 0]))  # tanh saturates in float32.
    observations = torch.linspace(-1, 1, 200).unsqueeze(1)
    with torch.no_grad():
        actions, _, old_log_probs = policy(observations)
    _, log_probs, entropy = policy.evaluate_actions(observations, actions)
    assert_close(log_probs, old_log_probs, atol=1e-5, rtol=0)
    assert torch.autograd.grad(entropy.sum(), policy.extra_output_layer.bias)[0].any()

    demonstrations = torch.tensor([*BOX, [0.123, 3, 0.2222]])
    policy.evaluate_actions(observations[:3], demonstrations)[1].sum().backward()
    assert policy.extra_output_layer.weight.grad.isfinite().all()


@pytest.mark.parametrize("distribution", ["discretized", "mixture"])
def test_trpo_takes_a_step_within_its_trust_region(distribution):
    env = TargetEnv([-1, -1], [1, 1])
    model = make_model("trpo", env, distribution=distribution)
    initial = get_distribution(model)
    kl = kl_divergence(get_distribution(model.learn(64)), initial).mean()
    assert 0.2 * model.target_kl < kl < 1.5 * model.target_kl


@pytest.mark.parametrize(("algorithm", "distribution"), CASES)
def test_policy_learns_a_target(algorithm, distribution):
    env = TargetEnv(-2, 2)
    model = make_model(algorithm, env, distribution=distribution)
    assert compute_action_error(model, env) > 0.08
    model.learn(200 if algorithm == "sac" else 640)
    assert compute_action_error(model, env) < 0.03


@pytest.mark.parametrize("distribution", ["discretized", "mixture"])
def test_onnx_export_matches_predict(distribution):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = perturb_extra_outputs(make_model("ppo", TargetEnv(*BOX), distribution=distribution))
    program = torch.onnx.export(export_module(model), (torch.zeros(9, 1),), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (actions,) = session.run(None, {session.get_inputs()[0].name: OBSERVATIONS})
    np.testing.assert_allclose(
        actions, model.predict(OBSERVATIONS, deterministic=True)[0], atol=1e-4
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "distribution", ["discretized", ["mixture", "tanh", "discretized"]], ids=str
)
def test_torchscript_based_onnx_export_matches_predict(distribution):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = perturb_extra_outputs(make_model("ppo", TargetEnv(*BOX), distribution=distribution))
    file = io.BytesIO()
    torch.onnx.export(export_module(model), (torch.zeros(9, 1),), file, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    (actions,) = session.run(None, {session.get_inputs()[0].name: OBSERVATIONS})
    expected, _ = model.predict(OBSERVATIONS, deterministic=True)
    np.testing.assert_allclose(actions, expected, atol=1e-4)


def compute_expert_peaks(observations):
    return 0.2 * observations + torch.tensor([-0.5, 0.5])


def clone_expert(distribution, step_count=200):
    """Clone an expert that takes either peak with probability 1/2, with noise of 0.05."""
    model = make_model("ppo", distribution=distribution)
    optimizer = torch.optim.Adam(model.policy.parameters(), lr=0.02)
    for _ in range(step_count):
        observations = 2 * torch.rand(128, 1) - 1
        actions = compute_expert_peaks(observations).gather(1, torch.randint(2, (128, 1)))
        actions = actions + 0.05 * torch.randn(128, 1)
        loss = -model.policy.get_distribution(observations).log_prob(actions).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def compute_peak_masses(model):
    """Return the probability within 0.15 of each of the expert's peaks, with shape (2,)."""
    distribution = get_distribution(model)
    peaks = compute_expert_peaks(torch.tensor(OBSERVATIONS))
    return (distribution.cdf(peaks + 0.15) - distribution.cdf(peaks - 0.15)).mean(0)


@pytest.fixture(scope="module")
def cloned_mixture():
    torch.manual_seed(0)
    return clone_expert("mixture")


def test_mixture_clones_a_two_peaked_expert_and_tanh_does_not(cloned_mixture):
    assert compute_peak_masses(cloned_mixture).tolist() == pytest.approx([0.5, 0.5], abs=0.06)
    assert compute_peak_masses(clone_expert("tanh")).sum() < 0.4
    actions = cloned_mixture.predict(OBSERVATIONS, deterministic=True)[0]
    distances = (compute_expert_peaks(torch.tensor(OBSERVATIONS)) - torch.tensor(actions)).abs()
    assert distances.amin(1).max() < 0.06


class TestConversion:
    @pytest.fixture(autouse=True)
    def _reduce_fit_states(self, monkeypatch):
        monkeypatch.setattr(conversion, "_FIT_STATE_COUNT", 256)

    def test_both_peaks_survive_a_round_trip(self, cloned_mixture):
        expected = compute_peak_masses(cloned_mixture)
        discretized = convert(cloned_mixture, "discretized")
        assert_close(compute_peak_masses(discretized), expected, atol=0.05, rtol=0)
        mixture = convert(discretized, "mixture", distribution_kwargs={"n_components": 2})
        assert_close(compute_peak_masses(mixture), expected, atol=0.07, rtol=0)

    def test_equal_options_are_exact_and_a_new_spread_resets_the_shape(self, cloned_mixture):
        copied = convert(cloned_mixture, "mixture")
        assert copied.conversion["exact"]
        assert_close(
            get_distribution(copied).parameters, get_distribution(cloned_mixture).parameters
        )
        narrow = convert(cloned_mixture, "mixture", spread=0.01)
        assert get_distribution(narrow).stddev.max() < 0.021

    @pytest.mark.parametrize(
        ("algorithm", "distribution"),
        [*CASES, ("ppo", ["discretized", "tanh", "mixture"])],
        ids=str,
    )
    def test_actions_survive_a_round_trip_from_tanh(self, algorithm, distribution):
        model = make_model(algorithm, TargetEnv(*BOX), distribution="tanh", spread=0.1)
        torch.nn.init.normal_(Agent(model.policy).location_layer.weight, std=0.3)
        expected = get_distribution(model)
        converted = convert(model, distribution)
        for actual in map(get_distribution, (converted, convert(converted, "tanh"))):
            assert (actual.deterministic - expected.deterministic).abs().mean() < 0.02
            assert_close(actual.stddev.mean(0), expected.stddev.mean(0), rtol=0.15, atol=0)
        assert math.isfinite(converted.conversion["spread_gap"])
