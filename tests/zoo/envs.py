"""A goal-conditioned task for HER, and a features extractor that a study imports by name."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor

from tests.envs import VECTOR


class CustomExtractor(FlattenExtractor):
    pass


class GoalEnv(gym.Env):
    """The action moves a point, and the reward is its negative distance from the goal."""

    def __init__(self):
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(dict.fromkeys(keys, VECTOR))
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)

    def _get_observation(self):
        position = self.position
        return {"observation": position, "achieved_goal": position, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        self.steps = 0
        return self._get_observation(), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    def step(self, action):
        self.position = np.clip(self.position + 0.3 * action, -1, 1)
        self.steps += 1
        reward = float(self.compute_reward(self.position, self.goal, {}))
        return self._get_observation(), reward, False, self.steps >= 4, {}
