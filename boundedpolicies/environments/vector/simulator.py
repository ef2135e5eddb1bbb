"""`Simulator`: a `VectorEnv` whose steps have one meaning in every autoreset mode."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
)
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward
from numpy.typing import NDArray

from ...errors import InputError, TaskError
from .adapters import iterate_vector_wrappers
from .arrays import Mask, Observations, assign_rows, copy_observations


@dataclass
class VectorStep:
    """The result of one step of every sub-environment. The caller owns the arrays.

    Attributes:
        next_observations: The observation that followed each action. Where an episode ended, it is
            that episode's final observation.
        rewards: Shape (num_envs,), in float64.
        terminated: Shape (num_envs,).
        truncated: Shape (num_envs,).
        infos: The argument of `select_info`.
        observations: `next_observations`, with the initial observation of each new episode that
            has already begun.
    """

    next_observations: Observations
    rewards: NDArray[np.float64]
    terminated: Mask
    truncated: Mask
    infos: Any
    observations: Observations

    @property
    def dones(self) -> Mask:
        """Whether each episode ended in this step."""
        return self.terminated | self.truncated


class Simulator:
    """One instance of a vectorised task.

    Attributes:
        env: The `VectorEnv`, with its wrappers.
        name: The task's name, for error messages.
        autoreset_mode: The mode that `env` declares. Gymnasium's default is NEXT_STEP.
        accepts_seed_list: Whether `env` is built on Gymnasium's `SyncVectorEnv` or
            `AsyncVectorEnv`, which take a seed for each sub-environment.
    """

    def __init__(self, env: VectorEnv, name: str) -> None:
        self.env = env
        self.name = name
        base_env = env.unwrapped
        self.autoreset_mode = AutoresetMode(
            env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )
        self.accepts_seed_list = isinstance(base_env, SyncVectorEnv | AsyncVectorEnv)
        if (
            isinstance(base_env, AsyncVectorEnv)
            and not base_env.shared_memory
            and self.autoreset_mode is AutoresetMode.NEXT_STEP
        ):
            raise InputError(
                f"{name} is an AsyncVectorEnv with shared_memory=False and NEXT_STEP autoreset, "
                "which discards the first action after a reset. Pass shared_memory=True, or "
                'autoreset_mode="SameStep".'
            )

    def reset(self, seed: int | list[int] | None, mask: Mask | None = None) -> Observations:
        """Begin new episodes, and return the observations of all sub-environments.

        Args:
            seed: A list needs `accepts_seed_list`. None continues the current random streams.
            mask: The sub-environments to reset; by default all. Only their rows are valid.
        """
        seed_argument: Any = seed
        if mask is None or mask.all():
            observations, _ = self.env.reset(seed=seed_argument)
        else:
            with _protect_statistics(self.env, mask):
                options = {"reset_mask": mask.copy()}
                observations, _ = self.env.reset(seed=seed_argument, options=options)
        return copy_observations(observations)

    def step(self, actions: NDArray[Any]) -> VectorStep:
        """Step every sub-environment with `actions`, of shape (num_envs, *action_shape).

        Only in SAME_STEP mode does a new episode begin. Otherwise, a sub-environment whose episode
        has ended needs a `reset`: without one, its next step is no transition.
        """
        observations, rewards, terminated, truncated, infos = self.env.step(actions.copy())
        observations = copy_observations(observations)
        step = VectorStep(
            next_observations=observations,
            rewards=self._convert_column("rewards", rewards, np.float64),
            terminated=self._convert_column("terminations", terminated, np.bool_),
            truncated=self._convert_column("truncations", truncated, np.bool_),
            infos=infos,
            observations=observations,
        )
        if not step.dones.any():
            return step
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            step.next_observations = self._get_final_observations(step)
        elif "autoreset_mode" not in self.env.metadata and (
            "final_obs" in infos or "final_observation" in infos
        ):
            raise TaskError(
                f"{self.name} returns final observations in its info, but declares no autoreset "
                "mode, so NEXT_STEP is assumed. Set metadata['autoreset_mode'] to "
                "AutoresetMode.SAME_STEP, and return them as info['final_obs']."
            )
        return step

    def step_discarding_resets(self, actions: NDArray[Any]) -> VectorStep:
        """Call `step`, for a caller that ignores each sub-environment after its episode ends."""
        step = self.step(actions)
        if self.autoreset_mode is AutoresetMode.DISABLED and step.dones.any():
            self.reset(None, step.dones)
        return step

    def call_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the first sub-environment, or of a natively vectorised environment."""
        base_env: Any = self.env.unwrapped
        if hasattr(base_env, "call"):
            return base_env.call(name, *args, **kwargs)[0]
        return getattr(base_env, name)(*args, **kwargs)

    def close(self) -> None:
        """Close the `VectorEnv`."""
        self.env.close()

    def _convert_column(self, description: str, values: Any, dtype: type) -> NDArray[Any]:
        column: NDArray[Any] = np.asarray(values).astype(dtype)
        if column.size != self.env.num_envs:
            raise TaskError(
                f"{self.name} has num_envs={self.env.num_envs}, but returned {description} of "
                f"shape {column.shape}."
            )
        return column.ravel()

    def _get_final_observations(self, step: VectorStep) -> Observations:
        final_observations = copy_observations(step.observations)
        for index in np.flatnonzero(step.dones).tolist():
            final_observation = _find_final_observation(step.infos, index)
            if final_observation is not None:
                assign_rows(final_observations, index, final_observation)
            elif not step.terminated[index]:  # A terminal state's value is never used.
                raise TaskError(
                    f"{self.name} truncated an episode in SAME_STEP autoreset mode without "
                    "info['final_obs'] (info['terminal_observation'] in a VecEnv), which the "
                    "value estimate bootstraps from."
                )
        return final_observations


def _find_final_observation(infos: Any, index: int) -> Any:
    if not isinstance(infos, Mapping):
        return infos[index].get("final_obs")
    final_observations = infos.get("final_obs")
    if isinstance(final_observations, Mapping):
        return {key: values[index] for key, values in final_observations.items()}
    return None if final_observations is None else final_observations[index]


@contextlib.contextmanager
def _protect_statistics(env: VectorEnv, mask: Mask) -> Iterator[None]:
    """Keep a masked reset out of the running statistics of Gymnasium's normalising wrappers.

    `NormalizeObservation` refuses one, as it would count the other rows twice, and
    `NormalizeReward` clears the discounted return of every sub-environment.
    """
    with contextlib.ExitStack() as stack:
        for wrapper in iterate_vector_wrappers(env):
            if isinstance(wrapper, NormalizeObservation):
                stack.callback(setattr, wrapper, "update_running_mean", wrapper.update_running_mean)
                wrapper.update_running_mean = False
                stack.callback(delattr, wrapper, "reset")
                vars(wrapper)["reset"] = functools.partial(VectorObservationWrapper.reset, wrapper)
            elif isinstance(wrapper, NormalizeReward):
                continuing_returns = wrapper.accumulated_reward * ~mask
                stack.callback(setattr, wrapper, "accumulated_reward", continuing_returns)
        yield
