"""A task with a known answer, as a single environment and as natively vectorised simulators.

An observation is (episode length, steps taken, last action). The reward of step k is k. An episode
of even length terminates, and one of odd length is truncated.
"""

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

OBSERVATION_SPACE = gym.spaces.Box(-10, 10, (3,), np.float32)
ACTION_SPACE = gym.spaces.Box(-2, 2, (1,), np.float32)
ENV_COUNT = 3


class CountingEnv(gym.Env):
    def __init__(self):
        self.observation_space = OBSERVATION_SPACE
        self.action_space = gym.spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.np_random.integers(2, 8)
        self.count = 0
        return np.array([self.length, 0, 0], np.float32), {}

    def step(self, action):
        self.count += 1
        is_done = self.count == self.length
        is_even = self.length % 2 == 0
        observation = np.array([self.length, self.count, action[0]], np.float32)
        return observation, float(self.count), is_done and is_even, is_done and not is_even, {}


class CountingVectorEnv(VectorEnv):
    """It overwrites the array that it returns. With `seed`, it ignores the seed of `reset`."""

    def __init__(self, num_envs=ENV_COUNT, mode="NextStep", uses_mask=True, seed=None):
        self.num_envs = num_envs
        self.mode = AutoresetMode(mode)
        self.metadata = {"autoreset_mode": self.mode}
        self.uses_mask = uses_mask
        self.creation_seed = seed
        self.rng = np.random.default_rng(seed)
        self.single_observation_space = OBSERVATION_SPACE
        self.single_action_space = ACTION_SPACE
        self.observation_space = batch_space(OBSERVATION_SPACE, num_envs)
        self.action_space = batch_space(ACTION_SPACE, num_envs)
        self.state = np.zeros((num_envs, 3), np.float32)

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.creation_seed is None:
            self.rng = np.random.default_rng(int(seed))
        mask = np.ones(self.num_envs, bool)
        if options and self.uses_mask:
            mask = options["reset_mask"]
        self.reset_rows(mask)
        return self.state, {}

    def reset_rows(self, mask):
        self.state[mask] = 0
        self.state[mask, 0] = self.rng.integers(2, 8, mask.sum())

    def step(self, actions):
        was_done = self.state[:, 1] == self.state[:, 0]
        assert self.mode is AutoresetMode.NEXT_STEP or not was_done.any()
        self.state[:, 1] += 1
        self.state[:, 2] = actions[:, 0]
        self.reset_rows(was_done)
        rewards = self.state[:, 1].copy()
        dones = self.state[:, 1] == self.state[:, 0]
        is_even = self.state[:, 0] % 2 == 0
        infos = {}
        if self.mode is AutoresetMode.SAME_STEP:
            infos = {"final_obs": self.state.copy(), "_final_obs": dones}
            self.reset_rows(dones)
        return self.state, rewards, dones & is_even, dones & ~is_even, infos


class RecountRewards(VectorWrapper):
    """Computes the rewards from its own counters, and clears all of them in any reset."""

    def reset(self, *, seed=None, options=None):
        self.counts = np.zeros(self.num_envs)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions):
        observations, _, *rest = self.env.step(actions)
        self.counts = np.where(observations[:, 1] == 0, 0, self.counts + 1)
        return observations, self.counts, *rest


def make_sync_env(mode="NextStep", env_fn=CountingEnv):
    return SyncVectorEnv([env_fn] * ENV_COUNT, autoreset_mode=mode)


gym.register("CountingVector-v0", vector_entry_point=CountingVectorEnv)
