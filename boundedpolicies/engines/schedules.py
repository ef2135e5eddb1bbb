"""Schedules in RL Zoo's notation: "lin_3e-4" falls linearly from 3e-4 to 0 over a run's steps."""

import math
from typing import Any

from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from ..errors import InputError

#: The hyperparameters that SB3 accepts as functions of the remaining progress.
SCHEDULE_NAMES = ("learning_rate", "clip_range", "clip_range_vf")

_LINEAR_PREFIX = "lin_"


def normalize_schedule_text(name: str, text: str) -> str | float:
    """Return a number as a float, and a schedule in the one spelling that keys store.

    Raises:
        InputError: If `text`, the value of the hyperparameter `name`, is neither.
    """
    stripped_text = text.strip().lower()
    try:
        value = float(stripped_text.removeprefix(_LINEAR_PREFIX))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(
            f"{name} must be a finite number above 0, or a linear schedule from one, such as "
            f'"lin_3e-4", but is {text!r}.'
        )
    return f"{_LINEAR_PREFIX}{value!r}" if stripped_text.startswith(_LINEAR_PREFIX) else value


def create_schedule(text: str) -> LinearSchedule:
    """Return SB3's schedule for a string that `normalize_schedule_text` returned."""
    return LinearSchedule(float(text.removeprefix(_LINEAR_PREFIX)), end=0.0, end_fraction=1.0)


def is_schedule(value: Any) -> bool:
    """Return whether a validated value of one of `SCHEDULE_NAMES` can vary during training."""
    if isinstance(value, FloatSchedule):
        value = value.value_schedule
    return isinstance(value, str) or (callable(value) and not isinstance(value, ConstantSchedule))
