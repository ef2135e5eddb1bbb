"""`Task`: a picklable description of how to create an environment."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Self

import gymnasium as gym
import mujoco
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from .. import tasks  # noqa: F401  (registers this project's own environment)
from ..errors import InputError, format_unknown_name
from ..heads import ActionBox
from .action_range import ActionRange
from .copying import require_faithful_copy
from .guard import CheckFiniteWrapper, NoCloseWrapper
from .vector.adapters import get_simulator_instance, is_vector_env
from .vector.factory import MAX_SUB_ENV_COUNT, VectorFactory, get_placeholder_arguments
from .vector.view import SubEnvView

Env = gym.Env[Any, Any]
EnvFactory = Callable[..., Env | VectorEnv | VecEnv]
#: The low and the high bound of each action dimension.
Bounds = tuple[tuple[float, ...], tuple[float, ...]]
_WrapperEntry = tuple[Any, Mapping[str, Any]]

_DM_CONTROL_MODULES = ("shimmy", "dm_control", "dm_env")


@dataclass(frozen=True)
class Task:
    """A description of how to create an environment.

    Attributes:
        name: The value of the ``env`` column in results.
        source: A Gymnasium id, which may be ``module:EnvId``, or an environment factory.
        kwargs: Keyword arguments for `gymnasium.make`, or for the factory.
        wrappers: Pairs of a class, or ``module:Class``, and keyword arguments, innermost first.
        normalize_observations: Whether SB3's `VecNormalize` normalises the observations.
        normalize_rewards: Whether it normalises the training rewards.
        action_range: The bounds of an outermost `ActionRange`, in the environment's units.
        frame_stack: The `n_stack` of a `VecFrameStack` outside any `VecNormalize`, or 1 for none.
            Like normalisation, it is not part of `make` or `spaces`.
        num_envs: The default size of the vector environment that `source` returns, once
            `inspect_vectorization` has found it. It is None for a single environment.
    """

    name: str
    source: str | EnvFactory
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[_WrapperEntry, ...] = ()
    normalize_observations: bool = False
    normalize_rewards: bool = False
    action_range: Bounds | None = None
    frame_stack: int = 1
    num_envs: int | None = None

    @classmethod
    def from_env(
        cls,
        env: str | Env | EnvFactory,
        kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        *,
        copy_instance: bool = True,
        deadline: float = math.inf,
    ) -> Self:
        """Return the task of a Gymnasium id, a factory or an environment instance.

        Args:
            env: The id, the factory or the instance.
            kwargs: Keyword arguments for `gymnasium.make`, or for the factory.
            wrappers: Each a class or "module:Class", alone or paired with its keyword arguments.
            copy_instance: Whether `make` copies an instance. One whose copy would differ from it
                is then refused. Otherwise `make` returns the instance, and never closes it.
            deadline: The `time.monotonic` value at which checking a copy raises `DeadlineError`.
        """
        source: str | EnvFactory
        if is_vector_env(env):
            raise InputError(
                f"env is an instance of {type(env).__name__}, but each run needs a vector "
                "environment of its own. Pass a function that creates one, such as "
                'lambda: gymnasium.make_vec("Pendulum-v1", 8).'
            )
        if isinstance(env, gym.Env):
            if kwargs:
                raise InputError(
                    f"env_kwargs={dict(kwargs)} cannot apply to an environment instance. "
                    "Pass a Gymnasium id or a function that creates the environment."
                )
            if copy_instance:
                require_faithful_copy(env, deadline)
            name = env.spec.id if env.spec else type(env.unwrapped).__name__
            source = functools.partial(copy.deepcopy if copy_instance else NoCloseWrapper, env)
        elif isinstance(env, str) or callable(env):
            name = env if isinstance(env, str) else getattr(env, "__name__", "env")
            source = env
        else:
            raise InputError(
                "env must be a Gymnasium id, an environment or a function that makes one, and not "
                f"a {type(env).__name__}."
            )
        pairs = tuple(entry if isinstance(entry, tuple) else (entry, {}) for entry in wrappers)
        return cls(name, source, kwargs or {}, pairs)

    def inspect_vectorization(self) -> Self:
        """Make the environment once, and return this task with its `num_envs` and `spaces`.

        Raises:
            InputError: If the environment cannot be created.
        """
        with self._explain_creation_errors(), contextlib.closing(self.make()) as env:
            view = env.unwrapped
            num_envs = view.default_num_envs if isinstance(view, SubEnvView) else None
            task = dataclasses.replace(self, num_envs=num_envs)
            vars(task)["spaces"] = (env.observation_space, env.action_space)
        return task

    @property
    def is_vectorized(self) -> bool:
        """Whether one vector environment steps all of a run's environments.

        Single-environment `wrappers` need a vector environment of their own for each.
        """
        return self.num_envs is not None and not self._split_wrappers()[1]

    def resolve_n_envs(self, n_envs: int | None) -> int:
        """Return `n_envs`, or the task's default if it is None.

        Raises:
            InputError: If the factory of a vector environment cannot provide `n_envs`.
        """
        if self.num_envs is None:
            return n_envs or 1
        n_envs = n_envs or self.num_envs
        is_resizable = self.create_vector_factory().accepts_num_envs
        if n_envs != self.num_envs and (not is_resizable or "num_envs" in self.kwargs):
            origin = "env_kwargs sets" if "num_envs" in self.kwargs else f"{self.name} fixes"
            raise InputError(
                f"n_envs = {n_envs}, but {origin} num_envs = {self.num_envs}. Set n_envs = "
                f"{self.num_envs}, or give the function a parameter num_envs and set only n_envs."
            )
        if not (self.is_vectorized or is_resizable) and n_envs**2 > MAX_SUB_ENV_COUNT:
            raise InputError(
                f"Single-environment wrappers need {n_envs} copies of {self.name}, each with "
                f"num_envs = {n_envs}. Give the function a parameter num_envs, or use wrappers "
                "from gymnasium.wrappers.vector."
            )
        return n_envs

    def create_vector_factory(self) -> VectorFactory:
        """Return the factory of a task whose `source` gives a vector environment."""
        function = self.source
        if isinstance(function, str):
            function = functools.partial(gym.make_vec, function)
        return VectorFactory(self.name, function, self.kwargs, self._split_wrappers()[0])

    def _resolve_wrappers(self) -> list[_WrapperEntry]:
        return [
            (wrapper if callable(wrapper) else pkgutil.resolve_name(wrapper), kwargs)
            for wrapper, kwargs in self.wrappers
        ]

    def _split_wrappers(self) -> tuple[list[_WrapperEntry], list[_WrapperEntry]]:
        """Return the leading vector wrappers, and the single-environment wrappers after them."""
        wrappers = self._resolve_wrappers()
        vector_wrappers = list(itertools.takewhile(_is_vector_wrapper_entry, wrappers))
        return vector_wrappers, wrappers[len(vector_wrappers) :]

    def narrow_actions(self, action_range: Bounds) -> Self:
        """Return this task with `action_range`, whose `spaces` need no new environment."""
        narrowed = dataclasses.replace(self, action_range=action_range)
        stub = ActionRange(SpacesOnlyEnv(*self.spaces), *action_range)
        vars(narrowed)["spaces"] = (stub.observation_space, stub.action_space)
        return narrowed

    def create_stub(self) -> Self:
        """Return a task with the same spaces that is instant to make, and cannot be stepped."""
        source = functools.partial(SpacesOnlyEnv, *self.spaces)
        return dataclasses.replace(
            self, source=source, kwargs={}, wrappers=(), action_range=None, num_envs=None
        )

    def make(self) -> Env:
        """Create a new environment with its wrappers. The caller closes it.

        A vector environment is presented as a single one, through a `SubEnvView`.
        """
        if mujoco.get_mju_user_warning() is None:
            # MuJoCo's default handler warns once per instance, and writes MUJOCO_LOG.TXT.
            mujoco.set_mju_user_warning(_warn_once)
        if self.num_envs is None:
            env = self._call_source()
            if is_vector_env(env):
                with contextlib.closing(env):
                    task = dataclasses.replace(self, num_envs=env.num_envs)
                return task.make()
            wrappers = self._resolve_wrappers()
        else:
            env = SubEnvView(self.create_vector_factory(), self.num_envs)
            _, wrappers = self._split_wrappers()
        for wrapper_class, kwargs in wrappers:
            env = wrapper_class(env, **kwargs)
        return ActionRange(env, *self.action_range) if self.action_range else env

    def _call_source(self) -> Any:
        """Return the single or vector environment that `source` creates by default."""
        if isinstance(self.source, str):
            try:
                return gym.make(get_importing_id(self.source), **self.kwargs)
            except gym.error.Error:
                spec = gym.registry.get(self.source.rpartition(":")[2])
                if spec is None or spec.entry_point is not None:
                    raise
            return gym.make_vec(self.source, **self.kwargs)  # It has only a `vector_entry_point`.
        placeholders = get_placeholder_arguments(self.source, self.kwargs)
        env = self.source(**self.kwargs, **placeholders)
        if placeholders and not is_vector_env(env):
            env.close()
            raise TypeError(
                f"it requires {' and '.join(placeholders)}, which only the factory of a vector "
                "environment is given. Set a default, or use env_kwargs."
            )
        return env

    def make_checked(self) -> Env:
        """Create an environment as `make` does, inside a `CheckFiniteWrapper`."""
        return CheckFiniteWrapper(self.make(), self.name)

    @functools.cached_property
    def spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        """The observation space and the action space.

        Raises:
            InputError: If the environment cannot be created.
        """
        with self._explain_creation_errors(), contextlib.closing(self.make()) as env:
            return env.observation_space, env.action_space

    @contextlib.contextmanager
    def _explain_creation_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = str(self.source).rpartition(":")[2]
            if name.startswith("dm_control/") and not all(map(find_spec, _DM_CONTROL_MODULES)):
                raise InputError(
                    f'{name} needs: pip install "boundedpolicies[dm-control]" && '
                    "pip install --no-deps dm-control"
                ) from None
            if isinstance(error, gym.error.UnregisteredEnv):
                raise InputError(
                    format_unknown_name("environment", name, gym.registry, list_all=False)
                ) from None
            raise InputError(
                f"Cannot make {self.name!r}: {type(error).__name__}: {error}"
            ) from error

    @functools.cached_property
    def box(self) -> ActionBox:
        """The action space's bounds, in the environment's units."""
        return ActionBox(self.spaces[1])


def require_new_instances(task: Task) -> None:
    """Raise an `InputError` if two calls of `task.make` share one unwrapped environment.

    The runs of a factory such as ``lambda: env`` would step the same instance.
    """
    with contextlib.closing(task.make()) as env:
        first_instance = _get_instance(env)
    with contextlib.closing(task.make()) as env:
        second_instance = _get_instance(env)
    if first_instance is second_instance:
        raise InputError(
            f"env={task.name} returns the same environment in every call, but each run needs "
            "its own. Create the environment inside the function."
        )


def _get_instance(env: Env) -> object:
    """Return the innermost object of the user's, which holds the simulation's state."""
    unwrapped = env.unwrapped
    if isinstance(unwrapped, SubEnvView):
        simulator = get_simulator_instance(unwrapped.viewed_vector_env)
        is_serial = isinstance(simulator, SyncVectorEnv | DummyVecEnv)
        return simulator.envs[0].unwrapped if is_serial else simulator
    return unwrapped


def _is_vector_wrapper_entry(entry: _WrapperEntry) -> bool:
    return isinstance(entry[0], type) and issubclass(entry[0], VectorWrapper)


class SpacesOnlyEnv(gym.Env[Any, Any]):
    """An environment that has spaces, and cannot be reset or stepped."""

    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.observation_space = observation_space
        self.action_space = action_space


def get_importing_id(env_id: str) -> str:
    """Return the id for `gymnasium.make`, which first imports any module that precedes a colon."""
    # Shimmy registers dm_control's tasks.
    return f"shimmy:{env_id}" if env_id.startswith("dm_control/") else env_id


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("MuJoCo: %s", message)
