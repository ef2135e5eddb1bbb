"""Descriptive intervals and tests, as pure functions of arrays."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # Its submodules load on first use, so a report of one seed imports none of them.
from numpy.typing import ArrayLike

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 2000


class Interval(NamedTuple):
    """A point estimate and the bounds of its confidence interval."""

    mean: float
    low: float
    high: float


def compute_bootstrap_interval(values: ArrayLike) -> Interval:
    """Return the mean with its 95% percentile bootstrap interval.

    Args:
        values: Shape (n,), in any order. NaNs are ignored. With n < 2 the bounds are NaN.
    """
    sample = np.sort(np.asarray(values, dtype=float))
    sample = sample[~np.isnan(sample)]
    if len(sample) < 2:
        return Interval(float(sample[0]) if len(sample) else math.nan, math.nan, math.nan)
    low, high = scipy.stats.bootstrap(
        (sample,),
        np.mean,
        n_resamples=RESAMPLE_COUNT,
        batch=200,
        confidence_level=1 - SIGNIFICANCE_LEVEL,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Interval(float(sample.mean()), float(low), float(high))


def compute_paired_interval(differences: ArrayLike, comparisons: int = 1) -> Interval:
    """Return the mean difference with Student's 95% interval.

    Unlike `scipy.stats.ttest_1samp`, it accepts constant differences without a warning.

    Args:
        differences: Shape (n,), one for each seed. With n < 2 the bounds are infinite.
        comparisons: The number of simultaneous intervals, for Bonferroni's correction.
    """
    sample = np.asarray(differences, dtype=float)
    if len(sample) < 2:
        return Interval(float(sample[0]) if len(sample) else math.nan, -math.inf, math.inf)
    tail_probability = SIGNIFICANCE_LEVEL / (2 * comparisons)
    critical_value = -scipy.special.stdtrit(len(sample) - 1, tail_probability)
    mean = float(sample.mean())
    half_width = float(critical_value * sample.std(ddof=1) / math.sqrt(len(sample)))
    return Interval(mean, mean - half_width, mean + half_width)


def compute_mcnemar_p_value(first: ArrayLike, second: ArrayLike) -> float:
    """Return McNemar's exact p-value for two paired boolean arrays of shape (n,)."""
    first_only_count = int(np.greater(first, second).sum())
    discordant_count = int(np.not_equal(first, second).sum())
    if discordant_count < 2:
        return 1.0
    smaller_count = min(first_only_count, discordant_count - first_only_count)
    return min(1.0, 2 * float(scipy.special.bdtr(smaller_count, discordant_count, 0.5)))


def format_number(value: float, sign: str = "") -> str:
    """Format `value` to at least three digits, or as a dash. `sign` is a format's sign option."""
    if not math.isfinite(value):
        return "–"
    text = f"{value:{sign},.0f}" if abs(value) >= 100 else f"{value:{sign}.3g}"
    return text.replace("-", "−")


def format_interval(interval: Interval | None, sign: str = "") -> str:
    """Format `interval` as "mean [low, high]", or as its mean if its bounds are not finite."""
    if interval is None:
        return ""
    mean, low, high = (format_number(value, sign) for value in interval)
    return f"{mean} [{low}, {high}]" if math.isfinite(interval.low) else mean
