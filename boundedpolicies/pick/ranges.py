"""The action ranges that the probe's findings suggest."""

import math
from collections.abc import Sequence

import numpy as np

from ..environments.task import Bounds
from .probe import Dimension, round_bounds

#: A dimension is oversized if it is at least this many times as wide as what the task needs.
OVERSIZE_FACTOR = 4

_MIN_WIDTH_FRACTION = 1 / 400  # Of the effective range.
#: In the task's units. In short runs, an agent that can hardly act often beats one that is still
#: learning to, so a box that is already of the usual size is not narrowed.
_MIN_WIDTH = 0.5
_WIDTH_RATIO = 3
_MAX_WIDTH_COUNT = 5


def create_range(
    dimensions: Sequence[Dimension], intervals: Sequence[tuple[float, float]]
) -> Bounds | None:
    """Return one interval for each dimension as a range, or None if that is the task's own box."""
    if list(intervals) == [dimension.bounds for dimension in dimensions]:
        return None
    low, high = zip(*intervals, strict=True)
    return low, high


def get_unsaturated_bounds(dimension: Dimension) -> tuple[float, float]:
    """Return the bounds without flat regions that dominate the box, as an actuator's limits do.

    A smaller flat region is kept, since it may be a dead zone that a policy needs.
    """
    is_oversized = np.ptp(dimension.bounds) >= OVERSIZE_FACTOR * np.ptp(dimension.effective_bounds)
    return dimension.effective_bounds if is_oversized else dimension.bounds


def get_unsaturated_range(dimensions: Sequence[Dimension]) -> Bounds | None:
    """Return every dimension's `get_unsaturated_bounds`, or None if they are the task's own box."""
    return create_range(dimensions, list(map(get_unsaturated_bounds, dimensions)))


def suggest_narrow_ranges(dimensions: Sequence[Dimension]) -> list[Bounds]:
    """Return ranges about the best constant actions, from the narrowest to the widest.

    Their widths are a geometric sequence. A dimension whose best constant actions need much of
    its effective range is not narrowed.
    """
    ratios = [float(np.ptp(entry.effective_bounds)) / _get_min_width(entry) for entry in dimensions]
    if max(ratios) <= OVERSIZE_FACTOR:
        return []
    width_count = min(_MAX_WIDTH_COUNT, math.ceil(math.log(max(ratios), _WIDTH_RATIO)))
    ranges = []
    for width_index in range(width_count):
        intervals = [
            _narrow_bounds(dimension, width_index / width_count)
            if ratio > OVERSIZE_FACTOR
            else get_unsaturated_bounds(dimension)
            for dimension, ratio in zip(dimensions, ratios, strict=True)
        ]
        ranges.append(create_range(dimensions, intervals))
    return [action_range for action_range in ranges if action_range]


def _get_min_width(dimension: Dimension) -> float:
    """Return twice the width about the centre that holds every best constant action."""
    effective_width = float(np.ptp(dimension.effective_bounds))
    if dimension.is_optimum_on_bound:  # The family, and not the range, must reach the bound.
        return max(effective_width, _MIN_WIDTH)
    distances = [abs(action - dimension.centre) for action in dimension.best_constant_actions]
    half_width = max(distances, default=0)
    return max(4 * half_width, _MIN_WIDTH, _MIN_WIDTH_FRACTION * effective_width)


def _narrow_bounds(dimension: Dimension, position: float) -> tuple[float, float]:
    """Interpolate the width geometrically, from the narrowest at 0 to the widest at 1."""
    low, high = dimension.effective_bounds
    centre = dimension.centre
    min_half_width = _get_min_width(dimension) / 2
    max_half_width = max(high - centre, centre - low)
    half_width = min_half_width ** (1 - position) * max_half_width**position
    rounded_low, rounded_high = round_bounds(centre - half_width, centre + half_width)
    return max(low, rounded_low), min(high, rounded_high)


def suggest_flat_free_ranges(dimensions: Sequence[Dimension]) -> list[Bounds]:
    """Return the ranges without the dominant flat regions and without any, if they are narrower."""
    ranges = [
        get_unsaturated_range(dimensions),
        create_range(dimensions, [dimension.effective_bounds for dimension in dimensions]),
    ]
    return [action_range for action_range in dict.fromkeys(ranges) if action_range]
