"""The results as sorted NumPy columns, so that the cost of a task or an arm is that of a slice."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .results import EVALUATION_RETURNS, METRICS

_FLOAT_COLUMNS = (
    *METRICS,
    *("spread", "random_return", "realised_spread", "boundary_mass", "overshoot", "steps"),
    *("margin", "rounds"),
)


@dataclass(frozen=True)
class RunTable:
    """Adjacent rows of the results, which are sorted by task, arm and seed.

    Indexing by a column's name gives an array. Besides the columns of the results, there are
    `task_index`, `arm_index`, `is_ok`, `is_pending` and `is_scored` (ok or diverged).
    """

    _results: pd.DataFrame
    _order: NDArray[np.intp]
    _arrays: dict[str, NDArray[Any]]
    _start: int
    _stop: int

    @classmethod
    def from_results(cls, results: pd.DataFrame) -> Self:
        """Sort `results`, and give each diverged run its `random_return` in every final return."""
        statuses = results["status"].to_numpy()
        is_diverged = statuses == "diverged"
        arrays = {
            "round": np.nan_to_num(results["round"].to_numpy(float), nan=1).astype(int),
            "is_ok": statuses == "ok",
            "is_pending": statuses == "pending",
            "is_scored": is_diverged | (statuses == "ok"),
        }
        if is_diverged.any():
            # Without a `random_return` column, a diverged run's `return` holds that value.
            random_returns = results["random_return"].fillna(results["return"]).to_numpy(float)
            for name in EVALUATION_RETURNS:
                arrays[name] = np.where(is_diverged, random_returns, results[name].to_numpy(float))

        # Stock SB3 always learns its spread, and is the control in either kind of study.
        setups = _rank_rows(results["env"], results["algorithm"])
        spreads = results["spread"].to_numpy(float)
        is_learned = results["learn_spread"].to_numpy(bool)
        has_fixed_spread = np.bincount(setups, ~is_learned)[setups] > 0
        tasks = _rank_rows(setups, is_learned & ~(np.isnan(spreads) & has_fixed_spread))
        arms = _rank_rows(tasks, results["distribution"], np.nan_to_num(spreads, nan=np.inf))
        arrays |= {"task_index": tasks, "arm_index": arms}
        order = np.lexsort((results["seed"].to_numpy(), arms))
        sorted_arrays = {name: array[order] for name, array in arrays.items()}
        return cls(results, order, sorted_arrays, 0, len(results))

    def __getitem__(self, column: str) -> NDArray[Any]:
        if column not in self._arrays:
            dtype = float if column in _FLOAT_COLUMNS else None
            self._arrays[column] = self._results[column].to_numpy(dtype)[self._order]
        return self._arrays[column][self._start : self._stop]

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """The rows as they are in the results."""
        return self._results.iloc[self._order[self._start : self._stop]]

    def split(self, column: str) -> list[RunTable]:
        """Return a table for each value of `task_index` or `arm_index`."""
        starts = self._start + np.flatnonzero(np.diff(self[column], prepend=-1))
        return [
            RunTable(self._results, self._order, self._arrays, start, stop)
            for start, stop in itertools.pairwise([*starts.tolist(), self._stop])
        ]


def _rank_rows(*columns: pd.Series[Any] | NDArray[Any]) -> NDArray[np.intp]:
    """Return each row's index among the sorted distinct rows of `columns`."""
    ranks = np.zeros(len(columns[0]), np.intp)
    for column in columns:
        codes, values = pd.factorize(column, sort=True)
        ranks = np.unique(ranks * len(values) + codes, return_inverse=True)[1]
    return ranks
