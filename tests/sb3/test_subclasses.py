"""Users' subclasses of the bounded policies."""

import inspect
import io

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from boundedpolicies.engines.algorithms import ALGORITHMS, get_algorithm_classes
from boundedpolicies.sb3 import BoundedActorCriticPolicy
from boundedpolicies.sb3.agent import Agent
from tests.envs import TargetEnv
from tests.models import OFF_POLICY, SETTINGS

OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


def append_activation(layer):
    return nn.Sequential(layer, nn.Tanh())


def replace_layer(layer):
    return nn.Linear(layer.in_features, layer.out_features)


def create_modified_model(algorithm, modify_layer, distribution="clipped", **options):
    algorithm_class, policy_class = get_algorithm_classes(algorithm)

    class ModifiedPolicy(policy_class):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            if algorithm in OFF_POLICY:
                self.actor.mu = modify_layer(self.actor.mu)
            else:
                self.action_net = modify_layer(self.action_net)

    options |= {"distribution": distribution, "net_arch": [8]}
    env = TargetEnv([-0.4, 0], [0.4, 10])
    return algorithm_class(ModifiedPolicy, env, policy_kwargs=options, **SETTINGS[algorithm])


@pytest.mark.parametrize("algorithm", ["sac", "crossq", "ppo"])
@pytest.mark.parametrize("modify_layer", [append_activation, replace_layer])
def test_a_subclass_that_modifies_the_output_layer_loads_its_own_file(algorithm, modify_layer):
    model = create_modified_model(algorithm, modify_layer)
    file = io.BytesIO()
    model.save(file)
    expected, _ = Agent(model.policy.eval()).get_distribution(OBSERVATIONS)
    actual, _ = Agent(type(model).load(file).policy.eval()).get_distribution(OBSERVATIONS)
    np.testing.assert_array_equal(actual.loc, expected.loc)
    np.testing.assert_array_equal(actual.scale, expected.scale)


def test_a_wrapped_output_layer_still_records_its_family_and_units():
    source = create_modified_model("ppo", append_activation)
    with pytest.raises(RuntimeError, match="belong to a 'clipped' policy"):
        create_modified_model("ppo", append_activation, "beta").set_parameters(
            source.get_parameters()
        )
    target = create_modified_model("ppo", append_activation, spread=0.1)
    target.set_parameters(source.get_parameters())
    expected, _ = source.predict(OBSERVATIONS, deterministic=True)
    np.testing.assert_array_equal(target.predict(OBSERVATIONS, deterministic=True)[0], expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_subclass_can_pass_stock_arguments_by_position(algorithm):
    algorithm_class, policy_class = get_algorithm_classes(algorithm)

    class PositionalPolicy(policy_class):
        def __init__(self, observation_space, action_space, lr_schedule, **kwargs):
            super().__init__(observation_space, action_space, lr_schedule, [7], nn.ELU, **kwargs)

    options = {"distribution": "beta"}
    model = algorithm_class(
        PositionalPolicy, TargetEnv(), policy_kwargs=options, **SETTINGS[algorithm]
    )
    agent = Agent(model.policy)
    assert agent.location_layer.in_features == 7
    assert any(isinstance(module, nn.ELU) for module in agent.network.modules())


def test_forwarding_every_stock_default_by_position_leaves_spread_in_effect():
    parameters = list(inspect.signature(ActorCriticPolicy).parameters.values())
    defaults = [parameter.default for parameter in parameters[3:]]

    class ForwardingPolicy(BoundedActorCriticPolicy):
        def __init__(self, *args, use_sde, **kwargs):
            super().__init__(*args, *defaults, **kwargs)

    model = PPO(
        ForwardingPolicy, TargetEnv(), policy_kwargs={"distribution": "tanh", "spread": 0.1}
    )
    assert model.policy.log_std.exp().item() == pytest.approx(0.2)


def test_duplicate_and_surplus_positional_arguments_are_rejected():
    env = TargetEnv()
    required = (env.observation_space, env.action_space, lambda _: 1e-3)
    with pytest.raises(TypeError, match=r"multiple values for \['net_arch'\]"):
        BoundedActorCriticPolicy(*required, [8], net_arch=[4], distribution="tanh")
    with pytest.raises(TypeError, match="but got 40"):
        BoundedActorCriticPolicy(*required, *[None] * 40, distribution="tanh")
