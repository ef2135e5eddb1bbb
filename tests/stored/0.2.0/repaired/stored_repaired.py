"""The study first ran with `FAILS = True`, so its ledger holds two revisions of this task."""

import gymnasium as gym

from boundedpolicies.tasks import Drift

FAILS = False


class StoredRepaired(Drift):
    def reset(self, *, seed=None, options=None):
        if FAILS and seed == 917752062:
            raise RuntimeError("simulator crashed")
        return super().reset(seed=seed, options=options)


gym.register("StoredRepaired-v0", entry_point=StoredRepaired, max_episode_steps=20)
