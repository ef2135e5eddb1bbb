"""`VectorFactory`: calls the user's factory with the arguments that its signature declares."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import InputError
from .adapters import EnvPoolAdapter, adapt_vector_env
from .simulator import Simulator

#: The values for a factory's required parameters before a run supplies its own.
_PLACEHOLDER_ARGUMENTS = {"num_envs": 1, "seed": 0}
#: The limit on all sub-environments of one run, where it needs several copies of its simulator.
MAX_SUB_ENV_COUNT = 4096


def get_placeholder_arguments(
    function: Callable[..., Any], kwargs: Mapping[str, Any]
) -> dict[str, int]:
    """Return a value for `num_envs` and `seed`, if `function` requires it and `kwargs` lacks it."""
    parameters = _get_keyword_parameters(function)
    return {
        name: value
        for name, value in _PLACEHOLDER_ARGUMENTS.items()
        if name in parameters
        and name not in kwargs
        and parameters[name].default is inspect.Parameter.empty
    }


@dataclass(frozen=True)
class VectorFactory:
    """Creates the simulators of a vectorised task.

    Attributes:
        name: The task's name.
        function: Returns a `VectorEnv` or a `VecEnv`.
        kwargs: Its keyword arguments.
        wrappers: Pairs of a `VectorWrapper` class and its keyword arguments, innermost first.
    """

    name: str
    function: Callable[..., Any]
    kwargs: Mapping[str, Any]
    wrappers: Sequence[tuple[Any, Mapping[str, Any]]]

    @functools.cached_property
    def accepts_num_envs(self) -> bool:
        """Whether `function` has a parameter `num_envs`."""
        return "num_envs" in _get_keyword_parameters(self.function)

    @functools.cached_property
    def accepts_seed(self) -> bool:
        """Whether `function` has a parameter `seed` that `kwargs` does not set."""
        return "seed" in _get_keyword_parameters(self.function) and "seed" not in self.kwargs

    def create_simulator(self, num_envs: int, seed: int) -> Simulator:
        """Return a new simulator. The caller resets it with a seed, and closes it.

        Args:
            num_envs: The number of sub-environments. A factory that fixes it decides instead.
            seed: The `seed` argument of a factory that has one.
        """
        arguments = dict(self.kwargs)
        if self.accepts_num_envs:
            arguments["num_envs"] = num_envs
        if self.accepts_seed:
            arguments["seed"] = seed
        env = self.function(**arguments)
        try:
            if self.accepts_num_envs and env.num_envs != num_envs:
                raise InputError(
                    f"{self.name} was called with {num_envs=}, but returned an environment with "
                    f"num_envs={env.num_envs}."
                )
            env = adapt_vector_env(env)
            if isinstance(env, EnvPoolAdapter):
                env.set_num_envs(num_envs)
            for wrapper_class, kwargs in self.wrappers:
                env = wrapper_class(env, **kwargs)
            return Simulator(env, self.name)
        except BaseException:
            env.close()
            raise


def _get_keyword_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A compiled class may have no signature.
        return {}
    return {
        name: parameter
        for name, parameter in parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
