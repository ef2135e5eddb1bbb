"""The sampled gradients of `inward_gradient` and `bounds_penalty`, against the exact map's."""

import pytest
import torch

from boundedpolicies.exact import bias_map
from tests.models import make_model

STATES = torch.zeros(100_000, 1)
SPREAD = 0.3
WEIGHT = 0.3


def compute_exact_gradient(estimator, location, optimum):
    """Return an estimator's mean gradient of the reward in the location and in log σ."""
    table = bias_map([location], [SPREAD], optimum=optimum, distributions=["clipped"]).estimators
    rows = table[(table["objective"] == "reward") & (table["estimator"] == estimator)]
    return torch.tensor((rows["gradient"] + rows["bias"]).to_numpy()).float()


def sample_sac_gradient(location, optimum, **options):
    actor = make_model("sac", distribution="clipped", spread=SPREAD, **options).actor
    actor.mu.weight.data.zero_()
    actor.mu.bias.data.fill_(location)
    actions, log_probs = actor.action_log_prob(STATES)
    ((actions - optimum).square().mean() + 0 * log_probs.mean()).backward()
    return -torch.cat([actor.mu.bias.grad, actor.log_std.bias.grad])


def sample_ppo_gradient(location, optimum, **options):
    policy = make_model("ppo", distribution="clipped", spread=SPREAD, **options).policy
    policy.action_net.bias.data.fill_(location)
    with torch.no_grad():
        actions, _, _ = policy(STATES)
    values, log_probs, _ = policy.evaluate_actions(STATES, actions)
    (((actions[:, 0] - optimum).square() * log_probs).mean() + values.mean()).backward()
    return -torch.cat([policy.action_net.bias.grad, policy.log_std.grad])


@pytest.mark.parametrize(
    ("location", "optimum", "equivalent_estimator"),
    [(1.2, 0.5, "straight-through"), (-3.0, 0.5, "straight-through"), (1.2, 1.5, "pathwise")],
)
def test_inward_gradient_matches_the_exact_value(location, optimum, equivalent_estimator):
    """It is straight-through if the optimum is inside, and unbiased if that is beyond the bound."""
    sampled = sample_sac_gradient(location, optimum, inward_gradient=True)
    for estimator in ("inward", equivalent_estimator):
        expected = compute_exact_gradient(estimator, location, optimum)
        torch.testing.assert_close(sampled, expected, atol=0.015, rtol=0)


@pytest.mark.parametrize("sample_gradient", [sample_sac_gradient, sample_ppo_gradient])
@pytest.mark.parametrize(("location", "excess"), [(1.05, 0.0), (1.6, 0.5), (-2.1, -1.0)])
def test_bounds_penalty_biases_the_exact_gradient_by_its_own(sample_gradient, location, excess):
    sampled = sample_gradient(location, 0.5, bounds_penalty=WEIGHT)
    penalty_gradient = torch.tensor([2 * WEIGHT * excess, 0])
    expected = compute_exact_gradient("score", location, 0.5) - penalty_gradient
    torch.testing.assert_close(sampled, expected, atol=0.015, rtol=0)
