"""A small control task whose optimal policy can be computed exactly."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

ENV_ID = "boundedpolicies/Drift-v0"
EPISODE_STEPS = 20


class Drift(gym.Env[NDArray[np.float32], NDArray[np.float32]]):
    """Hold a cart at the origin against a constant force, which the action `optimum` cancels.

    With position s and action a, both in [−1, 1]:

        reward = −(s² + (a − optimum)²),    s′ = clip(0.8 s + 0.3 (a − optimum), −1, 1)

    Args:
        optimum: The optimal action at the origin. At ±1 it is on a bound, and beyond that it is
            outside the action space.
    """

    def __init__(self, optimum: float = 0.5) -> None:
        if not np.isfinite(optimum):
            raise ValueError(f"optimum must be finite, but is {optimum}.")
        self.optimum = optimum
        self.observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
        self._position = 0.0

    def compute_transition(self, position: Any, action: Any) -> tuple[Any, Any]:
        """Compute the next position and the reward, for numbers or for arrays that broadcast."""
        net_force = action - self.optimum
        next_position = np.minimum(np.maximum(0.8 * position + 0.3 * net_force, -1), 1)
        reward = -(position**2 + net_force**2)
        return next_position, reward

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self._position = self.np_random.uniform(-1, 1)
        return np.array([self._position], np.float32), {}

    def step(
        self, action: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        clipped_action = min(max(action.item(), -1), 1)
        self._position, reward = self.compute_transition(self._position, clipped_action)
        return np.array([self._position], np.float32), float(reward), False, False, {}


gym.register(ENV_ID, entry_point=f"{__name__}:Drift", max_episode_steps=EPISODE_STEPS)
