"""Measures returns at the depth of training's `Monitor`, which may be inside a reward wrapper."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from gymnasium.wrappers import NormalizeReward
from stable_baselines3.common.monitor import Monitor

from ..environments import Env
from ..evaluation.wrappers import iterate_wrappers


@contextlib.contextmanager
def record_monitor_returns(envs: Sequence[Env]) -> Iterator[list[list[float]]]:
    """Record episode returns at each depth of the wrapper stack where `Monitor` may have been.

    Yields:
        A list that holds, on exit, the episode returns at each such depth. It stays empty if
        training returns were scaled by `NormalizeReward`, whose scale changes over time.
    """
    rewards_by_depth: dict[int, list[list[float]]] = defaultdict(list)
    returns_by_depth: list[list[float]] = []
    with contextlib.ExitStack() as stack:
        for env in envs:
            for depth, layer in enumerate(_get_monitored_layers(env)):
                stack.enter_context(_record_rewards(layer, rewards_by_depth[depth]))
        yield returns_by_depth
    for episodes in rewards_by_depth.values():
        returns_by_depth.append([sum(rewards) for rewards in episodes if rewards])


def _get_monitored_layers(env: Env) -> list[Env]:
    wrappers = list(iterate_wrappers(env))
    monitors = [wrapper for wrapper in wrappers if isinstance(wrapper, Monitor)]
    # An outer Monitor overwrites what an inner one reports.
    layers: list[Env] = [*(monitors[:1] or wrappers)]
    if any(isinstance(wrapper, NormalizeReward) for wrapper in iterate_wrappers(layers[0])):
        return []
    return layers if monitors else [*layers, env.unwrapped]


@contextlib.contextmanager
def _record_rewards(layer: Env, episodes: list[list[float]]) -> Iterator[None]:
    """Patch `layer` in place, as its outer wrapper may rely on its identity or attributes."""
    original_reset = layer.reset
    original_step = layer.step
    rewards: list[float] = []

    def reset(**kwargs: Any) -> Any:
        nonlocal rewards
        rewards = []
        episodes.append(rewards)
        return original_reset(**kwargs)

    def step(action: Any) -> Any:
        result = original_step(action)
        rewards.append(float(result[1]))
        return result

    with mock.patch.multiple(layer, reset=reset, step=step):
        yield
