"""Comparisons of each arm with the reference."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from .arms import Arm, FailureRate, group_by_distribution
from .differences import Sample, align_samples, combine_samples, has_learned
from .results import DEFAULT_MARGIN
from .statistics import (
    SIGNIFICANCE_LEVEL,
    Interval,
    compute_mcnemar_p_value,
    compute_paired_interval,
)
from .verdicts import Comparison, EquivalenceMargin, compare_samples

#: The overshoot above which a location has left the box.
OVERSHOOT_THRESHOLD = 0.05


def estimate_margin(arms: Sequence[Arm]) -> EquivalenceMargin:
    """Estimate the margin of `arms` from their first round.

    If their action boxes differ, a random policy counts in the box where it does best.
    """
    fraction = _get_setting(arms, "margin", DEFAULT_MARGIN)
    round_count = int(_get_setting(arms, "rounds", 1))
    random_samples = [arm.random_sample.select(arm.random_sample.rounds == 1) for arm in arms]
    random_sample = max(filter(len, random_samples), key=_compute_mean, default=None)
    samples = [arm.first_round for arm in arms if len(arm.first_round)]
    if random_sample:
        baseline = _compute_mean(random_sample)
    else:
        baseline = min((float(sample.returns.min()) for sample in samples), default=math.nan)
    if not samples:
        return EquivalenceMargin(baseline, fraction, 0, 0, round_count)

    # An arm with one seed has no interval, so it is the best only if no arm has two.
    best_sample = max(
        [sample for sample in samples if len(sample) > 1] or samples, key=_compute_mean
    )
    gains = combine_samples([best_sample, random_sample], [1, -1]) if random_sample else None
    gain_interval = compute_paired_interval((gains or best_sample).returns)
    gain = abs(_compute_mean(best_sample) - baseline)
    gain_half_width = gain_interval.high - gain_interval.mean
    return EquivalenceMargin(baseline, fraction, gain, gain_half_width, round_count)


def _get_setting(arms: Sequence[Arm], column: str, default: float) -> float:
    value = np.fmax.reduce(np.concatenate([arm.table[column] for arm in arms]))
    return default if math.isnan(value) else float(value)


def _compute_mean(sample: Sample) -> float:
    return float(sample.returns.sum() / len(sample))


def has_arm_learned(arm: Arm, reference: Arm | None, margin: EquivalenceMargin) -> bool:
    """Return whether `arm` beats a random policy in the box of `reference`, or that is unknown."""
    random_sample = (reference or arm).random_sample or arm.random_sample
    return not random_sample or has_learned(arm.sample, random_sample, margin.margin)


def assign_references(arms: list[Arm], reference: str) -> None:
    """Set each arm's `reference` to the arm of that label at its spread, or to the only one."""
    references = {str(arm.spread): arm for arm in arms if arm.distribution == reference}
    default = next(iter(references.values())) if len(references) == 1 else None
    for arm in arms:
        if arm.distribution != reference:
            arm.reference = references.get(str(arm.spread), default)


def assign_verdicts(arms: list[Arm], margin: EquivalenceMargin) -> None:
    """Set `can_collapse` and `comparison` of each arm that has a reference."""
    pairs = [(arm, arm.reference) for arm in arms if arm.reference]
    collapsed_labels = {
        arm.distribution for arm, reference in pairs if has_collapse(arm, reference, margin)
    }
    is_pending = is_first_round_pending(arms)
    for arm, reference in pairs:
        arm.can_collapse = arm.distribution in collapsed_labels
        if is_pending:
            arm.comparison = create_pending_comparison(arm, reference)
        else:
            arm.comparison = compare_arms(arm, reference, margin, len(pairs), arm.can_collapse)


def has_collapse(arm: Arm, reference: Arm, margin: EquivalenceMargin) -> bool:
    """Return whether `arm` is below `reference` by over half of the task's gain on any seed."""
    sample, reference_sample = align_samples([arm.sample, reference.sample])
    return bool((reference_sample.returns - sample.returns > margin.gain / 2).any())


def is_first_round_pending(arms: Sequence[Arm]) -> bool:
    """Return whether the margin of `arms` may still change, so that no verdict can be given."""
    return any((arm.table["round"][arm.table["is_pending"]] == 1).any() for arm in arms)


def create_pending_comparison(arm: Arm, reference: Arm) -> Comparison:
    """Return the difference of the runs so far, with no interval."""
    seed_count = min(len(arm.returns), len(reference.returns))
    mean = float(arm.returns.mean() - reference.returns.mean()) if seed_count else math.nan
    return Comparison(Interval(mean, -math.inf, math.inf), "pending", math.inf, seed_count)


