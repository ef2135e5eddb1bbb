"""Parsing and escaping of single CSV cells, as spreadsheets write and read them."""

import functools
import json
import math
import re
import unicodedata

# Spreadsheets run text that starts like this as a formula. A leading apostrophe keeps it text.
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")
_THOUSANDS_SEPARATOR = re.compile(r"\d[,\s']\d{3}")
_SEPARATOR_ADVICE = "Save numbers with no thousands separators."
_MISSING_VALUES = ("", "nan", "na", "n/a", "#n/a", "null", "none")
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


@functools.lru_cache(maxsize=1024)
def normalize_label(name: str) -> str:
    """Normalise what a spreadsheet's autocorrection may change in `name`, such as its case."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell) else cell


def parse_number(cell: str, decimal_comma: bool) -> float:
    """Parse a finite number or percentage. A missing value is NaN."""
    text = cell.replace("−", "-").lstrip("'")
    if text.lower() in _MISSING_VALUES:
        return math.nan
    if decimal_comma:
        if "." in text:
            raise ValueError(
                f"{cell!r} has a point, in a file with decimal commas. {_SEPARATOR_ADVICE}"
            )
        text = text.replace(",", ".")
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        advice = f" {_SEPARATOR_ADVICE}" if _THOUSANDS_SEPARATOR.search(cell) else ""
        raise ValueError(f"{cell!r} is not a plain, finite number.{advice}")
    return value


def parse_integer(cell: str, decimal_comma: bool) -> int:
    value = parse_number(cell, decimal_comma)
    if not value.is_integer():
        raise ValueError(f"{cell!r} is not an integer.")
    return int(value)


def parse_boolean(cell: str) -> bool:
    if cell.lower() not in _BOOLEANS:
        raise ValueError(f"{cell!r} is neither true nor false.")
    return _BOOLEANS[cell.lower()]


def parse_number_list(cell: str) -> list[float]:
    """Parse a JSON list of numbers, in which null is NaN. An empty cell is an empty list."""
    try:
        return [math.nan if item is None else float(item) for item in json.loads(cell or "[]")]
    except ValueError, TypeError:
        raise ValueError(
            f"{cell[:20]!r}… ({len(cell):,} characters) is not a JSON list of numbers."
        ) from None
