"""The comparison of one candidate with the user's setup on held-out seeds."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ..analysis import compare
from ..analysis.differences import Sample, has_learned
from ..analysis.results import DEFAULT_MARGIN
from ..analysis.statistics import Interval
from ..analysis.verdicts import MIN_SEED_COUNT
from .candidate import Candidate
from .stage import Scores, Stage


@dataclass(frozen=True)
class HeldOutTest:
    """What a report of the held-out runs finds.

    Attributes:
        stage: Its candidates are the tested one and the control.
        scores: Those of the tested candidate.
        rounds: For each seed, the round of the sequential test that added it, from 1.
        round_count: The number of rounds that were planned.
        effect: The candidate's return less the control's, with its repeated confidence interval.
        margin: The equivalence margin, with its confidence interval.
    """

    stage: Stage
    scores: Scores
    control_scores: Scores
    rounds: tuple[int, ...]
    round_count: int
    effect: Interval
    margin: Interval

    @classmethod
    def from_scores(
        cls,
        stage: Stage,
        scores_by_candidate: dict[Candidate, Scores],
        rounds: tuple[int, ...],
        round_count: int,
    ) -> Self:
        scores, control_scores = (scores_by_candidate[candidate] for candidate in stage.candidates)
        columns = {
            "env": "task",
            "distribution": np.repeat(["candidate", "control"], len(stage.seeds)),
            "reference": "control",
            "seed": list(stage.seeds) * 2,
            "round": rounds * 2,
            "rounds": round_count,
            "return": np.concatenate([scores.returns, control_scores.returns]),
            "random_return": np.concatenate([scores.random_returns, control_scores.random_returns]),
        }
        row = compare(pd.DataFrame(columns)).set_index("distribution").to_dict("index")["candidate"]
        effect, margin = (
            Interval(row[name], row[f"{name}_low"], row[f"{name}_high"])
            for name in ("difference", "margin")
        )
        return cls(stage, scores, control_scores, rounds, round_count, effect, margin)

    @property
    def candidate(self) -> Candidate:
        return self.stage.candidates[0]

    @property
    def gap(self) -> float:
        """The distance from the random policy's return to the better mean return."""
        return self.margin.mean / DEFAULT_MARGIN

    @property
    def has_learned(self) -> bool:
        """Whether either setup beats the random policy in the user's box."""
        baseline = Sample.from_returns(self.control_scores.random_returns)
        return any(
            has_learned(Sample.from_returns(scores.returns), baseline, self.margin.mean)
            for scores in (self.scores, self.control_scores)
        )

    @property
    def shows_gain(self) -> bool:
        """Whether there is a gain, and it may exceed the margin."""
        return self.has_learned and self.effect.low > 0 and self.effect.high > self.margin.low

    @property
    def excludes_gain(self) -> bool:
        """Whether any gain is within the margin. Too few seeds can miss a rare, large one."""
        has_enough_seeds = len(self.rounds) >= MIN_SEED_COUNT
        return has_enough_seeds and self.has_learned and self.effect.high <= self.margin.low
