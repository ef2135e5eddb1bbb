"""Resolves the arguments of `pick` into the control run, which is the user's own setup."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym

from ..analysis.results import STOCK
from ..engines import Run, Setup
from ..engines.algorithms import get_algorithm_classes, is_on_policy
from ..engines.checks import apply_hyperparameters
from ..environments import Env, EnvFactory, Task, require_new_instances
from ..environments.float_observations import needs_float_observations
from ..errors import InputError
from ..heads import Head, StockHead
from ..sb3.options import HEAD_OPTIONS
from ..zoo import ZooEntry, get_zoo_source, load_zoo_entry

#: The observation space and the action space.
Spaces = tuple[gym.Space[Any], gym.Space[Any]]

_EVAL_EPISODE_COUNT = 5
_IGNORED_ARGUMENTS = ("policy_kwargs", "verbose", "seed", "device", "tensorboard_log")


def load_entry(
    env: str | Env | EnvFactory, algorithm: str, zoo: bool | str
) -> tuple[str | Env | EnvFactory, ZooEntry]:
    """Return `env`, with the module that registers it if that is RL Zoo's, and its entry there."""
    if zoo is False:
        return env, ZooEntry()
    get_algorithm_classes(algorithm)  # It raises an InputError for an unknown name.
    if isinstance(env, gym.Env):
        env_id = env.spec.id if env.spec else type(env.unwrapped).__name__
    else:
        env_id = getattr(env, "__name__", str(env))
    return get_zoo_source(algorithm, env), load_zoo_entry(algorithm, env_id, zoo)


class TaskProperties(NamedTuple):
    """What only making the environment shows. `num_envs` is as in `Task`."""

    spaces: Spaces
    num_envs: int | None
    casts_observations: bool


def inspect_task(task: Task) -> TaskProperties:
    """Make the environment, and return its properties."""
    task = task.inspect_vectorization()
    task.box  # noqa: B018  (raises an InputError if the task cannot be made, or has no Box)
    require_new_instances(task)
    return TaskProperties(task.spaces, task.num_envs, needs_float_observations(task))


def create_control_run(
    task: Task,
    algorithm: str,
    hyperparameters: Mapping[str, Any],
    steps: int,
    entry: ZooEntry | None = None,
) -> Run:
    """Return the run of the user's own setup, whose policy may be a bounded one already.

    `hyperparameters` take precedence over those of `entry`.
    """
    stock_head = StockHead.from_algorithm_type(is_on_policy(algorithm))
    settings = {**hyperparameters, **(hyperparameters.get("policy_kwargs") or {})}
    for name in _IGNORED_ARGUMENTS:
        settings.pop(name, None)
    options = {name: settings.pop(name) for name in HEAD_OPTIONS if name in settings}
    if options and "distribution" not in options:
        raise InputError(f"hyperparameters sets {options}, which also needs a `distribution`.")
    head = Head(**options) if options else stock_head
    if entry:
        settings = entry.merge_hyperparameters(
            settings, has_spread="spread" in options, learn_spread=head.learn_spread
        )
    setup = Setup(
        task, steps, algorithm, eval_episodes=_EVAL_EPISODE_COUNT, evaluates_all_actions=False
    )
    label = STOCK if head.is_stock else "your setup"
    return Run(apply_hyperparameters(setup, settings, head.learn_spread), head, 0, label=label)
