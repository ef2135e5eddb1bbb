"""Phrases and notes that the page, the terminal and the LaTeX tables have in common."""

import math
from collections.abc import Sequence

from .arms import Arm
from .findings import Findings
from .pooling import PooledComparison
from .ranges import parse_task_name
from .results import METRICS
from .statistics import Interval, format_interval, format_number
from .verdicts import MIN_SEED_COUNT, Comparison

#: Follows a verdict that depends on the evaluation action.
DEPENDENCE_MARK = "‡"
_MAX_LISTED_SPREAD_COUNT = 6


def format_spreads(task: Findings, arms: Sequence[Arm]) -> str:
    """Name the spreads of one distribution's `arms`, as in "starting spreads 0.1, 0.3"."""
    spreads = [f"{arm.spread:g}" for arm in arms if not math.isnan(arm.spread)]
    if not spreads:
        return "its own spread"
    if len(spreads) == 1:
        return f"{task.spread_name} {spreads[0]}"
    if len(spreads) > _MAX_LISTED_SPREAD_COUNT:
        return f"{len(spreads)} of the {task.spread_name}s between {spreads[0]} and {spreads[-1]}"
    return f"{task.spread_name}s {', '.join(spreads)}"


def format_arm(task: Findings, arm: Arm) -> str:
    return f"{arm.distribution} at {format_spreads(task, [arm])}"


def format_verdict(arm: Arm) -> str:
    if arm.depends_on_evaluation_action:
        return f"{arm.verdict} {DEPENDENCE_MARK}"
    return arm.verdict or ""


def format_known_cells(comparison: Comparison | None, scale: float = 1) -> dict[str, str]:
    """Return the table cells for what `comparison` shows, whatever its verdict."""
    return {
        "direction": (comparison.direction or "") if comparison else "",
        "largest cost": format_number(scale * comparison.max_cost) if comparison else "",
    }


def format_partial_notice(tasks: Sequence[Findings]) -> str:
    """Return the notice that marks a report as partial, or "" if no run is pending."""
    pending_count = sum(task.pending_count for task in tasks)
    if not pending_count:
        return ""
    return (
        f"Partial report: {pending_count:,} of {sum(len(task.runs) for task in tasks):,} planned "
        "runs have no result yet. Verdicts use complete rounds only."
    )


def build_pooled_row(pooled: PooledComparison) -> dict[str, str]:
    """Return the table cells of `pooled`, in percent of each task's gap."""
    task = pooled.tasks[0]
    arm = pooled.arms[0]
    percentages = Interval(*(100 * value for value in pooled.comparison.difference))
    return {
        "policy": format_arm(task, arm) + format_range_suffix(task),
        "algorithm": task.algorithm,
        "against": task.reference,
        "tasks": str(len(pooled.tasks)),
        "difference, %": format_interval(percentages, "+"),
        "verdict": pooled.comparison.verdict,
        **format_known_cells(pooled.comparison, 100),
    }


def format_range_suffix(task: Findings) -> str:
    action_range = parse_task_name(task.env)[1]
    return "" if action_range == 1 else f", range {action_range:g}"


def build_range_rows(task: Findings) -> list[dict[str, str]]:
    """Return the table cells of each policy of `task` against itself in the widest range."""
    return [
        {
            "policy": format_arm(task, arm),
            f"against {arm.range_reference.table['env'][0]}": format_interval(
                arm.range_comparison.difference, "+"
            ),
            "verdict": arm.range_comparison.verdict,
            **format_known_cells(arm.range_comparison),
        }
        for arm in task.arms
        if arm.range_reference and arm.range_comparison
    ]


def format_mixed_statistics(task: Findings) -> str:
    """Name each policy's deterministic action, if the metric uses it and they differ."""
    if not task.uses_deterministic_action:
        return ""
    labels_by_statistic: dict[str, dict[str, None]] = {}
    for arm in task.arms:
        if statistic := arm.deterministic_statistic:
            labels_by_statistic.setdefault(statistic, {})[arm.distribution] = None
    if len(labels_by_statistic) < 2:
        return ""
    return "; ".join(
        f"the {statistic} for {', '.join(labels)}"
        for statistic, labels in labels_by_statistic.items()
    )


def compose_notes(task: Findings) -> list[str]:
    """Return the notes that qualify the verdicts in the table of `task`."""
    notes = []
    short_arms = [arm for arm in task.arms if arm.has_too_few_seeds and arm.verdict != "pending"]
    if short_arms:
        notes.append(
            f"“Equivalent” and “not worse” need at least {MIN_SEED_COUNT} seeds, since fewer can "
            "miss a policy that often fails, and the largest cost allows for that. Comparisons "
            f"with fewer: {len(short_arms)} of {len(task.compared_arms)}."
        )
    if labels := ", ".join(
        dict.fromkeys(arm.distribution for arm in task.arms if arm.can_collapse)
    ):
        notes.append(
            f"At least one run of {labels} lost over half of the gap, so the largest cost also "
            "allows for such runs at a rate that these seeds can miss."
        )
    if statistics := format_mixed_statistics(task):
        notes.append(
            f"The {task.metric_name} compares different statistics of the action ({statistics}), "
            "which can make a difference by itself. The metric mean_action_return evaluates every "
            "policy by its mean."
        )
    for arm in task.arms:
        if arm.depends_on_evaluation_action:
            verdicts = ", ".join(
                f"{verdict} by {METRICS[metric]}"
                for metric, verdict in arm.verdicts_by_return.items()
            )
            notes.append(
                f"{DEPENDENCE_MARK} The verdict for {format_arm(task, arm)} depends on the "
                f"evaluation action: {verdicts}."
            )
    return notes
