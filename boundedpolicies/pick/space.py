"""The candidates of a race, given what the probe and any trained agent have shown."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ..engines import Run
from ..engines.algorithms import is_on_policy
from ..environments.task import Bounds
from ..heads import Head
from ..heads.bounds_penalty import SUGGESTED_PENALTY_WEIGHT
from .agent import AgentFindings
from .candidate import Candidate
from .extrapolation import ExtrapolationRule
from .probe import Dimension
from .ranges import (
    get_unsaturated_range,
    suggest_flat_free_ranges,
    suggest_narrow_ranges,
)

#: An off-policy algorithm's temperature soon overrides its initial spread, so fewer are tried.
_ON_POLICY_SPREADS = (0.25, 0.5, 0.1)
_OFF_POLICY_SPREADS = (0.15,)
#: The spread of a policy whose default would be on the wrong scale for its range.
_CORRECTED_SPREAD = 0.25


def create_default_heads(algorithm: str, dimensions: Sequence[Dimension]) -> Iterator[Head]:
    """Yield the families and remedies to try if the user names none."""
    yield from map(Head, ("tanh", "beta", "truncated"))
    variable_dimensions = [dimension for dimension in dimensions if np.ptp(dimension.bounds)]
    if len({dimension.is_optimum_on_bound for dimension in variable_dimensions}) > 1:
        yield Head(["clipped" if entry.is_optimum_on_bound else "tanh" for entry in dimensions])
    if is_on_policy(algorithm):
        yield from map(Head, ("discretized", "clipped"))
        yield Head("clipped-naive", bounds_penalty=SUGGESTED_PENALTY_WEIGHT)
    else:
        yield Head("clipped", inward_gradient=True)
        yield Head("clipped", bounds_penalty=SUGGESTED_PENALTY_WEIGHT)
    yield Head("mixture")


def create_candidates(
    control: Run,
    dimensions: Sequence[Dimension],
    heads: Sequence[Head],
    rule: ExtrapolationRule,
    agent: AgentFindings | None = None,
) -> list[Candidate]:
    """Return the candidates in order of priority, since a small budget trains only the first.

    One family is paired with every range, and every family with the most plausible range.

    Args:
        control: The user's own run, which is not among the result.
        dimensions: What the probe has found.
        heads: The families that the user has named. If there are none, the user's own family is
            the one that is paired with every range, and the default ones are added.
        rule: It decides which default spreads are on the wrong scale.
        agent: What a trained agent has shown, if there is one.
    """
    own_head = Head(**control.head.policy_kwargs or {"distribution": control.head.distribution})
    main_heads = list(heads) or [own_head]
    other_heads = [] if heads else list(create_default_heads(control.setup.algorithm, dimensions))
    ranges, main_range = _select_ranges(dimensions, agent)
    has_spread = not control.setup.settings["use_sde"]
    spreads = _ON_POLICY_SPREADS if is_on_policy(control.setup.algorithm) else _OFF_POLICY_SPREADS

    def create_scaled_candidate(head: Head, action_range: Bounds | None) -> Candidate:
        candidate = Candidate(head, action_range)
        if head.spread or not has_spread:
            return candidate
        corrected = Candidate(dataclasses.replace(head, spread=_CORRECTED_SPREAD), action_range)
        return min(
            candidate,
            corrected,
            key=lambda entry: rule.find_misscaled_dimensions(entry, action_range).sum(),
        )

    def repeats_control(candidate: Candidate) -> bool:
        if candidate.action_range or rule.count_extra_changes(candidate):
            return False
        own_action = rule.compute_initial_action(Candidate(control.head))
        return np.allclose(rule.compute_initial_action(candidate), own_action)

    candidates = [create_scaled_candidate(head, main_range) for head in main_heads]
    candidates += [create_scaled_candidate(main_heads[0], entry) for entry in (*ranges, None)]
    for head in main_heads:
        if has_spread and (head.spread is None or not heads):
            spread_heads = [dataclasses.replace(head, spread=spread) for spread in spreads]
            candidates += [Candidate(spread_head, main_range) for spread_head in spread_heads]
    candidates += [create_scaled_candidate(head, main_range) for head in other_heads]
    changes = [entry for entry in dict.fromkeys(candidates) if not repeats_control(entry)]
    return changes or candidates[:1]


def _select_ranges(
    dimensions: Sequence[Dimension], agent: AgentFindings | None
) -> tuple[list[Bounds], Bounds | None]:
    """Return the ranges to try, and the most plausible one, which may be the task's own box."""
    if agent and agent.has_learned:
        return list(agent.ranges), next(iter(agent.ranges), None)
    narrow_ranges = suggest_narrow_ranges(dimensions)
    middle_range = narrow_ranges[len(narrow_ranges) // 2] if narrow_ranges else None
    ranges = [*suggest_flat_free_ranges(dimensions), *narrow_ranges]
    return ranges, get_unsaturated_range(dimensions) or middle_range
