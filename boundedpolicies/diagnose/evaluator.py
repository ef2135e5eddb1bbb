"""Evaluates baselines and variants of a policy, with the episode seeds of its own rollouts."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..analysis.differences import Sample, estimate_difference, has_learned
from ..analysis.statistics import Interval
from ..engines.evaluation import AgentRollout, evaluate_agent
from ..environments import Env
from ..errors import TaskError
from ..evaluation import collect_episodes, create_open_loop_policy
from ..sb3.agent import Agent
from ..sb3.measures import Array

_MAX_CLAMPED_EPISODES = 10
_SOBOL_ACTION_COUNT = 8
_MEAN_ACTION_FACTORS = (1, 2, 4)
#: An untrained network's outputs are small, so a multiple of them may return far more.
AMPLIFICATION_FACTOR = 4


@dataclass(frozen=True)
class PolicyEvaluator:
    """Evaluates the policies that an agent is compared with, each only when it is needed.

    All returns have shape (len(seeds),). Actions are on [−1, 1], without constant dimensions.

    Attributes:
        agent: The diagnosed policy.
        envs: Instances of its task, with its preprocessing.
        seeds: The seed of each episode.
        deterministic: The agent's deterministic rollouts.
        stochastic_returns: The agent's returns with its noise.
        random_returns: The returns of the uniformly random policy.
    """

    agent: Agent
    envs: list[Env]
    seeds: list[int]
    deterministic: AgentRollout
    stochastic_returns: Array
    random_returns: Array

    def evaluate_clamped(self, low: Array, high: Array) -> tuple[float, Interval]:
        """Return the mean return with each action clamped, and the interval of its change.

        Args:
            low: The lower limit of each variable dimension, on [−1, 1].
            high: The upper limit, likewise.
        """
        bounds = torch.tensor(np.array([low, high], np.float32))
        seeds = self.seeds[:_MAX_CLAMPED_EPISODES]
        returns = self._evaluate_transformed(lambda action: action.cpu().clamp(*bounds), seeds)
        own_sample = Sample.from_returns(self.deterministic.returns[: len(seeds)])
        change = estimate_difference(Sample.from_returns(returns), own_sample)
        return float(returns.mean()), change.interval

    def has_learned_over(self, baseline_returns: Array) -> bool:
        """Return whether the agent's deterministic returns are significantly above a baseline's."""
        own_sample = Sample.from_returns(self.deterministic.returns)
        return has_learned(own_sample, Sample.from_returns(baseline_returns))

    @functools.cached_property
    def center_returns(self) -> Array:
        """The returns of the constant action at the centre of the box."""
        return self._evaluate_constant(
            torch.zeros(len(self.agent.box.variable_dimensions)), self.seeds
        )

    @functools.cached_property
    def best_constant_returns(self) -> Array:
        """The returns of the candidate constant action with the highest first-episode return."""
        mean_action = self.deterministic.actions.mean(dim=0)
        candidates = [(factor * mean_action).clamp(-1, 1) for factor in _MEAN_ACTION_FACTORS]
        sobol_points = torch.quasirandom.SobolEngine(len(mean_action)).draw(_SOBOL_ACTION_COUNT)
        candidates += list(2 * sobol_points - 1)
        best_action = max(
            candidates, key=lambda action: self._evaluate_constant(action, self.seeds[:1])[0]
        )
        returns = self._evaluate_constant(best_action, self.seeds)
        return max(returns, self.center_returns, key=np.mean)

    @functools.cached_property
    def amplified_returns(self) -> Array:
        """The returns with each deterministic action multiplied by `AMPLIFICATION_FACTOR`."""
        try:
            return self._evaluate_transformed(
                lambda action: AMPLIFICATION_FACTOR * action, self.seeds
            )
        except TaskError:  # Such actions may destabilise a simulator that the agent's own do not.
            return np.full(len(self.seeds), -np.inf)

    def _evaluate_transformed(
        self, transform: Callable[[Tensor], Tensor], seeds: list[int]
    ) -> Array:
        return evaluate_agent(
            self.agent, self.envs, seeds, True, transform_actions=transform
        ).returns

    def _evaluate_constant(self, unit_action: Tensor, seeds: list[int]) -> Array:
        action = self.agent.box.to_env_action(unit_action).numpy()[0]
        policy = create_open_loop_policy(itertools.repeat(action))
        try:
            episodes = collect_episodes(policy, self.envs, seeds)
        except TaskError:  # As in `amplified_returns`.
            if not unit_action.any():
                raise
            return np.full(len(seeds), -np.inf)
        return np.array([episode.total_reward for episode in episodes])
