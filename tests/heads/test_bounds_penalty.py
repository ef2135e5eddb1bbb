"""`bounds_penalty`, against an explicit term in each algorithm's own loss."""

import math

import numpy as np
import pytest
import torch

from boundedpolicies.errors import InputError
from boundedpolicies.heads import ActionBox, ActionHead, Head
from boundedpolicies.sb3.agent import Agent
from boundedpolicies.study.config import parse_study
from tests.devices import META, forbid_host_transfers
from tests.envs import TargetEnv
from tests.models import OFF_POLICY, make_model

WEIGHT = 0.3
#: A wide dimension with 0 off-centre, a constant one, and a narrow one.
BOX = ([-2, 3, -0.4], [6, 3, 0.4])
BIAS = torch.tensor([7.5, 5.0, -1.6])
OBSERVATIONS = torch.linspace(-1, 1, 6).unsqueeze(1)


def compute_explicit_penalties(location):
    above = torch.where(location > 1.1, location - 1.1, 0)
    below = torch.where(location < -1.1, location + 1.1, 0)
    return WEIGHT * (above**2 + below**2).sum(-1)


def convert_to_half_ranges(output, algorithm):
    """On-policy, the wide dimension's output is in the task's units."""
    wide = output[:, 0] if algorithm in OFF_POLICY else (output[:, 0] - 2) / 4
    return torch.stack([wide, output[:, 2]], dim=1)


def make_overshooting_model(algorithm, settings=None, **options):
    options = {"distribution": "clipped-naive", "optimizer_class": torch.optim.SGD} | options
    model = make_model(algorithm, TargetEnv(*BOX), settings, optimizer_kwargs={}, **options)
    Agent(model.policy).location_layer.bias.data.copy_(BIAS)
    return model


def add_explicit_penalty(monkeypatch, model, algorithm):
    """Make every `backward` of a loss that depends on the location add the penalty to it."""
    outputs = []
    masks = [slice(None)]
    backward = torch.Tensor.backward

    def record_output(_layer, _inputs, output):
        if output.requires_grad:
            outputs.append(output)

    def record_mask(*args):
        samples = get_samples(*args)
        masks.append(samples.mask > 0)
        return samples

    def backward_with_penalty(loss):
        if outputs:
            (gradient,) = torch.autograd.grad(
                loss, outputs[-1], allow_unused=True, retain_graph=True
            )
            if gradient is not None:
                location = convert_to_half_ranges(outputs.pop(), algorithm)
                loss = loss + compute_explicit_penalties(location)[masks[-1]].mean()
        backward(loss)

    Agent(model.policy).location_layer.register_forward_hook(record_output)
    monkeypatch.setattr(torch.Tensor, "backward", backward_with_penalty)
    if algorithm == "recurrent-ppo":
        get_samples = model.rollout_buffer._get_samples
        model.rollout_buffer._get_samples = record_mask


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("sac", {"ent_coef": "auto"}),
        ("sac", {"ent_coef": 0.0}),
        ("sac-v1", {}),
        ("tqc", {"ent_coef": "auto_0.1"}),
        ("crossq", {"ent_coef": "auto", "policy_delay": 2}),
        ("ppo", {"ent_coef": 0.1, "batch_size": 24}),
        ("ppo", {"vf_coef": 0.0, "clip_range": 1e-4, "clip_range_vf": 1e-4}),
        ("ppo", {"use_sde": True}),
        ("a2c", {}),
        ("recurrent-ppo", {"vf_coef": 0.0, "batch_size": 32}),
    ],
)
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
def test_training_equals_training_with_an_explicit_penalty(monkeypatch, algorithm, settings):
    step_count = 36 if algorithm in OFF_POLICY else 64
    settings = settings | {"gamma": 0.9}
    model = make_overshooting_model(algorithm, settings, bounds_penalty=WEIGHT).learn(step_count)
    reference = make_overshooting_model(algorithm, settings)
    add_explicit_penalty(monkeypatch, reference, algorithm)
    reference.learn(step_count)

    torch.testing.assert_close(model.policy.state_dict(), reference.policy.state_dict())
    if getattr(model, "log_ent_coef", None) is not None:
        torch.testing.assert_close(model.log_ent_coef, reference.log_ent_coef)


def compute_bias_gradient(model, compute_loss):
    torch.manual_seed(0)
    bias = Agent(model.policy).location_layer.bias
    return torch.autograd.grad(compute_loss(model.policy), bias, materialize_grads=True)[0]


