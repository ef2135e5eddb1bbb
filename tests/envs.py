"""Small environments with known optimal policies, and some that inject faults."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-1, 1, (1,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
DICT = spaces.Dict({"cue": VECTOR, "picture": IMAGE, "switch": spaces.Discrete(3)})


class TargetEnv(gym.Env):
    """The reward is the negative squared distance from a target that the observation determines.

    The maximum return is 0. It asserts that each action is in bounds, and records it in `actions`.
    """

    def __init__(self, low=-1.0, high=1.0, dtype=np.float32, observations=VECTOR, length=5):
        low = np.atleast_1d(np.array(low, dtype))
        high = np.atleast_1d(np.array(high, dtype))
        self.action_space = spaces.Box(low, high, dtype=dtype)
        self.observation_space = observations
        self.length = length
        self.actions = []

    def _sample_observation(self):
        self.cue = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        if self.observation_space == VECTOR:
            return self.cue
        picture = np.full(IMAGE.shape, 127 + 127 * self.cue.item()).astype(np.uint8)
        is_image = self.observation_space == IMAGE
        return picture if is_image else {"cue": self.cue, "picture": picture, "switch": 1}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._sample_observation(), {}

    def compute_error(self, action, cue):
        low = self.action_space.low
        high = self.action_space.high
        is_variable = high > low
        position = 2 * (action - low)[is_variable] / (high - low)[is_variable] - 1
        return float(np.mean((position - (0.3 + 0.5 * cue)) ** 2))

    def step(self, action):
        box = self.action_space
        assert action.shape == box.shape
        assert ((box.low <= action) & (action <= box.high)).all(), action
        self.actions.append(action.copy())
        self.steps += 1
        reward = -self.compute_error(action, self.cue.item())
        return self._sample_observation(), reward, False, self.steps >= self.length, {}


class TerminatingEnv(TargetEnv):
    """Episodes end by termination, by truncation, and by both at once."""

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward + 1, bool(observation.item() > 0.6), truncated, info


class FaultyEnv(TargetEnv):
    """Injects `fault` at training step `at`, if its first seed is `seed` or `seed` is None.

    `once` is the path of a marker file. The fault occurs only if it is absent, and creates it.
    """

    def __init__(self, fault, at=30, seed=None, once=None):
        super().__init__()
        self.fault = fault
        self.fault_step = at
        self.fault_seed = seed
        self.marker_path = once
        self.first_seed = None

    def reset(self, *, seed=None, options=None):
        self.first_seed = seed if self.first_seed is None else self.first_seed
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        is_training = self.first_seed % 2 == 0
        is_due = (
            is_training
            and len(self.actions) == self.fault_step
            and self.fault_seed in (None, self.first_seed)
        )
        if not is_due or (self.marker_path and Path(self.marker_path).exists()):
            return observation, reward, *rest
        if self.marker_path:
            Path(self.marker_path).touch()
        if self.fault == "raise":
            raise RuntimeError("the simulator <b>broke</b>")
        if self.fault == "hang":
            time.sleep(1000)
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "inf":
            return observation + np.inf, reward, *rest
        if self.fault == "huge":  # Finite, but its square overflows in an update.
            return observation + 1e30, reward, *rest
        return observation, float("nan"), *rest


class GatedEnv(TargetEnv):
    """Sleeps in each step after the 100th while the file `gate` exists, for a test to interrupt."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def step(self, action):
        if len(self.actions) > 100 and self.gate.exists():
            time.sleep(0.3)
        return super().step(action)


class WideRangeEnv(gym.Env):
    """The optimal action is 0.9 of [0, 1] in one dimension, and within ±1 of ±100 in the other."""

    observation_space = VECTOR
    action_space = spaces.Box(np.float32([0, -100]), np.float32([1, 100]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        self.steps = 0
        return self.cue, {}

    def step(self, action):
        reward = -abs(action[0] - 0.9) - min(abs(action[1] - self.cue.item()), 3)
        self.cue = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        self.steps += 1
        return self.cue, float(reward), False, self.steps >= 5, {}


gym.register("Aim-v0", TargetEnv)
gym.register("Terminating-v0", TerminatingEnv)
gym.register("Faulty-v0", FaultyEnv)
gym.register("Gated-v0", GatedEnv)
gym.register("Rover-v0", WideRangeEnv)
