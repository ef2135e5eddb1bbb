"""Presents a vectorised task to SB3 as a `VecEnv`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from ..float_observations import FloatObservations, needs_float_observations
from ..task import Bounds, Task
from .arrays import Observations, select_info, select_rows
from .training import VectorEpisodes


def make_sb3_vec_env(
    env: str | Callable[..., Any],
    n_envs: int | None = None,
    *,
    seed: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    action_range: Bounds | None = None,
) -> VecEnv:
    """Return a monitored SB3 `VecEnv` that steps a vectorised task as a study does.

    Args:
        env: A function that returns a Gymnasium `VectorEnv`, an EnvPool or a `VecEnv`, or the id of
            an environment that has only a `vector_entry_point`.
        n_envs: The number of environments; by default the function's own `num_envs`.
        seed: Seeds the episodes; by default at random. A model's `seed` replaces it.
        env_kwargs: Keyword arguments for the function.
        wrappers: Each a class or "module:Class", alone or paired with its keyword arguments.
        action_range: The low and the high bound of each action dimension, to narrow the box.
    """
    task = dataclasses.replace(Task.from_env(env, env_kwargs, wrappers), action_range=action_range)
    task = task.inspect_vectorization()
    n_envs = task.resolve_n_envs(n_envs)
    vec_env: VecEnv
    if task.is_vectorized:
        vec_env = VectorTaskVecEnv(task, n_envs, _draw_seed() if seed is None else seed)
    else:
        casts_observations = needs_float_observations(task)
        make_env = (lambda: FloatObservations(task.make())) if casts_observations else task.make
        vec_env = DummyVecEnv([make_env] * n_envs)
        vec_env.seed(seed)
    return VecMonitor(vec_env)


def _draw_seed() -> int:
    return int(np.random.default_rng().integers(2**31))


class VectorTaskVecEnv(VecEnv):
    """A `VecEnv` over `VectorEpisodes`. It applies `FloatObservations` if the task needs it.

    Attributes:
        episodes: Steps and logs the environments.
    """

    def __init__(self, task: Task, n_envs: int, seed: int) -> None:
        observation_space, action_space = task.spaces
        if needs_float_observations(task):
            observation_space = FloatObservations(task.create_stub().make()).observation_space
        self._task = task
        self._seed = seed
        self._has_been_reset = False
        self.episodes = VectorEpisodes(task, n_envs, seed)
        super().__init__(n_envs, observation_space, action_space)

    def reset(self) -> Observations:
        seed = self._seeds[0]
        self._reset_seeds()
        if seed is not None and (self._has_been_reset or seed != self._seed):
            self.episodes.close()
            self.episodes = VectorEpisodes(self._task, self.num_envs, seed)
        elif self._has_been_reset:
            self.episodes.skip_episodes()
        self._has_been_reset = True
        return self._cast_observations(self.episodes.reset())

    def step_async(self, actions: NDArray[Any]) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        step = self.episodes.step(self._actions)
        infos = [select_info(step.infos, index) for index in range(self.num_envs)]
        for info, is_timeout in zip(infos, step.truncated & ~step.terminated, strict=True):
            info["TimeLimit.truncated"] = bool(is_timeout)
        for index in np.flatnonzero(step.dones).tolist():
            final_observation = select_rows(step.next_observations, index)
            infos[index]["terminal_observation"] = self._cast_observations(final_observation)
        rewards = step.rewards.astype(np.float32)
        return self._cast_observations(step.observations), rewards, step.dones, infos

    def _cast_observations(self, observations: Observations) -> Observations:
        space = self.observation_space
        if isinstance(space, gym.spaces.Dict):
            return {key: np.array(observations[key], space[key].dtype) for key in space}
        return np.array(observations, space.dtype)

    def close(self) -> None:
        self.episodes.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of the `VectorEnv`, once for each index."""
        return [getattr(self.episodes.simulator.env, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError(f"Set {attr_name!r} in the function that creates the VectorEnv.")

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Return the result of `Simulator.call_method`, once for each index."""
        result = self.episodes.simulator.call_method(method_name, *method_args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
