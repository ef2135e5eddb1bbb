"""States what a race has shown as a `Choice`."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from ..analysis.results import STOCK
from ..analysis.statistics import format_interval, format_number
from ..engines import Run
from .budget import format_budget
from .candidate import Candidate, get_other_options
from .choice import RANKING_COLUMNS, Answer, Choice, Evidence
from .extrapolation import MIN_GAIN
from .held_out import HeldOutTest
from .race import Race
from .stage import Scores, Stage

_BUDGET_FACTOR = 3
_MIN_BUDGET_FACTOR = 1.5
#: A longer budget for the user's own setup is quoted only if a longer proxy would be of no use.
_MAX_QUOTED_SECONDS = 2 * 3600


def get_latest_scores(race: Race) -> dict[Candidate, tuple[Stage, Scores]]:
    """Return each trained candidate's last rung with its scores there, the best first.

    Returns at different lengths are not comparable, so one that trained longer ranks higher.
    """
    latest: dict[Candidate, tuple[Stage, Scores]] = {}

    def get_rank(entry: tuple[Stage, Scores]) -> tuple[int, int, float]:
        stage, scores = entry
        return stage.steps, len(scores.returns), float(scores.returns.mean())

    for stage in race.iterate_rungs():
        for candidate, scores in race.evaluator.get_scores(stage).items():
            entry = (stage, scores)
            latest[candidate] = max(latest.get(candidate, entry), entry, key=get_rank)
    return dict(sorted(latest.items(), key=lambda item: get_rank(item[1]), reverse=True))


def create_choice(
    race: Race,
    control: Run,
    format_code: Callable[[Run], str],
    budget_seconds: float,
    is_resumable: bool,
) -> Choice:
    """Return the answer of a race that has ended.

    Args:
        race: The race.
        control: The user's own run, whose settings the answer's code has.
        format_code: Prints a run as `Choice.code`.
        budget_seconds: The budget that the race had.
        is_resumable: Whether its runs are kept for a later call.
    """
    test = race.test
    evidence: Evidence = "unconfirmed"
    if test:
        evidence = "confirmed" if test.stage.is_users_setup else "proxy"
    answer, headline = _state_answer(race)
    sentences = list(_describe_test(race, test)) if test else []
    needed_seconds = None
    if evidence != "confirmed":
        needed_seconds, purpose = _suggest_budget(race, budget_seconds)
        sentences.append(f"Give a budget of {format_budget(needed_seconds)} to {purpose}.")
        if is_resumable:
            sentences.append("With the same `out`, it goes on from these runs.")
        else:
            sentences.append("Set `out`, so that a later call can go on from its runs.")

    latest_scores = get_latest_scores(race)
    finalists = race.finished_rung.candidates if race.finished_rung else tuple(latest_scores)
    run = test.candidate.create_run(control, 0) if test and answer == "change" else control
    return Choice.from_run(
        run,
        code=format_code(run),
        answer=answer,
        evidence=evidence,
        headline=headline,
        reason=" ".join(sentences),
        effect=test.effect if test else None,
        resolution=_compute_resolution(test) if test and answer == "keep" else None,
        steps=test.stage.steps if test else None,
        needed_seconds=needed_seconds,
        ranking=pd.DataFrame(
            [_build_ranking_row(candidate, *entry) for candidate, entry in latest_scores.items()],
            columns=RANKING_COLUMNS,
        ),
        dropped=[str(candidate) for candidate in latest_scores if candidate not in finalists],
    )


def _suggest_budget(race: Race, budget_seconds: float) -> tuple[float, str]:
    """Return the budget to give next, and what it would do."""
    larger_seconds = _BUDGET_FACTOR * budget_seconds
    test = race.test
    if test and math.isfinite(race.confirmation_seconds):
        is_near = race.confirmation_seconds < max(_MAX_QUOTED_SECONDS, larger_seconds)
        has_open_gain = test.shows_gain and not race.advises_change
        if is_near or has_open_gain or test.stage.is_full_length:
            seconds = max(race.confirmation_seconds, _MIN_BUDGET_FACTOR * budget_seconds)
            return seconds, f"test your own setup for all {test.stage.fidelity.lengths[-1]:,} steps"
    return larger_seconds, "train longer"


def _build_ranking_row(candidate: Candidate, stage: Stage, scores: Scores) -> dict[str, Any]:
    head = candidate.head
    return {
        "action_range": candidate.action_range,
        "distribution": STOCK if head.is_stock else head.name,
        "spread": head.spread,
        "seeds": len(scores.returns),
        "mean": scores.returns.mean(),
        "steps": stage.steps,
        "options": get_other_options(head),
    }


def _compute_resolution(test: HeldOutTest) -> float | None:
    """Return the largest gain that the test allows, as a fraction of its gap, if that is known."""
    if not (test.has_learned and test.gap):
        return None
    return max(test.effect.high, test.margin.mean) / test.gap


def _describe_length(stage: Stage) -> str:
    suffix = " of a reduced setup" if stage.fidelity.is_reduced else ""
    return f"{stage.steps:,} steps{suffix}"


def _state_answer(race: Race) -> tuple[Answer, str]:
    test = race.test
    if test and race.advises_change:
        gain = format_interval(test.effect, "+")
        length = _describe_length(test.stage)
        return "change", f"Change to {test.candidate}, and gain {gain} in return after {length}."
    if test and test.stage.is_users_setup and not test.has_learned:
        return "keep", (
            "Keep your actions, and train longer or change other hyperparameters: neither your "
            f"setup nor the best change beats a random policy after {_describe_length(test.stage)}."
        )
    if not race.has_learned and not (test and test.stage.is_users_setup):
        stage = test.stage if test else race.finished_rung
        finding = f"nothing learned in {stage.steps:,} steps" if stage else "no comparison finished"
        return "budget too small", f"Give a larger budget: {finding}."
    if not test:
        return "keep", "Keep what you have for now: no change was tested on held-out seeds."
    max_gain = format_number(max(test.effect.high, test.margin.mean))
    limit = f"{max_gain} in return"
    if resolution := _compute_resolution(test):
        limit = f"{math.ceil(round(100 * resolution, 6))}% ({limit})"
    claim = "no change that was tried gains more than"
    if test.candidate != race.best_candidate:
        claim = f"{test.candidate} gains at most"
    return "keep", f"Keep what you have: {claim} {limit} after {_describe_length(test.stage)}."


def _describe_test(race: Race, test: HeldOutTest) -> list[str]:
    mean_return = format_number(test.scores.returns.mean())
    control_return = format_number(test.control_scores.returns.mean())
    sentences = [
        f"On {len(test.rounds)} held-out seeds, {test.candidate} returned {mean_return} to your "
        f"setup's {control_return} with predict(deterministic=True), a difference of "
        f"{format_interval(test.effect, '+')}."
    ]
    if changes := test.stage.fidelity.changes:
        settings = ", ".join(f"{name}={value}" for name, value in changes.items())
        sentences.append(f"Both had {settings}, but train with your own settings, as below.")
    if test.shows_gain and not race.advises_change:
        sentences.append(f"Do not adopt it yet: {_describe_objection(race, test)}.")
    return sentences


def _describe_objection(race: Race, test: HeldOutTest) -> str:
    """Return why a gain on a proxy is not advised."""
    if not race.rule.is_range_safe(test.candidate, test.scores.bound_masses):
        return "its range may limit a trained agent, which `model` would check"
    if not race.rule.corrects_scale(test.candidate):
        return "an early lead from the family or the spread often vanishes at full length"
    return f"an early lead of less than {MIN_GAIN:.0%} often vanishes at full length"
