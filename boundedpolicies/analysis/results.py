"""`results.csv`: written so that it survives a spreadsheet, and read as spreadsheets save it."""

import csv
import functools
import io
import itertools
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError, format_unknown_name
from . import values
from .values import normalize_label

RESULTS_FILE_NAME = "results.csv"
#: The name in `distributions` of SB3's own policy. It has no spread.
STOCK = "stock"
#: The columns that verdicts can use, with their names in a report.
METRICS = {
    "return": "deterministic return",
    "mean_action_return": "mean-action return",
    "stochastic_return": "stochastic return",
    "area": "mean evaluation return over training",
}
#: The final returns, which differ only in the action that a policy executes during evaluation.
EVALUATION_RETURNS = ("return", "mean_action_return", "stochastic_return")
STATUSES = ("ok", "diverged", "failed", "pending")

#: The study's `margin`, for results that have none.
DEFAULT_MARGIN = 0.05

#: The columns that identify a run.
KEY_COLUMNS = ["env", "algorithm", "distribution", "spread", "learn_spread", "seed"]
REQUIRED_COLUMNS = [*KEY_COLUMNS, "status", "return", "realised_spread", "boundary_mass"]
COLUMNS = [
    *REQUIRED_COLUMNS,
    *("overshoot", "stochastic_return", "return_std", "random_return", "temperature"),
    *("steps", "seconds", "margin", "engine", "precision", "hyperparameters", "versions"),
    *("model", "error", "curve", "histogram", "family", "options", "clips", "reference"),
    *("metric", "area", "evaluations", "histograms", "round", "rounds"),
    "mean_action_return",
]
_LABEL_COLUMNS = ("env", "algorithm", "distribution")
TEXT_COLUMNS = (
    *_LABEL_COLUMNS,
    *("engine", "precision", "hyperparameters", "versions", "model", "error", "family", "options"),
    *("reference", "metric"),
)
LIST_COLUMNS = ("curve", "histogram", "evaluations", "histograms")
FRACTION_COLUMNS = ("realised_spread", "boundary_mass", "margin")
_ON_POLICY_ALGORITHMS = ("ppo", "a2c", "trpo", "recurrent-ppo")
_MAX_TITLE_LINE_COUNT = 20
#: The largest value that `csv.field_size_limit` accepts on every platform.
_MAX_CELL_LENGTH = 2**31 - 1

type _CellParser = Callable[[str], Any]


def write_results(table: pd.DataFrame, path: Path) -> Path | None:
    """Write the `COLUMNS` of `table` to `path`, with any columns that the user has added there.

    Returns:
        The path of a backup of the old file if some of the user's cells could not be kept in the
        new one, and otherwise None.
    """
    table = table.reindex(columns=COLUMNS)
    user_columns, needs_backup = _align_user_columns(table, path)
    for column in TEXT_COLUMNS:
        table[column] = table[column].map(values.escape_formula, na_action="ignore")
    encoder = json.JSONEncoder(separators=(",", ":"))
    for column in LIST_COLUMNS:
        table[column] = table[column].map(encoder.encode, na_action="ignore")
    partial_path = path.with_suffix(".partial")
    pd.concat([table, user_columns], axis=1).to_csv(partial_path, index=False, lineterminator="\n")
    backup_path = None
    if needs_backup:
        candidates = (path.with_stem(f"{path.stem}-before-{index}") for index in itertools.count(1))
        backup_path = next(candidate for candidate in candidates if not candidate.exists())
        path.rename(backup_path)
    partial_path.replace(path)
    return backup_path


def _align_user_columns(table: pd.DataFrame, path: Path) -> tuple[pd.DataFrame, bool]:
    """Return the file's extra columns by the rows of `table`, and whether that loses any cell."""
    try:
        old_table, user_columns = _read_tables(path)
    except InputError:
        return table[[]], path.exists()
    user_columns.index = _build_run_keys(old_table)
    keys = _build_run_keys(table)
    unmatched_rows = user_columns[~user_columns.index.isin(keys)]
    return user_columns.reindex(keys).set_axis(table.index), bool(unmatched_rows.any(axis=None))


def _build_run_keys(table: pd.DataFrame) -> pd.Index[str]:
    """Return a unique string for each row. Six digits of `spread` survive a spreadsheet."""
    table = table.assign(spread=table["spread"].astype(float).map("{:.6g}".format))
    keys = table[KEY_COLUMNS].astype(str).agg(" ".join, axis=1)
    return pd.Index(keys + " " + keys.groupby(keys).cumcount().astype(str))


def read_results(path: str | Path) -> pd.DataFrame:
    """Read a `results.csv`, as a study writes it or a spreadsheet saves it in UTF-8.

    Args:
        path: The file.

    Returns:
        A row for each run. Optional columns that the file lacks are empty.
    """
    return _read_tables(Path(path))[0]


