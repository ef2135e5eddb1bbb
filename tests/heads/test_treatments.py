"""Each treatment's sampled gradient, against the exact map's."""

import math

import pytest
import torch

from boundedpolicies.exact import bias_map
from boundedpolicies.heads import Head
from tests.envs import TargetEnv
from tests.models import make_model

SAMPLE_COUNT = 200_000
SPREAD = 0.3


def compute_exact_gradient(estimator, loc):
    table = bias_map([loc], [SPREAD], distributions=["clipped"]).estimators
    rows = table[(table["objective"] == "reward") & (table["estimator"] == estimator)]
    return torch.tensor((rows["gradient"] + rows["bias"]).to_numpy()).float()


def compute_reward(action):
    return -((action.clamp(-1, 1).detach() + action - action.detach() - 0.5) ** 2)


@pytest.mark.parametrize(
    ("options", "estimator"),
    [
        ({"distribution": "clipped"}, "score"),
        ({"distribution": "clipped-naive"}, "score-latent"),
        ({"distribution": "clipped-misscored"}, "score-clipped"),
        ({"distribution": "clipped-misscored", "bounded_location": True}, "score-clipped"),
    ],
)
def test_ppo_gradient_matches_the_exact_value(options, estimator):
    policy = make_model("ppo", spread=SPREAD, **options).policy
    torch.nn.init.constant_(policy.action_net.bias, 0.9)
    states = torch.zeros(SAMPLE_COUNT, 1)
    actions, _, _ = policy(states)
    log_probs = policy.evaluate_actions(states, actions.detach())[1]
    (compute_reward(actions.detach()[:, 0]) * log_probs).mean().backward()
    expected = compute_exact_gradient(
        estimator, math.tanh(0.9) if policy.head.bounded_location else 0.9
    )
    expected[0] *= 1 - math.tanh(0.9) ** 2 if policy.head.bounded_location else 1
    sampled = torch.cat([policy.action_net.bias.grad, policy.log_std.grad])
    torch.testing.assert_close(sampled, expected, atol=0.012, rtol=0)


@pytest.mark.parametrize("distribution", ["clipped", "clipped-naive"])
@pytest.mark.parametrize("straight_through", [False, True])
@pytest.mark.parametrize("bounded_location", [False, True])
def test_sac_gradient_matches_the_exact_value(distribution, straight_through, bounded_location):
    head = Head(distribution, bounded_location=bounded_location, straight_through=straight_through)
    outputs = torch.tensor([[1.2], [math.log(2 * SPREAD)]], requires_grad=True)
    actions, _ = head.soft_sample(head.create_distribution(*outputs.expand(2, SAMPLE_COUNT)))
    assert actions.max() == 1
    compute_reward(actions).mean().backward()
    expected = compute_exact_gradient(
        "straight-through" if straight_through else "pathwise",
        math.tanh(1.2) if bounded_location else 1.2,
    )
    expected[0] *= 1 - math.tanh(1.2) ** 2 if bounded_location else 1
    torch.testing.assert_close(outputs.grad[:, 0], expected, atol=0.005, rtol=0)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (
            "ppo",
            {"distribution": "clipped", "straight_through": True},
            "has no effect in on-policy",
        ),
        ("sac", {"distribution": "truncated", "straight_through": True}, "a family that clips"),
        ("sac", {"distribution": "beta", "bounded_location": True}, "can leave the box"),
        ("sac", {"distribution": "clipped", "bounded_location": "yes"}, "True or False"),
    ],
)
def test_an_inapplicable_treatment_is_rejected(algorithm, options, message):
    with pytest.raises(ValueError, match=message):
        make_model(algorithm, **options)


def test_state_dict_records_bounded_location():
    source = make_model("sac", TargetEnv(), distribution="clipped", bounded_location=True)
    target = make_model("sac", TargetEnv(), distribution="clipped")
    with pytest.raises(RuntimeError, match="with_bounded_location"):
        target.set_parameters(source.get_parameters())
