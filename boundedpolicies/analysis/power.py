"""How many seeds a margin needs, and which margin the planned seeds can resolve."""

import bisect
import itertools
import math
from collections.abc import Sequence

import pandas as pd
import scipy

from .differences import compute_selection_level
from .findings import compute_verdicts
from .sequential import compute_nominal_level
from .statistics import SIGNIFICANCE_LEVEL
from .validation import validate_results
from .verdicts import MIN_SEED_COUNT, Comparison, compute_max_unobserved_rate

#: The probability of ruling out a cost, if there is none.
POWER = 0.8

_MAX_SEED_COUNT = 10**9
_COLUMNS = [
    *("env", "algorithm", "distribution", "spread", "reference", "seeds", "margin"),
    *("required_seeds", "planned_seeds", "resolvable_margin"),
]


def estimate_seed_requirements(
    results: pd.DataFrame, rounds: Sequence[Sequence[int]]
) -> pd.DataFrame:
    """Estimate from first results what it takes to rule out a cost that does not exist.

    Both figures are for the last round, at a power of 80%, and take the observed variance as true.

    Args:
        results: A table like results.csv. Its rounds may be incomplete.
        rounds: The seeds that each round of the study adds.

    Returns:
        A row for each comparison that has two seeds or more. `seeds` is their number so far,
        `required_seeds` the number that `margin` needs, and `resolvable_margin` the smallest margin
        for `planned_seeds`. Margins are fractions, as in a study file.
    """
    results = validate_results(results)
    finished_runs = results[results["status"] != "pending"].assign(round=1, rounds=1)
    sizes = tuple(itertools.accumulate(map(len, rounds)))
    times = tuple((index + 1) / len(sizes) for index in range(len(sizes)))
    rows = []
    for task in compute_verdicts(finished_runs):
        margin = task.equivalence_margin
        arms = task.compared_arms
        for arm in arms:
            if not (arm.comparison and arm.comparison.seed_count > 1 and margin.gain):
                continue
            level = compute_nominal_level(sizes, times, SIGNIFICANCE_LEVEL / len(arms))
            level = compute_selection_level(level, max(sizes[-1], 2))
            settings = (arm.comparison, margin.gain, level, arm.can_collapse)
            row = [task.env, task.algorithm, arm.distribution, arm.spread, task.reference]
            row += [arm.comparison.seed_count, margin.fraction]
            row += [_find_seed_count(margin.fraction, *settings), sizes[-1]]
            rows.append([*row, _compute_resolvable_margin(sizes[-1], *settings)])
    return pd.DataFrame(rows, columns=_COLUMNS)


def _find_seed_count(
    fraction: float, comparison: Comparison, gain: float, level: float, can_collapse: bool
) -> int:
    def is_sufficient(count: int) -> bool:
        return _compute_resolvable_margin(count, comparison, gain, level, can_collapse) <= fraction

    return bisect.bisect_left(range(_MAX_SEED_COUNT), True, MIN_SEED_COUNT, key=is_sufficient)


def _compute_resolvable_margin(
    seed_count: int, comparison: Comparison, gain: float, level: float, can_collapse: bool
) -> float:
    if seed_count < 2:
        return math.inf
    degrees = (seed_count - 1) * (1 if comparison.is_paired else 2)
    multiplier = scipy.special.stdtrit(degrees, [1 - level / 2, POWER]).sum()
    standard_error = comparison.standard_error * math.sqrt(comparison.seed_count / seed_count)
    fraction = float(multiplier * standard_error / gain)
    if can_collapse or seed_count < MIN_SEED_COUNT:
        return max(fraction, compute_max_unobserved_rate(seed_count))
    return fraction
