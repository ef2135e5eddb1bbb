"""The verdicts "unlearned" and "mismatch", on agents whose quality is known."""

from collections import deque

import gymnasium as gym
import pytest
import torch
from stable_baselines3 import PPO, SAC

from boundedpolicies.diagnose import diagnose
from boundedpolicies.tasks import ENV_ID
from tests.envs import TargetEnv


def get_problem_kinds(model, env, **options):
    return [problem.kind for problem in diagnose(model, env, **options).problems]


def make_linear_model(env, weight, bias, log_std=-3.0):
    """Return PPO whose mean action is weight × observation + bias, with one recorded update."""
    model = PPO("MlpPolicy", env, policy_kwargs={"net_arch": [], "log_std_init": log_std})
    torch.nn.init.constant_(model.policy.action_net.weight, weight)
    torch.nn.init.constant_(model.policy.action_net.bias, bias)
    model._n_updates = 1
    return model


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_an_untrained_agent_is_unlearned(algorithm, seed):
    options = {"buffer_size": 1} if algorithm is SAC else {}
    model = algorithm("MlpPolicy", ENV_ID, seed=seed, policy_kwargs={"net_arch": [16]}, **options)
    assert get_problem_kinds(model, ENV_ID, episodes=4)[:1] == ["unlearned"]


@pytest.mark.parametrize(
    ("env", "weight", "bias", "log_std", "expected"),
    [
        # The best action is 0.3 + 0.5 × observation in TargetEnv, and about 0.5 in Drift.
        ("Aim-v0", 0.5, 0.3, -3, []),
        ("Aim-v0", 0.3, 0.2, -3, []),
        ("Aim-v0", 0.1, 0.06, -3, ["unlearned"]),
        (ENV_ID, 0, 0.4, -3, []),
        (ENV_ID, 0, 0.05, -3, ["unlearned"]),
        (ENV_ID, 0, 0.4, 0.5, ["unlearned", "saturated"]),
    ],
)
def test_the_verdict_depends_on_the_size_of_the_gain(env, weight, bias, log_std, expected):
    assert get_problem_kinds(make_linear_model(env, weight, bias, log_std), env) == expected


def test_weights_without_updates_are_healthy_only_if_no_trivial_policy_is_better():
    for bias, expected in [(0.4, ["unlearned"]), (0.5, [])]:
        model = make_linear_model(ENV_ID, 0, bias)
        model._n_updates = 0
        assert get_problem_kinds(model, ENV_ID) == expected


def test_training_returns_may_be_from_inside_a_reward_wrapper():
    class ScaleReward(gym.RewardWrapper):
        def reward(self, reward):
            return 0.1 * reward

    def make_env():
        return ScaleReward(gym.wrappers.TransformReward(TargetEnv(), lambda reward: reward + 1))

    optimal = make_linear_model(make_env(), 0.5, 0.3)
    optimal.ep_info_buffer = deque([{"r": 4.98}, {"r": 4.99}] * 5)
    assert get_problem_kinds(optimal, make_env) == []
    inverted = make_linear_model(make_env(), -0.5, -0.6)
    inverted.ep_info_buffer = optimal.ep_info_buffer
    assert get_problem_kinds(inverted, make_env) == ["mismatch"]
