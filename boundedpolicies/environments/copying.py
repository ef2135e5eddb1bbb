"""Checks that the copies of an environment instance are the environment that the user gave.

`EzPickle`, which Gymnasium's MuJoCo and Box2D tasks use, copies an environment by calling its
constructor again. The copy lacks every later edit, and a short rollout need not show that.
"""

import collections
import contextlib
import copy
import functools
import io
import numbers
import pickle
import time
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
import mujoco
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence

from ..errors import DeadlineError, InputError
from ..evaluation import collect_episodes, create_random_policy

_ROLLOUT_SEED = 1
_ROLLOUT_STEPS = 12
#: `gymnasium.make` sets `spec` after the constructor has run. None of these affects the dynamics.
_IGNORED_ATTRIBUTES = frozenset(
    {"spec", "_cached_spec", "_np_random", "_np_random_seed", "mujoco_renderer"}
)
_MISSING = object()
_ERROR_PREFIX = "Training needs copies of env, but"
_ERROR_HINT = "Pass a function that creates the environment and makes your edits."


def require_faithful_copy(env: gym.Env[Any, Any], deadline: float) -> None:
    """Raise an `InputError` unless a copy of `env`, as a worker process makes it, equals `env`.

    `env` is reset and stepped only if comparing the attributes cannot decide.

    Args:
        env: The user's instance.
        deadline: The `time.monotonic` value after which to raise `DeadlineError`.
    """
    with contextlib.closing(_copy_env(env)) as env_copy:
        initial_comparison = _AttributeComparison(env, env_copy)
        if not initial_comparison.different_paths and not initial_comparison.has_opaque_values:
            return
        copy_rollout = _record_rollout(env_copy, deadline)
        rollout = _record_rollout(env, deadline)
        # The same seeded rollout removes differences that were only an earlier episode's state.
        remaining_paths = set(_AttributeComparison(env, env_copy).different_paths)
        different_paths = [
            path for path in initial_comparison.different_paths if path in remaining_paths
        ]
        with contextlib.closing(_copy_env(env_copy)) as second_copy:
            episode_paths = set(_AttributeComparison(env_copy, second_copy).different_paths)
    for path in different_paths:
        if path not in episode_paths:
            raise InputError(f"{_ERROR_PREFIX} a copy differs in {path}. {_ERROR_HINT}")
    if not different_paths and data_equivalence(rollout, copy_rollout):
        return
    # If `env` does not repeat its own rollout, its episodes say nothing about the copy.
    if all(data_equivalence(rollout, _record_rollout(env, deadline)) for _ in range(2)):
        difference = different_paths[0] if different_paths else "its observations or rewards"
        raise InputError(f"{_ERROR_PREFIX} a copy differs in {difference}. {_ERROR_HINT}")


def _copy_env(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    try:
        cloudpickle.dumps(env)
        env_copy: gym.Env[Any, Any] = copy.deepcopy(_round_trip_state(env))
    except Exception as error:
        raise InputError(
            f"{_ERROR_PREFIX} copying it fails with {error!r}. {_ERROR_HINT}"
        ) from error
    return env_copy


def _round_trip_state(value: Any) -> Any:
    """Pickle and unpickle `value`, with its classes and functions passed by reference.

    Loading cloudpickle's own output would replace the methods of a class from the user's script.
    """
    definitions: list[Any] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, obj: Any) -> int | None:
            if not isinstance(obj, type | types.FunctionType):
                return None
            definitions.append(obj)
            return len(definitions) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return definitions[index]

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    buffer.seek(0)
    return Unpickler(buffer).load()


def _record_rollout(env: gym.Env[Any, Any], deadline: float) -> tuple[Any, ...]:
    def check_deadline() -> None:
        if time.monotonic() > deadline:
            raise DeadlineError

    check_deadline()
    (episode,) = collect_episodes(
        create_random_policy(env.action_space, _ROLLOUT_SEED),
        [env],
        [_ROLLOUT_SEED],
        max_steps=_ROLLOUT_STEPS,
        keep_observations=True,
        on_step=check_deadline,
    )
    return tuple(episode.observations), np.array(episode.rewards)


class _AttributeComparison:
    """Compares two environments' attributes recursively.

    Attributes:
        different_paths: The expressions, such as "env.unwrapped.model", whose values differ.
        has_opaque_values: Whether any value could not be compared.
    """

    def __init__(self, env: gym.Env[Any, Any], env_copy: gym.Env[Any, Any]) -> None:
        self.has_opaque_values = False
        # Holding each object keeps its id from being reused.
        self._visited: dict[tuple[int, int], tuple[Any, Any]] = {}
        self.different_paths = [
            *self._find_differences(env.unwrapped, env_copy.unwrapped, "env.unwrapped"),
            *self._find_differences(env, env_copy, "env"),
        ]

    def _find_differences(self, original: Any, copied: Any, path: str) -> Iterator[str]:
        if isinstance(original, types.FunctionType):
            # deepcopy shares a function, which may still refer to the original's state.
            self.has_opaque_values = True
        if original is copied or (id(original), id(copied)) in self._visited:
            return
        self._visited[id(original), id(copied)] = (original, copied)
        # By name, since dm_control creates some classes anew for each instance.
        if repr(type(original)) != repr(type(copied)):
            yield path
            return
        is_equal = _compare_data(original, copied)
        if is_equal is not None:
            if not is_equal:
                yield path
        else:
            original_parts = self._get_parts(original)
            copied_parts = self._get_parts(copied)
            for name in original_parts | copied_parts:
                # An instance that lacks an attribute falls back on its class's.
                default = getattr(type(original), name.removeprefix("."), _MISSING)
                yield from self._find_differences(
                    original_parts.get(name, default), copied_parts.get(name, default), path + name
                )

    def _get_parts(self, value: Any) -> dict[str, Any]:
        """Return the values inside `value`, each by the suffix that selects it."""
        match value:
            case Mapping():
                return {
                    f"[{key!r}]" if isinstance(key, str) else f"[{index}]": item
                    for index, (key, item) in enumerate(value.items())
                }
            case list() | tuple() | collections.deque():
                return {f"[{index}]": item for index, item in enumerate(value)}
            case functools.partial():
                return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
            case types.MethodType():
                return {".__func__": value.__func__, ".__self__": value.__self__}
            case types.FunctionType():
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                return {
                    ".__code__": value.__code__,
                    ".__defaults__": value.__defaults__,
                    ".__closure__": cells,
                }
        attributes = getattr(value, "__dict__", None)
        if not attributes or isinstance(value, type):
            self.has_opaque_values = True
            return {}
        return {
            f".{name}": item for name, item in attributes.items() if name not in _IGNORED_ATTRIBUTES
        }


def _compare_data(original: Any, copied: Any) -> bool | None:
    """Return whether two values of one type are equal, or None if they are not plain data."""
    match original:
        case numbers.Number():
            return bool(original == copied or (original != original and copied != copied))  # NaN
        case str() | bytes() | range() | Path() | np.dtype() | types.CodeType():
            return bool(original == copied)
        case set() | frozenset() if all(isinstance(item, str | int) for item in original):
            return bool(original == copied)
        case np.ndarray() | np.generic() if original.dtype != object:
            return bool(original.shape == copied.shape and original.tobytes() == copied.tobytes())
        case torch.Tensor():
            return torch.equal(original.nan_to_num(), copied.nan_to_num())
        case mujoco.MjModel():
            return pickle.dumps(original) == pickle.dumps(copied)
    return None
