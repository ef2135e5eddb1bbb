"""Estimates the memory that a run needs, without allocating any of it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from ..engines import Setup
from ..errors import InputError
from .machine import get_usable_memory

#: What a worker takes before it holds any run.
WORKER_BYTES = 600 * 2**20

# A float32 weight with its gradient, Adam's moments, a target copy, and a checkpoint's copies.
_BYTES_PER_WEIGHT = 32
_BYTES_PER_ACTIVATION = 16
# A family with extra outputs keeps several float64 intermediates for each, for autograd.
_BYTES_PER_EXTRA_OUTPUT = 64
# NatureCNN has 64 channels at a stride of 8, so about one input of its linear layer per pixel.
_CNN_FEATURE_COUNT = 512


def estimate_buffer_bytes(setup: Setup) -> int:
    """Estimate the bytes of one run's replay buffer or rollout buffer."""
    settings = setup.settings
    observation_bytes = _count_observation_bytes(setup)
    action_bytes = _count_sample_bytes(setup.task.spaces[1])
    if "buffer_size" in settings:
        transition_count = min(settings["buffer_size"], setup.steps)
        return int(transition_count * (2 * observation_bytes + action_bytes + 12))
    transition_count = settings["n_steps"] * settings["n_envs"]
    return int(transition_count * (observation_bytes + action_bytes + 24))


def estimate_run_bytes(setup: Setup, output_count: int = 2) -> int:
    """Estimate one run's bytes: its stored transitions, weights, optimiser and activations.

    `output_count` is the number of the actor's outputs for each action dimension.
    """
    settings = setup.settings
    observation_bytes = _count_observation_bytes(setup)
    net_arch = settings["net_arch"] or [256, 256]
    widths = max(net_arch.values(), key=sum) if isinstance(net_arch, dict) else net_arch
    batch_size = settings.get("batch_size") or 256
    activation_bytes = batch_size * (_BYTES_PER_ACTIVATION * sum(widths) + 2 * observation_bytes)
    weight_bytes = _BYTES_PER_WEIGHT * _count_weights(setup, widths)
    network_count = 1 + settings.get("n_critics", 1)
    network_bytes = network_count * (weight_bytes + activation_bytes)

    extra_output_count = (output_count - 2) * math.prod(setup.task.spaces[1].shape or ())
    layer_bytes_per_output = _BYTES_PER_WEIGHT * max(widths, default=1)
    bytes_per_output = layer_bytes_per_output + _BYTES_PER_EXTRA_OUTPUT * batch_size
    return int(estimate_buffer_bytes(setup) + network_bytes + extra_output_count * bytes_per_output)


def check_memory(setup: Setup, output_count: int = 2) -> None:
    """Raise an `InputError` if one run cannot fit this machine. Call it before building a model."""
    required_bytes = estimate_run_bytes(setup, output_count) + WORKER_BYTES
    usable_bytes = get_usable_memory()
    if required_bytes > usable_bytes:
        names = ("buffer_size", "n_steps", "n_envs", "batch_size", "net_arch", "lstm_hidden_size")
        sizes = [f"{name} = {setup.settings[name]}" for name in names if setup.settings.get(name)]
        if output_count > 2:
            sizes.append(f"the distribution's {output_count:,} outputs per action dimension")
        observation_bytes = _count_observation_bytes(setup)
        raise InputError(
            f"{setup.task.name}: one run needs about {required_bytes // 2**30 + 1:,} GiB, and this "
            f"machine has {usable_bytes / 2**30:.1f} GiB. Lower one of {', '.join(sizes)}, or the "
            f"observation size of {observation_bytes:,} bytes."
        )


def _count_weights(setup: Setup, hidden_widths: list[int]) -> int:
    """Estimate the weights of one network, from its observations to its outputs."""
    settings = setup.settings
    observation_space, action_space = setup.task.spaces
    weight_count = 0
    feature_count = 0
    for space in _iterate_leaf_spaces(observation_space):
        if is_image_space(space):
            shape = space.shape or ()
            pixel_count = math.prod(shape) // min(shape)
            weight_count += pixel_count * _CNN_FEATURE_COUNT
            feature_count += _CNN_FEATURE_COUNT
        else:
            feature_count += setup.task.frame_stack * _count_flat_features(space)
    if lstm_width := settings.get("lstm_hidden_size"):
        later_layer_count = settings["n_lstm_layers"] - 1
        input_count = feature_count + lstm_width + later_layer_count * 2 * lstm_width
        weight_count += 4 * lstm_width * input_count
        feature_count = lstm_width
    action_count = math.prod(action_space.shape or ())
    output_count = max(2 * action_count, settings.get("n_quantiles", 1))
    widths = [feature_count + action_count, *hidden_widths, output_count]
    return weight_count + sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))


def _iterate_leaf_spaces(space: spaces.Space[Any]) -> Iterator[spaces.Space[Any]]:
    if isinstance(space, spaces.Dict):
        for subspace in space.values():
            yield from _iterate_leaf_spaces(subspace)
    else:
        yield space


def _count_flat_features(space: spaces.Space[Any]) -> int:
    """SB3 encodes a discrete observation one-hot, as `flatdim` does."""
    return int(spaces.flatdim(space)) if space.is_np_flattenable else 0


def _count_observation_bytes(setup: Setup) -> int:
    return setup.task.frame_stack * _count_sample_bytes(setup.task.spaces[0])


def _count_sample_bytes(space: spaces.Space[Any]) -> int:
    """Only images are stored in a type narrower than float32."""
    byte_count = 0
    for leaf in _iterate_leaf_spaces(space):
        item_bytes = 1 if is_image_space(leaf) else max(4, np.dtype(leaf.dtype).itemsize)
        byte_count += math.prod(leaf.shape or ()) * item_bytes
    return byte_count
