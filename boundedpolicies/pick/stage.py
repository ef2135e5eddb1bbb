"""The unit of work of a race, and the interface through which it is trained."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from .candidate import Candidate
from .proxy import Fidelity


@dataclass(frozen=True)
class Stage:
    """Each of `candidates` on each of `seeds`, trained until `steps`."""

    candidates: tuple[Candidate, ...]
    seeds: range
    fidelity: Fidelity
    steps: int

    @property
    def is_full_length(self) -> bool:
        return self.steps == self.fidelity.lengths[-1]

    @property
    def is_users_setup(self) -> bool:
        return self.is_full_length and not self.fidelity.is_reduced

    def replace_seed_count(self, seed_count: int) -> Self:
        first_seed = self.seeds.start
        return dataclasses.replace(self, seeds=range(first_seed, first_seed + seed_count))


class Scores(NamedTuple):
    """One candidate's finished runs in a stage.

    Attributes:
        returns: Those of the deterministic action, with shape (n_runs,).
        random_returns: Those of a random policy in the candidate's range, likewise.
        bound_masses: The mean fraction of actions in the lowest and the highest bin of the
            range's histogram, with shape (2, n_dimensions).
    """

    returns: NDArray[np.float64]
    random_returns: NDArray[np.float64]
    bound_masses: NDArray[np.float64]


class StageEvaluator(Protocol):
    """Trains stages within a deadline, and remembers every result and checkpoint."""

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline, which is at least 0."""

    def estimate_seconds(self, stage: Stage) -> float:
        """Return the time that `train` would take, which is 0 if every result is stored.

        It is infinite if the deadline has passed, or if a run without a result has already
        trained beyond `stage.steps`.
        """

    def train(self, stage: Stage) -> None:
        """Complete the runs of `stage`, each from its checkpoint, or raise `DeadlineError`."""

    def get_scores(self, stage: Stage) -> dict[Candidate, Scores]:
        """Return the stored results of each candidate that has any."""
