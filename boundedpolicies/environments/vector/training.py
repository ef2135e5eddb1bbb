"""`VectorEpisodes`: the training episodes of one run on a vectorised task."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from ...errors import DivergedError, InputError, TaskError
from ..episodes import EpisodeLog, derive_episode_seed
from ..task import Task
from ..wrapper_state import WrapperStateTracker, set_wrapper_state
from .arrays import Mask, Observations, check_finite, merge_rows, select_info
from .factory import MAX_SUB_ENV_COUNT
from .masked_reset import supports_masked_reset
from .simulator import Simulator, VectorStep


class VectorEpisodes:
    """Steps `n_envs` environments so that every step is a transition of each, and logs them.

    A NEXT_STEP simulator spends a step on each reset, so it gets a masked reset first. If it has
    none, the new episode begins in a copy of the simulator, whose other rows are discarded.

    Args:
        task: A task that `is_vectorized`.
        n_envs: The number of sub-environments.
        seed: The run's seed.
    """

    def __init__(self, task: Task, n_envs: int, seed: int) -> None:
        self.n_envs = n_envs
        self._name = task.name
        self._factory = task.create_vector_factory()
        self._action_range = None
        if task.action_range:
            action_space: Any = task.spaces[1]
            self._action_range = (action_space.low, action_space.high)
        self._run_seed = seed
        self._logs = [EpisodeLog() for _ in range(n_envs)]
        self._step_count = 0
        self._returns = np.zeros(n_envs)
        self._simulators: list[Simulator] = []
        self._open_simulator()

    def _open_simulator(self) -> None:
        self._simulators = [self._create_simulator(self._derive_simulator_seed(0))]
        #: For each environment, the index of the simulator that holds its current episode.
        self._simulator_indices = np.zeros(self.n_envs, dtype=int)
        self._state_tracker = WrapperStateTracker(self.simulator.env)

    @property
    def simulator(self) -> Simulator:
        """The first simulator, which is the only one if masked resets are supported."""
        return self._simulators[0]

    @functools.cached_property
    def seeds_each_episode(self) -> bool:
        """Whether episodes get the seeds of `SeededEpisodes`, and so can be replayed."""
        return self.simulator.accepts_seed_list and self._supports_masked_reset

    @functools.cached_property
    def _supports_masked_reset(self) -> bool:
        return supports_masked_reset(self.simulator, lambda: self._create_simulator(0))

    @property
    def logs(self) -> list[EpisodeLog]:
        """The log of each environment."""
        wrapper_state = self._state_tracker.get_changed_state()
        for log, episode_return in zip(self._logs, self._returns.tolist(), strict=True):
            log.steps = self._step_count
            log.reward = episode_return
            log.wrappers = wrapper_state
        return self._logs

    def reset(self) -> Observations:
        """Begin an episode in every environment, and return the observations."""
        self._returns[:] = 0
        for log in self._logs:
            log.actions = []
        self._simulator_indices[:] = 0
        if self.seeds_each_episode:
            observations = self.simulator.reset(self._derive_episode_seeds())
        else:
            observations = self.simulator.reset(self._derive_simulator_seed(0))
        check_finite(self._name, observations)
        return observations

    def skip_episodes(self) -> None:
        """Make the next `reset` begin other episodes than those in progress."""
        self._run_seed = derive_episode_seed(self._run_seed, self._step_count)

    def step(self, actions: NDArray[Any]) -> VectorStep:
        """Take one transition in each environment, and reset those whose episodes end.

        Args:
            actions: Shape (n_envs, *action_shape), in the task's units.

        Raises:
            DivergedError: If an action is NaN.
            TaskError: If a reward or an observation is not finite.
        """
        if np.isnan(actions).any():
            raise DivergedError("The policy's action is NaN.")
        actions = np.clip(actions, *self._action_range) if self._action_range else actions.copy()
        step = self._step_simulators(actions)
        check_finite(self._name, step.next_observations, step.rewards)

        self._step_count += 1
        self._returns += step.rewards
        if self.seeds_each_episode:
            for log, action in zip(self._logs, actions, strict=True):
                log.actions.append(action)
        dones = step.dones
        if dones.any():
            for index in np.flatnonzero(dones):
                self._logs[index].finished.append((self._step_count, float(self._returns[index])))
                self._logs[index].actions = []
            self._returns[dones] = 0
            step.observations = self._begin_episodes(dones, step.observations)
            check_finite(self._name, step.observations)
        return step

    def restore(self, logs: Sequence[EpisodeLog], on_step: Callable[[], None]) -> bool:
        """Adopt a checkpoint's `logs`, and restore the wrappers' state.

        Args:
            logs: The value of `logs` at the checkpoint.
            on_step: Called after each step of the replay.

        Returns:
            Whether the unfinished episodes were replayed. If not, the caller calls `reset`.
        """
        self._logs = list(logs)
        self._step_count = logs[0].steps
        if self.seeds_each_episode:
            self._returns = np.array([log.reward for log in logs])
            self._replay_episodes(on_step)
            set_wrapper_state(self.simulator.env, logs[0].wrappers)
            return True
        if self._factory.accepts_seed:  # Its first seed would repeat the first episodes.
            self.close()
            self._open_simulator()
        set_wrapper_state(self.simulator.env, logs[0].wrappers)
        return False

    def close(self) -> None:
        """Close every simulator."""
        for simulator in self._simulators:
            simulator.close()

    def _create_simulator(self, seed: int) -> Simulator:
        simulator = self._factory.create_simulator(self.n_envs, seed)
        num_envs = simulator.env.num_envs
        if num_envs != self.n_envs:
            simulator.close()
            raise InputError(f"n_envs is {self.n_envs}, but {self._name} has {num_envs=}.")
        return simulator

    def _derive_simulator_seed(self, simulator_index: int) -> int:
        return derive_episode_seed(self._run_seed, simulator_index, self._step_count)

    def _derive_episode_seeds(self, mask: Mask | None = None) -> list[int]:
        """Return the seed of each environment's next episode. It is 0 outside `mask`."""
        return [
            derive_episode_seed(self._run_seed, index, len(log.finished))
            if mask is None or mask[index]
            else 0
            for index, log in enumerate(self._logs)
        ]

    def _step_simulators(self, actions: NDArray[Any]) -> VectorStep:
        if len(self._simulators) == 1:
            return self.simulator.step(actions)
        first_index, *other_indices = np.unique(self._simulator_indices)
        merged = self._simulators[first_index].step(actions)
        infos_by_simulator = {first_index: merged.infos}
        for simulator_index in other_indices:
            rows = self._simulator_indices == simulator_index
            step = self._simulators[simulator_index].step(actions)
            merged.observations = merge_rows(merged.observations, rows, step.observations)
            merged.rewards[rows] = step.rewards[rows]
            merged.terminated[rows] = step.terminated[rows]
            merged.truncated[rows] = step.truncated[rows]
            infos_by_simulator[simulator_index] = step.infos
        merged.next_observations = merged.observations  # Copies exist only in NEXT_STEP mode.
        merged.infos = [
            select_info(infos_by_simulator[simulator_index], index)
            for index, simulator_index in enumerate(self._simulator_indices)
        ]
        return merged

    def _begin_episodes(self, mask: Mask, observations: Observations) -> Observations:
        """Return `observations`, with the initial observation of a new episode in `mask`."""
        if self.seeds_each_episode:
            initial_observations = self.simulator.reset(self._derive_episode_seeds(mask), mask)
        elif self.simulator.autoreset_mode is AutoresetMode.SAME_STEP:
            return observations
        elif not mask.all() and self._supports_masked_reset:
            initial_observations = self.simulator.reset(None, mask)
        else:
            initial_observations = self._reset_idle_simulator(mask)
        return merge_rows(observations, mask, initial_observations)

    def _reset_idle_simulator(self, mask: Mask) -> Observations:
        """Move the environments in `mask` to a simulator that has no other episode in progress."""
        busy_indices = set(self._simulator_indices[~mask].tolist())
        index = min(set(range(len(self._simulators) + 1)) - busy_indices)
        seed = None
        if index == len(self._simulators):
            if (index + 1) * self.n_envs > MAX_SUB_ENV_COUNT:
                raise TaskError(
                    f"{self._name} has NEXT_STEP autoreset and does not support "
                    f"options['reset_mask'], so its num_envs={self.n_envs} episodes need copies of "
                    f"it with more than {MAX_SUB_ENV_COUNT:,} sub-environments in total. Support "
                    "that option in `reset`, use SAME_STEP autoreset, or reduce num_envs."
                )
            seed = self._derive_simulator_seed(index)
            self._simulators.append(self._create_simulator(seed))
            set_wrapper_state(self._simulators[index].env, self._state_tracker.get_changed_state())
        self._simulator_indices[mask] = index
        return self._simulators[index].reset(seed)

    def _replay_episodes(self, on_step: Callable[[], None]) -> None:
        """Replay the unfinished episodes, each starting late enough that all end together."""
        seeds = self._derive_episode_seeds()
        lengths = np.array([len(log.actions) for log in self._logs])
        longest_actions = self._logs[lengths.argmax()].actions
        self.simulator.reset(seeds)
        for remaining_count in range(len(longest_actions), 0, -1):
            actions = [
                (log.actions if length >= remaining_count else longest_actions)[-remaining_count]
                for log, length in zip(self._logs, lengths, strict=True)
            ]
            step = self.simulator.step(np.stack(actions))
            mask = step.dones | (lengths == remaining_count - 1)
            if mask.any():
                self.simulator.reset(seeds, mask)
            on_step()
