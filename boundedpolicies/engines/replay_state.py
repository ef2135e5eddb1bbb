"""Restores a saved SB3 replay buffer into a new model's, which may have a larger capacity."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

# `env` is that of a `HerReplayBuffer`, which does not pickle it.
_UNSAVED_ATTRIBUTES = frozenset({"buffer_size", "env"})


def restore_replay_buffer(buffer: ReplayBuffer, saved_buffer: ReplayBuffer) -> None:
    """Give `buffer` the transitions and the position of `saved_buffer`.

    A smaller `saved_buffer` was sized to a shorter run, and so has not wrapped around.
    """
    for name, saved_value in vars(saved_buffer).items():
        if name not in _UNSAVED_ATTRIBUTES:
            vars(buffer)[name] = _merge_value(vars(buffer).get(name), saved_value)


def truncate_episodes(buffer: ReplayBuffer) -> None:
    """Mark each environment's last transition as a truncation, unless it ended an episode.

    N-step returns and hindsight goals then do not continue into the next episode.
    """
    if isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings(action="ignore"):  # It warns whenever it truncates.
            buffer.truncate_last_trajectory()
    elif buffer.size() > 0 and buffer.handle_timeout_termination:
        last_index = buffer.pos - 1
        is_unfinished = buffer.dones[last_index] == 0
        buffer.dones[last_index, is_unfinished] = 1
        buffer.timeouts[last_index, is_unfinished] = 1


def _merge_value(value: Any, saved_value: Any) -> Any:
    """Return `saved_value`, with each array that is shorter than in `value` copied into that."""
    if isinstance(value, dict):
        return {key: _merge_value(value.get(key), item) for key, item in saved_value.items()}
    if isinstance(value, np.ndarray) and value.shape != saved_value.shape:
        value[: len(saved_value)] = saved_value
        return value
    return saved_value
