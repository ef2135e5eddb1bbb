"""The difference of each policy from the reference, averaged over the tasks of a study."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from .arms import Arm
from .comparisons import compare_means
from .findings import Findings
from .ranges import parse_task_name
from .statistics import Interval
from .verdicts import Comparison, EquivalenceMargin


@dataclass(frozen=True)
class PooledComparison:
    """One policy against the reference, over the tasks on which any policy has learned.

    Attributes:
        tasks: At least two. They share the algorithm, metric, reference and action range.
        arms: The policy's arm on each of `tasks`.
        comparison: In fractions of each task's gain from a random policy to its best mean return.
    """

    tasks: list[Findings]
    arms: list[Arm]
    comparison: Comparison


def compute_pooled_comparisons(tasks: Sequence[Findings]) -> list[PooledComparison]:
    """Return a comparison for each policy that is compared on at least two of `tasks`."""
    groups: dict[Hashable, list[Findings]] = {}
    for task in tasks:
        action_range = parse_task_name(task.env)[1]
        key = (task.algorithm, task.learn_spread, task.metric, task.reference, action_range)
        groups.setdefault(key, []).append(task)
    return [pooled for group in groups.values() if len(group) > 1 for pooled in _pool_tasks(group)]


def _pool_tasks(tasks: list[Findings]) -> list[PooledComparison]:
    cells_by_policy: dict[Hashable, dict[Arm, Findings]] = {}
    for task in tasks:
        is_usable = task.equivalence_margin.gain > 0 and task.has_learned
        for arm in task.compared_arms:
            if arm.verdict == "pending" or (
                is_usable and arm.comparison and arm.comparison.seed_count
            ):
                cells_by_policy.setdefault((arm.distribution, str(arm.spread)), {})[arm] = task
    policies = [cells for cells in cells_by_policy.values() if len(cells) > 1]
    return [
        PooledComparison(list(cells.values()), list(cells), _compare_policy(cells, len(policies)))
        for cells in policies
    ]


def _compare_policy(cells: dict[Arm, Findings], comparison_count: int) -> Comparison:
    if any(arm.verdict == "pending" for arm in cells):
        return Comparison(Interval(math.nan, -math.inf, math.inf), "pending", math.inf, 0)
    margins = [task.equivalence_margin for task in cells.values()]
    relative_half_widths = [margin.gain_half_width / margin.gain for margin in margins]
    pooled_margin = EquivalenceMargin(
        baseline=0,
        fraction=sum(margin.fraction for margin in margins) / len(margins),
        gain=1,
        gain_half_width=sum(relative_half_widths) / len(margins),
        round_count=max(margin.round_count for margin in margins),
    )
    gains = [margin.gain for margin in margins]
    return compare_means(list(cells), gains, pooled_margin, comparison_count)
