"""The remedies that `diagnose` advises, and its verdicts on discrete and mixture policies."""

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy

from boundedpolicies.diagnose import diagnose
from boundedpolicies.distributions import ClippedGaussian
from boundedpolicies.sb3 import BoundaryCallback, convert
from boundedpolicies.sb3.agent import Agent
from boundedpolicies.sb3.measures import compute_action_histogram
from tests.envs import TargetEnv
from tests.models import SETTINGS, make_model

OBSERVATIONS = np.linspace(-1, 1, 5, dtype=np.float32)[:, None]


class UnusedDimensionEnv(TargetEnv):
    """Only the second action dimension has an effect. Its optimum is at 3/4 of the range."""

    def __init__(self, low=-1):
        super().__init__([low, low], [1, 1])

    def compute_error(self, action, cue):
        low = self.action_space.low[1]
        return float((action[1] - low) / (1 - low) - 0.75) ** 2


class CustomGaussian(ClippedGaussian):
    pass


def diagnose_overshoot(model, env):
    """Move the unused dimension's location outside the box, and return the resulting problem."""
    layer = Agent(model.policy).location_layer
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor([3, 0.5])
    problem = diagnose(model, env, episodes=3).problems[-1]
    assert (problem.kind, problem.dimensions) == ("saturated", [0])
    return problem


def run_call(call, model):
    scope = {"model": model, "convert": convert}
    exec(call, scope)
    return scope["model"]


@pytest.mark.parametrize(
    ("algorithm", "options", "expected"),
    [
        ("sac", {"deterministic": "mean"}, {"inward_gradient": True}),
        ("sac", {"distribution": CustomGaussian}, {"inward_gradient": True}),
        ("tqc", {"straight_through": True}, {"inward_gradient": True, "straight_through": False}),
        ("sac", {"inward_gradient": True}, {"bounds_penalty": 0.1}),
        ("sac", {"distribution": ["truncated", "clipped"]}, {"bounds_penalty": 0.1}),
        ("recurrent-ppo", {"bounds_penalty": 1e-4}, {"bounds_penalty": 0.1}),
        (
            "ppo",
            {"distribution": ["clipped", "discretized"], "distribution_kwargs": {"n_bins": 5}},
            {"bounds_penalty": 0.1},
        ),
    ],
)
def test_the_advised_call_adds_a_remedy_and_keeps_the_policy(algorithm, options, expected):
    env = UnusedDimensionEnv()
    model = make_model(algorithm, env, **{"distribution": "clipped", "spread": 0.02} | options)
    problem = diagnose_overshoot(model, env)
    converted = run_call(problem.call, model)
    assert next(iter(expected)) in problem.advice
    assert converted.policy.head.policy_kwargs == model.policy.head.policy_kwargs | expected
    actions = [m.predict(OBSERVATIONS, deterministic=True)[0] for m in (model, converted)]
    np.testing.assert_array_equal(*actions)


def test_the_advised_penalty_reduces_the_overshoot_of_stock_ppo():
    env = UnusedDimensionEnv()
    policy_kwargs = {"net_arch": [16], "log_std_init": -0.7}
    model = PPO("MlpPolicy", env, gamma=0, seed=0, policy_kwargs=policy_kwargs, **SETTINGS["ppo"])
    converted = run_call(diagnose_overshoot(model, env).call, model)
    overshoots = []
    for candidate in (model, converted):
        distribution, _ = Agent(candidate.learn(2048).policy).get_distribution(OBSERVATIONS)
        overshoots.append(distribution.overshoot[:, 0].mean())
    assert overshoots[0] > 0.8  # Both started at 1.
    assert overshoots[1] < 0.4


@pytest.mark.parametrize(
    ("algorithm", "low", "options"),
    [("trpo", -1, {}), ("recurrent-ppo", 0, {}), ("ppo", -1, {"bounds_penalty": 0.1})],
)
def test_another_family_is_advised_if_no_option_can_help(algorithm, low, options):
    env = UnusedDimensionEnv(low)
    model = make_model(algorithm, env, distribution="clipped", spread=0.02, **options)
    problem = diagnose_overshoot(model, env)
    assert problem.call == 'model = convert(model, distribution="beta")'
    if options:  # One conversion suffices, because each needs 4,096 steps.
        assert run_call(problem.call, model).policy.head.options["distribution"] == "beta"


def test_no_call_is_printed_for_a_policy_class_that_convert_refuses():
    class CustomPolicy(ActorCriticPolicy):
        pass

    env = UnusedDimensionEnv()
    model = PPO(CustomPolicy, env, seed=0, policy_kwargs={"log_std_init": -3})
    assert diagnose_overshoot(model, env).call is None


@pytest.mark.parametrize(
    ("bin_count", "location", "is_saturated"), [(2, 3, False), (3, 0, False), (3, 3, True)]
)
def test_a_discrete_policy_is_saturated_only_well_above_a_uniform_one(
    bin_count, location, is_saturated
):
    env = TargetEnv()
    options = {"distribution": "discretized", "distribution_kwargs": {"n_bins": bin_count}}
    model = make_model("ppo", env, spread=0.4, **options)
    model.policy.action_net.bias.data.fill_(location)
    diagnosis = diagnose(model, env, episodes=3)
    assert diagnosis.dimensions["boundary_mass"][0] > 0.3
    assert any(problem.kind == "saturated" for problem in diagnosis.problems) == is_saturated


def test_evenly_spaced_actions_give_a_flat_histogram():
    actions = torch.arange(-40, 40, 2).unsqueeze(1) / 40
    np.testing.assert_array_equal(compute_action_histogram(actions), np.full((1, 40), 1 / 40))


@pytest.mark.parametrize(
    ("algorithm", "distribution"),
    [("ppo", "discretized"), ("sac", "mixture"), ("ppo", ["mixture", "discretized"])],
)
def test_the_callback_and_diagnose_agree_with_sampled_actions(algorithm, distribution):
    env = TargetEnv([-1, -1], [1, 1])
    model = make_model(algorithm, env, {"learning_rate": 1e-12}, distribution=distribution)
    agent = Agent(model.policy)
    agent.location_layer.weight.data.zero_()
    agent.location_layer.bias.data.fill_(1.5)
    model.set_logger(Logger(None, []))
    model.learn(32, callback=BoundaryCallback(log_freq=32), log_interval=None)
    actions, _ = model.predict(np.zeros((20_000, 1), np.float32))
    dimensions = diagnose(model, env, episodes=2).dimensions
    expected = {
        "boundary_mass": (np.abs(actions) >= 0.99).mean(axis=0),
        "realised_spread": actions.std(axis=0) / 2,
        "overshoot": [0, 0],
    }
    for name, values in expected.items():
        logged = [model.logger.name_to_value[f"bounds_{index}/{name}"] for index in (0, 1)]
        np.testing.assert_allclose(logged, values, atol=0.01)
        np.testing.assert_allclose(dimensions[name], values, atol=0.01)
