"""A wrapper that narrows an action box."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError


class ActionRange(gym.ActionWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Restricts the action space to the interval from `low` to `high`, and clips actions to it.

    Args:
        env: An environment with a Box action space.
        low: The lower bound in the environment's units: one number, or one for each dimension.
        high: The upper bound, likewise. A dimension whose bounds are equal is constant.

    Example:
        >>> env = ActionRange(env, low=[-1, 0, -2], high=[1, 1, 2])
    """

    action_space: Any

    def __init__(self, env: gym.Env[Any, Any], low: ArrayLike, high: ArrayLike) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, low=low, high=high)
        super().__init__(env)
        box: Any = env.action_space
        if not isinstance(box, gym.spaces.Box):
            raise InputError(f"ActionRange needs a Box action space, but this one is {box}.")
        low = _broadcast_bound("low", low, box)
        high = _broadcast_bound("high", high, box)
        is_valid = (box.low <= low) & (low <= high) & (high <= box.high)
        if not is_valid.all():
            index = np.flatnonzero(~is_valid)[0]
            raise InputError(
                f"ActionRange needs low ≤ high within the task's bounds, but dimension {index} has "
                f"[{low.flat[index]:g}, {high.flat[index]:g}] in "
                f"[{box.low.flat[index]:g}, {box.high.flat[index]:g}]."
            )
        self.action_space = gym.spaces.Box(low, high, dtype=low.dtype.type)

    def action(self, action: Any) -> Any:
        return np.clip(action, self.action_space.low, self.action_space.high)


def _broadcast_bound(name: str, bound: ArrayLike, box: gym.spaces.Box) -> np.ndarray:
    try:
        values = np.array(bound, dtype=box.dtype)
        return np.full(box.shape, values) if values.ndim == 0 else values.reshape(box.shape)
    except TypeError, ValueError:
        raise InputError(
            f"ActionRange's {name} needs one number, or one for each of the {box.low.size} "
            f"action dimensions, but is {bound!r}."
        ) from None
