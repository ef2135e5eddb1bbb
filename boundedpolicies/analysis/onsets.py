"""The spreads between which a distribution starts and stops costing return.

If the mean difference over a window of adjacent spreads is a significant cost, then one of them has
a cost, and if it rules out a cost, then one of them has none. The cost must start or stop between
two such windows. Adjacent spreads thus pool their seeds, with no assumption on the curve's shape.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .arms import Arm
from .comparisons import compare_means
from .verdicts import MIN_SEED_COUNT, EquivalenceMargin


class Onset(NamedTuple):
    """The cost "starts" or "stops" between two spreads or, if neither is known, "lies" there."""

    event: str
    low: float
    high: float


class _Window(NamedTuple):
    low: float
    high: float
    has_cost: bool


def format_onsets(onsets: list[Onset]) -> str:
    """Format `onsets` as the predicate of "the cost"."""
    return ", and ".join(f"{event} between {low:g} and {high:g}" for event, low, high in onsets)


def compute_onsets(family_arms: list[Arm], margin: EquivalenceMargin) -> list[Onset]:
    """Return one distribution's onsets by increasing spread. They hold simultaneously at 95%."""
    arms = [arm for arm in family_arms if arm.verdict not in (None, "unlearned", "pending")]
    windows = sorted(
        _find_decided_windows(arms, margin), key=lambda window: (window.high, -window.low)
    )
    onsets = []
    previous = None
    for window in windows:
        if previous is None or (window.has_cost == previous.has_cost and window.low > previous.low):
            previous = window
        elif window.has_cost != previous.has_cost and window.low >= previous.high:
            event = "starts" if window.has_cost else "stops"
            onsets.append(Onset(event, previous.low, window.high))
            previous = window
    cost_windows = [window for window in windows if window.has_cost]
    if cost_windows and not onsets and not any(arm.verdict == "worse" for arm in arms):
        return [Onset("lies", cost_windows[0].low, cost_windows[0].high)]
    return onsets


def _find_decided_windows(arms: list[Arm], margin: EquivalenceMargin) -> Iterator[_Window]:
    """Yield the windows of 1, 2, 4 or more spreads that show a cost or rule one out.

    A window can be wrong on one side only, so the single spreads and the pooled windows each use
    half of the significance level.
    """
    candidates = [([arm], arm.comparison) for arm in arms if arm.comparison]
    pooled_windows = [
        arms[start : start + 2**power]
        for power in range(1, len(arms).bit_length())
        for start in range(len(arms) - 2**power + 1)
    ]
    for window_arms in pooled_windows:
        comparison = compare_means(window_arms, [1] * len(window_arms), margin, len(pooled_windows))
        candidates.append((window_arms, comparison))
    for window_arms, comparison in candidates:
        has_cost = comparison.verdict == "worse"
        is_free = comparison.verdict != "undecided" and comparison.seed_count >= MIN_SEED_COUNT
        if has_cost or is_free:
            yield _Window(window_arms[0].spread, window_arms[-1].spread, has_cost)
