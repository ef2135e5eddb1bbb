"""An arm of a study: the runs of one distribution at one spread on one task."""

import functools
import json
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .differences import Sample
from .results import STOCK
from .run_table import RunTable
from .statistics import Interval, compute_bootstrap_interval
from .verdicts import MIN_SEED_COUNT, NO_COST_VERDICTS, Comparison, Verdict

DEFAULT_REFERENCE = "tanh"
#: `deterministic_statistic` of each built-in family. This layer cannot import the classes, which
#: need torch, so a test compares the two.
DETERMINISTIC_STATISTICS = {
    "tanh": "median",
    "tanh-naive": "median",
    "clipped": "median",
    "clipped-naive": "median",
    "clipped-misscored": "median",
    "truncated": "mode",
    "beta": "mean",
    "beta-wide": "mean",
    "discretized": "mode",
    "mixture": "location",
}


class FailureRate(NamedTuple):
    """The fraction of runs with an event, and whether it differs from the reference's."""

    rate: float
    is_significant: bool


@dataclass(eq=False)
class Arm:
    """One distribution at one spread, over its seeds.

    Attributes:
        distribution: The label in the `distribution` column.
        spread: σ ÷ action range. It is NaN for stock SB3, and where it differs by dimension.
        table: The arm's rows of the results.
        sample: The metric of each run that is neither "failed" nor in an incomplete round.
        returns: The metric of each run that is neither "failed" nor "pending".
        reference: The arm that it is compared with, if any.
        comparison: With `reference`.
        can_collapse: Whether its distribution lost over half of the task's gain in any run.
        verdicts_by_return: The verdict by each of the `EVALUATION_RETURNS` that the results have.
        matched_comparison: With the reference at this arm's realised spread.
        range_reference: The same policy in the action range that this one is compared with.
        range_comparison: With `range_reference`.
        failure_rates: The rate of each failure event, by its name.
    """

    distribution: str
    spread: float
    table: RunTable
    sample: Sample
    returns: NDArray[np.float64]
    reference: Arm | None = None
    comparison: Comparison | None = None
    can_collapse: bool = False
    verdicts_by_return: dict[str, Verdict] = field(default_factory=dict)
    matched_comparison: Comparison | None = None
    range_reference: Arm | None = None
    range_comparison: Comparison | None = None
    failure_rates: dict[str, FailureRate] = field(default_factory=dict)

    @property
    def runs(self) -> pd.DataFrame:
        return self.table.frame

    @property
    def verdict(self) -> Verdict | None:
        return self.comparison.verdict if self.comparison else None

    @property
    def difference(self) -> Interval | None:
        return self.comparison.difference if self.comparison else None

    @property
    def matched_verdict(self) -> Verdict | None:
        return self.matched_comparison.verdict if self.matched_comparison else None

    @functools.cached_property
    def mean_return(self) -> Interval:
        """The mean of `returns`, with its bootstrap interval."""
        return compute_bootstrap_interval(self.returns)

    @functools.cached_property
    def first_round(self) -> Sample:
        """The part of `sample` that every arm has, and that no verdict has selected."""
        return self.sample.select(self.sample.rounds == 1)

    @functools.cached_property
    def random_sample(self) -> Sample:
        """The returns of a random policy in the arm's own box, on the seeds that have one."""
        returns = self.table["random_return"]
        return Sample(returns, self.table["seed"], self.table["round"]).select(~np.isnan(returns))

    @property
    def has_too_few_seeds(self) -> bool:
        """Whether it is compared on too few seeds to rule out a cost."""
        return self.comparison is not None and self.comparison.seed_count < MIN_SEED_COUNT

    @property
    def stochastic_verdict(self) -> Verdict | None:
        return self.verdicts_by_return.get("stochastic_return")

    @property
    def depends_on_evaluation_action(self) -> bool:
        """Whether `verdicts_by_return` disagree. "equivalent" agrees with "not worse"."""
        verdicts = set(self.verdicts_by_return.values())
        return len(verdicts) > 1 and verdicts != set(NO_COST_VERDICTS)

    @property
    def deterministic_statistic(self) -> str | None:
        """The statistic that `return` is measured with, or None for a plugin's own default."""
        try:
            return str(json.loads(self.table["options"][0])["deterministic"])
        except KeyError, TypeError, ValueError:  # The `options` cell is empty or does not set it.
            families = self.table["family"][0].split("+")
        if not set(families) <= DETERMINISTIC_STATISTICS.keys():
            return None
        return "+".join(sorted({DETERMINISTIC_STATISTICS[family] for family in families}))

    @property
    def clips(self) -> bool:
        return bool(self.table["clips"][0])

    @property
    def reference_rank(self) -> tuple[bool, ...]:
        """A sort key whose minimum is the default reference: unclipped, plain, and then tanh."""
        is_stock = self.distribution == STOCK
        if self.clips:
            return (True, not is_stock)
        family = self.table["family"][0]
        is_variant = self.distribution != family
        return (False, family.endswith("-naive"), is_stock, family != DEFAULT_REFERENCE, is_variant)

    def compute_mean(self, column: str) -> float:
        """Return the mean of `column` over the runs that have it."""
        values = self.table[column]
        values = values[~np.isnan(values)]
        return float(values.mean()) if len(values) else math.nan


def build_arms(table: RunTable, metric: str) -> list[Arm]:
    """Group a task's runs into arms. A diverged run with no `metric` has its random return."""
    has_value = ~np.isnan(table[metric])
    lowest_return = table[metric][has_value].min() if has_value.any() else math.nan
    arms = []
    for arm_table in table.split("arm_index"):
        random_returns = arm_table["random_return"]
        fallback_returns = np.where(np.isnan(random_returns), lowest_return, random_returns)
        returns = np.where(np.isnan(arm_table[metric]), fallback_returns, arm_table[metric])
        rounds = arm_table["round"]
        is_scored = arm_table["is_scored"]
        is_complete = rounds < rounds[arm_table["is_pending"]].min(initial=rounds.max() + 1)
        arm = Arm(
            distribution=arm_table["distribution"][0],
            spread=float(arm_table["spread"][0]),
            table=arm_table,
            sample=Sample(returns, arm_table["seed"], rounds).select(is_scored & is_complete),
            returns=returns[is_scored],
        )
        arms.append(arm)
    return sorted(arms, key=lambda arm: arm.distribution != DEFAULT_REFERENCE)


def group_by_distribution(arms: list[Arm]) -> dict[str, list[Arm]]:
    """Group `arms` by their `distribution` label, in their order."""
    families: dict[str, list[Arm]] = {}
    for arm in arms:
        families.setdefault(arm.distribution, []).append(arm)
    return families
