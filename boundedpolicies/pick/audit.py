"""States what was found without training, each finding with what to do about it."""

from collections.abc import Iterator, Sequence

from ..analysis.statistics import format_number
from ..heads.box import PLACEHOLDER_RANGE
from .agent import AgentFindings
from .candidate import format_range
from .probe import TRACE_EPISODE_COUNT, TRACE_STEPS, Dimension

_NARROW_FRACTION = 0.05
_OFF_CENTRE_FRACTION = 0.1


def describe_dimensions(dimensions: Sequence[Dimension]) -> list[str]:
    """Return one note for each finding, with the indices of the dimensions that share it."""
    indices_by_note: dict[str, list[int]] = {}
    for index, dimension in enumerate(dimensions):
        for note in _describe_dimension(dimension):
            indices_by_note.setdefault(note, []).append(index)
    return [f"In action dimensions {indices}, {note}." for note, indices in indices_by_note.items()]


def describe_agent(agent: AgentFindings) -> str:
    """Return which range a trained agent can be given, or why it shows none."""
    mean_return = format_number(agent.mean_return)
    if not agent.has_learned:
        return (
            f"Pass a `model` that has trained longer: this one returns {mean_return}, which does "
            "not clearly beat a random policy or a constant action, so it shows no range."
        )
    if not agent.ranges:
        return "Keep the whole box for your agent: no narrower range was found to keep its return."
    action_range, range_return = next(iter(agent.ranges.items()))
    return (
        f"Your agent needs no more than {format_range(action_range)}: clamped to that it returns "
        f"{format_number(range_return)}, and otherwise {mean_return}."
    )


def _describe_dimension(dimension: Dimension) -> Iterator[str]:
    low, high = dimension.bounds
    if low == high:
        return
    if dimension.status == "timeout":
        yield "the probe did not finish within its time limit. Pass a trained `model` for a range"
    elif dimension.status == "nondeterministic":
        yield (
            "nothing was probed, as the same seed and actions gave different rollouts. Draw the "
            "task's random numbers from its `np_random`"
        )
    if dimension.flat_regions:
        regions = " and ".join(f"[{start:g}, {end:g}]" for start, end in dimension.flat_regions)
        yield (
            f"the constant actions tried in {regions} gave the same {dimension.flat_signal} as "
            f"the adjacent bound of [{low:g}, {high:g}], in the first {TRACE_STEPS} steps of "
            f"{TRACE_EPISODE_COUNT} episodes. That may be unused range, or a dead zone such as "
            '"engine off" that a policy needs: train with and without it'
        )
    elif high - low > PLACEHOLDER_RANGE:
        yield (
            f"the range exceeds {PLACEHOLDER_RANGE}. A bounded policy's noise scales with the "
            "range, so if the task needs less, tighter bounds may matter more than the family"
        )
    yield from _describe_best_actions(dimension)
    if abs(low + high) / 2 > _OFF_CENTRE_FRACTION * (high - low):
        yield (
            f"the box is centred on {(low + high) / 2:g}, but stock PPO starts at zero. With PPO, "
            "try a bounded policy with a `spread`, which starts at the centre"
        )


def _describe_best_actions(dimension: Dimension) -> Iterator[str]:
    actions = dimension.best_constant_actions
    if not actions:
        return
    subject = f"the best constant action over the first {dimension.horizon} steps of an episode"
    effective_low, effective_high = dimension.effective_bounds
    width = effective_high - effective_low
    if dimension.is_optimum_on_bound:
        location = "a bound" if dimension.centre in dimension.bounds else "next to a flat region"
        yield f"{subject} was {dimension.centre:g}, which is {location}. Keep that in any range"
    elif width > 2 and max(actions) - min(actions) < _NARROW_FRACTION * width:
        interval = f"[{min(actions):.3g}, {max(actions):.3g}]"
        yield f"{subject} was within {interval}. Try an `ActionRange` around that"
