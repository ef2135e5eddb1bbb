"""The rollout loop, the random baseline and the evaluation actions, against known answers."""

import dataclasses
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from stable_baselines3 import PPO

from boundedpolicies.diagnose import diagnose
from boundedpolicies.engines import ENGINES, Run, Setup, Supervisor
from boundedpolicies.environments import Task
from boundedpolicies.evaluation import (
    collect_episodes,
    compute_random_returns,
    create_open_loop_policy,
)
from boundedpolicies.heads import Head, StockHead

UNIT_BOX = gym.spaces.Box(-1, 1, (1,), np.float32)


class Countdown(gym.Env):
    """An episode lasts `seed` steps, and each reward is the action. It reuses its observation."""

    observation_space = gym.spaces.Box(0, 100, (1,), np.float32)
    action_space = UNIT_BOX

    def reset(self, *, seed=None, options=None):
        self.remaining = np.float32([seed])
        return self.remaining, {}

    def step(self, action):
        assert self.remaining[0] > 0
        self.remaining -= 1
        return self.remaining, action[0], self.remaining[0] == 0, False, {}


class Tracking(gym.Env):
    """Each of 20 steps costs the squared distance to a new random target."""

    observation_space = action_space = UNIT_BOX

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.step_count = 0
        self.target = self.sample_target()
        return self.target, {}

    def sample_target(self):
        return self.np_random.uniform(-1, 1, 1).astype(np.float32)

    def step(self, action):
        reward = -((action[0] - self.target[0]) ** 2)
        self.target = self.sample_target()
        self.step_count += 1
        return self.target, reward, False, self.step_count == 20, {}


class TorchTracking(Tracking):
    def sample_target(self):
        return torch.randn(1, generator=self.generator).clamp(-1, 1).numpy()


class ActionReward(gym.Env):
    """One step from a constant state. The reward is the action, so a return shows the action."""

    observation_space = action_space = UNIT_BOX

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), action[0], True, False, {}


@dataclasses.dataclass
class ModelRecorder(Supervisor):
    model: object = None

    def save_model(self, run, model, wrappers):
        self.model = model


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=7),
    env_count=st.integers(1, 4),
    max_steps=st.none() | st.integers(1, 9),
)
def test_episodes_are_independent_of_batch_size(lengths, env_count, max_steps):
    envs = [Countdown() for _ in range(env_count)]
    policy = create_open_loop_policy(itertools.repeat([0.5]))
    episodes = collect_episodes(policy, envs, lengths, max_steps=max_steps, keep_observations=True)
    for length, episode in zip(lengths, episodes, strict=True):
        expected = list(reversed(range(length)))[:max_steps]
        assert [observation[0] for observation in episode.observations] == expected
        assert episode.total_reward == 0.5 * len(expected)


def test_random_baseline_is_independent_of_the_environment_stream():
    # The difference of two independent uniforms on [−1, 1] has variance 2/3.
    returns = compute_random_returns(Tracking(), range(200))
    assert returns.mean() == pytest.approx(-20 * 2 / 3, abs=4 * stats.sem(returns))


def test_policy_noise_is_independent_of_the_environment_stream():
    # The policy's action and the target are both clipped standard normals.
    model = PPO("MlpPolicy", TorchTracking(), policy_kwargs={"net_arch": []}, device="cpu")
    torch.nn.init.zeros_(model.policy.action_net.weight)
    assert diagnose(model, TorchTracking, episodes=1).returns["stochastic"] < -5


def train_on_action_reward(engine, head, **setup_fields):
    hyperparameters = {"net_arch": [8], "learning_starts": 4, "batch_size": 8}
    hyperparameters |= {"learning_rate": 0.02, "ent_coef": 0.1}
    setup = Setup(Task("action", ActionReward), 20, "sac", hyperparameters, 2, **setup_fields)
    recorder = ModelRecorder()
    (outcome,) = ENGINES[engine].train([Run(setup, head, seed=0)], recorder)
    return outcome, recorder.model


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("head", "squash"),
    [
        (Head("tanh", spread=1.0, learn_spread=False), np.tanh),
        (Head("clipped-naive", spread=1.0, learn_spread=False), lambda x: np.clip(x, -1, 1)),
        (StockHead.from_algorithm_type(on_policy=False), np.tanh),
    ],
    ids=["tanh", "clipped-naive", "stock"],
)
def test_mean_action_return_executes_the_mean(engine, head, squash):
    outcome, model = train_on_action_reward(engine, head, evaluations=2)
    location, log_scale, _ = model.actor.get_action_dist_params(torch.ones(1, 1))
    gaussian = stats.norm(location.item(), log_scale.exp().item())
    mean, _ = integrate.quad(lambda x: squash(x) * gaussian.pdf(x), -30, 30, points=[-1, 1])
    median = squash(location.item())
    assert abs(mean - median) > 0.01
    assert outcome.measures["mean_action_return"] == pytest.approx(mean, abs=1e-5)
    assert outcome.measures["return"] == pytest.approx(median, abs=1e-5)
    assert outcome.evaluations[-1] == outcome.measures["mean_action_return"]


def test_curve_statistic_selects_the_action_of_every_evaluation():
    curves = {}
    for statistic, curve_statistic in [
        ("median", "mean"),
        ("mean", "deterministic"),
        ("median", "deterministic"),
    ]:
        head = Head("beta-wide", spread=1.0, learn_spread=False, deterministic=statistic)
        outcome, _ = train_on_action_reward(
            "lockstep", head, evaluations=2, curve_statistic=curve_statistic
        )
        curves[statistic, curve_statistic] = np.array(outcome.evaluations)
    assert curves["median", "mean"].tolist() == curves["mean", "deterministic"].tolist()
    assert (curves["median", "deterministic"] > curves["median", "mean"]).all()
