"""Inspects Gymnasium wrappers: their state, and what they do to observations.

A custom wrapper is tested as a copy, around recorded observations. Its environment is not stepped.
"""

import collections
import contextlib
import copy
import numbers
import pickle
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

type AnyWrapper = gym.Wrapper[Any, Any, Any, Any]

if TYPE_CHECKING:
    from gymnasium.wrappers import TimeLimit as TimeLimit
else:
    #: Gymnasium's own class. Importing rl_zoo3 replaces it there with a subclass.
    TimeLimit = next(
        cls for cls in wrappers.TimeLimit.__mro__ if cls.__module__.startswith("gymnasium.")
    )

#: Apart from `NormalizeObservation`, no wrapper in these packages learns an observation transform.
_KNOWN_PACKAGES = ("gymnasium", "stable_baselines3", "boundedpolicies")
#: These leave observations unchanged. A copy of one could write files or open a window.
_RECORDING_MODULES = ("gymnasium.wrappers.rendering", "stable_baselines3.common.monitor")
_REPLAY_LENGTH = 4


def iterate_wrappers(env: Any) -> Iterator[Any]:
    """Yield the wrappers of `env`, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def get_numeric_state(wrapper: AnyWrapper) -> dict[str, Any]:
    """Return the wrapper's attributes that hold only numbers, without copying them."""
    return {name: value for name, value in vars(wrapper).items() if _is_numeric(value)}


def holds_running_statistics(wrapper: Any) -> bool:
    """Return whether an attribute, or an item of one, has a non-scalar `mean` and a `var`."""
    for value in vars(wrapper).values():
        for item in value.values() if isinstance(value, dict) else [value]:
            fields = getattr(item, "__dict__", {})
            if "var" in fields and np.ndim(fields.get("mean", 0)) > 0:
                return True
    return False


def has_learned_state(wrapper: AnyWrapper) -> bool:
    """Return whether the wrapper transforms observations by state from earlier episodes."""
    if isinstance(wrapper, wrappers.NormalizeObservation):
        return True
    if type(wrapper).__module__.partition(".")[0] in _KNOWN_PACKAGES:
        return False
    if holds_running_statistics(wrapper):
        return True
    if not get_numeric_state(wrapper):
        return False
    try:
        space = copy.deepcopy(wrapper.env.observation_space)
        space.seed(0)
        replica = _copy_wrapper(wrapper, [space.sample() for _ in range(_REPLAY_LENGTH)])
        first_outputs = pickle.dumps(_replay_episode(replica))
        first_state = pickle.dumps(get_numeric_state(replica))
        second_outputs = pickle.dumps(_replay_episode(replica))
    except Exception:  # It needs its real environment, so it is no pure observation transform.
        return False
    state_changed = pickle.dumps(get_numeric_state(replica)) != first_state
    return state_changed and second_outputs != first_outputs


@contextlib.contextmanager
def freeze_wrappers(env: gym.Env[Any, Any]) -> Iterator[None]:
    """Stop updates of running statistics, and restore the wrappers' learned state on exit."""
    with contextlib.ExitStack() as stack:
        for wrapper in iterate_wrappers(env):
            can_freeze = hasattr(type(wrapper), "update_running_mean")
            if can_freeze or has_learned_state(wrapper):
                state = get_numeric_state(wrapper)
                stack.callback(vars(wrapper).update, state)
                vars(wrapper).update(copy.deepcopy(state))
            if can_freeze:
                wrapper.update_running_mean = False
        yield


def get_clip_range(wrapper: AnyWrapper) -> tuple[float, float] | None:
    """Return the range that a wrapper clips Box observations to, or None if it does anything else.

    The range is (−inf, inf) if the wrapper leaves observations unchanged.
    """
    if type(wrapper).__module__ in _RECORDING_MODULES:
        return -np.inf, np.inf
    shape = wrapper.env.observation_space.shape
    if shape is None:
        return None
    magnitudes = np.logspace(-2, 6, 9)
    rng = np.random.default_rng(0)
    samples = [scale * rng.uniform(1, 2, shape) for scale in (*magnitudes, *-magnitudes)]
    inputs = np.array(samples, dtype=np.float32)
    try:
        outputs = np.array(_replay_episode(_copy_wrapper(wrapper, list(inputs))), dtype=np.float32)
    except Exception:  # It needs its real environment, or its observations are not arrays.
        return None
    low = -np.inf if outputs.min() == inputs.min() else float(outputs.min())
    high = np.inf if outputs.max() == inputs.max() else float(outputs.max())
    return (low, high) if np.array_equal(outputs, inputs.clip(low, high)) else None


class _ReplayEnv(gym.Env[Any, Any]):
    """Gives the same observations in every episode, with the spaces of `env`."""

    def __init__(self, env: gym.Env[Any, Any], observations: Sequence[Any]) -> None:
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)
        self.observations = observations

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._remaining = iter(copy.deepcopy(self.observations))
        return next(self._remaining), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return next(self._remaining), 0.0, False, False, {}


def _copy_wrapper(wrapper: AnyWrapper, observations: Sequence[Any]) -> Any:
    replay_env = _ReplayEnv(wrapper.env, observations)
    inner_layers = [*iterate_wrappers(wrapper.env), wrapper.unwrapped]
    replica: Any = copy.deepcopy(wrapper, {id(layer): replay_env for layer in inner_layers})
    if hasattr(type(replica), "update_running_mean"):
        replica.update_running_mean = True
    return replica


def _replay_episode(replica: Any) -> list[Any]:
    replica.action_space.seed(0)
    outputs = [copy.deepcopy(replica.reset(seed=0)[0])]
    for _ in replica.env.observations[1:]:
        outputs.append(copy.deepcopy(replica.step(replica.action_space.sample())[0]))
    return outputs


def _is_numeric(value: Any, max_depth: int = 4) -> bool:
    """Return whether `value` holds only numbers, perhaps in containers or a plain object."""
    if isinstance(value, numbers.Number | np.generic | np.ndarray):
        return True
    if max_depth == 0 or callable(value) or isinstance(value, gym.Env | gym.Space):
        return False
    if isinstance(value, list | tuple | collections.deque):
        return all(_is_numeric(item, max_depth - 1) for item in value)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", None) or None
    return fields is not None and all(_is_numeric(item, max_depth - 1) for item in fields.values())
