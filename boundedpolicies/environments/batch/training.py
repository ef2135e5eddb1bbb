"""The training episodes of a stack: what `SeededEpisodes` does for one environment, on arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from ...evaluation import EnvBatch
from ..episodes import EpisodeLog, derive_episode_seed
from ..task import Env
from ..wrapper_state import WrapperStateTracker, set_wrapper_state


class Transitions(NamedTuple):
    """One step of every environment. Neither later steps nor the caller may modify the arrays.

    A stopped run repeats its last observation, with a reward of 0.

    Attributes:
        next_observations: (n_runs, n_envs, observation_size), from before any reset.
        rewards: (n_runs, n_envs, 1), in float32.
        terminated: (n_runs, n_envs, 1), true where the episode reached a terminal state.
        dones: (n_runs, n_envs, 1), true where it was terminated or truncated.
    """

    next_observations: NDArray[Any]
    rewards: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    dones: NDArray[np.bool_]


class TrainingBatch:
    """Seeds and logs every episode of an `EnvBatch`, and resets an environment when one ends.

    A fault in an environment stops its run. A stopped run keeps its index, so no shape changes.

    Args:
        batch: The environments. Run r has `n_envs` adjacent indices, from r × n_envs on.
        seeds: The seed of each run.

    Attributes:
        observations: The current observations, (n_runs, n_envs, observation_size). A Dict's entries
            are concatenated in its space's order, as in SB3. Each step assigns a new array.
        errors: The first exception of each run that a fault has stopped, by the run's index.
    """

    observations: NDArray[Any]

    def __init__(self, batch: EnvBatch, seeds: Sequence[int]) -> None:
        env_count = len(batch.envs)
        self.errors: dict[int, Exception] = {}
        self._batch = batch
        self._seeds = seeds
        self._n_envs = env_count // len(seeds)
        self._active_indices = list(range(env_count))
        self._logs = [EpisodeLog() for _ in range(env_count)]
        self._state_trackers = [WrapperStateTracker(env) for env in batch.envs]
        self._observation_space = batch.envs[0].observation_space
        is_dict = isinstance(self._observation_space, spaces.Dict)
        self._observation_keys = list(self._observation_space) if is_dict else None  # type: ignore[call-overload]
        self._actions_shape = (env_count, *(batch.envs[0].action_space.shape or ()))
        self._false_flags = np.zeros((len(seeds), self._n_envs, 1), bool)

        self._step_count = 0  # Of each environment.
        self._episode_starts = [0] * env_count  # Values of `_step_count`.
        self._episode_returns = np.zeros(env_count)
        # The last steps' actions, back to the start of the oldest unfinished episode.
        self._action_history: list[NDArray[Any]] = []

    def get_envs(self, run_index: int) -> list[Env]:
        """Return the environments that give a run's SB3 model its spaces."""
        return [self._batch.envs[index] for index in self._get_indices(run_index)]

    def start(self, dtype: DTypeLike) -> None:
        """Start the first episodes. `dtype` is that of `observations`."""
        observation_size = spaces.flatdim(self._observation_space)
        self.observations = np.zeros((len(self._seeds), self._n_envs, observation_size), dtype)
        self._start_episodes(self._active_indices)

    def restore(
        self,
        logs: Sequence[Sequence[EpisodeLog]],
        observations: Sequence[NDArray[Any]],
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        """After `start`, replay the unfinished episodes of a checkpoint, and adopt its logs.

        Args:
            logs: Each run's result of `get_logs`, with its actions.
            observations: Each run's item of `observations` at that step.
            on_step: Called after each step of the replay.
        """
        self._restore_logs([log for run_logs in logs for log in run_logs])
        self._replay_episodes(on_step)
        self.observations[:] = observations

    def step(self, actions: NDArray[Any]) -> Transitions:
        """Execute `actions` of shape (n_runs, n_envs, action_size), which are kept for the logs."""
        flags = self._false_flags
        if not self._active_indices:
            return Transitions(self.observations, flags.astype(np.float32), flags, flags)
        actions = actions.reshape(self._actions_shape)
        observations, rewards, terminated, truncated, errors = self._batch.step(
            actions, self._active_indices
        )
        if errors:
            self._stop_failed_runs(errors)
        next_observations = self._stack_observations(observations)
        rewards = np.asarray(rewards)
        self.observations = next_observations
        self._step_count += 1
        self._episode_returns += rewards
        self._action_history.append(actions)
        reward_column = rewards.astype(np.float32).reshape(flags.shape)
        if not (_has_true(terminated) or _has_true(truncated)):
            return Transitions(next_observations, reward_column, flags, flags)

        dones = np.logical_or(terminated, truncated)
        self.observations = next_observations.copy()
        self._finish_episodes(dones.nonzero()[0].tolist())
        terminated_column = np.asarray(terminated).reshape(flags.shape)
        return Transitions(
            next_observations, reward_column, terminated_column, dones.reshape(flags.shape)
        )

    def stop_run(self, run_index: int) -> None:
        """Step a run's environments no more. Its logs keep their finished episodes."""
        indices = self._get_indices(run_index)
        if indices[0] not in self._active_indices:
            return
        for index in indices:
            log = self._logs[index]
            log.steps = self._step_count
            log.actions = []
            log.reward = 0.0
        self._active_indices = [index for index in self._active_indices if index not in indices]

    def get_logs(self, run_index: int, include_actions: bool = False) -> list[EpisodeLog]:
        """Return the log of each of a run's environments. Their `evaluations` may be modified.

        Args:
            run_index: The run's index in the stack.
            include_actions: Whether to fill in `actions`, which only a checkpoint needs.
        """
        for index in self._get_indices(run_index):
            log = self._logs[index]
            log.wrappers = self._state_trackers[index].get_changed_state()
            if index not in self._active_indices:
                continue
            log.steps = self._step_count
            log.reward = float(self._episode_returns[index])
            log.actions = []
            if include_actions:
                episode_length = self._step_count - self._episode_starts[index]
                history = self._action_history[len(self._action_history) - episode_length :]
                log.actions = list(np.array([actions[index] for actions in history]))
        return [self._logs[index] for index in self._get_indices(run_index)]

    def _get_indices(self, run_index: int) -> range:
        return range(run_index * self._n_envs, (run_index + 1) * self._n_envs)

    def _stop_failed_runs(self, errors: Mapping[int, Exception]) -> None:
        for index, error in errors.items():
            self.errors.setdefault(index // self._n_envs, error)
            self.stop_run(index // self._n_envs)

    def _stack_observations(self, observations: list[Any] | NDArray[Any]) -> NDArray[Any]:
        """Return a new array like `self.observations`, with the active environments' updated."""
        if isinstance(observations, np.ndarray) and len(self._active_indices) == len(observations):
            return observations.astype(self.observations.dtype).reshape(self.observations.shape)
        stacked_observations = self.observations.copy()
        self._write_observations(stacked_observations, self._active_indices, observations)
        return stacked_observations

    def _write_observations(
        self, destination: NDArray[Any], indices: Iterable[int], observations: Any
    ) -> None:
        """Flatten `observations[index]` into `destination`, which is like `self.observations`."""
        rows = destination.reshape(len(self._logs), -1)
        keys = self._observation_keys
        for index in indices:
            observation = observations[index]
            try:
                if keys:
                    rows[index] = np.concatenate([observation[key] for key in keys], axis=None)
                else:
                    rows[index] = np.asarray(observation).ravel()
            except Exception as error:  # The observation does not have its space's form.
                self._stop_failed_runs({index: error})

    def _finish_episodes(self, indices: list[int]) -> None:
        indices = [index for index in indices if index // self._n_envs not in self.errors]
        for index in indices:
            episode_return = float(self._episode_returns[index])
            self._logs[index].finished.append((self._step_count, episode_return))
            self._episode_returns[index] = 0
            self._episode_starts[index] = self._step_count
        self._start_episodes(indices)
        starts = map(self._episode_starts.__getitem__, self._active_indices)
        max_episode_length = self._step_count - min(starts, default=self._step_count)
        del self._action_history[: len(self._action_history) - max_episode_length]

    def _start_episodes(self, indices: Iterable[int]) -> None:
        seeds = {}
        for index in indices:
            run_index, env_index = divmod(index, self._n_envs)
            episode_index = len(self._logs[index].finished)
            seeds[index] = derive_episode_seed(self._seeds[run_index], env_index, episode_index)
        if seeds:
            observations, errors = self._batch.reset(seeds)
            self._stop_failed_runs(errors)
            self._write_observations(self.observations, observations, observations)

    def _restore_logs(self, logs: list[EpisodeLog]) -> None:
        self._logs = logs
        self._step_count = max(log.steps for log in logs)  # A stopped run has fewer.
        self._episode_starts = [self._step_count - len(log.actions) for log in logs]
        self._episode_returns = np.array([log.reward for log in logs])
        longest_actions = np.array(max((log.actions for log in logs), key=len))
        history = np.zeros((len(longest_actions), *self._actions_shape), longest_actions.dtype)
        for index, log in enumerate(logs):
            if log.actions:
                history[-len(log.actions) :, index] = log.actions
        self._action_history = list(history)

    def _replay_episodes(self, on_step: Callable[[], None]) -> None:
        """Start each unfinished episode at its own step, so that all replays end together."""
        starts = self._episode_starts
        first_step = self._step_count - len(self._action_history)
        self._start_episodes(i for i in self._active_indices if starts[i] == first_step)
        for step, actions in enumerate(self._action_history, first_step):
            ended_indices = []
            if indices := [i for i in self._active_indices if starts[i] <= step]:
                result = self._batch.step(actions, indices)
                self._stop_failed_runs(result.errors)
                # An environment that ignores its seed can end earlier than it did.
                ended_indices = [i for i in indices if result.terminated[i] or result.truncated[i]]
            self._start_episodes(
                i for i in self._active_indices if starts[i] == step + 1 or i in ended_indices
            )
            on_step()
        for env, log in zip(self._batch.envs, self._logs, strict=True):
            # A serial batch may have saved what a vectorised one, with no wrappers, restores.
            if isinstance(env, gym.Wrapper):
                set_wrapper_state(env, log.wrappers)


def _has_true(flags: list[bool] | NDArray[np.bool_]) -> bool:
    """Return `np.any(flags)`, in a fraction of its time."""
    return any(flags) if isinstance(flags, list) else 1 in flags.tobytes()
