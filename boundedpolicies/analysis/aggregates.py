"""Statistics over all tasks of a study, after Agarwal et al. (2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from .arms import Arm
from .findings import Findings
from .statistics import RESAMPLE_COUNT, SIGNIFICANCE_LEVEL, Interval


@dataclass(frozen=True)
class Aggregate:
    """One policy over the tasks on which any policy learned.

    Attributes:
        score: The interquartile mean, where a random policy scores 0 and a task's best policy 1.
        improvement: The probability that a run beats a run of the reference on the same task.
    """

    algorithm: str
    distribution: str
    spread: float
    learn_spread: bool
    metric: str
    task_count: int
    score: Interval
    improvement: Interval | None


def compute_aggregates(tasks: Sequence[Findings]) -> list[Aggregate]:
    """Return an aggregate for each policy that has results on at least two of `tasks`."""
    groups: dict[tuple[object, ...], list[tuple[Findings, Arm]]] = {}
    for task in tasks:
        for arm in task.arms:
            if task.has_learned and task.equivalence_margin.gain and len(arm.first_round):
                policy = (arm.distribution, str(arm.spread), task.learn_spread)
                groups.setdefault((task.algorithm, task.metric, policy), []).append((task, arm))
    return [_compute_aggregate(cells) for cells in groups.values() if len(cells) > 1]


def _compute_aggregate(cells: list[tuple[Findings, Arm]]) -> Aggregate:
    """Use a stratified bootstrap of each task's first round, so that tasks have equal weight."""
    rng = np.random.default_rng(0)
    scores = []
    improvement_probabilities = []
    for task, arm in cells:
        returns = arm.first_round.returns
        indices = _resample_indices(len(returns), rng)
        margin = task.equivalence_margin
        scores.append(((returns - margin.baseline) / margin.gain)[indices])
        if arm.reference and len(arm.reference.first_round):
            reference_returns = np.sort(arm.reference.first_round.returns)
            win_rates = _compute_win_rates(returns, reference_returns, rng)
            improvement_probabilities.append(np.take_along_axis(win_rates, indices, 1).mean(axis=1))
    interquartile_means = scipy.stats.trim_mean(np.hstack(scores), 0.25, axis=1)
    improvement = None
    if improvement_probabilities:
        improvement = _compute_percentile_interval(np.mean(improvement_probabilities, axis=0))
    return Aggregate(
        algorithm=task.algorithm,
        distribution=arm.distribution,
        spread=arm.spread,
        learn_spread=task.learn_spread,
        metric=task.metric,
        task_count=len(cells),
        score=_compute_percentile_interval(np.asarray(interquartile_means)),
        improvement=improvement,
    )


def _resample_indices(count: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return shape (1 + RESAMPLE_COUNT, count): the observed sample, and then each resample."""
    return np.vstack([np.arange(count), rng.integers(count, size=(RESAMPLE_COUNT, count))])


def _compute_win_rates(
    returns: NDArray[np.float64], sorted_reference: NDArray[np.float64], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return the fraction of each resample of `sorted_reference` that each of `returns` beats.

    A tie counts half. The shape is (1 + RESAMPLE_COUNT, len(returns)). Cumulative counts of the
    resampled indices give every rank without sorting each resample.
    """
    count = len(sorted_reference)
    indices = _resample_indices(count, rng)
    row_starts = np.arange(len(indices))[:, None] * (count + 1)
    counts = np.bincount((row_starts + indices + 1).ravel(), minlength=len(indices) * (count + 1))
    counts_below = counts.reshape(len(indices), count + 1).cumsum(axis=1)
    wins = counts_below[:, sorted_reference.searchsorted(returns, "left")]
    wins_and_ties = counts_below[:, sorted_reference.searchsorted(returns, "right")]
    return np.asarray((wins + wins_and_ties) / (2 * count))


def _compute_percentile_interval(estimates: NDArray[np.float64]) -> Interval:
    """`estimates[0]` is the statistic of the observed returns, and the rest are of resamples."""
    low, high = np.quantile(estimates[1:], [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2])
    return Interval(float(estimates[0]), float(low), float(high))
