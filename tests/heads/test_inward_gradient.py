"""`inward_gradient`: the rule for each sample, and its use in the algorithms."""

import pytest
import torch

from boundedpolicies.distributions import GivenNoise
from boundedpolicies.errors import InputError
from boundedpolicies.heads import Head
from tests.devices import META, forbid_host_transfers
from tests.envs import TargetEnv
from tests.models import OFF_POLICY, ON_POLICY, compute_action_error, make_model

CLIPPED_FAMILIES = ["clipped", "clipped-naive", "clipped-misscored"]
LOCATIONS = torch.tensor([[-2.0, -2.0, 0.3, 0.3, 2.0, 2.0]])
GRAD_ACTIONS = torch.tensor([[-1.0, 2.0, -3.0, 4.0, -5.0, 6.0]])
#: Descent subtracts the gradient, so beyond a bound only one with that bound's sign leads inward.
EXPECTED_GRADIENTS = torch.tensor([[-1.0, 0.0, -3.0, 4.0, 0.0, 6.0]])


def sample_actions(head, location):
    distribution = head.create_distribution(location, torch.full_like(location, -3))
    return head.soft_sample(distribution, GivenNoise(torch.ones_like(location)))


@pytest.mark.parametrize("entropy_gradient", ["total", "path"])
@pytest.mark.parametrize("distribution", CLIPPED_FAMILIES)
def test_only_the_action_gradient_changes_and_only_inward(distribution, entropy_gradient):
    location = LOCATIONS.clone().requires_grad_()
    options = {"distribution": distribution, "entropy_gradient": entropy_gradient}
    action, log_prob = sample_actions(Head(**options, inward_gradient=True), location)
    plain_action, plain_log_prob = sample_actions(Head(**options), location)
    assert torch.equal(action, plain_action)
    torch.testing.assert_close(log_prob, plain_log_prob)
    assert torch.equal(torch.autograd.grad(action, location, GRAD_ACTIONS)[0], EXPECTED_GRADIENTS)


def test_a_list_applies_it_to_the_dimensions_that_clip():
    location = torch.tensor([[2.0, 2.0]], requires_grad=True)
    action, _ = sample_actions(Head(["tanh", "clipped"], inward_gradient=True), location)
    (gradient,) = torch.autograd.grad(action.sum(), location)
    assert gradient[0].tolist() == pytest.approx([1 - action[0, 0].item() ** 2, 1], rel=1e-4)


def test_it_compiles_to_one_graph():
    actor = make_model(
        "sac", TargetEnv([-1] * 6, [1] * 6), distribution="clipped", inward_gradient=True
    ).actor
    torch.nn.init.zeros_(actor.mu.weight)
    actor.mu.bias.data.copy_(LOCATIONS[0])
    actor.log_std.bias.data.fill_(-5)
    compiled = torch.compile(actor.action_log_prob, backend="aot_eager", fullgraph=True)
    compiled(torch.zeros(1, 1))[0].backward(GRAD_ACTIONS)
    assert torch.equal(actor.mu.bias.grad, EXPECTED_GRADIENTS[0])


def test_it_transfers_no_data_between_host_and_device():
    location = LOCATIONS.to(META).requires_grad_()
    with forbid_host_transfers():
        action, log_prob = sample_actions(Head("clipped", inward_gradient=True), location)
        (action + log_prob).sum().backward()
    assert location.grad.is_meta


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_a_saved_actor_keeps_the_gradient(algorithm, tmp_path):
    model = make_model(algorithm, distribution="clipped", inward_gradient=True, spread=0.01)
    model.actor.mu.bias.data.fill_(5)
    model.save(tmp_path / "model")
    actor = type(model).load(tmp_path / "model").actor
    actor.action_log_prob(torch.zeros(4, 1))[0].sum().backward()
    assert actor.mu.bias.grad.item() == 4


def test_sac_returns_to_the_box_only_with_it():
    errors = []
    for inward_gradient in (False, True):
        env = TargetEnv()
        options = {"spread": 0.03, "learn_spread": False, "inward_gradient": inward_gradient}
        model = make_model("sac", env, {"learning_starts": 100}, distribution="clipped", **options)
        model.actor.mu.bias.data.fill_(2.5)
        errors.append(compute_action_error(model.learn(250), env))
    assert errors[0] > 0.5  # The error of the constant action 1 is 0.58.
    assert errors[1] < 0.1


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        *((name, {}, "inward_gradient=True has no effect in on-policy") for name in ON_POLICY),
        ("sac", {"distribution": "truncated"}, "inward_gradient=True needs .* 'truncated'"),
        ("sac", {"straight_through": True}, "straight_through=True and inward_gradient=True"),
        ("sac", {"inward_gradient": 0.5}, "inward_gradient must be True or False, but is 0.5"),
    ],
)
def test_an_inapplicable_option_is_named_with_its_value(algorithm, options, message):
    with pytest.raises(InputError, match=message):
        make_model(algorithm, **{"distribution": "clipped", "inward_gradient": True} | options)
