"""A study whose factory is defined in `__main__`. Its line numbers are part of the sample."""

import gymnasium as gym

SCALE = 0.5


class ScaleReward(gym.RewardWrapper):
    def reward(self, reward):
        return SCALE * reward


def make_env():
    return ScaleReward(gym.make("Pendulum-v1", max_episode_steps=20))


STUDY = {
    "envs": [make_env],
    "distributions": ["tanh"],
    "seeds": 1,
    "steps": 20,
    "eval_episodes": 1,
    "hyperparameters": {"net_arch": [4], "batch_size": 8, "learning_starts": 15},
}
