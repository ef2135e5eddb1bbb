"""Wrappers that check an environment's outputs, and that protect an instance from closing."""

import copy
import math
from collections.abc import Iterable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from ..errors import DivergedError, TaskError

NAN_ACTION_MESSAGE = "The policy's action is NaN."


class CheckFiniteWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Raises `TaskError` for a non-finite output of `env`, and `DivergedError` for a NaN action.

    It copies actions and terminal observations, which `env` may modify in place. `name` identifies
    the task in error messages.
    """

    def __init__(self, env: gym.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        self._name = name

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        check_first_observation(self._name, observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if has_nan(action):  # A stock policy checks only if torch validates.
            raise DivergedError(NAN_ACTION_MESSAGE)
        observation, reward, terminated, truncated, info = self.env.step(action.copy())
        reward = float(reward)
        if not (math.isfinite(reward) and _is_finite(observation)):
            raise _create_step_error(self._name, action, reward)
        if terminated or truncated:  # The next reset may overwrite the array.
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


class NoCloseWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """Ignores `close`, for an instance that the user owns."""

    def close(self) -> None:
        pass


def has_nan(values: NDArray[Any]) -> bool:
    """Return `np.isnan(values).any()`, in a fraction of its time."""
    return 1 in np.isnan(values).tobytes()


def check_first_observation(name: str, observation: Any) -> None:
    """Raise `TaskError` unless the observation from the task `name`'s `reset` is finite."""
    if not _is_finite(observation):
        raise TaskError(f"{name} began an episode with the observation {observation}.")


def find_non_finite(
    name: str, actions: Any, observations: Any, rewards: NDArray[Any], indices: Iterable[int]
) -> dict[int, Exception]:
    """Return the errors that `CheckFiniteWrapper` would raise for one step of a batch.

    Args:
        name: Identifies the task in the messages.
        actions: (env_count, *action_shape).
        observations: An array (env_count, *observation_shape).
        rewards: (env_count,).
        indices: The environments to check. Those at fault are the keys of the result.
    """
    if _is_finite(rewards) and _is_finite(observations):
        return {}
    return {
        index: _create_step_error(name, actions[index], float(rewards[index]))
        for index in indices
        if not (math.isfinite(rewards[index]) and _is_finite(observations[index]))
    }


def _create_step_error(name: str, action: Any, reward: float) -> TaskError:
    if not math.isfinite(reward):
        return TaskError(f"{name} gave the reward {reward} for the action {action}.")
    return TaskError(f"{name} gave an observation that is not finite for the action {action}.")


def _is_finite(observation: Any) -> bool:
    if isinstance(observation, dict):
        return all(map(_is_finite, observation.values()))
    return 0 not in np.isfinite(observation).tobytes()  # A fraction of the time of `all`.
