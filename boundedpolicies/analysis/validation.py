"""Checks a DataFrame of results, and fills in the columns that it may omit."""

import math
from typing import Any

import pandas as pd

from ..errors import InputError, format_unknown_name
from .results import (
    COLUMNS,
    FRACTION_COLUMNS,
    KEY_COLUMNS,
    LIST_COLUMNS,
    METRICS,
    STATUSES,
    TEXT_COLUMNS,
    infer_family,
    is_clipping_family,
)
from .values import parse_number_list

_REQUIRED_COLUMNS = ("env", "distribution", "seed")
_BOOLEAN_COLUMNS = ("learn_spread", "clips")
_INTEGER_COLUMNS = ("seed", "round", "rounds")
_DEFAULTS = {"status": "ok", "metric": "return", "learn_spread": False, "round": 1}
_MAX_INTEGER = 2**53


def validate_results(results: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `results` with the columns and types that `read_results` gives.

    Raises:
        InputError: It names the first invalid cell by its index label, column and value.
    """
    _check_columns(results)
    table = results[[name for name in COLUMNS if name in results]].reindex(columns=COLUMNS)
    for name in _REQUIRED_COLUMNS:
        _check_cells(table[name], table[name].notna() & table[name].ne(""), "a value")
    for name, default in _DEFAULTS.items():
        column = table[name].astype(object)
        table[name] = column.where(column.notna() & column.ne(""), default)
    for name in COLUMNS:
        table[name] = _convert_column(table[name])

    policies = zip(table["family"], table["distribution"], table["algorithm"], strict=True)
    table["family"] = [family or infer_family(*policy) for family, *policy in policies]
    is_clipping = table["family"].map(is_clipping_family)
    table["clips"] = table["clips"].where(table["clips"].notna(), is_clipping).astype(bool)
    table["rounds"] = table["rounds"].fillna(table["round"].max())
    table = table.astype({"learn_spread": bool} | dict.fromkeys(_INTEGER_COLUMNS, int))
    _check_runs(table)
    return table.reset_index(drop=True)


def _check_columns(results: object) -> None:
    if not isinstance(results, pd.DataFrame):
        raise InputError(
            f"Expected results to be a pandas DataFrame, but got {type(results).__name__}. "
            "read_results loads a results.csv."
        )
    names = list(results.columns)
    for name in COLUMNS:
        count = names.count(name)
        if count > 1 or (name in _REQUIRED_COLUMNS and not count):
            raise InputError(f"results needs one column {name!r}, and has {count}.")
    if results.empty:
        raise InputError("results has no rows.")


def _check_cells(column: pd.Series[Any], is_valid: pd.Series[bool], expected: str) -> None:
    if not is_valid.all():
        label, value = next(iter(column[~is_valid.to_numpy()].items()))
        raise InputError(
            f"results, row {label!r}, column {column.name}: expected {expected}, but got {value!r}."
        )


def _convert_column(column: pd.Series[Any]) -> pd.Series[Any]:
    name = column.name
    if name in TEXT_COLUMNS or name == "status":
        return column.astype(object).where(column.notna(), "").astype(str)
    if name in LIST_COLUMNS:
        try:
            return column.astype(object).map(_convert_list)
        except ValueError as error:
            raise InputError(f"results, column {name}: {error}") from None
    if name in _BOOLEAN_COLUMNS:
        column = column.astype(object)
        _check_cells(column, column.isna() | column.isin([True, False]), "True or False")
        return column

    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    if column.isna().to_numpy().all():  # Most optional columns are absent, and checks are slow.
        return numbers
    checks = {"a finite number": numbers.abs() < math.inf}
    if name in FRACTION_COLUMNS:
        checks[f"0 <= {name} <= 1"] = numbers.between(0, 1)
    if name in _INTEGER_COLUMNS:
        checks["an integer"] = (numbers % 1 == 0) & (numbers.abs() < _MAX_INTEGER)
    if name in ("spread", "round", "rounds"):
        checks[f"{name} > 0"] = numbers > 0
    for expected, is_valid in checks.items():
        _check_cells(column, column.isna() | is_valid, expected)
    return numbers


def _convert_list(cell: Any) -> list[float]:
    if isinstance(cell, str):
        return parse_number_list(cell)
    return list(cell) if pd.api.types.is_list_like(cell) else []


def _check_runs(table: pd.DataFrame) -> None:
    for name, valid_names in (("status", STATUSES), ("metric", METRICS)):
        for label, value in table[name].drop_duplicates().items():
            if value not in valid_names:
                message = format_unknown_name(name, value, valid_names)
                raise InputError(f"results, row {label!r}: {message}")
    for metric in table["metric"].unique():
        is_required = (table["status"] == "ok") & (table["metric"] == metric)
        is_valid = ~is_required | table[metric].notna()
        _check_cells(table[metric], is_valid, 'a number, since the status is "ok"')
    repeated_runs = table.loc[table.duplicated(KEY_COLUMNS).to_numpy(), KEY_COLUMNS]
    if len(repeated_runs):
        key = repeated_runs.head(1).to_dict("records")[0]
        raise InputError(f"results, row {repeated_runs.index.tolist()[0]!r} repeats the run {key}.")
