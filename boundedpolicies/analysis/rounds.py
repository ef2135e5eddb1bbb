"""Sequential sampling: each round adds seeds to the comparisons that are still undecided."""

from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from .findings import compute_verdicts

#: Takes (cell index, seed) pairs, and returns one row of results for each, in that order.
TrainFunction = Callable[[list[tuple[int, int]]], pd.DataFrame]


def train_in_rounds(
    cell_count: int,
    rounds: Sequence[Sequence[int]],
    train: TrainFunction,
    has_result: Callable[[int, int], bool] | None = None,
) -> pd.DataFrame:
    """Train every cell's first round, and as many more as its comparison needs.

    Each decision is a function of the earlier results, so a resumed study repeats it.

    Args:
        cell_count: The number of combinations of task, distribution and spread.
        rounds: The seeds that each round adds.
        train: Called once for each batch of runs. If a row has the status "pending", no further
            batch is started.
        has_result: Whether the run of a cell index and a seed is stored. A round that is stored
            whole is always included, also if a version with other rules asked for it.

    Returns:
        The rows from `train`, sorted by cell, with the columns `cell`, `round` and `rounds`.
    """
    completed_rounds = [0] * cell_count
    required_rounds = [1] * cell_count
    tables = []
    while True:
        pending_runs = [
            (cell, round_index, seed)
            for cell in range(cell_count)
            for round_index in range(completed_rounds[cell], required_rounds[cell])
            for seed in rounds[round_index]
        ]
        table = train([(cell, seed) for cell, _, seed in pending_runs]).assign(
            cell=[cell for cell, _, _ in pending_runs],
            round=[round_index + 1 for _, round_index, _ in pending_runs],
            rounds=len(rounds),
        )
        tables.append(table)
        results = pd.concat(tables, ignore_index=True)
        completed_rounds = required_rounds.copy()
        if min(completed_rounds) < len(rounds) and not table["status"].eq("pending").any():
            for cells in _find_undecided_cells(results):
                next_round = min(*(completed_rounds[cell] + 1 for cell in cells), len(rounds))
                for cell in cells:
                    required_rounds[cell] = max(required_rounds[cell], next_round)
            for cell, count in enumerate(completed_rounds):
                if (
                    has_result
                    and count < len(rounds)
                    and all(has_result(cell, seed) for seed in rounds[count])
                ):
                    required_rounds[cell] = count + 1
        if required_rounds == completed_rounds:
            return results.sort_values("cell", kind="stable").reset_index(drop=True)


def _find_undecided_cells(results: pd.DataFrame) -> Iterator[tuple[int, int]]:
    """Yield each undecided cell with its reference's, unless every seed failed in one of them."""
    for task in compute_verdicts(results):
        for arm in task.arms:
            pairs = [(arm.reference, arm.comparison), (arm.range_reference, arm.range_comparison)]
            for reference, comparison in pairs:
                is_open = comparison and comparison.verdict == "undecided" and comparison.seed_count
                if reference and is_open:
                    yield int(arm.table["cell"][0]), int(reference.table["cell"][0])
