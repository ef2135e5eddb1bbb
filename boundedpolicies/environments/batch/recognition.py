"""Decides whether an environment is exactly one of those whose dynamics are vectorised here."""

import functools
import hashlib
import inspect
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from ...evaluation.wrappers import TimeLimit, iterate_wrappers
from ..action_range import ActionRange
from ..guard import CheckFiniteWrapper
from ..task import Env
from . import mujoco_tasks, numpy_tasks
from .vectorized import Dynamics, WrapperSettings

_MUJOCO = "gymnasium.envs.mujoco"
#: By the environment class's module and name. Importing all of those modules would slow startup.
_DYNAMICS_CLASSES: dict[tuple[str, str], type[Dynamics]] = {
    ("boundedpolicies.tasks", "Drift"): numpy_tasks.DriftDynamics,
    ("gymnasium.envs.classic_control.pendulum", "PendulumEnv"): numpy_tasks.PendulumDynamics,
    (f"{_MUJOCO}.ant_v5", "AntEnv"): mujoco_tasks.AntDynamics,
    (f"{_MUJOCO}.half_cheetah_v5", "HalfCheetahEnv"): mujoco_tasks.HalfCheetahDynamics,
    (f"{_MUJOCO}.hopper_v5", "HopperEnv"): mujoco_tasks.HopperDynamics,
    (f"{_MUJOCO}.humanoid_v5", "HumanoidEnv"): mujoco_tasks.HumanoidDynamics,
    (f"{_MUJOCO}.humanoidstandup_v5", "HumanoidStandupEnv"): mujoco_tasks.HumanoidStandupDynamics,
    (f"{_MUJOCO}.inverted_double_pendulum_v5", "InvertedDoublePendulumEnv"): (
        mujoco_tasks.InvertedDoublePendulumDynamics
    ),
    (f"{_MUJOCO}.inverted_pendulum_v5", "InvertedPendulumEnv"): (
        mujoco_tasks.InvertedPendulumDynamics
    ),
    (f"{_MUJOCO}.pusher_v5", "PusherEnv"): mujoco_tasks.PusherDynamics,
    (f"{_MUJOCO}.reacher_v5", "ReacherEnv"): mujoco_tasks.ReacherDynamics,
    (f"{_MUJOCO}.swimmer_v5", "SwimmerEnv"): mujoco_tasks.SwimmerDynamics,
    (f"{_MUJOCO}.walker2d_v5", "Walker2dEnv"): mujoco_tasks.Walker2dDynamics,
}
_WRAPPER_CLASSES = (CheckFiniteWrapper, ActionRange, TimeLimit, OrderEnforcing, PassiveEnvChecker)

#: Results of `compute_gymnasium_digest`. Add a release's once the dynamics pass their tests on it.
KNOWN_GYMNASIUM_DIGESTS = {"1.4.0": "1e1e3e434743b0d5"}
_BASE_MODULES = ("gymnasium.core", "gymnasium.wrappers.common", f"{_MUJOCO}.mujoco_env")

#: What a step calls outside its class.
_MODULE_FUNCTION_NAMES = ("angle_normalize", "mass_center")
_MUJOCO_FUNCTION_NAMES = ("mj_step", "mj_rnePostConstraint", "mj_forward", "mj_resetData")
#: The class attributes that are not functions, and the instance attributes that no step reads.
_CLASS_DATA_NAMES = frozenset({"metadata", "render_mode", "spec", "_np_random", "_np_random_seed"})
_IGNORED_NAMES = frozenset({
    "action_space", "observation_space", "_action_space", "_observation_space", "spec",
    "_cached_spec", "metadata", "_np_random", "_np_random_seed", "mujoco_renderer", "_saved_kwargs",
    "env", "model", "data",
})  # fmt: skip


