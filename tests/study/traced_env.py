"""An environment whose training steps can be counted from another process."""

from pathlib import Path

import gymnasium as gym

from tests.envs import TargetEnv


class TracedEnv(TargetEnv):
    """Appends one byte to the file `trace` for each step of a training episode."""

    def __init__(self, trace):
        super().__init__()
        self.trace = Path(trace)

    def reset(self, *, seed=None, options=None):
        self.is_training = seed is not None and seed % 2 == 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        if self.is_training:
            with self.trace.open("ab") as file:
                file.write(b".")
        return super().step(action)


gym.register("Traced-v0", TracedEnv)
