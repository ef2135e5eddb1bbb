"""Parses and formats a time budget."""

import math
import re

from ..errors import InputError

_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}
_DURATION_PATTERN = (
    r"(\d+(?:\.\d+)?) *(?:(h)(?:ours?|rs?)?|(m)(?:in(?:ute)?s?)?|(s)(?:ec(?:ond)?s?)?) *"
)


def parse_budget(budget: str | float) -> float:
    """Return the seconds in "90s", "10m", "1h30m", "10 min" or a plain number of seconds."""
    text = str(budget).strip().lower()
    if re.fullmatch(r"[\d.]+", text):
        text += "s"
    seconds = 0.0
    if re.fullmatch(f"(?:{_DURATION_PATTERN})+", text):
        for number, *unit in re.findall(_DURATION_PATTERN, text):
            seconds += float(number) * _SECONDS_PER_UNIT["".join(unit)]
    if seconds == 0:
        raise InputError(f"budget={budget!r} is not a time, such as 90s, 10m or 1h.")
    return seconds


def format_budget(seconds: float) -> str:
    """Return `seconds` rounded up to minutes, or from two hours on to hours."""
    unit = "m" if seconds < 2 * _SECONDS_PER_UNIT["h"] else "h"
    return f"{math.ceil(seconds / _SECONDS_PER_UNIT[unit])}{unit}"
