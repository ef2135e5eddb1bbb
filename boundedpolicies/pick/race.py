"""The rules of a race, apart from how its runs are trained.

Successive halving needs no correction for multiple comparisons, because the answer rests on one
test of one candidate, on held-out seeds. That test's runs may be analysed at several lengths, but
only the last analysis counts, and the budget alone decides which that is.

A race keeps no state between calls. It chooses the largest stages that it can afford, and stored
results cost nothing, so a later call passes through an earlier one's stages and goes on.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..analysis.differences import Sample, has_learned
from ..errors import DeadlineError
from .candidate import Candidate
from .extrapolation import MIN_GAIN, ExtrapolationRule
from .held_out import HeldOutTest
from .proxy import RUNG_RATIO, Fidelity
from .stage import Scores, Stage, StageEvaluator

FIRST_HELD_OUT_SEED = 100

# Each is a fraction of the time that remains when the decision is made.
_HALVING_FRACTION = 0.45
_FIRST_RUNG_FRACTION = 0.09
_CONFIRMATION_FRACTION = 0.6
_FIRST_TEST_FRACTION = 0.35
_LAST_TEST_FRACTION = 0.85

#: The first rung has more than one seed only if it is at full length.
_FIRST_SEED_COUNTS = (1, 2, 4)
#: The seeds of successive rungs, relative to the first's. Any later rung has the last of these.
_SEED_FACTORS = (1, 2, 4)
_MIN_SURVIVOR_COUNT = 2
#: The held-out seed counts, in order of preference.
_CONFIRMATION_SEED_COUNTS = (10, 9, 8, 7, 6)
_PROXY_SEED_COUNTS = (10, 8, 6, 4)
_SEED_COUNTS = sorted({*_CONFIRMATION_SEED_COUNTS, *_PROXY_SEED_COUNTS}, reverse=True)
_MAX_ROUND_COUNT = 5


class Race:
    """Selects a candidate by successive halving, and tests it against the control.

    Args:
        evaluator: Trains the runs.
        control: The user's policy in the task's own box.
        candidates: The others, in order of priority.
        fidelities: The user's own, and then any reduced one.
        rule: Decides what a proxy can justify.

    Attributes:
        fidelity: That of successive halving, once it has begun.
        finished_rung: The last of its stages that finished.
        best_candidate: The one with the highest mean return in `finished_rung`.
        test: The last analysis of held-out runs, if there was one.
        confirmation_seconds: A budget in which the test would have the user's own setup.
    """

    def __init__(
        self,
        evaluator: StageEvaluator,
        control: Candidate,
        candidates: Sequence[Candidate],
        fidelities: Sequence[Fidelity],
        rule: ExtrapolationRule,
    ) -> None:
        self.evaluator = evaluator
        self.control = control
        self.candidates = candidates
        self.fidelities = fidelities
        self.rule = rule
        self.fidelity: Fidelity | None = None
        self.finished_rung: Stage | None = None
        self.best_candidate: Candidate | None = None
        self.test: HeldOutTest | None = None
        self.confirmation_seconds = math.inf

    def run(self) -> None:
        """Train until there is an answer on the user's own setup, or the budget ends."""
        # If the deadline precedes any test, a second pass finds those that earlier calls stored.
        for _ in range(2):
            with contextlib.suppress(DeadlineError):
                self._run_halving()
                self._run_test()
                break
            if self.test:
                break
        self._restore_longer_test()

    def iterate_rungs(self) -> Iterator[Stage]:
        """Yield every stage whose runs successive halving may have trained, in any call."""
        if self.fidelity:
            seeds = range(_FIRST_SEED_COUNTS[-1] * _SEED_FACTORS[-1])
            for steps in self.fidelity.rungs:
                yield Stage((self.control, *self.candidates), seeds, self.fidelity, steps)

    def _restore_longer_test(self) -> None:
        """Use an earlier call's test if it is closer to the user's setup than this call's.

        A call can select another candidate, and then lack the time to train it as far.
        """

        def get_rank(stage: Stage) -> tuple[bool, int]:
            return stage.is_users_setup, stage.steps

        seeds = range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + _PROXY_SEED_COUNTS[0])
        stages = [
            Stage((self.control,), seeds, fidelity, steps)
            for fidelity in self.fidelities
            for steps in fidelity.lengths
        ]
        for stage in sorted(stages, key=get_rank, reverse=True):
            if self.test and get_rank(stage) <= get_rank(self.test.stage):
                return
            if not self.evaluator.get_scores(stage):
                continue
            for seed_count, candidate in itertools.product(_SEED_COUNTS, self.candidates):
                pair = dataclasses.replace(stage, candidates=(candidate, self.control))
                pair = pair.replace_seed_count(seed_count)
                if len(self._get_complete_scores(pair)) == len(pair.candidates):
                    self._analyze_stage(pair, (1,) * seed_count, round_count=1)
                    return

    @property
    def advises_change(self) -> bool:
        """Whether the test shows a gain that can be expected in the user's own training."""
        test = self.test
        if not (test and test.shows_gain):
            return False
        if test.stage.is_users_setup:
            return True
        is_large = test.effect.mean >= MIN_GAIN * test.gap
        return is_large and self.rule.allows(test.candidate, test.scores.bound_masses)

    @property
    def has_learned(self) -> bool:
        """Whether the held-out runs, or the last rung's together, beat a random policy."""
        if self.test and self.test.has_learned:
            return True
        if not self.finished_rung:
            return False
        scores = self.evaluator.get_scores(self.finished_rung).values()
        returns = np.concatenate([entry.returns for entry in scores])
        random_returns = np.concatenate([entry.random_returns for entry in scores])
        return has_learned(Sample.from_returns(returns), Sample.from_returns(random_returns))

    def _is_affordable(self, stage: Stage, fraction: float) -> bool:
        seconds = self.evaluator.estimate_seconds(stage)
        return seconds <= fraction * self.evaluator.remaining_seconds

    def _find_affordable(self, stages: Iterable[Stage], fraction: float) -> Stage | None:
        return next((stage for stage in stages if self._is_affordable(stage, fraction)), None)

    def _find_possible(self, stages: Iterable[Stage]) -> Stage | None:
        """Return the first that can be trained at all. Its checkpoints serve a later call."""
        estimate_seconds = self.evaluator.estimate_seconds
        return next((stage for stage in stages if estimate_seconds(stage) < math.inf), None)

    def _get_complete_scores(self, stage: Stage) -> dict[Candidate, Scores]:
        """Return the scores of the candidates that have not failed on any seed."""
        scores = self.evaluator.get_scores(stage)
        return {key: x for key, x in scores.items() if len(x.returns) == len(stage.seeds)}

    def _run_halving(self) -> None:
        reserved_seconds = (1 - _HALVING_FRACTION) * self.evaluator.remaining_seconds
        stage = self._choose_first_rung()
        if stage is None:
            return
        first_seed_count = len(stage.seeds)
        for rung_count in itertools.count(1):
            self.evaluator.train(stage)
            self.finished_rung = stage
            survivors = self._select_survivors(self._get_complete_scores(stage))
            self.best_candidate = survivors[0] if survivors else None
            if not survivors or (stage.is_full_length and rung_count >= len(_SEED_FACTORS)):
                return
            seed_factor = _SEED_FACTORS[min(rung_count, len(_SEED_FACTORS) - 1)]
            longer_rungs = (steps for steps in stage.fidelity.rungs if steps > stage.steps)
            stage = Stage(
                (self.control, *survivors),
                range(first_seed_count * seed_factor),
                stage.fidelity,
                min(longer_rungs, default=stage.steps),
            )
            seconds = self.evaluator.estimate_seconds(stage)
            if seconds > max(0, self.evaluator.remaining_seconds - reserved_seconds):
                return

    def _choose_first_rung(self) -> Stage | None:
        """Return the longest affordable rung of all candidates, or else the shortest of fewer."""
        entrants = (self.control, *self.candidates)
        fidelity = self._choose_fidelity(entrants)
        self.fidelity = fidelity
        rungs = [Stage(entrants, range(1), fidelity, steps) for steps in fidelity.rungs]
        larger_rungs = [rungs[-1].replace_seed_count(count) for count in _FIRST_SEED_COUNTS[1:]]
        if stage := self._find_affordable(reversed([*rungs, *larger_rungs]), _FIRST_RUNG_FRACTION):
            return stage
        entrant_counts = range(len(entrants), 1, -1)
        smaller_rungs = (
            dataclasses.replace(rungs[0], candidates=entrants[:count]) for count in entrant_counts
        )
        smallest_rungs = (dataclasses.replace(rung, candidates=entrants[:2]) for rung in rungs)
        stage = self._find_affordable(smaller_rungs, _HALVING_FRACTION / 2)
        return stage or self._find_possible(smallest_rungs)

    def _choose_fidelity(self, entrants: tuple[Candidate, ...]) -> Fidelity:
        """Return the one that an earlier call has begun, or the user's own if it is affordable."""
        if len(self.fidelities) == 1:
            return self.fidelities[0]
        for fidelity in self.fidelities:
            for steps in fidelity.rungs:
                if self.evaluator.get_scores(Stage(entrants, range(1), fidelity, steps)):
                    return fidelity
        own_fidelity, reduced_fidelity = self.fidelities
        stage = Stage(entrants, range(1), own_fidelity, own_fidelity.lengths[-1])
        return (
            own_fidelity if self._is_affordable(stage, _FIRST_RUNG_FRACTION) else reduced_fidelity
        )

    def _select_survivors(self, scores: dict[Candidate, Scores]) -> list[Candidate]:
        """Return the best third in order, and then the one that a proxy would advise."""
        others = [candidate for candidate in scores if candidate != self.control]
        ranking = sorted(others, key=lambda candidate: -scores[candidate].returns.mean())
        survivors = ranking[: max(_MIN_SURVIVOR_COUNT, math.ceil(len(ranking) / RUNG_RATIO))]
        correction = self._select_correction(scores)
        if correction and correction not in survivors:
            survivors.append(correction)
        return survivors

    def _select_correction(self, scores: dict[Candidate, Scores]) -> Candidate | None:
        """Return the best candidate that the rule allows, if any.

        For each change beyond the correction of scale, a candidate must lead by `MIN_GAIN`.
        """
        means = {candidate: float(entry.returns.mean()) for candidate, entry in scores.items()}
        baseline = max(entry.random_returns.mean() for entry in scores.values())
        penalty = MIN_GAIN * abs(max(means.values()) - baseline)
        corrections = [
            candidate
            for candidate, entry in scores.items()
            if self.rule.allows(candidate, entry.bound_masses)
        ]
        return max(
            corrections,
            key=lambda entry: means[entry] - penalty * self.rule.count_extra_changes(entry),
            default=None,
        )

    def _run_test(self) -> None:
        """Train the held-out runs for as long as the budget allows, and analyse them.

        They first pause early. That times them, and leaves an answer if the rest is cut off.
        """
        plan = self._plan_test()
        if plan is None:
            return
        stages = [dataclasses.replace(plan, steps=steps) for steps in plan.fidelity.lengths]
        stage = self._find_affordable(reversed(stages), _FIRST_TEST_FRACTION)
        stage = stage or self._find_possible(stages)
        while stage and not stage.is_full_length:
            if not self._analyze_stage(stage, (1,) * len(stage.seeds), round_count=1):
                return
            longer_stages = stages[stages.index(stage) + 1 :]
            stage = self._find_affordable(reversed(longer_stages), _LAST_TEST_FRACTION)
        if stage:
            self._run_rounds(stage)

    def _plan_test(self) -> Stage | None:
        """Return the candidates, the seeds and the fidelity of the test."""
        rung = self.finished_rung
        if not (rung and self.best_candidate):
            return None
        own_fidelity = self.fidelities[0]
        seeds = range(FIRST_HELD_OUT_SEED, FIRST_HELD_OUT_SEED + _CONFIRMATION_SEED_COUNTS[0])
        pair = (self.best_candidate, self.control)
        confirmation = Stage(pair, seeds, own_fidelity, own_fidelity.lengths[-1])
        available_fraction = (1 - _HALVING_FRACTION) * _CONFIRMATION_FRACTION
        seconds = self.evaluator.estimate_seconds(confirmation)
        self.confirmation_seconds = seconds / available_fraction
        confirmations = map(confirmation.replace_seed_count, _CONFIRMATION_SEED_COUNTS)
        if stage := self._find_affordable(confirmations, _CONFIRMATION_FRACTION):
            return stage
        scores = self._get_complete_scores(rung)
        candidate = self._select_correction(scores)
        if not candidate or scores[candidate].returns.mean() <= scores[self.control].returns.mean():
            candidate = self.best_candidate
        proxy = Stage((candidate, self.control), seeds, rung.fidelity, rung.steps)
        # Prefer fewer seeds to runs that are shorter than the last rung's.
        lengths = [steps for steps in rung.fidelity.lengths if steps >= rung.steps]
        proxies = [
            dataclasses.replace(proxy, steps=steps).replace_seed_count(seed_count)
            for seed_count in _PROXY_SEED_COUNTS
            for steps in lengths
        ]
        return self._find_affordable(proxies, _LAST_TEST_FRACTION) or proxies[-1]

    def _run_rounds(self, first_stage: Stage) -> None:
        """Double the seeds at full length, until the test decides or the planned rounds end."""
        first_count = len(first_stage.seeds)
        larger_stages = (
            first_stage.replace_seed_count(first_count * 2**index)
            for index in range(1, _MAX_ROUND_COUNT)
        )
        affordable_stages = itertools.takewhile(
            lambda stage: self._is_affordable(stage, _LAST_TEST_FRACTION), larger_stages
        )
        stages = [first_stage, *affordable_stages]
        rounds: tuple[int, ...] = ()
        for round_number, stage in enumerate(stages, 1):
            rounds += (round_number,) * (len(stage.seeds) - len(rounds))
            test = self._analyze_stage(stage, rounds, len(stages))
            if not test or test.shows_gain or test.excludes_gain:
                return

    def _analyze_stage(
        self, stage: Stage, rounds: tuple[int, ...], round_count: int
    ) -> HeldOutTest | None:
        """Train `stage`, and replace `test`. That is None if the candidate failed on any seed."""
        self.evaluator.train(stage)
        scores = self._get_complete_scores(stage)
        self.test = None
        if len(scores) == len(stage.candidates):
            self.test = HeldOutTest.from_scores(stage, scores, rounds, round_count)
        return self.test
