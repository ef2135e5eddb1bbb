"""The state of wrappers after training, such as the running means of `NormalizeObservation`."""

import copy
import pickle
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from ..evaluation.wrappers import get_numeric_state, iterate_wrappers
from .vector.adapters import iterate_vector_wrappers

#: Values by their wrapper's depth, from the outside, and their attribute's name. Vector wrappers
#: have the depths −1, −2 and so on, with or without single-environment wrappers around them.
WrapperState = dict[tuple[int, str], Any]


class WrapperStateTracker:
    """Finds the wrappers' attributes that have changed since it was created.

    Constant attributes, such as a port number, may be specific to one instance, and are omitted.
    """

    def __init__(self, env: gym.Env[Any, Any] | VectorEnv) -> None:
        self._env = env
        self._initial = {key: pickle.dumps(value) for key, value in _get_state(env).items()}

    def get_changed_state(self) -> WrapperState:
        return {
            key: value
            for key, value in _get_state(self._env).items()
            if pickle.dumps(value) != self._initial.get(key)
        }


def set_wrapper_state(env: gym.Env[Any, Any] | VectorEnv, state: WrapperState) -> None:
    """Copy `state` into the wrappers of `env`."""
    wrappers = dict(_enumerate_wrappers(env))
    for (depth, name), value in state.items():
        attributes = vars(wrappers[depth])
        current_value = attributes.get(name)
        # A vector wrapper's array of another shape is episode state for another `num_envs`.
        is_batched = depth < 0 and isinstance(current_value, np.ndarray)
        if not is_batched or np.shape(current_value) == np.shape(value):
            attributes[name] = copy.deepcopy(value)


def prepare_for_evaluation(env: gym.Env[Any, Any] | VectorEnv, state: WrapperState) -> None:
    """Set and freeze `state`. Rewards are not normalised, so that returns are comparable."""
    set_wrapper_state(env, state)
    for _, wrapper in _enumerate_wrappers(env):
        if hasattr(type(wrapper), "update_running_mean"):
            wrapper.update_running_mean = False
        if isinstance(wrapper, gym.wrappers.NormalizeReward | gym.wrappers.vector.NormalizeReward):
            wrapper.return_rms.var = np.asarray(1 - wrapper.epsilon)


def _enumerate_wrappers(env: gym.Env[Any, Any] | VectorEnv) -> Iterator[tuple[int, Any]]:
    """Yield each wrapper with its depth, including the vector wrappers behind a `SubEnvView`."""
    yield from enumerate(iterate_wrappers(env))
    vector_env = getattr(env.unwrapped, "viewed_vector_env", env)
    for index, wrapper in enumerate(iterate_vector_wrappers(vector_env)):
        yield -1 - index, wrapper


def _get_state(env: gym.Env[Any, Any] | VectorEnv) -> WrapperState:
    return {
        (depth, name): value
        for depth, wrapper in _enumerate_wrappers(env)
        for name, value in get_numeric_state(wrapper).items()
    }
