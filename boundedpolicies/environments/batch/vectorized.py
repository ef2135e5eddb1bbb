"""An `EnvBatch` that computes a known task's steps on arrays, and its wrappers' effects."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...errors import DivergedError
from ...evaluation import BatchReset, BatchStep, EnvBatch
from ..guard import NAN_ACTION_MESSAGE, check_first_observation, find_non_finite, has_nan
from ..task import Env, SpacesOnlyEnv


class DynamicsStep(NamedTuple):
    """One step of every simulation, in new arrays. Those that were not stepped have any values.

    Attributes:
        observations: (env_count, observation_size), in the dtype that the task returns.
        rewards: (env_count,), in float64.
        terminated: (env_count,).
        errors: The exception of each simulation that failed, by its index.
    """

    observations: NDArray[Any]
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    errors: dict[int, Exception]


class Dynamics(Protocol):
    """The `step` of one environment class, for many simulations and with the same rounding."""

    def __init__(self, env: Any, env_count: int) -> None:
        """`env` is an unwrapped instance, which supplies every constant."""

    def copy_state(self, index: int) -> None:
        """Give the simulation `index` the state of `env`, which has just been reset."""

    def step(self, actions: NDArray[Any], indices: Sequence[int]) -> DynamicsStep:
        """Step at least `indices`. `actions` is C-contiguous, of shape (env_count, action_size)."""


class WrapperSettings(NamedTuple):
    """What one environment's wrappers do.

    Attributes:
        max_episode_steps: The step at which its episodes are truncated.
        low, high: The bounds that its actions are clipped to, (action_size,). They may be infinite.
    """

    max_episode_steps: int
    low: NDArray[np.float32]
    high: NDArray[np.float32]


class VectorizedEnvBatch(EnvBatch):
    """Equals a `SerialEnvBatch` of `Task.make_checked` environments, bit for bit.

    One real instance starts every episode, so the seeding is the task's own.

    Args:
        name: Identifies the task in error messages.
        dynamics_class: That of the environments' class.
        envs: For each index, an environment with its spaces, which may serve several indices. They
            have equal constants. The first is used until the caller closes it.
        settings: For each index, what its wrappers do.
    """

    def __init__(
        self,
        name: str,
        dynamics_class: type[Dynamics],
        envs: Sequence[Env],
        settings: Sequence[WrapperSettings],
    ) -> None:
        self.envs = [  # SB3 seeds a model's action space, so no two runs share one.
            SpacesOnlyEnv(copy.copy(env.observation_space), copy.copy(env.action_space))
            for env in envs
        ]
        self._name = name
        self._instance = envs[0].unwrapped
        self._dynamics = dynamics_class(self._instance, len(envs))
        self._max_episode_steps = np.array([entry.max_episode_steps for entry in settings])
        self._remaining_steps = self._max_episode_steps.copy()
        self._low = np.array([entry.low for entry in settings])
        self._high = np.array([entry.high for entry in settings])
        self._clips_actions = bool(np.isfinite([self._low, self._high]).any())

    def reset(self, seeds: Mapping[int, int]) -> BatchReset:
        result = BatchReset({}, {})
        for index, seed in seeds.items():
            try:
                observation, _ = self._instance.reset(seed=seed)
                check_first_observation(self._name, observation)
            except Exception as error:
                result.errors[index] = error
                continue
            self._dynamics.copy_state(index)
            self._remaining_steps[index] = self._max_episode_steps[index]
            result.observations[index] = observation
        return result

    @np.errstate(all="ignore")  # A value that is not finite becomes one environment's error.
    def step(self, actions: Any, indices: Sequence[int]) -> BatchStep:
        env_count = len(self.envs)
        actions = np.ascontiguousarray(actions)
        errors: dict[int, Exception] = {}
        if has_nan(actions):
            is_nan = np.isnan(actions).any(axis=1)
            errors = {i: DivergedError(NAN_ACTION_MESSAGE) for i in indices if is_nan[i]}
            indices = [index for index in indices if index not in errors]
        if len(actions) < env_count:
            padding = np.zeros((env_count - len(actions), actions.shape[1]), actions.dtype)
            actions = np.concatenate([actions, padding])
        clipped_actions = actions
        if self._clips_actions:
            clipped_actions = np.minimum(np.maximum(actions, self._low), self._high)

        observations, rewards, terminated, faults = self._dynamics.step(clipped_actions, indices)
        errors |= find_non_finite(self._name, actions, observations, rewards, indices) | faults
        self._remaining_steps -= 1
        truncated = self._remaining_steps <= 0
        if errors or len(indices) < env_count:
            is_valid = np.zeros(env_count, bool)
            is_valid[[index for index in indices if index not in errors]] = True
            rewards = np.where(is_valid, rewards, 0.0)
            terminated &= is_valid
            truncated &= is_valid
        return BatchStep(observations, rewards, terminated, truncated, errors)
