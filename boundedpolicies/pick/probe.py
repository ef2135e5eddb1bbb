"""Inspects each action dimension without any training, by rolling out constant actions."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ..environments import Task
from ..environments.batch import open_env_batch
from ..errors import DeadlineError, TaskError
from ..evaluation import EnvBatch, Episode, collect_episodes

#: The episodes, and the steps of each, in which two actions' effects are compared.
TRACE_EPISODE_COUNT = 3
TRACE_STEPS = 3

_RETURN_EPISODE_COUNT = 6
_MAX_HORIZON = 20
_TOTAL_HORIZON = 80  # Divided among the dimensions.
_GRID_SIZE = 17
_REFINEMENT_COUNT = 6
_BISECTION_COUNT = 14
#: Two traces match if they differ by at most this fraction of the difference between the bounds'.
_RELATIVE_TOLERANCE = 1e-3
#: A flat region is reported if it is wider than this fraction of the range between flat regions.
_MIN_FLAT_FRACTION = 0.2

Signal = Literal["observations", "rewards"]


@dataclass(frozen=True)
class Dimension:
    """What the probe found in one action dimension, in the task's units.

    Attributes:
        bounds: Those of the task's own box.
        effective_bounds: `bounds` without any flat region next to a bound, where the actions that
            were tried had the same effect as that bound. It may be a clamp or a dead zone.
        best_constant_actions: For each of several seeds, the constant action within
            `effective_bounds` that had the highest return. It is empty if none stood out.
        horizon: The steps over which those returns were summed, at most.
        flat_signal: What did not change in the flat regions.
        status: "timeout" if the probe did not finish this dimension, and "nondeterministic" if
            the same seed and actions gave different rollouts.
    """

    bounds: tuple[float, float]
    effective_bounds: tuple[float, float]
    best_constant_actions: tuple[float, ...] = ()
    horizon: int = _MAX_HORIZON
    flat_signal: Signal = "observations"
    status: Literal["complete", "timeout", "nondeterministic"] = "complete"

    @functools.cached_property
    def centre(self) -> float:
        """The median best action, or else the action in `effective_bounds` nearest to zero."""
        if self.best_constant_actions:
            return float(np.median(self.best_constant_actions))
        return float(np.clip(0, *self.effective_bounds))

    @property
    def flat_regions(self) -> list[tuple[float, float]]:
        """The intervals between `bounds` and `effective_bounds`."""
        low, high = self.bounds
        effective_low, effective_high = self.effective_bounds
        regions = [(low, effective_low), (effective_high, high)]
        return [(start, end) for start, end in regions if start < end]

    @property
    def is_optimum_on_bound(self) -> bool:
        """Whether the same one of `effective_bounds` was the best action for every seed."""
        return any(set(self.best_constant_actions) == {bound} for bound in self.effective_bounds)


def create_unprobed_dimensions(task: Task) -> list[Dimension]:
    """Return every dimension as a probe reports it that had no time."""
    # Through text, so that a float32 bound of 0.4 is not 0.4000000059.
    lows = map(float, task.box.low.numpy().astype(str))
    highs = map(float, task.box.high.numpy().astype(str))
    return [Dimension(bounds, bounds, status="timeout") for bounds in zip(lows, highs, strict=True)]


def probe_dimensions(task: Task, deadline: float) -> list[Dimension]:
    """Return every dimension, with what was found before `time.monotonic()` passed `deadline`."""
    dimensions = create_unprobed_dimensions(task)
    indices = task.box.variable_dimensions
    horizon = int(np.clip(_TOTAL_HORIZON // len(indices), TRACE_STEPS, _MAX_HORIZON))
    with (
        open_env_batch([task], _GRID_SIZE + 1, serial_env_count=1) as batch,
        contextlib.suppress(DeadlineError),
    ):
        probe = _ConstantActionProbe(batch, dimensions, deadline)
        centre = dimensions[0].centre
        if not np.array_equal(probe.record_trace(0, centre), probe.record_trace(0, centre)):
            return [dataclasses.replace(entry, status="nondeterministic") for entry in dimensions]
        for index in indices:
            dimensions[index] = _find_flat_regions(probe, index, dimensions[index])
        for index in indices:
            actions = [
                _find_best_action(probe, index, dimensions[index], seed, horizon)
                for seed in range(_RETURN_EPISODE_COUNT)
            ]
            dimensions[index] = dataclasses.replace(
                dimensions[index],
                best_constant_actions=tuple(action for action in actions if action is not None),
                horizon=horizon,
                status="complete",
            )
    return dimensions


class _ConstantActionProbe:
    """Holds one dimension at a given value, and each other at its latest `centre`."""

    def __init__(self, batch: EnvBatch, dimensions: list[Dimension], deadline: float) -> None:
        self._batch = batch
        self._dimensions = dimensions
        self._deadline = deadline

    def collect_episodes(
        self,
        index: int,
        values: Sequence[float],
        seeds: Sequence[int],
        max_steps: int,
        keep_observations: bool = False,
    ) -> list[Episode]:
        """Return an episode for each pair of a value and a seed.

        An episode is empty if its action made the task's numbers non-finite.
        """
        actions = [self._create_action(index, value) for value in values]
        episodes = []
        batch_size = len(self._batch.envs)
        for start in range(0, len(seeds), batch_size):
            rows = slice(start, start + batch_size)
            episodes += self._collect_batch(
                actions[rows], seeds[rows], max_steps, keep_observations
            )
        return episodes

    def _create_action(self, index: int, value: float) -> NDArray[Any]:
        values = [dimension.centre for dimension in self._dimensions]
        values[index] = value
        action_space: Any = self._batch.envs[0].action_space
        return np.array(values, action_space.dtype).reshape(action_space.shape)

    def _collect_batch(
        self,
        actions: list[NDArray[Any]],
        seeds: Sequence[int],
        max_steps: int,
        keep_observations: bool,
    ) -> list[Episode]:
        self._check_deadline()
        try:
            return collect_episodes(
                lambda *_: actions,
                self._batch,
                seeds,
                max_steps=max_steps,
                keep_observations=keep_observations,
                on_step=self._check_deadline,
            )
        except TaskError:
            if len(seeds) == 1:
                return [Episode()]
        return [  # One at a time, to find those at fault.
            self._collect_batch([action], [seed], max_steps, keep_observations)[0]
            for action, seed in zip(actions, seeds, strict=True)
        ]

    def record_trace(self, index: int, value: float) -> NDArray[np.float64]:
        """Return an array of shape (episode, step, flat observation and then the reward)."""
        space = self._batch.envs[0].observation_space
        trace = np.zeros((TRACE_EPISODE_COUNT, TRACE_STEPS, spaces.flatdim(space) + 1))
        seeds = range(TRACE_EPISODE_COUNT)
        episodes = self.collect_episodes(
            index, [value] * len(seeds), seeds, TRACE_STEPS, keep_observations=True
        )
        for seed, episode in enumerate(episodes):
            for step, observation in enumerate(episode.observations):
                trace[seed, step, :-1] = np.asarray(spaces.flatten(space, observation))
                trace[seed, step, -1] = episode.rewards[step]
        return trace

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise DeadlineError


def _find_flat_regions(probe: _ConstantActionProbe, index: int, dimension: Dimension) -> Dimension:
    """Return `dimension` with its `effective_bounds`, found by bisection from each bound."""
    low, high = dimension.bounds
    bound_traces = {bound: probe.record_trace(index, bound) for bound in (low, high)}
    differences = np.abs(bound_traces[high] - bound_traces[low])
    # A task may charge for an action that it ignores, so observations count before rewards.
    signal: Signal = "observations" if differences[..., :-1].any() else "rewards"
    columns = np.s_[..., :-1] if signal == "observations" else np.s_[..., -1]
    tolerance = _RELATIVE_TOLERANCE * differences[columns].max()
    if not tolerance:
        return dimension

    def find_flat_limit(bound: float, opposite_bound: float) -> float:
        matching_action = bound
        differing_action = opposite_bound
        for _ in range(_BISECTION_COUNT):
            midpoint = (matching_action + differing_action) / 2
            difference = np.abs(probe.record_trace(index, midpoint) - bound_traces[bound])
            if difference[columns].max() <= tolerance:
                matching_action = midpoint
            else:
                differing_action = midpoint
        return matching_action

    lower_limit = find_flat_limit(low, high)
    upper_limit = find_flat_limit(high, low)
    if lower_limit >= upper_limit:
        return dimension
    min_flat_width = _MIN_FLAT_FRACTION * (upper_limit - lower_limit)
    rounded_low, rounded_high = round_bounds(lower_limit, upper_limit)
    effective_bounds = (
        rounded_low if lower_limit - low > min_flat_width else low,
        rounded_high if high - upper_limit > min_flat_width else high,
    )
    return dataclasses.replace(dimension, effective_bounds=effective_bounds, flat_signal=signal)


def _find_best_action(
    probe: _ConstantActionProbe, index: int, dimension: Dimension, seed: int, horizon: int
) -> float | None:
    """Return the constant action with the highest return, or None if all on the grid tie."""
    returns: dict[float, float] = {}

    def find_best_value(*values: float) -> float:
        """Add the values to `returns`, and return the first with the highest return."""
        new_values = [value for value in dict.fromkeys(values) if value not in returns]
        episodes = probe.collect_episodes(index, new_values, [seed] * len(new_values), horizon)
        for value, episode in zip(new_values, episodes, strict=True):
            returns[value] = episode.total_reward if episode.rewards else -math.inf
        return max(values, key=returns.__getitem__)

    low, high = dimension.effective_bounds
    best_action = find_best_value(dimension.centre, *np.linspace(low, high, _GRID_SIZE).tolist())
    if len(set(returns.values())) == 1:
        return None
    spacing = (high - low) / (_GRID_SIZE - 1)
    for _ in range(_REFINEMENT_COUNT):
        spacing /= 2
        neighbours = (max(low, best_action - spacing), min(high, best_action + spacing))
        best_action = find_best_value(best_action, *neighbours)
    return best_action


def round_bounds(low: float, high: float) -> tuple[float, float]:
    """Round both bounds to two significant digits of their difference."""
    digits = 1 - math.floor(math.log10(high - low))
    return round(low, digits) + 0.0, round(high, digits) + 0.0  # Adding 0.0 turns −0.0 into 0.0.
