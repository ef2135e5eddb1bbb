"""Seeded episodes, which a checkpoint can replay exactly."""

from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from .task import Env
from .wrapper_state import WrapperState, WrapperStateTracker, set_wrapper_state


def derive_episode_seed(seed: int, *indices: int, evaluation: bool = False) -> int:
    """Return the reset seed of one episode.

    Args:
        seed: The run's seed.
        *indices: The environment's index, in training, and the episode's index.
        evaluation: Whether the episode is for evaluation. Its seed is then odd, and otherwise even.
    """
    random_bits = int(np.random.SeedSequence([seed, *indices]).generate_state(1)[0])
    return 2 * (random_bits >> 2) + int(evaluation)


@dataclass
class EpisodeLog:
    """The history from which a new environment is restored to the state of a training environment.

    Attributes:
        steps: The number of steps in all episodes.
        actions: The actions of the unfinished episode.
        reward: The sum of that episode's rewards.
        finished: The last step and the return of each finished episode.
        wrappers: The wrappers' attributes that have changed.
        evaluations: The mean return of each periodic evaluation, or None after divergence.
    """

    steps: int = 0
    actions: list[Any] = field(default_factory=list)
    reward: float = 0.0
    finished: list[tuple[int, float]] = field(default_factory=list)
    wrappers: WrapperState = field(default_factory=dict)
    evaluations: list[float | None] = field(default_factory=list)


class SeededEpisodes(gym.Wrapper[Any, Any, Any, Any]):
    """Seeds every training episode, and logs it.

    Few environments survive pickling, so a checkpoint holds the log, and `restore` replays the
    unfinished episode.
    """

    def __init__(self, env: Env, seed: int, index: int = 0) -> None:
        super().__init__(env)
        self._run_seed = seed
        self._env_index = index
        self._log = EpisodeLog()
        self._state_tracker = WrapperStateTracker(env)

    @property
    def log(self) -> EpisodeLog:
        self._log.wrappers = self._state_tracker.get_changed_state()
        return self._log

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._log.actions = []
        self._log.reward = 0.0
        seed = derive_episode_seed(self._run_seed, self._env_index, len(self._log.finished))
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        log = self._log
        log.actions.append(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        log.steps += 1
        log.reward += float(reward)
        if terminated or truncated:
            log.finished.append((log.steps, log.reward))
        return observation, reward, terminated, truncated, info

    def restore(self, log: EpisodeLog) -> None:
        """Replay the unfinished episode of `log`, restore the wrappers' state, and adopt `log`."""
        self.env.reset(seed=derive_episode_seed(self._run_seed, self._env_index, len(log.finished)))
        for action in log.actions:
            _, _, terminated, truncated, _ = self.env.step(action)
            if terminated or truncated:  # An environment that ignores its seed can end earlier.
                self.env.reset()
        set_wrapper_state(self.env, log.wrappers)
        self._log = log
