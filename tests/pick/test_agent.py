"""`pick` with a trained model."""

import json

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from typer.testing import CliRunner

from boundedpolicies.cli import app
from boundedpolicies.environments import Task
from boundedpolicies.errors import InputError
from boundedpolicies.pick import pick
from boundedpolicies.pick.agent import inspect_agent, load_agent
from boundedpolicies.pick.isolation import IsolatedCaller
from boundedpolicies.pick.probe import Dimension
from tests.envs import WideRangeEnv


def create_linear_model(env, gain):
    """Return a model whose action is (0.9, `gain` × observation), which is optimal at gain 1."""
    model = PPO("MlpPolicy", env, policy_kwargs={"net_arch": []}, seed=0)
    with torch.no_grad():
        model.policy.action_net.weight.copy_(torch.tensor([[0.0], [gain]]))
        model.policy.action_net.bias.copy_(torch.tensor([0.9, 0.0]))
        model.policy.log_std.copy_(torch.tensor([0.5, 0.1]).log())
    return model


def test_a_saved_agent_suggests_a_range_without_a_budget(tmp_path):
    create_linear_model(WideRangeEnv(), gain=1).save(tmp_path / "model.zip")
    arguments = ["pick", "tests.envs:Rover-v0", "--algorithm", "ppo", "--json"]
    result = CliRunner().invoke(app, [*arguments, "--model", str(tmp_path / "model.zip")])
    choice = json.loads(result.stdout)
    assert (choice["answer"], choice["evidence"]) == ("probe", "probe")
    (first_low, low), (first_high, high) = choice["action_range"]
    assert (first_low, first_high) == (0, 1)
    assert -3 < low < -1 < 1 < high < 3
    scope = {"env": WideRangeEnv()}
    exec(choice["code"], scope)
    assert scope["model"].action_space.high[1] == pytest.approx(high)


def test_an_agent_that_has_not_learned_suggests_no_range():
    choice = pick(WideRangeEnv, model=create_linear_model(WideRangeEnv(), gain=-3))
    assert choice.action_range is None
    assert "has trained longer" in choice.reason


def test_a_worker_applies_the_statistics_and_refuses_a_range_that_costs_return():
    env = VecNormalize(make_vec_env(WideRangeEnv))
    env.obs_rms.var = np.array([0.01])
    model = create_linear_model(env, gain=0.1)
    loaded = load_agent(model, None, Task.from_env(WideRangeEnv))
    assert model.env is env
    # As if the probe had mistaken actions beyond ±0.2 for saturated ones.
    dimensions = [Dimension((0, 1), (0, 1)), Dimension((-100, 100), (-0.2, 0.2))]
    caller = IsolatedCaller(np.inf)
    try:
        findings = caller.call_function(lambda: inspect_agent(loaded, dimensions, 0))
    finally:
        caller.close()
    assert findings.mean_return == pytest.approx(0, abs=1e-4)
    ((_, (_, high)),) = findings.ranges
    assert 1 < high < 3


def test_missing_statistics_are_refused():
    model = create_linear_model(WideRangeEnv(), gain=1)
    with pytest.raises(InputError, match="model has no observation statistics"):
        pick(WideRangeEnv, model=model, normalize_observations=True)
