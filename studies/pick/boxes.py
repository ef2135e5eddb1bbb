"""The wrapper with which these studies widen a task's action box."""

import gymnasium as gym


class DeclaredBox(gym.Wrapper):
    """Declares the action box [−`limit`, `limit`], and passes each action to `env` unchanged.

    The task's actuators still saturate where they did, and any control cost is that of the
    unclipped action.
    """

    def __init__(self, env, limit):
        super().__init__(env)
        box = env.action_space
        self.action_space = gym.spaces.Box(-limit, limit, box.shape, box.dtype)
