"""A task whose bonus comes after the steps of the rollout signature."""

import gymnasium as gym
import numpy as np
from stored_goal_bonus import get_bonus

EPISODE_STEPS = 20


class StoredGoal(gym.Env):
    """Reward is highest where the action equals `target`."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, target):
        self.target = target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == EPISODE_STEPS
        reward = -((float(action[0]) - self.target) ** 2)
        if terminated:
            reward += get_bonus()
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), reward, terminated, False, {}


class HalveReward(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 2


gym.register("StoredGoal-v0", entry_point=StoredGoal)