def _read_tables(path: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the file's `COLUMNS`, and its other columns as text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    # A `histograms` cell has 40 numbers for each action dimension, and can exceed the default.
    previous_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
    try:
        return _parse_tables(text)
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    finally:
        csv.field_size_limit(previous_limit)


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the index of the header in `lines`, and its delimiter."""
    for index, line in enumerate(lines[:_MAX_TITLE_LINE_COUNT]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if len(set(map(_normalize_column_name, cells)) & set(REQUIRED_COLUMNS)) > 2:
                return index, delimiter
    raise InputError(f"no line names the columns {', '.join(REQUIRED_COLUMNS)}.")


def _parse_tables(text: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    lines = io.StringIO(text).readlines()
    header_index, delimiter = _find_header(lines)
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    raw_header = next(reader)
    header = [_normalize_column_name(name) for name in raw_header]
    for column in COLUMNS:
        if header.count(column) > 1 or (column in REQUIRED_COLUMNS and column not in header):
            raise InputError(f"it needs one column {column!r}, and has {header.count(column)}.")
    user_indices = [index for index, name in enumerate(header) if name not in COLUMNS]
    min_cell_count = 1 + max(header.index(name) for name in REQUIRED_COLUMNS)
    decimal_comma = delimiter == ";" and bool(re.search(r';[" ]*[-−]?\d+,\d', text))
    parsers = {name: _make_cell_parser(name, decimal_comma) for name in COLUMNS}
    for name in set(COLUMNS) - set(LIST_COLUMNS):  # Most columns repeat a few values.
        parsers[name] = functools.lru_cache(parsers[name])

    rows = []
    user_rows = []
    spellings: dict[tuple[str, ...], str] = {}
    line_numbers_by_key: dict[tuple[str, ...], int] = {}
    for raw_cells in reader:
        line_number = reader.line_num + header_index
        cells = [cell.strip() for cell in raw_cells]
        if not any(cells):
            continue
        if len(cells) < min_cell_count or any(cells[len(header) :]):
            raise InputError(
                f"line {line_number} has {len(cells)} cells, and the header {len(header)}."
            )
        row = _parse_row(dict(zip(header, cells, strict=False)), parsers, line_number)
        # Labels that differ only by case get their first spelling, unless their policies differ.
        for name in _LABEL_COLUMNS:
            policy = (
                (normalize_label(row["family"]), row["options"]) if name == "distribution" else ()
            )
            row[name] = spellings.setdefault((name, normalize_label(row[name]), *policy), row[name])
        key = tuple(str(row[name]) for name in KEY_COLUMNS)
        if key in line_numbers_by_key:
            raise InputError(
                f"line {line_number} repeats the run on line {line_numbers_by_key[key]}."
            )
        line_numbers_by_key[key] = line_number
        rows.append(row)
        user_rows.append([cells[index] if index < len(cells) else "" for index in user_indices])
    if not rows:
        raise InputError("it has no rows.")
    user_header = [raw_header[index] for index in user_indices]
    return pd.DataFrame(rows, columns=COLUMNS), pd.DataFrame(user_rows, columns=user_header)


def _parse_row(
    cells: dict[str, str], parsers: dict[str, _CellParser], line_number: int
) -> dict[str, Any]:
    row = {}
    for name, parse_cell in parsers.items():
        try:
            row[name] = parse_cell(cells.get(name, ""))
        except ValueError as error:
            raise InputError(f"line {line_number}, column {name}: {error}") from None
    is_stock = normalize_label(row["distribution"]) == STOCK
    if not row["family"]:  # The column is optional, so infer it from the label.
        row["family"] = infer_family(row["distribution"], row["algorithm"])
    if row["clips"] is None:
        row["clips"] = is_clipping_family(row["family"])
    if math.isnan(row["spread"]) and not is_stock and '"spread"' not in row["options"]:
        raise InputError(f"line {line_number} has no spread.")
    for name in _LABEL_COLUMNS:
        if not row[name]:
            raise InputError(f"line {line_number} has no {name}.")
    row["metric"] = _normalize_column_name(row["metric"] or "return")
    if row["metric"] not in METRICS:
        raise InputError(
            f"line {line_number}: {format_unknown_name('metric', row['metric'], METRICS)}"
        )
    for name in ("return", row["metric"]):
        if row["status"] == "ok" and math.isnan(row[name]):
            raise InputError(f"line {line_number} has the status ok, but no {name}.")
    return row


def is_clipping_family(family: str) -> bool:
    return "clipped" in normalize_label(family)


def infer_family(label: str, algorithm: str) -> str:
    """Return `label` or, for the stock SB3 policy of `algorithm`, its equivalent family."""
    if normalize_label(label) != STOCK:
        return label
    return "clipped-naive" if normalize_label(algorithm) in _ON_POLICY_ALGORITHMS else "tanh"


def _parse_status(cell: str) -> str:
    if cell.lower() not in STATUSES:
        raise ValueError(format_unknown_name("status", cell, STATUSES))
    return cell.lower()


def _make_cell_parser(column: str, decimal_comma: bool) -> _CellParser:
    def parse_number(cell: str) -> float:
        value = values.parse_number(cell, decimal_comma)
        if column in FRACTION_COLUMNS and (value < 0 or value > 1):
            raise ValueError(f"{cell!r} is out of range: expected 0 <= {column} <= 1.")
        if column == "spread" and value <= 0:
            raise ValueError(f"{cell!r} is out of range: expected spread > 0.")
        return value

    def parse_round(cell: str) -> int:
        value = values.parse_integer(cell or "1", decimal_comma)
        if value < 1:
            raise ValueError(f"{cell!r} is out of range: expected {column} >= 1.")
        return value

    if column in TEXT_COLUMNS:
        return values.unescape_formula
    if column in LIST_COLUMNS:
        return values.parse_number_list
    special_parsers: dict[str, _CellParser] = {
        "status": _parse_status,
        "learn_spread": values.parse_boolean,
        "clips": lambda cell: values.parse_boolean(cell) if cell else None,
        "seed": lambda cell: values.parse_integer(cell, decimal_comma),
        "round": parse_round,
        "rounds": parse_round,
    }
    return special_parsers.get(column, parse_number)
