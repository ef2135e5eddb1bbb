"""Creates the fastest `EnvBatch` that has a task's own dynamics."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from gymnasium.envs.registration import load_env_creator

from ...evaluation import EnvBatch, SerialEnvBatch
from ..task import Env, Task
from .recognition import find_dynamics_class, get_wrapper_settings, serialize_constants
from .vectorized import Dynamics, VectorizedEnvBatch

#: For fewer environments, operations on arrays cost more than they save.
MIN_VECTORIZED_ENV_COUNT = 3

_CHECK_STEP_COUNT = 3


@contextlib.contextmanager
def open_env_batch(
    tasks: Sequence[Task],
    n_envs: int,
    on_env: Callable[[int], None] = lambda _: None,
    on_make: Callable[[int], None] = lambda _: None,
    *,
    vectorize: bool = True,
    serial_env_count: int | None = None,
) -> Iterator[EnvBatch]:
    """Yield a batch whose outputs are checked to be finite, and close it afterwards.

    Its results do not depend on which implementation is chosen.

    Args:
        tasks: The task of each run. They differ in `action_range` at most.
        n_envs: The environments of each run. Run r has the indices from r × n_envs on.
        on_env: Called with an environment's index before code of that environment alone executes.
        on_make: Called with an environment's index before it is created.
        vectorize: Whether a `VectorizedEnvBatch` may be chosen.
        serial_env_count: A smaller size for the batch if it is serial, where size gains nothing.
    """
    env_tasks = [task for task in tasks for _ in range(n_envs)]
    with contextlib.closing(_EnvInstances(env_tasks, on_make)) as instances:
        batch: EnvBatch | None = None
        if vectorize and len(env_tasks) >= MIN_VECTORIZED_ENV_COUNT:
            batch = _create_vectorized_batch(env_tasks, instances)
        if batch is None:
            indices = range(serial_env_count or len(env_tasks))
            batch = SerialEnvBatch([instances.get(index) for index in indices], on_env)
        yield batch


class _EnvInstances:
    """Creates the environment of each index when it is first needed, and closes them."""

    def __init__(self, tasks: Sequence[Task], on_make: Callable[[int], None]) -> None:
        self._tasks = tasks
        self._on_make = on_make
        self._envs: dict[int, Env] = {}

    def get(self, index: int) -> Env:
        if index not in self._envs:
            self._on_make(index)
            self._envs[index] = self._tasks[index].make_checked()
        return self._envs[index]

    def close(self, first_index: int = 0) -> None:
        """Close and release those from `first_index` on, even if one of them raises an error."""
        with contextlib.ExitStack() as exit_stack:
            for index in [index for index in self._envs if index >= first_index]:
                exit_stack.callback(self._envs.pop(index).close)


def _create_vectorized_batch(tasks: Sequence[Task], instances: _EnvInstances) -> EnvBatch | None:
    """Return None unless all environments are recognised, and have equal constants."""
    dynamics_class = find_dynamics_class(instances.get(0))
    if dynamics_class is None:
        return None
    constants = serialize_constants(instances.get(0))
    envs = [instances.get(0)]
    for index in range(1, len(tasks)):
        if tasks[index] is tasks[index - 1] and _makes_equal_instances(tasks[index], envs[-1]):
            envs.append(envs[-1])
            continue
        env = instances.get(index)
        if find_dynamics_class(env) is None or serialize_constants(env) != constants:
            return None
        envs.append(env)
    if not _reproduces_steps(dynamics_class, envs[0].unwrapped):
        return None
    settings = [get_wrapper_settings(env) for env in envs]
    batch = VectorizedEnvBatch(tasks[0].name, dynamics_class, envs, settings)
    instances.close(first_index=1)
    return batch


def _makes_equal_instances(task: Task, env: Env) -> bool:
    """Whether `task.make` calls only a recognised constructor. A user's function may vary it."""
    spec = env.unwrapped.spec
    if not isinstance(task.source, str) or task.wrappers or spec is None:
        return False
    creator: object = spec.entry_point
    if isinstance(creator, str):
        creator = load_env_creator(creator)
    return creator is type(env.unwrapped)


def _reproduces_steps(dynamics_class: type[Dynamics], instance: Env) -> bool:
    """Compare a few steps exactly, as a constant of an unusual type may round differently."""
    actions_shape = (_CHECK_STEP_COUNT, 1, *(instance.action_space.shape or ()))
    all_actions = np.random.default_rng(0).uniform(-1, 1, actions_shape).astype(np.float32)
    try:
        dynamics = dynamics_class(instance, 1)
        instance.reset(seed=0)
        dynamics.copy_state(0)
        expected_steps = [instance.step(actions[0])[:3] for actions in all_actions]
        for actions, expected_step in zip(all_actions, expected_steps, strict=True):
            outputs = [output[0] for output in dynamics.step(actions, [0])[:3]]
            pairs = zip(outputs, expected_step, strict=True)
            if not all(np.array_equal(output, np.asarray(expected)) for output, expected in pairs):
                return False
    except Exception:  # Any error that is the task's own is reported when it is stepped serially.
        return False
    return True
