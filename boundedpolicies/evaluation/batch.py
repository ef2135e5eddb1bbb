"""`EnvBatch`, through which training, evaluation and the probe step their environments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray


class BatchReset(NamedTuple):
    """The result of `EnvBatch.reset`. Each environment's index is a key of one of the two fields.

    Attributes:
        observations: The first observation of each new episode, in the observation space's form.
        errors: The exception of each environment that failed.
    """

    observations: dict[int, Any]
    errors: dict[int, Exception]


class BatchStep(NamedTuple):
    """The result of `EnvBatch.step`. Later calls do not modify its lists or arrays.

    Each list or array has one entry for each environment of the batch. For one that was not
    stepped, or that failed, the reward is 0, both flags are false and the observation is undefined.

    Attributes:
        observations: A list of observations in the observation space's form, or an array of shape
            (env_count, *observation_shape). An episode's last observation is never replaced.
        rewards: Double-precision numbers, (env_count,).
        terminated: (env_count,), true where the episode reached a terminal state.
        truncated: (env_count,), true where it was cut off, as by a time limit.
        errors: The exception of each environment that failed, by its index.
    """

    observations: list[Any] | NDArray[Any]
    rewards: list[float] | NDArray[np.float64]
    terminated: list[bool] | NDArray[np.bool_]
    truncated: list[bool] | NDArray[np.bool_]
    errors: dict[int, Exception]


class EnvBatch(Protocol):
    """Independent environments of one task, which are stepped together.

    The caller resets an environment before stepping it again if its episode has ended, if it has
    failed, or if a call of `step` has omitted it. So an implementation may advance omitted
    environments. One environment's failure is returned, and does not affect the others.

    Attributes:
        envs: One Gymnasium environment for each index, with its spaces and any wrappers that have
            state. An implementation that does not step them has stubs with only the spaces.
    """

    envs: Sequence[gym.Env[Any, Any]]

    def reset(self, seeds: Mapping[int, int]) -> BatchReset:
        """Start an episode in each environment whose index is a key of `seeds`."""

    def step(self, actions: Any, indices: Sequence[int]) -> BatchStep:
        """Step the environments with `indices`, which are ascending.

        Args:
            actions: A list or an array, whose item `index` is that environment's action, in the
                units and shape of its action space. It may end after the last of `indices`.
            indices: At least one index.
        """


class SerialEnvBatch(EnvBatch):
    """Steps any Gymnasium environments, one at a time.

    Args:
        envs: Separate instances of one task. The caller closes them.
        on_env: Called with an environment's index before its code executes, so that a hang or a
            crash can be attributed to it.
    """

    def __init__(
        self, envs: Sequence[gym.Env[Any, Any]], on_env: Callable[[int], None] = lambda _: None
    ) -> None:
        self.envs = envs
        self._on_env = on_env

    def reset(self, seeds: Mapping[int, int]) -> BatchReset:
        result = BatchReset({}, {})
        for index, seed in seeds.items():
            self._on_env(index)
            try:
                result.observations[index], _ = self.envs[index].reset(seed=seed)
            except Exception as error:
                result.errors[index] = error
        return result

    def step(self, actions: Any, indices: Sequence[int]) -> BatchStep:
        envs = self.envs
        env_count = len(envs)
        observations: list[Any] = [None] * env_count
        rewards = [0.0] * env_count
        terminations = [False] * env_count
        truncations = [False] * env_count
        errors = {}
        for index in indices:
            self._on_env(index)
            try:
                observation, reward, terminated, truncated, _ = envs[index].step(actions[index])
                observations[index] = observation
                rewards[index] = float(reward)
                if terminated or truncated:
                    terminations[index] = bool(terminated)
                    truncations[index] = bool(truncated)
            except Exception as error:
                errors[index] = error
        return BatchStep(observations, rewards, terminations, truncations, errors)
