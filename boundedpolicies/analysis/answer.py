"""A task's findings in one sentence."""

import math
from collections.abc import Mapping

from .arms import Arm, group_by_distribution
from .findings import Findings
from .onsets import format_onsets
from .pooling import PooledComparison
from .statistics import Interval, format_interval, format_number
from .verdicts import MIN_SEED_COUNT, NO_COST_VERDICTS, Comparison
from .wording import format_arm, format_mixed_statistics, format_range_suffix, format_spreads

#: What is known of a comparison, by `_classify_comparison`, in the order of a sentence.
_PREDICATES = {
    "worse": "costs return {where}, by at most {cost}",
    "better": "gains return {where}",
    "no cost": "has no practical cost {where}",
    "lower": "has a lower return {where}, by at most {cost}",
    "higher": "has a higher return {where}",
    "bounded": "may cost up to {cost} {where}",
    "unbounded": "has too few seeds for an interval {where}",
    "unlearned": "is unlearned {where}",
    "pending": "is pending {where}",
}


def format_answer(task: Findings) -> str:
    """State where each policy costs return, and otherwise the largest cost that it may have.

    If policies that clip are compared with a default reference that does not, only their costs are
    stated. The closing clauses on the evaluation action cover every policy.
    """
    clauses = _describe_ranges(task)
    if task.compared_arms:
        clauses = [_describe_costs(task), *clauses, *_describe_evaluation_action(task)]
    if not clauses:
        return f"On {task.env}, this study has no two policies to compare."
    return f"On {task.env} ({task.metric_name}), {'; '.join(clauses)}."


def format_pooled_answer(pooled: PooledComparison) -> str:
    """State the mean difference over tasks, and what is known of it."""
    task = pooled.tasks[0]
    comparison = pooled.comparison
    cost = f"{format_number(100 * comparison.max_cost)}% of the gap"
    where = "on average" if math.isfinite(comparison.max_cost) else "in this comparison"
    predicate = _PREDICATES[_classify_comparison(comparison)].format(where=where, cost=cost)
    text = (
        f"Over {len(pooled.tasks)} tasks ({task.algorithm}, {task.metric_name}"
        f"{format_range_suffix(task)}), against {task.reference}, "
        f"{format_arm(task, pooled.arms[0])} {predicate}"
    )
    if not math.isfinite(comparison.max_cost):
        return f"{text}."
    percentages = Interval(*(100 * value for value in comparison.difference))
    return f"{text}: the difference is {format_interval(percentages, '+')}%."


def _classify_comparison(comparison: Comparison) -> str:
    if comparison.verdict in NO_COST_VERDICTS:
        return "no cost"
    if comparison.verdict != "undecided":
        return comparison.verdict
    return comparison.direction or (
        "bounded" if math.isfinite(comparison.max_cost) else "unbounded"
    )


def _describe_costs(task: Findings) -> str:
    clipping_arms = [arm for arm in task.compared_arms if arm.clips]
    is_about_clipping = (
        bool(clipping_arms)
        and not all(arm.clips for arm in task.arms)
        and not any(task.runs["reference"])
    )
    if any(arm.verdict == "pending" for arm in task.arms):
        return "there is no verdict until the first round of seeds is complete"
    if not task.has_learned:
        subject = "clipping" if is_about_clipping else "any policy"
        return (
            f"this data cannot tell whether {subject} costs return: no policy did clearly better "
            "than a random policy"
        )

    described_arms = clipping_arms if is_about_clipping else task.compared_arms
    predicates = {}
    for label, arms in group_by_distribution(described_arms).items():
        predicate = _describe_family(task, {arm: arm.comparison for arm in arms if arm.comparison})
        onsets = format_onsets(task.onsets[label])
        predicates[label] = f"{predicate} (the cost {onsets})" if onsets else predicate
    text = f"against {task.reference}, {_join_predicates(predicates)}"
    if any(
        arm.has_too_few_seeds and arm.comparison and arm.comparison.is_withheld
        for arm in described_arms
    ):
        text += f"; ruling out a cost needs at least {MIN_SEED_COUNT} seeds"
    return text


def _describe_ranges(task: Findings) -> list[str]:
    references = [arm.range_reference for arm in task.arms if arm.range_reference]
    if not references:
        return []
    predicates = {}
    for label, arms in group_by_distribution(task.arms).items():
        if comparisons := {arm: arm.range_comparison for arm in arms if arm.range_comparison}:
            predicates[label] = _describe_family(task, comparisons)
    env = references[0].table["env"][0]
    return [f"against the same policy on {env}, {_join_predicates(predicates)}"]


def _join_predicates(predicates: Mapping[str, str]) -> str:
    """Join the predicates of the distribution labels, and state a shared one once."""
    labels_by_predicate: dict[str, list[str]] = {}
    for label, predicate in predicates.items():
        labels_by_predicate.setdefault(predicate, []).append(label)
    return "; ".join(
        f"{labels[0]} {predicate}"
        if len(labels) == 1
        else f"each of {', '.join(labels)} {predicate}"
        for predicate, labels in labels_by_predicate.items()
    )


def _describe_family(task: Findings, comparisons: Mapping[Arm, Comparison]) -> str:
    """Return the predicate for one distribution's arms, which are in the order of their spreads."""
    all_arms = list(comparisons)
    predicates = []
    for kind, template in _PREDICATES.items():
        arms = [arm for arm in all_arms if _classify_comparison(comparisons[arm]) == kind]
        if not arms:
            continue
        where = f"at {format_spreads(task, arms)}"
        if kind == "worse" and len(arms) > 1 and arms == all_arms[-len(arms) :]:
            where = f"from {format_spreads(task, arms[:1])} up"
        max_cost = max(comparisons[arm].max_cost for arm in arms)
        predicates.append(template.format(where=where, cost=format_number(max_cost)))
    return ", and ".join(predicates)


def _describe_evaluation_action(task: Findings) -> list[str]:
    clauses = []
    dependent_arms = [arm for arm in task.arms if arm.depends_on_evaluation_action]
    if dependent_arms:
        cells = " and ".join(
            f"for {label} at {format_spreads(task, arms)}"
            for label, arms in group_by_distribution(dependent_arms).items()
        )
        clauses.append(f"the verdict depends on the evaluation action {cells}")
    if statistics := format_mixed_statistics(task):
        clauses.append(f"the deterministic actions are different statistics ({statistics})")
    return clauses
