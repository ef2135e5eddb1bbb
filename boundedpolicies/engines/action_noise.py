"""The `action_noise` hyperparameter: an SB3 `ActionNoise` object, which is stateful."""

import copy
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from stable_baselines3.common.noise import (
    ActionNoise,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    VectorizedActionNoise,
)

from ..errors import InputError

_NOISE_CLASSES: dict[str, Callable[..., ActionNoise]] = {
    "normal": NormalActionNoise,
    "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise,
}
_Std = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False, strict=True)]


class _NoiseTable(pydantic.BaseModel, extra="forbid"):
    type: Literal["normal", "ornstein-uhlenbeck"]
    std: _Std | list[_Std]


def create_action_noise(table: dict[str, Any], action_shape: tuple[int, ...]) -> ActionNoise:
    """Return the noise with mean 0 that `table` describes.

    Args:
        table: Its `type`, and its `std` on [−1, 1]: one number, or one for each action dimension.
        action_shape: The shape of the task's actions.

    Raises:
        InputError: If `table` is invalid.
    """
    try:
        settings = _NoiseTable.model_validate(table)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        raise InputError(
            f"action_noise = {table!r}: {detail['loc'][0]}: {detail['msg']}."
        ) from None
    mean = np.zeros(action_shape)
    if isinstance(settings.std, list):
        if len(settings.std) != mean.size:
            raise InputError(
                f"action_noise has std = {settings.std}, but actions have shape {action_shape}."
            )
        std = np.reshape(settings.std, action_shape)
    else:
        std = np.full(action_shape, settings.std)
    return _NOISE_CLASSES[settings.type](mean, std)


def copy_action_noise(noise: object) -> ActionNoise:
    """Return a copy of one environment's noise process, reset to its initial state.

    A `VectorizedActionNoise`, as a trained model has, gives its base noise. SB3 vectorises that
    again for the run's own `n_envs`.

    Raises:
        InputError: If `noise` is not an `ActionNoise`.
    """
    if isinstance(noise, VectorizedActionNoise):
        noise = noise.base_noise
    if not isinstance(noise, ActionNoise):
        raise InputError(
            'action_noise must be a table such as { type = "normal", std = 0.1 }, or an object '
            f"from stable_baselines3.common.noise, but got {noise!r}."
        )
    noise_copy = copy.deepcopy(noise)
    noise_copy.reset()
    return noise_copy


def describe_action_noise(noise: ActionNoise) -> dict[str, Any]:
    """Return the noise's class name and attributes, with arrays as lists, for a run's key.

    SB3's `repr` would not do: it rounds, and omits an Ornstein-Uhlenbeck process's `theta` and
    `dt`. The description does not depend on how far the process has been sampled.
    """
    noise = copy_action_noise(noise)
    description: dict[str, Any] = {"class": type(noise).__qualname__}
    for name, value in vars(noise).items():
        is_array = isinstance(value, np.ndarray | np.generic)
        description[name.lstrip("_")] = value.tolist() if is_array else value
    return description


def check_action_noise_shape(noise: ActionNoise, action_shape: tuple[int, ...]) -> None:
    """Raise an `InputError` unless a sample broadcasts to one action. It draws from NumPy."""
    sample = copy_action_noise(noise)()
    try:
        np.broadcast_to(sample, action_shape)
    except ValueError:
        raise InputError(
            f"action_noise has shape {np.shape(sample)}, but actions have shape {action_shape}."
        ) from None
