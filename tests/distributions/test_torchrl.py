"""The manual's recipe for TorchRL, through TorchRL's own collector and PPO loss."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded
from torchrl.envs import ExplorationType, set_exploration_type

from boundedpolicies import family
from docs.examples import torchrl_ppo

FAMILY_NAMES = ["tanh", "clipped", "truncated", "beta", "discretized", "mixture"]
LOW = torch.tensor([0.0, -2.2])
HIGH = torch.tensor([10.0, 2.9])


@pytest.mark.parametrize("name", ["clipped", "discretized"])
def test_the_example_learns(name):
    _, rewards = torchrl_ppo.train(name, iteration_count=6)
    assert rewards[-1] > rewards[0] / 2  # Rewards are negative, with an optimum near 0.


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_the_actor_sums_log_probs_and_takes_the_deterministic_action(name):
    torch.manual_seed(0)
    actor = torchrl_ppo.make_actor(family(name), 3, Bounded(LOW, HIGH))
    for parameter in actor.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    inputs = TensorDict(observation=torch.randn(50, 3), batch_size=[50])
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        sampled = actor(inputs.clone())
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        deterministic_actions = actor(inputs.clone())["action"]

    unit = actor.get_dist(inputs).base_dist.unit
    half_range = (HIGH - LOW) / 2
    torch.testing.assert_close(deterministic_actions, LOW + half_range * (unit.deterministic + 1))

    unit_actions = ((sampled["action"] - LOW) / half_range - 1).clamp(-1, 1)
    is_on_bound = unit_actions.abs() == 1
    is_mass = (name == "discretized") | (is_on_bound & (name == "clipped"))
    expected_log_probs = (unit.log_prob(unit_actions) - half_range.log() * ~is_mass).sum(-1)
    assert expected_log_probs.isfinite().all()
    torch.testing.assert_close(sampled["action_log_prob"], expected_log_probs, atol=1e-3, rtol=0)
