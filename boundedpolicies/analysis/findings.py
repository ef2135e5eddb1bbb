"""The findings of one algorithm on one task."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .arms import Arm, build_arms, group_by_distribution
from .comparisons import (
    assign_failure_rates,
    assign_matched_verdicts,
    assign_references,
    assign_verdicts,
    estimate_margin,
    has_arm_learned,
)
from .onsets import Onset, compute_onsets
from .ranges import assign_range_verdicts
from .results import EVALUATION_RETURNS, METRICS
from .run_table import RunTable
from .verdicts import EquivalenceMargin


@dataclass
class Findings:
    """The results of one algorithm on one task, with fixed or with learned spreads.

    Attributes:
        table: The task's rows of the results.
        reference: The `distribution` label that the other arms are compared with.
        metric: The column of `table` that the arms' returns and verdicts use.
    """

    env: str
    algorithm: str
    learn_spread: bool
    table: RunTable
    arms: list[Arm]
    reference: str
    equivalence_margin: EquivalenceMargin
    metric: str

    @property
    def runs(self) -> pd.DataFrame:
        return self.table.frame

    @property
    def pending_count(self) -> int:
        """The number of planned runs that have no result yet."""
        return int(self.table["is_pending"].sum())

    @property
    def metric_name(self) -> str:
        """The name of `metric` in tables, figures and sentences."""
        return METRICS[self.metric]

    @property
    def spread_name(self) -> str:
        """The name of the `spread` column, which for a learned spread is only its initial value."""
        return "starting spread" if self.learn_spread else "spread"

    @property
    def uses_deterministic_action(self) -> bool:
        """Whether `metric` evaluates each policy by its own deterministic action."""
        if self.metric == "area":  # It uses the mean action in studies that record that return.
            return not _is_recorded(self.table, "mean_action_return")
        return self.metric == "return"

    @property
    def compared_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.verdict]

    @functools.cached_property
    def has_learned(self) -> bool:
        """Whether any arm has learned, or a random policy's return is unknown."""
        return any(
            has_arm_learned(arm, arm.reference, self.equivalence_margin) for arm in self.arms
        )

    @functools.cached_property
    def onsets(self) -> dict[str, list[Onset]]:
        """The onsets of each distribution."""
        families = group_by_distribution(self.arms)
        return {
            name: compute_onsets(arms, self.equivalence_margin) for name, arms in families.items()
        }


def compute_findings(results: pd.DataFrame) -> list[Findings]:
    """Return each task's findings from `results`, which has the `COLUMNS` and any row order."""
    tasks = compute_verdicts(results)
    for task in tasks:
        assign_failure_rates(task.arms, task.equivalence_margin)
        assign_matched_verdicts(task.arms, task.reference, task.equivalence_margin)
        _assign_verdicts_by_return(task)
    return tasks


def compute_verdicts(results: pd.DataFrame) -> list[Findings]:
    """Return each task's findings with the verdicts by its metric alone, which seed rounds need."""
    tasks = []
    for table in RunTable.from_results(results).split("task_index"):
        named_metrics = set(table["metric"])
        usable_metrics = (
            metric for metric in METRICS if metric in named_metrics and _is_recorded(table, metric)
        )
        tasks.append(_compare_arms(table, next(usable_metrics, "return")))
    assign_range_verdicts(
        {(task.env, (task.algorithm, task.learn_spread, task.metric)): task.arms for task in tasks}
    )
    return tasks


def _is_recorded(table: RunTable, metric: str) -> bool:
    """Return whether every run with the status "ok" has a value of `metric`."""
    return not np.isnan(table[metric][table["is_ok"]]).any()


def _assign_verdicts_by_return(task: Findings) -> None:
    for metric in EVALUATION_RETURNS:
        if not _is_recorded(task.table, metric):
            continue
        metric_task = task if metric == task.metric else _compare_arms(task.table, metric)
        for arm, metric_arm in zip(task.arms, metric_task.arms, strict=True):
            if metric_arm.verdict:
                arm.verdicts_by_return[metric] = metric_arm.verdict


def _compare_arms(table: RunTable, metric: str) -> Findings:
    arms = build_arms(table, metric)
    margin = estimate_margin(arms)
    reference = _select_reference(table, arms)
    assign_references(arms, reference)
    assign_verdicts(arms, margin)
    return Findings(
        env=table["env"][0],
        algorithm=table["algorithm"][0],
        learn_spread=bool(table["learn_spread"].all()),
        table=table,
        arms=arms,
        reference=reference,
        equivalence_margin=margin,
        metric=metric,
    )


def _select_reference(table: RunTable, arms: list[Arm]) -> str:
    named_references = set(table["reference"])
    candidates = [arm for arm in arms if arm.distribution in named_references] or arms
    return min(candidates, key=lambda arm: arm.reference_rank).distribution
