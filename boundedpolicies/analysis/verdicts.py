"""The one procedure that turns two samples into a verdict."""

import math
from dataclasses import dataclass
from typing import Literal

from .differences import Sample, estimate_difference
from .statistics import SIGNIFICANCE_LEVEL, Interval

#: A verdict that rules out a cost must at least rule out this rate of runs that learn nothing.
DETECTABLE_FAILURE_RATE = 0.3
#: The smallest n with (1 − DETECTABLE_FAILURE_RATE)ⁿ ≤ SIGNIFICANCE_LEVEL, which is 9. With fewer
#: seeds, too many studies contain no such run, and then no interval can reflect them.
MIN_SEED_COUNT = math.ceil(math.log(SIGNIFICANCE_LEVEL) / math.log(1 - DETECTABLE_FAILURE_RATE))

Verdict = Literal["worse", "better", "equivalent", "not worse", "undecided", "unlearned", "pending"]
NO_COST_VERDICTS: tuple[Verdict, ...] = ("equivalent", "not worse")


@dataclass(frozen=True)
class EquivalenceMargin:
    """The largest difference of no practical importance on a task, from its first round of seeds.

    Attributes:
        baseline: The return of a random policy or, if that is unknown, the lowest return.
        fraction: The study's `margin`, as a fraction of `gain`.
        gain: The distance from `baseline` to the best mean return.
        gain_half_width: The half-width of the confidence interval of `gain`.
        round_count: The maximum number of analyses of each comparison.
    """

    baseline: float
    fraction: float
    gain: float
    gain_half_width: float
    round_count: int

    @property
    def margin(self) -> float:
        """The margin in units of return."""
        return self.fraction * self.gain

    @property
    def interval(self) -> Interval:
        """`margin` with its confidence interval. A verdict must hold for every value in it."""
        half_width = self.fraction * self.gain_half_width if self.fraction else 0
        return Interval(self.margin, max(self.margin - half_width, 0), self.margin + half_width)


@dataclass(frozen=True)
class Comparison:
    """What is known of a policy's return against a reference's.

    Attributes:
        difference: The difference of their means, with its repeated confidence interval.
        max_cost: The largest cost that the data allow, which is at least 0 and may be infinite.
        seed_count: The number of seeds that `difference` uses of each policy.
        is_paired: Whether `difference` is paired by seed.
        standard_error: Of `difference.mean`.
        is_withheld: Whether `verdict` is "undecided" only because unobserved failures are possible.
    """

    difference: Interval
    verdict: Verdict
    max_cost: float
    seed_count: int
    is_paired: bool = False
    standard_error: float = math.inf
    is_withheld: bool = False

    @property
    def direction(self) -> Literal["lower", "higher"] | None:
        """The sign of the difference, if its interval excludes 0."""
        if self.difference.high < 0:
            return "lower"
        return "higher" if self.difference.low > 0 else None


def compare_samples(
    sample: Sample,
    reference: Sample,
    margin: EquivalenceMargin,
    comparison_count: int = 1,
    *,
    can_collapse: bool = False,
    runs_per_seed: int = 1,
) -> Comparison:
    """Compare `sample` with `reference`.

    An interval reflects only the runs that occurred. So with fewer than MIN_SEED_COUNT seeds, or
    for a policy that is known to collapse, the largest cost also allows for runs that learn
    nothing, at the highest rate that so many runs can miss.

    Args:
        comparison_count: The number of comparisons whose intervals hold together.
        can_collapse: Whether the policy has lost over half of `margin.gain` in any related run.
        runs_per_seed: How many runs each return of `sample` is the mean of.
    """
    estimate = estimate_difference(sample, reference, comparison_count, margin.round_count)
    difference = estimate.interval
    verdict = classify_interval(difference, margin.interval)
    max_cost = max(0, -difference.low)
    has_too_few_seeds = estimate.seed_count < MIN_SEED_COUNT
    if (has_too_few_seeds or can_collapse) and estimate.seed_count and verdict != "better":
        failure_rate = compute_max_unobserved_rate(estimate.seed_count * runs_per_seed)
        remaining_gain = max(margin.gain + min(difference.mean, 0), 0)
        max_cost = max(max_cost, failure_rate * remaining_gain - difference.mean)
    may_have_cost = has_too_few_seeds or max_cost > margin.margin
    is_withheld = verdict in NO_COST_VERDICTS and may_have_cost
    return Comparison(
        difference=difference,
        verdict="undecided" if is_withheld else verdict,
        max_cost=max_cost,
        seed_count=estimate.seed_count,
        is_paired=estimate.is_paired,
        standard_error=estimate.standard_error,
        is_withheld=is_withheld,
    )


def classify_interval(difference: Interval, margin: Interval) -> Verdict:
    """Return the verdict that holds for every value of `difference` and of `margin`."""
    if difference.high < -margin.high:
        return "worse"
    if difference.low > margin.high:
        return "better"
    if difference.low >= -margin.low:
        return "equivalent" if difference.high <= margin.low else "not worse"
    return "undecided"


def compute_max_unobserved_rate(run_count: int) -> float:
    """Return the upper Clopper-Pearson bound on the rate of an event that no run has had."""
    return 1 - math.pow(SIGNIFICANCE_LEVEL / 2, 1 / run_count)