def find_dynamics_class(env: Env) -> type[Dynamics] | None:
    """Return the class that reproduces `env`, or None unless all of its code is known.

    `env` may have any constants and any model, since the dynamics read those from it.
    """
    instance = env.unwrapped
    dynamics_class = _DYNAMICS_CLASSES.get((type(instance).__module__, type(instance).__qualname__))
    wrappers = list(iterate_wrappers(env))
    if dynamics_class is None or not all(type(layer) in _WRAPPER_CLASSES for layer in wrappers):
        return None
    layers = [*wrappers, instance]
    is_known = (
        wrappers[-1].env is instance  # A class can override `unwrapped`.
        and any(type(layer) is TimeLimit for layer in wrappers)
        and instance.render_mode != "human"
        and _has_flat_float32_actions(env)
        and KNOWN_GYMNASIUM_DIGESTS.get(gym.__version__) == compute_gymnasium_digest()
        and all(map(_has_original_methods, {base for x in layers for base in type(x).__mro__}))
        and _has_original_functions(sys.modules[type(instance).__module__])
        and all(_is_plain_data(_get_attributes(layer)) for layer in layers)
        and (not hasattr(instance, "model") or _has_plain_physics(instance.model))
    )
    return dynamics_class if is_known else None


def serialize_constants(env: Env) -> bytes:
    """Return bytes that two recognised environments share only if their dynamics are equal."""
    instance = env.unwrapped
    model = getattr(instance, "model", None)
    return pickle.dumps((type(instance), _get_attributes(instance), model))


def get_wrapper_settings(env: Env) -> WrapperSettings:
    """Return the combined effect of a recognised environment's wrappers."""
    step_limits = []
    high = np.full(env.action_space.shape or (), np.inf, np.float32)
    low = -high
    for wrapper in iterate_wrappers(env):
        if isinstance(wrapper, TimeLimit):
            step_limits.append(wrapper._max_episode_steps)
        elif isinstance(wrapper, ActionRange):
            low = wrapper.action(low)
            high = wrapper.action(high)
    return WrapperSettings(min(step_limits), low, high)


@functools.cache
def compute_gymnasium_digest() -> str:
    """Return a digest of the Gymnasium source files that the dynamics reproduce."""
    digest = hashlib.sha256()
    for module_name in (*_BASE_MODULES, *(module_name for module_name, _ in _DYNAMICS_CLASSES)):
        package, *parts = module_name.split(".")
        path = Path(gym.__file__).parent.joinpath(*parts).with_suffix(".py")
        if package == "gymnasium" and path.exists():
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _has_flat_float32_actions(env: Env) -> bool:
    spaces = [layer.action_space for layer in (*iterate_wrappers(env), env.unwrapped)]
    return all(space.dtype == np.float32 and len(space.shape or ()) == 1 for space in spaces)


def _has_original_methods(cls: type) -> bool:
    """Return whether each attribute of `cls` is the one that its module's source defines."""
    if cls.__module__ in ("builtins", "typing"):
        return True
    for name, value in vars(cls).items():
        if isinstance(value, property):
            value = value.fget
        elif isinstance(value, classmethod):
            value = value.__func__
        is_special = name.startswith("__") and (name.startswith("__annotat") or not callable(value))
        if is_special or name in _CLASS_DATA_NAMES:
            continue
        if not _is_defined_as(value, sys.modules[cls.__module__], f"{cls.__qualname__}.{name}"):
            return False
    return True


def _has_original_functions(module: types.ModuleType) -> bool:
    names = [name for name in _MODULE_FUNCTION_NAMES if hasattr(module, name)]
    return all(_is_defined_as(getattr(module, name), module, name) for name in names)


def _is_defined_as(function: Any, module: types.ModuleType, qualified_name: str) -> bool:
    """Inspect the code and its globals, which `functools.wraps` does not copy."""
    return (
        isinstance(function, types.FunctionType)
        and function.__globals__ is vars(module)
        and function.__code__.co_qualname == qualified_name
    )


def _get_attributes(layer: Env) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if name not in _IGNORED_NAMES}


def _is_plain_data(value: Any) -> bool:
    """Return whether `value` has no code of its own, unlike a method or a schedule object."""
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    if type(value) is dict:
        return all(map(_is_plain_data, value.values()))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return bool(value.dtype != object)
    return type(value) in (types.NoneType, bool, int, float, str)


def _has_plain_physics(model: Any) -> bool:
    """Return whether a step depends only on the model and on a simulation's integration state."""
    callback_getters = [value for name, value in vars(mujoco).items() if "get_mjcb_" in name]
    return (
        isinstance(model, mujoco.MjModel)
        and model.nplugin == 0
        and model.opt.enableflags == 0  # Sleeping, for one, has state of its own.
        and not any(get_callback() for get_callback in callback_getters)
        and all(inspect.isbuiltin(getattr(mujoco, name)) for name in _MUJOCO_FUNCTION_NAMES)
    )
