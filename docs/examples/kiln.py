"""The tutorial's task: hold a kiln at the temperature that its load needs."""

import gymnasium as gym
import numpy as np


class Kiln(gym.Env):
    """The dial goes from 0 to 1,200 degrees, and loads need 850 to 950. The fan is best at full."""

    observation_space = gym.spaces.Box(-20, 20, (2,))
    action_space = gym.spaces.Box(np.float32([0, 0]), np.float32([1200, 1]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heat, self.goal = self.np_random.uniform(850, 950, 2)
        return self._get_observation(), {}

    def step(self, action):
        dial, fan = action.tolist()
        self.heat += (dial - self.heat) / 2
        reward = fan / 2 - np.log1p(abs(self.heat - self.goal) / 10)
        return self._get_observation(), reward, False, False, {}

    def _get_observation(self):
        return np.float32([self.heat - 900, self.goal - 900]) / 50


gym.register("Kiln-v0", entry_point=Kiln, max_episode_steps=20)
