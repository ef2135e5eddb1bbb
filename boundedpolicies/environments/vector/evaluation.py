"""`VectorEvaluationBatch`: evaluation episodes in the sub-environments of a vectorised task."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...evaluation.batch import BatchReset, BatchStep, EnvBatch
from ..task import Task
from ..wrapper_state import WrapperState, prepare_for_evaluation
from .arrays import check_finite, select_rows
from .reseeding import ReseedingSimulator


class VectorEvaluationBatch(EnvBatch):
    """An `EnvBatch` for `collect_episodes`, which resets the indices from 0 on together.

    It raises a simulator's errors, as they concern one run. The caller closes it.

    Args:
        task: A task that `is_vectorized`.
        env_count: The number of simultaneous episodes. A smaller simulator is created repeatedly.
        wrapper_state: The wrappers' state after training, which is restored and frozen.

    Attributes:
        step_limit: The step at which episodes are truncated, or None.
    """

    def __init__(self, task: Task, env_count: int, wrapper_state: WrapperState) -> None:
        self.envs = [task.create_stub().make()] * env_count
        self.step_limit: int | None = None
        self._task = task
        self._step_count = 0
        self._simulators: list[ReseedingSimulator] = []
        factory = task.create_vector_factory()
        with contextlib.ExitStack() as exit_stack:
            exit_stack.callback(self.close)
            self._group_size = env_count
            while len(self._simulators) * self._group_size < env_count:
                simulator = ReseedingSimulator(factory, env_count)
                self._simulators.append(simulator)
                self._group_size = simulator.current.env.num_envs
                prepare_for_evaluation(simulator.current.env, wrapper_state)
            exit_stack.pop_all()

    def reset(self, seeds: Mapping[int, int]) -> BatchReset:
        self._step_count = 0
        result = BatchReset({}, {})
        for simulator, indices in self._group_indices(sorted(seeds)):
            observations = simulator.reset([seeds[index] for index in indices])
            check_finite(self._task.name, select_rows(observations, slice(len(indices))))
            for row, index in enumerate(indices):
                result.observations[index] = select_rows(observations, row)
        return result

    def step(self, actions: Any, indices: Sequence[int]) -> BatchStep:
        env_count = len(self.envs)
        observations: list[Any] = [None] * env_count
        rewards = np.zeros(env_count)
        terminated = np.zeros(env_count, bool)
        truncated = np.zeros(env_count, bool)
        self._step_count += 1
        for simulator, group in self._group_indices(indices):
            rows = np.array(group) % self._group_size
            # A sub-environment without an episode repeats another's action.
            group_actions = np.repeat(np.asarray(actions[group[0]])[None], self._group_size, axis=0)
            group_actions[rows] = [actions[index] for index in group]
            if self._task.action_range:
                space: Any = self.envs[0].action_space
                group_actions = np.clip(group_actions, space.low, space.high)
            step = simulator.current.step_discarding_resets(group_actions)
            check_finite(
                self._task.name, select_rows(step.next_observations, rows), step.rewards[rows]
            )
            rewards[group] = step.rewards[rows]
            terminated[group] = step.terminated[rows]
            truncated[group] = step.truncated[rows] | (self._step_count == self.step_limit)
            for index, row in zip(group, rows.tolist(), strict=True):
                observations[index] = select_rows(step.next_observations, row)
        return BatchStep(observations, rewards, terminated, truncated, {})

    def close(self) -> None:
        """Close every simulator."""
        for simulator in self._simulators:
            simulator.current.close()

    def _group_indices(self, indices: Sequence[int]) -> list[tuple[ReseedingSimulator, list[int]]]:
        """Return each simulator that has some of the ascending `indices`, with those."""
        groups = itertools.groupby(indices, lambda index: index // self._group_size)
        return [(self._simulators[number], list(group)) for number, group in groups]