def compare_arms(
    arm: Arm, reference: Arm, margin: EquivalenceMargin, comparison_count: int, can_collapse: bool
) -> Comparison:
    """Compare two arms. The margin has no meaning, and gives no verdict, unless one has learned."""
    comparison = compare_samples(
        arm.sample, reference.sample, margin, comparison_count, can_collapse=can_collapse
    )
    if not comparison.seed_count or any(
        has_arm_learned(candidate, reference, margin) for candidate in (reference, arm)
    ):
        return comparison
    threshold = _compute_mean(reference.random_sample or arm.random_sample) + margin.margin
    may_have_learned = max(_compute_mean(arm.sample), _compute_mean(reference.sample)) > threshold
    return dataclasses.replace(
        comparison, verdict="undecided" if may_have_learned else "unlearned", is_withheld=False
    )


def compare_means(
    arms: Sequence[Arm], scales: Sequence[float], margin: EquivalenceMargin, comparison_count: int
) -> Comparison:
    """Compare the mean of `arms` with that of their references, on the seeds that all have.

    The returns of each arm and its reference are first divided by its entry of `scales`.
    """
    weights = 1 / (np.array(scales) * len(arms))
    return compare_samples(
        combine_samples([arm.sample for arm in arms], weights),
        combine_samples([(arm.reference or arm).sample for arm in arms], weights),
        margin,
        comparison_count,
        can_collapse=any(arm.can_collapse for arm in arms),
        runs_per_seed=len(arms),
    )


def assign_matched_verdicts(arms: list[Arm], reference: str, margin: EquivalenceMargin) -> None:
    """Compare each arm with the reference's return, interpolated at the arm's realised spread."""
    reference_arms = [
        arm
        for arm in group_by_distribution(arms)[reference]
        if len(arm.sample) and not math.isnan(arm.compute_mean("realised_spread"))
    ]
    reference_arms.sort(key=lambda arm: arm.compute_mean("realised_spread"))
    reference_spreads = np.array([arm.compute_mean("realised_spread") for arm in reference_arms])
    compared_arms = [arm for arm in arms if arm.verdict not in (None, "pending")]
    for arm in compared_arms:
        spread = arm.compute_mean("realised_spread")
        index = int(reference_spreads.searchsorted(spread))
        if not 0 < index < len(reference_arms):
            continue
        lower_spread, upper_spread = reference_spreads[index - 1 : index + 1]
        weight = (spread - lower_spread) / (upper_spread - lower_spread)
        neighbours = [neighbour.sample for neighbour in reference_arms[index - 1 : index + 1]]
        interpolated = combine_samples(neighbours, [1 - weight, weight])
        arm.matched_comparison = compare_samples(
            arm.sample, interpolated, margin, len(compared_arms), can_collapse=arm.can_collapse
        )


def assign_failure_rates(arms: list[Arm], margin: EquivalenceMargin) -> None:
    """Set each arm's rate of each failure event, and test it against the reference's."""
    test_count = margin.round_count * sum(arm.reference is not None for arm in arms)
    for arm in arms:
        reference = arm.reference or arm
        min_return = (
            (margin.baseline + _compute_mean(reference.sample)) / 2
            if reference.sample
            else math.nan
        )
        reference_events = _detect_failure_events(reference, min_return)
        for name, events in _detect_failure_events(arm, min_return).items():
            first, second = align_samples([events, reference_events[name]])
            p_value = compute_mcnemar_p_value(first.returns, second.returns)
            is_significant = arm.reference is not None and p_value * test_count < SIGNIFICANCE_LEVEL
            rate = _compute_mean(events) if events else math.nan
            arm.failure_rates[name] = FailureRate(rate, is_significant)


def _detect_failure_events(arm: Arm, min_return: float) -> dict[str, Sample]:
    """Return, for each event, a sample of 1 for each run that had it and 0 for each other."""
    sample = arm.sample
    overshoot = arm.table["overshoot"][arm.table["seed"].searchsorted(sample.seeds)]
    fell_short = dataclasses.replace(sample, returns=(sample.returns < min_return).astype(float))
    left_box = dataclasses.replace(sample, returns=(overshoot > OVERSHOOT_THRESHOLD).astype(float))
    return {"fell short": fell_short, "left the box": left_box.select(~np.isnan(overshoot))}
