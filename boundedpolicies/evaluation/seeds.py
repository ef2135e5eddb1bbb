"""Separates a policy's random stream from the environment's."""

import numpy as np

# An arbitrary key, far above those that `Generator.spawn` gives an environment's child streams.
_ACTION_SPAWN_KEY = (0xAC7104,)


def derive_action_seed(episode_seed: int) -> int:
    """Return a seed for the action noise of an episode that starts with `reset(seed=episode_seed)`.

    A generator seeded with `episode_seed` itself would repeat the environment's random numbers,
    so that random actions could equal the task's random targets.
    """
    sequence = np.random.SeedSequence(episode_seed, spawn_key=_ACTION_SPAWN_KEY)
    return int(sequence.generate_state(1)[0])
