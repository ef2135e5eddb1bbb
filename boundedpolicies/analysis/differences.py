"""The confidence interval of a difference between two policies, as pure functions of arrays."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from .sequential import compute_nominal_level
from .statistics import SIGNIFICANCE_LEVEL, Interval

_QUANTILE_COUNT = 400


@dataclass(frozen=True)
class Sample:
    """One policy's returns. Each array has shape (n_seeds,).

    Attributes:
        seeds: Unique and increasing.
        rounds: The round, from 1, that added each seed.
    """

    returns: NDArray[np.float64]
    seeds: NDArray[np.int64]
    rounds: NDArray[np.int64]

    @classmethod
    def from_returns(cls, returns: ArrayLike) -> Self:
        """Create one round of the seeds 0, 1, 2 and so on."""
        values = np.asarray(returns, dtype=float)
        return cls(values, np.arange(len(values)), np.ones(len(values), int))

    def __len__(self) -> int:
        return len(self.seeds)

    def select(self, index: NDArray[np.bool_] | NDArray[np.int64]) -> Sample:
        return Sample(self.returns[index], self.seeds[index], self.rounds[index])


class Difference(NamedTuple):
    """A difference of mean returns.

    Attributes:
        seed_count: The size of the smaller sample.
        is_paired: Whether `interval` is from the differences within seeds.
        standard_error: Of `interval.mean`.
    """

    interval: Interval
    seed_count: int
    is_paired: bool = False
    standard_error: float = math.inf


class _Moments(NamedTuple):
    """Of the sampling distribution of an estimate."""

    mean: float
    variance: float
    third_moment: float
    degrees_of_freedom: float


def align_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Restrict each of `samples` to the seeds that all of them have."""
    seeds = samples[0].seeds
    if all(np.array_equal(sample.seeds, seeds) for sample in samples[1:]):
        return list(samples)
    seeds = functools.reduce(np.intersect1d, (sample.seeds for sample in samples))
    return [sample.select(sample.seeds.searchsorted(seeds)) for sample in samples]


def combine_samples(samples: Sequence[Sample], weights: ArrayLike) -> Sample:
    """Return the weighted sum of `samples`, for each seed that all of them have."""
    aligned = align_samples(samples)
    returns = np.asarray(weights, dtype=float) @ np.array([sample.returns for sample in aligned])
    rounds = np.array([sample.rounds for sample in aligned]).max(axis=0)
    return Sample(returns, aligned[0].seeds, rounds)


def estimate_difference(
    sample: Sample, reference: Sample, comparison_count: int = 1, round_count: int = 1
) -> Difference:
    """Return `sample` minus `reference`, with a repeated confidence interval.

    The intervals of all rounds and comparisons hold together at 95%, whatever rule stops the
    rounds (Jennison and Turnbull 2000). Only the rounds that both samples have reached are used.

    Args:
        comparison_count: The number of simultaneous comparisons, for Bonferroni's correction.
        round_count: The planned maximum number of rounds.
    """
    if not (len(sample) and len(reference)):
        return Difference(Interval(math.nan, -math.inf, math.inf), 0)
    last_round = int(min(sample.rounds.max(), reference.rounds.max()))
    sample = sample.select(sample.rounds <= last_round)
    reference = reference.select(reference.rounds <= last_round)
    smaller_sample = min(sample, reference, key=len)
    seed_count = len(smaller_sample)
    if seed_count < 2:
        mean = sample.returns.mean() - reference.returns.mean() if seed_count else math.nan
        return Difference(Interval(float(mean), -math.inf, math.inf), seed_count)

    rounds, round_sizes = np.unique(smaller_sample.rounds, return_counts=True)
    level = compute_nominal_level(
        tuple(round_sizes.cumsum().tolist()),
        tuple((rounds / max(round_count, last_round)).tolist()),
        SIGNIFICANCE_LEVEL / comparison_count,
    )
    moments = _compute_unpaired_moments(sample.returns, reference.returns)
    paired_sample, paired_reference = align_samples([sample, reference])
    is_paired = False
    if len(paired_sample) > 1:
        level = compute_selection_level(level, len(paired_sample))
        paired_moments = _compute_moments(paired_sample.returns - paired_reference.returns)
        is_paired = _compute_half_width(paired_moments, level) < _compute_half_width(moments, level)
        if is_paired:
            moments = paired_moments
            seed_count = len(paired_sample)
    interval = _compute_interval(moments, level)
    return Difference(interval, seed_count, is_paired, math.sqrt(moments.variance))


@functools.cache
def compute_selection_level(level: float, seed_count: int) -> float:
    """Return the level at which the narrower of a paired and an unpaired interval errs at `level`.

    The choice adds most error if the samples are independent and equally variable. The unpaired
    statistic is then independent of the ratio of the paired to the unpaired variance, which is
    twice a symmetric Beta variable, so the error is a one-dimensional integral.
    """
    degrees = seed_count - 1
    probabilities = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    std_ratios = np.sqrt(2 * scipy.special.betaincinv(degrees / 2, degrees / 2, probabilities))

    def compute_relative_excess(factor: float) -> float:
        nominal_level = factor * level
        paired_boundaries = scipy.special.stdtrit(degrees, nominal_level / 2) * std_ratios
        paired_errors = 2 * scipy.special.stdtr(2 * degrees, paired_boundaries)
        added_error = np.maximum(nominal_level - paired_errors, 0).mean()
        return float((nominal_level + added_error) / level - 1)

    # Bonferroni's inequality puts the root between 1/2 and 1.
    return level * float(scipy.optimize.brentq(compute_relative_excess, 0.5, 1, xtol=1e-4))


def has_learned(sample: Sample, baseline: Sample, margin: float = 0) -> bool:
    """Return whether `sample` is significantly above `baseline`, and its mean by over `margin`."""
    gain = estimate_difference(sample, baseline).interval
    return gain.low > 0 and gain.mean > margin


def _compute_moments(values: NDArray[np.float64]) -> _Moments:
    count = len(values)
    mean = values.sum() / count
    residuals = values - mean
    squares = residuals * residuals
    variance = squares.sum() / (count - 1) / count
    return _Moments(float(mean), float(variance), float(squares @ residuals / count**3), count - 1)


def _compute_unpaired_moments(first: NDArray[np.float64], second: NDArray[np.float64]) -> _Moments:
    """The degrees of freedom are Welch and Satterthwaite's."""
    left = _compute_moments(first)
    right = _compute_moments(second)
    variance = left.variance + right.variance
    weight = left.variance / variance if variance else 0.5
    degrees = 1 / (
        weight**2 / left.degrees_of_freedom + (1 - weight) ** 2 / right.degrees_of_freedom
    )
    third_moment = left.third_moment - right.third_moment
    return _Moments(left.mean - right.mean, variance, third_moment, degrees)


def _compute_half_width(moments: _Moments, level: float) -> float:
    critical_value = -scipy.special.stdtrit(moments.degrees_of_freedom, level / 2)
    return float(critical_value * math.sqrt(moments.variance))


def _compute_interval(moments: _Moments, level: float) -> Interval:
    """Return Student's interval, extended towards the longer tail by Johnson's (1978) term.

    The other side is not shortened, since a few seeds estimate the skewness poorly.
    """
    half_width = _compute_half_width(moments, level)
    quantile = float(scipy.special.ndtri(level / 2))
    shift = (2 * quantile**2 + 1) * moments.third_moment / (6 * moments.variance or 1)
    low = moments.mean - half_width + min(shift, 0)
    high = moments.mean + half_width + max(shift, 0)
    return Interval(moments.mean, low, high)
