"""The scalars that a run logs as it trains. Both engines log at the same steps, with SB3's tags."""

import collections
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from ..environments.episodes import EpisodeLog
from ..errors import DivergedError
from ..sb3.agent import Agent
from ..sb3.callback import compute_boundary_scalars
from .algorithms import is_on_policy
from .evaluation import stack_observations
from .protocols import Supervisor
from .run import Run

_MAX_RECORD_COUNT = 100
_MIN_RECORD_INTERVAL = 500  # In environment steps.
_STATES_PER_RECORD = 32
_EPISODES_PER_RECORD = 100  # SB3's default `stats_window_size`.


class PolicyInput(NamedTuple):
    """One normalised observation, with a recurrent actor's states of shape (layers, 1, width)."""

    observation: Any
    lstm_states: Sequence[Tensor] | None = None


class TrainingLog:
    """Computes one run's records, and passes them to its supervisor.

    Args:
        run: The run to log.
        supervisor: Receives the records.
        step: The step that training starts from. Records of any later step are replaced.
        inputs: The value that `inputs` had at that step.

    Attributes:
        inputs: The latest sampled states, at which the action distribution is measured.
    """

    def __init__(
        self, run: Run, supervisor: Supervisor, step: int, inputs: Iterable[PolicyInput]
    ) -> None:
        setup = run.setup
        self.inputs = collections.deque(inputs, _STATES_PER_RECORD)
        self._run = run
        self._supervisor = supervisor
        self._interval = max(_MIN_RECORD_INTERVAL, setup.steps // _MAX_RECORD_COUNT)
        n_envs = setup.settings["n_envs"]
        steps_per_env = self._interval // n_envs
        if is_on_policy(setup.algorithm):
            steps_per_env = max(steps_per_env, setup.settings["n_steps"])
        # An odd stride rarely divides the episode length, which would repeat one phase of it.
        self._input_interval = n_envs * (steps_per_env // _STATES_PER_RECORD | 1)
        supervisor.start_log(run, step)

    def is_input_due(self, step: int) -> bool:
        """Whether to add the first environment's state to `inputs`, before it acts at `step`."""
        return bool(step % self._input_interval == 0)

    def is_record_due(self, rollout_start: int, step: int) -> bool:
        """Whether to log the update after the rollout from `rollout_start` to `step`."""
        is_last_rollout = step + (step - rollout_start) > self._run.last_step
        return is_last_rollout or step // self._interval > rollout_start // self._interval

    def write_record(
        self, model: BaseAlgorithm, logs: Sequence[EpisodeLog], scalars: Mapping[str, float]
    ) -> None:
        """Log the update's `scalars`, with the returns in `logs` and the measures of `model`."""
        record = {**scalars, **_summarize_episodes(logs)}
        # Training detects a diverged policy itself, at the same step with or without a log.
        with contextlib.suppress(DivergedError, ValueError):
            record |= self._measure_policy(model)
        self._supervisor.log_scalars(self._run, model.num_timesteps, record)

    def _measure_policy(self, model: BaseAlgorithm) -> dict[str, float]:
        if not self.inputs:
            return {}
        agent = Agent(model.policy)
        agent.policy.set_training_mode(False)
        observations, states = zip(*self.inputs, strict=True)
        lstm_states = None
        if agent.recurrent:
            lstm_states = tuple(torch.cat(parts, dim=1) for parts in zip(*states, strict=True))
        distribution, _ = agent.get_distribution(stack_observations(observations), lstm_states)
        return compute_boundary_scalars(distribution, agent)


def _summarize_episodes(logs: Sequence[EpisodeLog]) -> dict[str, float]:
    """Return the mean return and length of the latest episodes over all environments."""
    episodes = []
    for env_index, log in enumerate(logs):
        first_index = max(0, len(log.finished) - _EPISODES_PER_RECORD)
        start_step = log.finished[first_index - 1][0] if first_index else 0
        for end_step, episode_return in log.finished[first_index:]:
            episodes.append((end_step, env_index, episode_return, end_step - start_step))
            start_step = end_step
    if not episodes:
        return {}
    *_, mean_return, mean_length = np.mean(sorted(episodes)[-_EPISODES_PER_RECORD:], axis=0)
    return {"rollout/ep_rew_mean": float(mean_return), "rollout/ep_len_mean": float(mean_length)}
