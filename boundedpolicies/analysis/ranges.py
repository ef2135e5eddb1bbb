"""Comparisons between the action ranges of one environment, policy by policy."""

import re
from collections.abc import Hashable, Mapping

from .arms import Arm
from .comparisons import (
    compare_arms,
    create_pending_comparison,
    estimate_margin,
    has_collapse,
    is_first_round_pending,
)

#: The name that a study gives a task for an entry of `ranges` below 1.
_NARROWED_TASK_NAME = re.compile(r"(.+), range (\d+(?:\.\d+)?(?:e-\d+)?)", re.DOTALL)


def parse_task_name(name: str) -> tuple[str, float]:
    """Return a task's environment, and its fraction of that environment's action box."""
    match = _NARROWED_TASK_NAME.fullmatch(name)
    return (match[1], float(match[2])) if match else (name, 1.0)


def assign_range_verdicts(arms_by_task: Mapping[tuple[str, Hashable], list[Arm]]) -> None:
    """Set `range_reference` and `range_comparison`, against each environment's widest range.

    Args:
        arms_by_task: The arms by their task's name, and by the settings that tasks must share.
    """
    groups: dict[Hashable, dict[float, list[Arm]]] = {}
    for (name, settings), arms in arms_by_task.items():
        env, fraction = parse_task_name(name)
        groups.setdefault((env, settings), {})[fraction] = arms
    for arms_by_range in groups.values():
        widest_arms = arms_by_range.pop(max(arms_by_range))
        if arms_by_range:
            _compare_ranges([arm for arms in arms_by_range.values() for arm in arms], widest_arms)


def _compare_ranges(narrow_arms: list[Arm], widest_arms: list[Arm]) -> None:
    references = {(arm.distribution, str(arm.spread)): arm for arm in widest_arms}
    for arm in narrow_arms:
        arm.range_reference = references.get((arm.distribution, str(arm.spread)))
    pairs = [(arm, arm.range_reference) for arm in narrow_arms if arm.range_reference]
    margin = estimate_margin(narrow_arms + widest_arms)
    is_pending = is_first_round_pending(narrow_arms + widest_arms)
    for arm, reference in pairs:
        if is_pending:
            arm.range_comparison = create_pending_comparison(arm, reference)
        else:
            can_collapse = has_collapse(arm, reference, margin)
            arm.range_comparison = compare_arms(arm, reference, margin, len(pairs), can_collapse)
