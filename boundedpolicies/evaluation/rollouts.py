"""The rollout loop for everything except training."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium as gym

from .batch import EnvBatch, SerialEnvBatch


class RolloutPolicy(Protocol):
    """Chooses the actions for a batch of environments that were reset together."""

    def __call__(self, observations: list[Any], active_indices: list[int], step: int, /) -> Any:
        """Return one action for each observation, in the units and shape of the action space.

        Args:
            observations: The latest observation of each environment. One whose episode has ended
                keeps its last observation, so the batch size is constant within an episode.
            active_indices: The environments whose episodes have not ended. The other actions are
                ignored.
            step: The steps since the reset. At 0, a stateful policy resets its state.
        """


@dataclass
class Episode:
    """The record of one episode.

    Attributes:
        rewards: The reward of each step.
        observations: The observation that followed each step, if `keep_observations` was set.
        total_reward: The undiscounted return.
    """

    rewards: list[float] = field(default_factory=list)
    observations: list[Any] = field(default_factory=list)
    total_reward: float = 0.0


def collect_episodes(
    policy: RolloutPolicy,
    envs: EnvBatch | Sequence[gym.Env[Any, Any]],
    seeds: Sequence[int],
    *,
    max_steps: int | None = None,
    keep_observations: bool = False,
    on_step: Callable[[], None] = lambda: None,
) -> list[Episode]:
    """Run one episode for each seed, in as many environments at a time as there are.

    Args:
        policy: Gives the actions.
        envs: A batch, or separate instances of one task to step serially.
        seeds: The argument of `reset` for each episode.
        max_steps: Truncates each episode. By default, the environment ends it.
        keep_observations: Whether to record a copy of each observation.
        on_step: Called after each step of the batch. It may raise to stop the rollout.

    Returns:
        The episodes, in the order of `seeds`.

    Raises:
        Exception: The first error of any environment.
    """
    batch = SerialEnvBatch(envs) if isinstance(envs, Sequence) else envs
    episodes: list[Episode] = []
    for batch_seeds in itertools.batched(seeds, len(batch.envs), strict=False):
        first_observations, errors = batch.reset(dict(enumerate(batch_seeds)))
        if errors:
            raise errors[min(errors)]
        active_indices = list(range(len(batch_seeds)))
        observations = [first_observations[index] for index in active_indices]
        batch_episodes = [Episode() for _ in batch_seeds]
        step = 0
        while active_indices and step != max_steps:
            actions = policy(observations, active_indices, step)
            next_observations, rewards, terminated, truncated, errors = batch.step(
                actions, active_indices
            )
            if errors:
                raise errors[min(errors)]
            continuing_indices = []
            for index in active_indices:
                observations[index] = next_observations[index]
                reward = float(rewards[index])
                episode = batch_episodes[index]
                episode.rewards.append(reward)
                episode.total_reward += reward
                if keep_observations:
                    episode.observations.append(copy.deepcopy(observations[index]))
                if not (terminated[index] or truncated[index]):
                    continuing_indices.append(index)
            active_indices = continuing_indices
            step += 1
            on_step()
        episodes += batch_episodes
    return episodes


def create_open_loop_policy(actions: Iterable[Any]) -> RolloutPolicy:
    """Return a policy that ignores observations, and gives every environment the next action."""
    iterator = iter(actions)

    def get_actions(observations: list[Any], _active_indices: list[int], _step: int) -> list[Any]:
        return [next(iterator)] * len(observations)

    return get_actions
