"""The finished and planned runs of an unfinished study, on disk for a partial report.

The journal has one JSON object per line, each a row of `results.csv`. A round starts by replacing
the file atomically, and each result then appends a line that supersedes its run's pending row. So
a result costs constant time, and a killed process leaves at most an incomplete last line.

The journal is derived from the ledger, and is not a stored format. Importing this module does not
import torch.
"""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from ..analysis import report
from ..analysis.results import COLUMNS, KEY_COLUMNS, RESULTS_FILE_NAME
from ..errors import InputError

JOURNAL_FILE_NAME = "progress.jsonl"

_REPORT_LOCK_FILE_NAME = ".report.lock"

type Row = dict[str, Any]


class Journal:
    """Collects a study's rows, and keeps them in `output_directory` while any is pending."""

    def __init__(self, output_directory: Path) -> None:
        self._path = output_directory / JOURNAL_FILE_NAME
        self._rows: dict[tuple[Any, ...], Row] = {}
        self._pending_count = 0
        (output_directory / _REPORT_LOCK_FILE_NAME).touch()
        if not (output_directory / RESULTS_FILE_NAME).exists():
            self._path.touch()  # An empty journal means that no run has finished yet.

    def add_round(self, rows: list[Row]) -> None:
        """Add the rows of a round that is about to be trained."""
        self._rows |= {_get_run_key(row): row for row in rows}
        self._pending_count = sum(row["status"] == "pending" for row in rows)
        if self._pending_count:
            temporary_path = self._path.with_suffix(".partial")
            with temporary_path.open("w", encoding="utf-8") as file:
                file.writelines(map(_format_line, self._rows.values()))
            temporary_path.replace(self._path)

    def update_row(self, row: Row) -> None:
        """Replace the pending row of a run that has ended."""
        self._rows[_get_run_key(row)] = row
        self._pending_count -= 1
        # A round's last row is written with the next round or in results.csv. Until then, a
        # journal with no pending row would give a report that is not marked as partial.
        if self._pending_count:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(_format_line(row))

    def get_current_rows(self, rows: Iterable[Row]) -> list[Row]:
        """Return the latest version of each of `rows`."""
        return [self._rows[_get_run_key(row)] for row in rows]

    def delete_file(self) -> None:
        """Delete the journal. Call this once `results.csv` has been written."""
        self._path.unlink(missing_ok=True)


def _get_run_key(row: Row) -> tuple[Any, ...]:
    return tuple(row[name] for name in KEY_COLUMNS)


def _format_line(row: Row) -> str:
    return json.dumps({name: row[name] for name in COLUMNS if name in row}) + "\n"


def read_journal(directory: Path) -> pd.DataFrame | None:
    """Return the latest row of each run, or None if `directory` has no journal.

    Raises:
        InputError: If no run has finished, or the file is damaged.
    """
    path = directory / JOURNAL_FILE_NAME
    try:
        *lines, _incomplete_line = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return None
    rows = {}
    for line_number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            rows[_get_run_key(row)] = row
        except ValueError, KeyError, TypeError:
            raise InputError(
                f"{path}, line {line_number}, is not a run's row. Resume the study with "
                "`boundedpolicies run`, which writes this file again."
            ) from None
    table = pd.DataFrame(list(rows.values()), columns=COLUMNS)
    if table["status"].eq("pending").all():
        planned_runs = f"None of the {len(table):,} planned runs" if rows else "No compared run"
        message = f"{planned_runs} of the study in {directory} has finished, so there is no report."
        results_path = directory / RESULTS_FILE_NAME
        if results_path.exists():
            message += f" For its earlier results, give {results_path}."
        raise InputError(message)
    return table


def write_report(
    folder: str | Path, quiet: bool = False, results: pd.DataFrame | None = None
) -> Path:
    """Write a study's report, summaries and figures. It needs neither torch nor the study file.

    The report of a study that is still running or was interrupted covers the runs that have
    finished, and is marked as partial. `results.csv` is never changed.

    Args:
        folder: The study's output directory, or any directory with a `results.csv`. The path of
            that file selects it even while the study is being extended.
        quiet: Do not print the answers and tables.
        results: A table like `results.csv`, to use instead of the directory's.

    Returns:
        The path of `report.html`.

    Raises:
        InputError: If there are no results yet, or they cannot be read.
    """
    path = Path(folder)
    names_file = path.name == RESULTS_FILE_NAME
    directory = path.parent if names_file else path
    lock_path = directory / _REPORT_LOCK_FILE_NAME  # Only a study's own directory has it.
    # Without the lock, a partial report could replace the final one, or delete its figures.
    with filelock.FileLock(lock_path) if lock_path.exists() else contextlib.nullcontext():
        if results is None and not names_file and directory.is_dir():
            results = read_journal(directory)
        return report.write_report(path, quiet, results)
