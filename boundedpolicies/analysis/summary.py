"""`compare`, `summary.csv` and `onsets.csv`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from .arms import Arm
from .findings import Findings, compute_findings
from .onsets import Onset
from .pooling import PooledComparison, compute_pooled_comparisons
from .results import LIST_COLUMNS
from .statistics import Interval
from .validation import validate_results
from .values import escape_formula
from .verdicts import Comparison

_LABEL_COLUMNS = ("env", "algorithm", "distribution", "reference")
_TEXT_COLUMNS = [*_LABEL_COLUMNS, "deterministic_action", "range_reference"]
_ONSET_COLUMNS = [*_LABEL_COLUMNS, *Onset._fields, "learn_spread", "metric"]


def compare(results: pd.DataFrame) -> pd.DataFrame:
    """Compare each policy with the reference, as a report does, but write no file.

    Args:
        results: A row for each run, like results.csv. It needs the columns `env`, `distribution`,
            `seed` and `return`, or the one that `metric` names. Give `random_return` too: without
            it, the margin is measured from the lowest return.

    Returns:
        A row for each task, policy and spread, with the columns of summary.csv.

    Raises:
        InputError: A column is missing, a cell is invalid, or a run is repeated.
    """
    if isinstance(
        results, pd.DataFrame
    ):  # No statistic uses the lists, and they are slow to parse.
        results = results.drop(columns=list(LIST_COLUMNS), errors="ignore")
    tasks = compute_findings(validate_results(results))
    return _build_summary(tasks, compute_pooled_comparisons(tasks))


def _build_summary(tasks: Sequence[Findings], pooled: Sequence[PooledComparison]) -> pd.DataFrame:
    pooled_by_arm = {arm: entry for entry in pooled for arm in entry.arms}
    rows = [_build_row(task, arm, pooled_by_arm.get(arm)) for task in tasks for arm in task.arms]
    return pd.DataFrame(rows).assign(partial=any(task.pending_count for task in tasks))


def write_summary(
    tasks: Sequence[Findings], pooled: Sequence[PooledComparison], output_directory: Path
) -> None:
    """Write a row for each arm to `summary.csv`, and one for each onset to `onsets.csv`."""
    _write_csv(_build_summary(tasks, pooled), output_directory / "summary.csv")
    onset_rows = [
        (task.env, task.algorithm, label, task.reference, *onset, task.learn_spread, task.metric)
        for task in tasks
        for label, onsets in task.onsets.items()
        for onset in onsets
    ]
    _write_csv(pd.DataFrame(onset_rows, columns=_ONSET_COLUMNS), output_directory / "onsets.csv")


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    for name in table.columns.intersection(_TEXT_COLUMNS):
        table[name] = table[name].map(escape_formula, na_action="ignore")
    table.to_csv(path, index=False, lineterminator="\n")


def _build_interval_cells(name: str, interval: Interval | None) -> dict[str, float]:
    values = interval or Interval(math.nan, math.nan, math.nan)
    finite_values = (value if math.isfinite(value) else math.nan for value in values)
    return dict(zip((name, f"{name}_low", f"{name}_high"), finite_values, strict=True))


def _build_known_cells(prefix: str, comparison: Comparison | None) -> dict[str, Any]:
    has_bound = comparison is not None and math.isfinite(comparison.max_cost)
    return {
        f"{prefix}direction": comparison.direction if comparison else None,
        f"{prefix}max_cost": comparison.max_cost if comparison and has_bound else math.nan,
    }


def _build_comparison_cells(prefix: str, comparison: Comparison | None) -> dict[str, Any]:
    difference = comparison.difference if comparison else None
    return {
        **_build_interval_cells(f"{prefix}difference", difference),
        f"{prefix}verdict": comparison.verdict if comparison else None,
        **_build_known_cells(prefix, comparison),
    }


def _build_row(task: Findings, arm: Arm, pooled: PooledComparison | None) -> dict[str, Any]:
    has_several_returns = len(arm.verdicts_by_return) > 1
    matched_difference = arm.matched_comparison.difference if arm.matched_comparison else None
    margin_cells = _build_interval_cells("margin", task.equivalence_margin.interval)
    return {
        "env": task.env,
        "algorithm": task.algorithm,
        "distribution": arm.distribution,
        "spread": arm.spread,
        "learn_spread": task.learn_spread,
        "runs": len(arm.returns),
        "verdict": arm.verdict,
        "stochastic_verdict": arm.stochastic_verdict,
        "metric": task.metric,
        **_build_interval_cells("mean", arm.mean_return),
        "reference": task.reference,
        **_build_interval_cells("difference", arm.difference),
        "margin": task.equivalence_margin.margin,
        "matched_verdict": arm.matched_verdict,
        **_build_interval_cells("matched_difference", matched_difference),
        **{name.replace(" ", "_"): failures.rate for name, failures in arm.failure_rates.items()},
        **{
            name: arm.compute_mean(name)
            for name in ("realised_spread", "boundary_mass", "overshoot")
        },
        "deterministic_verdict": arm.verdicts_by_return.get("return"),
        "mean_action_verdict": arm.verdicts_by_return.get("mean_action_return"),
        "depends_on_evaluation_action": (
            arm.depends_on_evaluation_action if has_several_returns else None
        ),
        "deterministic_action": arm.deterministic_statistic,
        "too_few_seeds": arm.has_too_few_seeds if arm.reference else None,
        **_build_known_cells("", arm.comparison),
        "compared_seeds": arm.comparison.seed_count if arm.comparison else math.nan,
        "paired": arm.comparison.is_paired if arm.comparison else None,
        "margin_low": margin_cells["margin_low"],
        "margin_high": margin_cells["margin_high"],
        "pooled_tasks": len(pooled.tasks) if pooled else math.nan,
        **_build_comparison_cells("pooled_", pooled.comparison if pooled else None),
        "range_reference": arm.range_reference.table["env"][0] if arm.range_reference else None,
        **_build_comparison_cells("range_", arm.range_comparison),
    }
