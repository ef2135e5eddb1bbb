"""Prevents SB3 from truncating observations to the dtype that their space declares."""

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from ..errors import InputError
from .task import Env, Task


class FloatObservations(gym.ObservationWrapper[Any, Any, Any]):
    """Casts integer, boolean and float16 Box observations, alone or in a Dict, to floats.

    SB3's buffers have the observation space's dtype, so they truncate normalised values of an
    integer Box. Apply this wrapper inside `VecNormalize`. Images are unchanged. 32-bit and 64-bit
    integers become float64, and the other dtypes float32.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        subspaces = _split_by_key(env.observation_space)
        self._dtypes = {}
        for key, subspace in subspaces.items():
            if _is_low_precision_box(subspace) and not is_image_space(subspace):
                dtype = np.promote_types(subspace.dtype, np.float32)
                low = subspace.low.astype(dtype)
                high = subspace.high.astype(dtype)
                subspaces[key] = spaces.Box(low, high, dtype=dtype.type)
                self._dtypes[key] = dtype
        if None in subspaces:
            self.observation_space = subspaces[None]
        else:  # A list of pairs keeps the order of the keys.
            self.observation_space = spaces.Dict(list(subspaces.items()))

    def observation(self, observation: Any) -> Any:
        values = _split_by_key(observation)
        for key, dtype in self._dtypes.items():
            values[key] = np.asarray(values[key], dtype)
        return values.get(None, values)


def needs_float_observations(task: Task) -> bool:
    """Return whether SB3 would truncate the task's observations without `FloatObservations`.

    It would if a Box of integers, booleans or float16 is normalised: by `VecNormalize`, or by a
    wrapper that returns floats and leaves the observation space as it was.

    Raises:
        InputError: If the task declares a uint8 image and returns fractional values.
    """
    subspaces = _split_by_key(task.spaces[0])
    boxes = {key: space for key, space in subspaces.items() if _is_low_precision_box(space)}
    if not boxes:
        return False
    with contextlib.closing(task.make()) as env:
        observation, _ = env.reset(seed=0)
    values = _split_by_key(observation)

    is_needed = False
    for key, box in boxes.items():
        value = np.asarray(values[key])
        is_undeclared_float = value.dtype.kind == "f" and value.dtype != box.dtype
        if not is_image_space(box):
            is_needed |= task.normalize_observations or is_undeclared_float
        elif is_undeclared_float and np.any(value % 1):
            raise InputError(
                f"{task.name} declares the image space {box}, but returns fractional {value.dtype} "
                "values, which SB3 would truncate. Remove the wrapper that scales them: policies "
                "divide images by 255 themselves."
            )
    return is_needed


def _is_low_precision_box(space: gym.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and space.dtype not in (np.float32, np.float64)


def _split_by_key(value: Any) -> dict[Any, Any]:
    """Return a Dict space's or observation's entries, or any other value under the key None."""
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {None: value}