@pytest.mark.parametrize(
    ("algorithm", "compute_loss"),
    [
        ("ppo", lambda policy: policy.evaluate_actions(OBSERVATIONS, torch.ones(6, 3))[0].sum()),
        ("ppo", lambda policy: sum(policy.evaluate_actions(OBSERVATIONS, torch.ones(6, 3))[1:])),
        ("ppo", lambda policy: policy.get_distribution(OBSERVATIONS).log_prob(torch.ones(6, 3))),
        ("sac", lambda policy: policy.actor.action_log_prob(OBSERVATIONS)[0]),
        ("sac", lambda policy: policy.actor(OBSERVATIONS, deterministic=True)),
    ],
)
def test_cloning_and_value_losses_get_no_penalty(algorithm, compute_loss):
    models = [make_overshooting_model(algorithm, bounds_penalty=weight) for weight in (WEIGHT, 0)]
    gradients = [compute_bias_gradient(m, lambda p: compute_loss(p).sum()) for m in models]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_each_stacked_run_gets_its_own_mean_in_the_dimensions_with_a_free_location():
    box = ActionBox(TargetEnv([-1] * 3, [1] * 3).action_space)
    head = ActionHead(Head(["clipped", "tanh", "truncated"], bounds_penalty=WEIGHT), box)
    location = torch.linspace(-3, 3, 24).reshape(2, 4, 3).requires_grad_()
    distribution = ActionHead.stack([head, head]).get_training_distribution(
        [location, torch.zeros_like(location)]
    )
    (gradient,) = torch.autograd.grad(0 * distribution.median.sum(), location)
    penalty = compute_explicit_penalties(location[..., [0, 2]]).mean(dim=1).sum()
    torch.testing.assert_close(gradient, torch.autograd.grad(penalty, location)[0])


def test_the_penalty_transfers_no_data_between_host_and_device():
    box = ActionBox(TargetEnv([-1] * 3, [1] * 3).action_space)
    head = ActionHead(Head("clipped-naive", bounds_penalty=WEIGHT), box).to(META)
    location = torch.zeros(4, 3, device=META, requires_grad=True)
    with forbid_host_transfers():
        head.get_training_distribution([location, location.detach()]).rsample().sum().backward()
    assert location.grad.is_meta


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_the_penalty_compiles_to_one_graph(algorithm):
    model = make_overshooting_model(algorithm, bounds_penalty=WEIGHT)

    def compute_loss(policy):
        if algorithm == "sac":
            results = policy.actor.action_log_prob(OBSERVATIONS)
        else:
            results = policy.evaluate_actions(OBSERVATIONS, torch.ones(6, 3))
        return 0 * sum(result.sum() for result in results)

    expected = compute_bias_gradient(model, compute_loss)
    compiled = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    assert expected[0] > 0
    torch.testing.assert_close(compute_bias_gradient(model, compiled), expected)


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_saved_models_and_policies_keep_the_weight(algorithm, tmp_path):
    model = make_model(algorithm, distribution="truncated", bounds_penalty=np.float32(0.5))
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy.pt")
    assert type(model).load(tmp_path / "model").policy.head.bounds_penalty == 0.5
    assert type(model.policy).load(tmp_path / "policy.pt").head.bounds_penalty == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"bounds_penalty": weight}, f"bounds_penalty must be .* but is {weight!r}")
            for weight in (-0.1, math.nan, math.inf, True, "1e-4", None)
        ),
        ({"distribution": "tanh"}, "bounds_penalty=0.3 needs a family .* 'tanh'"),
        ({"bounded_location": True}, "bounds_penalty=0.3 has no effect with bounded_location"),
    ],
)
def test_an_invalid_penalty_is_named_with_its_value(options, message):
    with pytest.raises(InputError, match=message):
        Head(**{"distribution": "clipped", "bounds_penalty": WEIGHT} | options)


def test_trpo_is_refused_before_it_changes_a_weight():
    model = make_overshooting_model("trpo", bounds_penalty=WEIGHT, net_arch=[])
    with pytest.raises(InputError, match=r"bounds_penalty=0\.3 cannot be used with TRPO"):
        model.learn(64)
    assert torch.equal(model.policy.action_net.bias, BIAS)

    variants = {"penalty": {"distribution": "clipped", "bounds_penalty": WEIGHT}}
    study = {"envs": "Pendulum-v1", "distributions": "penalty", "steps": 64, "variants": variants}
    with pytest.raises(InputError, match=r"variants\.penalty: bounds_penalty=0\.3 .* TRPO"):
        parse_study(study | {"algorithm": "trpo"})


def test_recurrent_ppo_is_refused_only_if_an_action_can_equal_its_padding():
    env = TargetEnv(0, 1)
    with pytest.raises(InputError, match=r"bounds_penalty=0\.3 .* pads its sequences"):
        make_model("recurrent-ppo", env, distribution="clipped", bounds_penalty=WEIGHT)
    model = make_model("recurrent-ppo", env, distribution="clipped-naive", bounds_penalty=WEIGHT)
    assert model.policy.head.bounds_penalty == WEIGHT
