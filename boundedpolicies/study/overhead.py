"""Measures what the coordinator spends on the ledger and the report, on synthetic results."""

import contextlib
import dataclasses
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..analysis.report import write_report
from ..analysis.results import COLUMNS, METRICS, RESULTS_FILE_NAME, write_results
from ..engines import Outcome, Run
from ..execution.ledger import Ledger
from ..execution.rows import build_result_row
from ..execution.timing import count_directory_bytes
from ..execution.workspace import get_storage
from .config import Study

_MAX_CELL_COUNT = 24
_MAX_SEED_COUNT = 20
_RECORD_COUNT = 10


@dataclass(frozen=True)
class Overhead:
    """The coordinator's costs.

    Attributes:
        ledger_seconds, ledger_bytes: Creating an empty ledger.
        run_seconds, run_bytes: Storing one run's result, in the ledger and in `results.csv`.
        report_seconds, report_bytes: The report of the whole study.
    """

    ledger_seconds: float
    ledger_bytes: int
    run_seconds: float
    run_bytes: int
    report_seconds: float
    report_bytes: int


def measure_overhead(study: Study, cells: list[Run], sample_outcome: Outcome) -> Overhead:
    """Store and report results like `sample_outcome` for one task, and scale that to all tasks."""
    task_names = [run.setup.task.name for run in cells]
    sample_cells = [run for run in cells if run.setup.task.name == task_names[0]]
    rng = np.random.default_rng(0)
    results = [
        (dataclasses.replace(run, seed=seed), _randomize_outcome(sample_outcome, run, rng))
        for run in sample_cells[:_MAX_CELL_COUNT]
        for seed in study.rounds[0][:_MAX_SEED_COUNT]
    ]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        start_time = time.perf_counter()
        with contextlib.closing(Ledger(*get_storage(directory, None))) as ledger:
            ledger.check_settings({task_names[0]: {}}, [run.label for run in sample_cells])
            ledger.record(*results[0])  # The first record also compiles the SQL statements.
            ledger_seconds = time.perf_counter() - start_time
            ledger_bytes = count_directory_bytes(directory)
            start_time = time.perf_counter()
            for _ in range(_RECORD_COUNT):
                ledger.record(*results[0])
            run_seconds = (time.perf_counter() - start_time) / _RECORD_COUNT
        record_bytes = (count_directory_bytes(directory) - ledger_bytes) // _RECORD_COUNT

        report_directory = directory / "report"
        report_directory.mkdir()
        start_time = time.perf_counter()
        rows = [build_result_row(run, outcome, directory) for run, outcome in results]
        table = pd.DataFrame(rows, columns=COLUMNS).assign(margin=study.margin, metric=study.metric)
        write_results(table, report_directory / RESULTS_FILE_NAME)
        table_bytes = count_directory_bytes(report_directory)
        write_report(report_directory, quiet=True)
        report_seconds = time.perf_counter() - start_time
        report_bytes = count_directory_bytes(report_directory) - table_bytes
    task_count = len(set(task_names))
    return Overhead(
        ledger_seconds=ledger_seconds,
        ledger_bytes=ledger_bytes,
        run_seconds=run_seconds,
        run_bytes=record_bytes + table_bytes // len(rows),
        report_seconds=task_count * report_seconds,
        report_bytes=task_count * report_bytes,
    )


def _randomize_outcome(outcome: Outcome, run: Run, rng: np.random.Generator) -> Outcome:
    """Give `outcome` returns that vary and full curves, so that every figure is drawn."""
    returns = dict.fromkeys(METRICS, rng.normal(10)) | {"random_return": 0.0}
    evaluation_count = run.setup.evaluations if run.setup.evaluations > 1 else 0
    return dataclasses.replace(
        outcome,
        measures=outcome.measures | returns,
        curve=rng.normal(size=len(outcome.curve)).tolist(),
        evaluations=rng.normal(size=evaluation_count).tolist(),
    )
