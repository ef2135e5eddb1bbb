"""`SubEnvView`: a vectorised task as a single environment."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from .arrays import select_info, select_rows
from .factory import VectorFactory
from .reseeding import ReseedingSimulator


class SubEnvView(gym.Env[Any, Any]):
    """The first sub-environment of its own simulator. Any others repeat its actions.

    Attributes:
        default_num_envs: The size of the simulator that the factory creates by default.
    """

    def __init__(self, factory: VectorFactory, default_num_envs: int) -> None:
        self.default_num_envs = default_num_envs
        self._simulator = ReseedingSimulator(factory, num_envs=1)
        self._has_been_reset = False
        self.observation_space = copy.deepcopy(self.viewed_vector_env.single_observation_space)
        self.action_space = copy.deepcopy(self.viewed_vector_env.single_action_space)

    @property
    def viewed_vector_env(self) -> VectorEnv:
        """The current `VectorEnv`, with its wrappers."""
        return self._simulator.current.env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None and not self._has_been_reset:
            seed = int(self.np_random.integers(2**30))
        self._has_been_reset = True
        if seed is None:
            return select_rows(self._simulator.current.reset(None), 0), {}
        return select_rows(self._simulator.reset([seed]), 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = np.repeat(np.asarray(action)[None], self.viewed_vector_env.num_envs, axis=0)
        step = self._simulator.current.step_discarding_resets(actions)
        return (
            select_rows(step.next_observations, 0),
            float(step.rewards[0]),
            bool(step.terminated[0]),
            bool(step.truncated[0]),
            select_info(step.infos, 0),
        )

    def compute_reward(self, *args: Any) -> Any:
        """Return a goal-conditioned task's reward, for `HerReplayBuffer`."""
        return self._simulator.current.call_method("compute_reward", *args)

    def close(self) -> None:
        self._simulator.current.close()
