"""`ReseedingSimulator`: a simulator for rollouts, each of which has its own seed."""

from ..wrapper_state import WrapperStateTracker, set_wrapper_state
from .arrays import Observations
from .factory import VectorFactory


class ReseedingSimulator:
    """Holds a `Simulator`, and creates it again for each seed if the factory accepts `seed`.

    Attributes:
        current: The simulator to step, and to close. A factory that fixes its size ignores
            `num_envs`.
    """

    def __init__(self, factory: VectorFactory, num_envs: int) -> None:
        self._factory = factory
        self._num_envs = num_envs
        self.current = factory.create_simulator(num_envs, seed=0)
        self._state_tracker = WrapperStateTracker(self.current.env)

    def reset(self, seeds: list[int]) -> Observations:
        """Reset every sub-environment, and return the observations.

        Args:
            seeds: Those of the first sub-environments. A simulator that takes a single seed gets
                the first.
        """
        if self._factory.accepts_seed:
            wrapper_state = self._state_tracker.get_changed_state()
            self.current.close()
            self.current = self._factory.create_simulator(self._num_envs, seeds[0])
            self._state_tracker = WrapperStateTracker(self.current.env)
            set_wrapper_state(self.current.env, wrapper_state)
        if not self.current.accepts_seed_list:
            return self.current.reset(seeds[0])
        return self.current.reset(seeds + seeds[:1] * (self.current.env.num_envs - len(seeds)))
