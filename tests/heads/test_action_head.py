"""`ActionHead`: output counts, stock policies and stacking."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO, SAC

from boundedpolicies import TanhGaussian
from boundedpolicies.heads import ActionBox, ActionHead, Head
from boundedpolicies.heads.clamp import clamp_with_inward_gradient
from boundedpolicies.sb3 import convert, export_module
from boundedpolicies.sb3.agent import Agent
from tests.envs import TargetEnv
from tests.models import make_model

OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


class FourOutputGaussian(TanhGaussian):
    """Its location is outputs[0] + outputs[2] − 2 × outputs[3]."""

    output_count = 4

    @classmethod
    def from_policy(cls, location, log_scale, extra_outputs):
        added, subtracted = extra_outputs.unbind(-1)
        return super().from_policy(location + added - 2 * subtracted, log_scale)


def create_box(low, high):
    return ActionBox(spaces.Box(np.float32(low), np.float32(high)))


def predict_actions(model):
    return model.predict(OBSERVATIONS, deterministic=True)[0]


def test_each_family_receives_its_own_number_of_outputs():
    options = Head([FourOutputGaussian, "beta", "tanh"])
    head = ActionHead(options, create_box([-1, 2, -1], [1, 2, 1]))
    outputs = torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0))
    combined = outputs[0] + outputs[2] - 2 * outputs[3]
    expected = torch.stack([combined[:, 0], outputs[0, :, 2]], dim=1).tanh()
    assert head.output_count == 4
    distribution = head.get_distribution([outputs[0], outputs[1], outputs[2:].movedim(0, -1)])
    torch.testing.assert_close(distribution.median, expected)


@pytest.mark.parametrize("algorithm", ["sac", "ppo", "trpo"])
def test_extra_outputs_start_at_zero_and_are_trained_saved_and_exported(algorithm):
    model = make_model(algorithm, TargetEnv([0, -5], [10, -3]), distribution=FourOutputGaussian)
    reference = make_model(algorithm, TargetEnv([0, -5], [10, -3]), distribution="tanh")
    np.testing.assert_array_equal(predict_actions(model), predict_actions(reference))

    model.learn(64)
    assert Agent(model.policy).network.extra_output_layer.bias.all()
    file = io.BytesIO()
    model.save(file)
    expected = predict_actions(model)
    np.testing.assert_array_equal(predict_actions(type(model).load(file)), expected)
    np.testing.assert_allclose(
        export_module(model)(torch.tensor(OBSERVATIONS)), expected, atol=1e-5
    )
    copied = convert(model, FourOutputGaussian, quiet=True)
    np.testing.assert_allclose(predict_actions(copied), expected, atol=1e-5)


def test_a_family_without_a_location_and_a_scale_is_rejected():
    class OneOutputGaussian(TanhGaussian):
        output_count = 1

    with pytest.raises(ValueError, match="output_count=1"):
        Head(OneOutputGaussian)


@pytest.mark.parametrize("algorithm_class", [SAC, PPO])
def test_a_stock_head_matches_its_policy(algorithm_class):
    env = TargetEnv([0, -5], [10, 3])
    model = algorithm_class("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]})
    agent = Agent(model.policy)
    with agent.record_features() as features:
        expected = predict_actions(model)
    outputs = agent.compute_outputs(features[0])
    median = agent.action_head.get_distribution(outputs).median
    np.testing.assert_allclose(agent.box.to_env_action(median).detach(), expected, atol=1e-5)

    outputs = torch.broadcast_tensors(*outputs)
    distribution = agent.action_head.get_training_distribution(outputs)
    actions, log_probs = distribution.rsample_and_log_prob()
    if agent.on_policy:
        actions = distribution.sample_to_store()
        log_probs = distribution.log_likelihood(actions)
    sb3_distribution = agent.network.action_dist.proba_distribution(*outputs)
    expected = sb3_distribution.log_prob(actions)
    torch.testing.assert_close(log_probs.sum(1), expected, atol=1e-3, rtol=0)


def test_stacked_heads_keep_their_own_units():
    heads = [
        ActionHead(Head("tanh"), create_box([-1], [1])),
        ActionHead(Head("tanh", 0.1), create_box([-0.25], [0.25]), on_policy=True),
        ActionHead(Head("tanh"), create_box([0], [8]), on_policy=True, in_task_units=True),
    ]
    outputs = torch.randn(2, 3, 5, 1, generator=torch.Generator().manual_seed(0))
    stacked = ActionHead.stack(heads).get_distribution(outputs.unbind())
    for index, head in enumerate(heads):
        expected = head.get_distribution(outputs[:, index].unbind())
        assert torch.equal(stacked.loc[index], expected.loc)
        assert torch.equal(stacked.scale[index], expected.scale)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(-30, 30), st.integers(-3, 3))
def test_the_clamp_blocks_only_outward_gradients(value, gradient):
    values = torch.tensor(float(value), requires_grad=True)
    clamped = clamp_with_inward_gradient(values, -20, 2)
    clamped.backward(torch.tensor(float(gradient)))
    is_outward = (value > 2 and gradient < 0) or (value < -20 and gradient > 0)
    assert clamped == np.clip(value, -20, 2)
    assert values.grad == (0 if is_outward else gradient)
