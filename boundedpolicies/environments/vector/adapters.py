"""Gives EnvPool and SB3's `VecEnv` the interface of a Gymnasium `VectorEnv`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from ...errors import InputError
from .arrays import Observations, assign_rows, copy_observations

_INT32_LIMIT = 2**31


def is_vector_env(env: object) -> bool:
    """Return whether `env` is a Gymnasium `VectorEnv`, which EnvPool is, or an SB3 `VecEnv`."""
    return isinstance(env, VectorEnv | VecEnv)


def iterate_vector_wrappers(env: Any) -> Iterator[Any]:
    """Yield the vector wrappers of `env`, outermost first."""
    while isinstance(env, VectorWrapper):
        yield env
        env = env.env


def adapt_vector_env(env: Any) -> VectorEnv:
    """Return `env`, with an adapter around an EnvPool or a `VecEnv` and inside any wrappers."""
    if isinstance(env, VecEnv):
        return VecEnvAdapter(env)
    if isinstance(env, VectorWrapper):
        env.env = adapt_vector_env(env.env)
        return env
    is_envpool = any(cls.__module__.startswith("envpool.") for cls in type(env).__mro__)
    return EnvPoolAdapter(env) if is_envpool else env


def get_simulator_instance(env: VectorEnv) -> Any:
    """Return the object inside the wrappers and the adapter of a result of `adapt_vector_env`."""
    base_env = env.unwrapped
    if isinstance(base_env, VecEnvAdapter):
        return base_env.vec_env.unwrapped
    return base_env.pool if isinstance(base_env, EnvPoolAdapter) else base_env


class EnvPoolAdapter(VectorEnv):
    """An EnvPool that follows `reset(seed=...)`, and returns every row from a masked reset.

    EnvPool takes its seed only at creation, so a seeded reset creates the pool again from its
    configuration. The new pool is synchronous, whatever its `batch_size` was.
    """

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self.metadata = pool.metadata
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space
        self.set_num_envs(pool.num_envs)

    def set_num_envs(self, num_envs: int) -> None:
        """Set the size of the pool that the next seeded reset creates."""
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        if options and "reset_mask" in options:
            rows, info = self.pool.reset(np.flatnonzero(options["reset_mask"]))
            observations = copy_observations(self._observations)
            assign_rows(observations, info["env_id"], rows)
            self._observations: Observations = observations
            return observations, {}
        if seed is not None:
            self._recreate_pool(seed)
        self._observations, info = self.pool.reset()
        return self._observations, info

    def _recreate_pool(self, seed: int) -> None:
        spec = self.pool.spec
        config = spec.config._replace(
            seed=seed % (_INT32_LIMIT - self.num_envs),  # EnvPool adds the environment's index.
            env_seed=[],
            num_envs=self.num_envs,
            batch_size=self.num_envs,
        )
        self.pool.close()
        self.pool = type(self.pool)(type(spec)(config))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._observations, rewards, terminated, truncated, info = self.pool.step(actions)
        return self._observations, rewards, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()


class VecEnvAdapter(VectorEnv):
    """An SB3 `VecEnv` in the SAME_STEP autoreset mode. Its infos remain a list."""

    def __init__(self, vec_env: VecEnv) -> None:
        if unwrap_vec_normalize(vec_env) is not None:
            raise InputError(
                "The factory returns a VecNormalize, whose statistics would not reach evaluation "
                "or saved models. Remove it, and set normalize_observations and normalize_rewards."
            )
        self.vec_env = vec_env
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = vec_env.num_envs
        self.single_observation_space = vec_env.observation_space
        self.single_action_space = vec_env.action_space
        self.observation_space = batch_space(vec_env.observation_space, self.num_envs)
        self.action_space = batch_space(vec_env.action_space, self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        if seed is not None:
            self.vec_env.seed(seed)
        return self.vec_env.reset(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        observations, rewards, dones, infos = self.vec_env.step(actions)
        dones = np.asarray(dones, dtype=bool)
        truncated = dones & [bool(info.get("TimeLimit.truncated")) for info in infos]
        infos = [dict(info) for info in infos]
        for info in infos:
            if "terminal_observation" in info:
                info["final_obs"] = info.pop("terminal_observation")
        return observations, rewards, dones & ~truncated, truncated, infos

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each sub-environment, like `SyncVectorEnv.call`."""
        return self.vec_env.env_method(name, *args, **kwargs)

    def close_extras(self, **kwargs: Any) -> None:
        self.vec_env.close()
