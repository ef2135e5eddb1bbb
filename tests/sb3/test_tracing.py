"""`torch.export` and `torch.compile`, applied to a policy itself."""

import numpy as np
import pytest
import torch
from stable_baselines3 import SAC

from boundedpolicies import families
from boundedpolicies.errors import DivergedError
from boundedpolicies.sb3 import BoundaryCallback
from boundedpolicies.sb3.agent import Agent
from tests.envs import TargetEnv
from tests.models import make_model

BOX = ([-0.4, 3, 0], [0.4, 3, 10])
OBSERVATIONS = torch.linspace(-1, 1, 4).unsqueeze(1)
BUILT_IN_FAMILIES = [
    name for name, cls in families().items() if cls.__module__.startswith("boundedpolicies.")
]


class DeterministicPolicy(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy.eval()

    def forward(self, observations):
        return self.policy(observations, deterministic=True)


class DeterministicRecurrentPolicy(DeterministicPolicy):
    def forward(self, observations, hidden, cell, episode_starts):
        distribution, states = self.policy.get_distribution(
            observations, (hidden, cell), episode_starts
        )
        return distribution.mode(), states


@pytest.mark.parametrize(
    ("algorithm", "distribution"),
    [
        *(("sac", name) for name in BUILT_IN_FAMILIES if families()[name].has_rsample),
        *(("ppo", name) for name in BUILT_IN_FAMILIES),
        ("tqc", "beta"),
        ("crossq", "truncated"),
        ("ppo", ["beta", "tanh", "clipped"]),
    ],
)
def test_an_exported_policy_matches_eager_on_other_observations(algorithm, distribution):
    module = DeterministicPolicy(
        make_model(algorithm, TargetEnv(*BOX), distribution=distribution).policy
    )
    program = torch.export.export(module, (torch.zeros_like(OBSERVATIONS),))
    torch.testing.assert_close(program.module()(OBSERVATIONS), module(OBSERVATIONS))


def test_an_exported_recurrent_policy_resets_its_states_at_episode_starts():
    policy = make_model("recurrent-ppo", TargetEnv(*BOX), distribution="beta").policy
    module = DeterministicRecurrentPolicy(policy)
    hidden, cell = torch.randn(2, 1, 2, 8)  # Two sequences of two steps each.
    program = torch.export.export(module, (OBSERVATIONS, hidden, cell, torch.zeros(4)))
    inputs = (OBSERVATIONS, hidden, cell, torch.tensor([1.0, 0, 0, 1]))
    torch.testing.assert_close(program.module()(*inputs), module(*inputs))


def test_a_compiled_policy_is_one_graph_and_still_rejects_nan():
    policy = make_model("ppo", TargetEnv(*BOX), distribution="clipped").policy
    compiled = torch.compile(policy, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(OBSERVATIONS, True), policy(OBSERVATIONS, True))
        with pytest.raises(DivergedError, match="NaN"):
            compiled(OBSERVATIONS * np.nan, True)


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_an_agent_unwraps_a_compiled_policy(algorithm):
    policy = make_model(algorithm, TargetEnv(*BOX), distribution="beta").policy
    agent = Agent(torch.compile(policy, backend="eager"))
    assert agent.policy is policy
    assert agent.head.name == "beta"


def test_an_agent_unwraps_a_compiled_actor():
    policy = SAC("MlpPolicy", TargetEnv(), policy_kwargs={"net_arch": [8]}).policy
    actor = policy.actor
    policy.actor = torch.compile(actor, backend="eager")
    assert Agent(policy).network is actor


def test_the_callback_logs_a_compiled_policy():
    model = make_model("sac", distribution="clipped", spread=0.01)
    model.policy = torch.compile(model.policy, backend="eager")
    model.learn(4, BoundaryCallback(4))
    assert model.logger.name_to_value["bounds/realised_spread"] == pytest.approx(0.01, rel=0.01)
