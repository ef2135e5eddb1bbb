"""The uniformly random policy, whose return is the baseline that learning is measured from."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from ..heads import ActionBox
from .batch import EnvBatch, SerialEnvBatch
from .rollouts import RolloutPolicy, collect_episodes, create_open_loop_policy
from .seeds import derive_action_seed

_ACTIONS_PER_DRAW = 64


def sample_uniform_actions(
    action_space: gym.Space[Any], rng: np.random.Generator, half_width: float = 1.0
) -> Iterator[NDArray[Any]]:
    """Yield independent uniform actions without end, in the units and shape of `action_space`.

    Args:
        action_space: A Box.
        rng: The source of randomness. It must not share a seed with the environment.
        half_width: That of the sampled interval, where the box is [−1, 1]. Above 1, some actions
            are clipped onto the bounds.
    """
    box = ActionBox(action_space)
    while True:
        samples = rng.uniform(-half_width, half_width, (_ACTIONS_PER_DRAW, box.size))
        unit_actions = torch.tensor(samples, dtype=box.low.dtype)
        yield from box.to_env_action(box.select_variable_dimensions(unit_actions)).numpy()


def create_random_policy(action_space: gym.Space[Any], episode_seed: int) -> RolloutPolicy:
    """Return a uniform policy that is independent of an environment reset with `episode_seed`."""
    return create_open_loop_policy(_sample_episode_actions(action_space, episode_seed))


def compute_random_returns(
    env: gym.Env[Any, Any] | EnvBatch,
    seeds: Sequence[int],
    on_step: Callable[[], None] = lambda: None,
) -> NDArray[np.float64]:
    """Return the random policy's return in one episode for each seed, with shape (len(seeds),)."""
    batch = SerialEnvBatch([env]) if isinstance(env, gym.Env) else env
    episodes = []
    for batch_seeds in itertools.batched(seeds, len(batch.envs), strict=False):
        policy = _create_independent_policy(batch.envs[0].action_space, batch_seeds)
        episodes += collect_episodes(policy, batch, batch_seeds, on_step=on_step)
    return np.array([episode.total_reward for episode in episodes])


def _create_independent_policy(action_space: gym.Space[Any], seeds: Sequence[int]) -> RolloutPolicy:
    """Return a policy that acts in environment i as `create_random_policy` does for `seeds[i]`."""
    streams = [_sample_episode_actions(action_space, seed) for seed in seeds]
    return lambda *_: [next(stream) for stream in streams]


def _sample_episode_actions(action_space: gym.Space[Any], seed: int) -> Iterator[NDArray[Any]]:
    return sample_uniform_actions(action_space, np.random.default_rng(derive_action_seed(seed)))
