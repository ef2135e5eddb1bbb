"""`VectorTrainingBatch`: the training episodes of a stack on a vectorised task."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from ..batch.training import Transitions
from ..episodes import EpisodeLog
from ..task import Env, Task
from .arrays import Observations
from .training import VectorEpisodes


class VectorTrainingBatch:
    """A `TrainingBatch` in which each run has its own simulator. The caller closes it.

    Args:
        tasks: The task of each run. They differ in `action_range` at most.
        seeds: The seed of each run.
        n_envs: The environments of each run.
        on_env: Called with the index of a run's first environment before its simulator executes.
        on_make: Called likewise before the simulator is created.
    """

    observations: NDArray[Any]

    def __init__(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[int],
        n_envs: int,
        on_env: Callable[[int], None],
        on_make: Callable[[int], None],
    ) -> None:
        self.errors: dict[int, Exception] = {}
        self._tasks = tasks
        self._n_envs = n_envs
        self._on_env = on_env
        self._observation_space, action_space = tasks[0].spaces
        self._actions_shape = (len(tasks), n_envs, *(action_space.shape or ()))
        self._active_runs = list(range(len(tasks)))
        self._episodes: dict[int, VectorEpisodes] = {}
        for run_index, (task, seed) in enumerate(zip(tasks, seeds, strict=True)):
            on_make(run_index * n_envs)
            with self._isolate_faults(run_index):
                self._episodes[run_index] = VectorEpisodes(task, n_envs, seed)

    def get_envs(self, run_index: int) -> list[Env]:
        """Return stubs that give a run's SB3 model its spaces."""
        # A model seeds its action space, and samples its first actions from it.
        stub = self._tasks[run_index].create_stub().make()
        return [copy.deepcopy(stub) for _ in range(self._n_envs)]

    def start(self, dtype: DTypeLike) -> None:
        """Start the first episodes. `dtype` is that of `observations`."""
        observation_size = spaces.flatdim(self._observation_space)
        self.observations = np.zeros((len(self._tasks), self._n_envs, observation_size), dtype)
        for run_index in self._active_runs:
            with self._isolate_faults(run_index):
                self.observations[run_index] = self._flatten(self._episodes[run_index].reset())

    def restore(
        self,
        logs: Sequence[Sequence[EpisodeLog]],
        observations: Sequence[NDArray[Any]],
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        """As `TrainingBatch.restore`. Episodes that cannot be replayed are replaced by new ones."""
        self.observations[:] = observations
        for run_index in self._active_runs:
            with self._isolate_faults(run_index):
                episodes = self._episodes[run_index]
                if not episodes.restore(logs[run_index], on_step):
                    self.observations[run_index] = self._flatten(episodes.reset())

    def step(self, actions: NDArray[Any]) -> Transitions:
        """Execute `actions` of shape (n_runs, n_envs, action_size)."""
        actions = actions.reshape(self._actions_shape)
        next_observations = self.observations.copy()
        self.observations = self.observations.copy()
        column_shape = (*actions.shape[:2], 1)
        rewards = np.zeros(column_shape, np.float32)
        terminated = np.zeros(column_shape, bool)
        dones = np.zeros(column_shape, bool)
        for run_index in self._active_runs:
            with self._isolate_faults(run_index):
                step = self._episodes[run_index].step(actions[run_index])
                next_observations[run_index] = self._flatten(step.next_observations)
                self.observations[run_index] = self._flatten(step.observations)
                rewards[run_index, :, 0] = step.rewards
                terminated[run_index, :, 0] = step.terminated
                dones[run_index, :, 0] = step.dones
        return Transitions(next_observations, rewards, terminated, dones)

    def stop_run(self, run_index: int) -> None:
        """Step a run's simulator no more."""
        self._active_runs = [index for index in self._active_runs if index != run_index]

    def get_logs(self, run_index: int, include_actions: bool = False) -> list[EpisodeLog]:
        """Return the log of each of a run's environments. They always include the actions."""
        return self._episodes[run_index].logs

    def close(self) -> None:
        """Close every simulator. A failed run's error in closing does not fail the others."""
        for run_index, episodes in self._episodes.items():
            self._on_env(run_index * self._n_envs)
            try:
                episodes.close()
            except Exception:
                if run_index not in self.errors:
                    raise

    @contextlib.contextmanager
    def _isolate_faults(self, run_index: int) -> Iterator[None]:
        self._on_env(run_index * self._n_envs)
        try:
            yield
        except Exception as error:
            self.errors[run_index] = error
            self.stop_run(run_index)

    def _flatten(self, observations: Observations) -> NDArray[Any]:
        """Return shape (n_envs, observation_size), with a Dict's entries in its space's order."""
        if not isinstance(self._observation_space, Mapping):
            return np.reshape(observations, (self._n_envs, -1))
        columns = [observations[key].reshape(self._n_envs, -1) for key in self._observation_space]
        return np.concatenate(columns, axis=1)
