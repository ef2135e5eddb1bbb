"""Prints a run as the program that builds its model."""

import copy
import functools

from ..codegen import CodePrinter, Expression
from ..engines import Run
from ..engines.algorithms import ALGORITHMS
from ..engines.building import get_model_arguments, get_vec_normalize_kwargs
from ..environments.float_observations import FloatObservations
from ..environments.task import Task, get_importing_id

_ENV = Expression("env")
_MAKE_ENV = Expression("make_env")


def format_program(run: Run, casts_observations: bool) -> str:
    """Return a program that assigns `model`, given `make_env` for a factory, or else `env`.

    `casts_observations` is the task's `needs_float_observations`, which can be slow to compute.
    """
    printer = CodePrinter(reserved_names=(_ENV, _MAKE_ENV, "model"))
    task = run.setup.task
    n_envs = run.setup.settings["n_envs"]
    is_normalized = task.normalize_observations or task.normalize_rewards

    if task.num_envs is None:
        needs_vec_env = is_normalized or n_envs > 1 or task.frame_stack > 1
        env = _format_wrapped_env(printer, task, n_envs, casts_observations)
        if needs_vec_env:
            make_vec_env = "stable_baselines3.common.env_util:make_vec_env"
            env = printer.format_call(make_vec_env, Expression(f"lambda: {env}"), n_envs=n_envs)
    else:
        env = _format_vectorized_env(printer, task, n_envs)
    statements = [] if env == _ENV else [f"env = {env}"]
    if is_normalized:
        wrapper = "stable_baselines3.common.vec_env:VecNormalize"
        options = get_vec_normalize_kwargs(run.setup, task.spaces[0])
        statements.append(f"env = {printer.format_call(wrapper, _ENV, **options)}")
    if task.frame_stack > 1:
        wrapper = "stable_baselines3.common.vec_env:VecFrameStack"
        statements.append(f"env = {printer.format_call(wrapper, _ENV, task.frame_stack)}")

    policy, settings = get_model_arguments(run)
    algorithm_path, bounded_policy_name = ALGORITHMS[run.setup.algorithm]
    if not run.head.is_stock:
        policy = printer.import_name(f"boundedpolicies.sb3:{bounded_policy_name}")
    if not settings["policy_kwargs"]:
        del settings["policy_kwargs"]
    statements.append(f"model = {printer.format_call(algorithm_path, policy, _ENV, **settings)}")
    return "\n".join([*printer.imports, "", *statements])


def _format_vectorized_env(printer: CodePrinter, task: Task, n_envs: int) -> Expression:
    options = {
        "env_kwargs": dict(task.kwargs),
        "wrappers": list(task.wrappers),
        "action_range": task.action_range,
    }
    return printer.format_call(
        "boundedpolicies.environments:make_sb3_vec_env",
        task.source if isinstance(task.source, str) else _MAKE_ENV,
        n_envs=n_envs,
        **{name: value for name, value in options.items() if value},
    )


def _format_wrapped_env(
    printer: CodePrinter, task: Task, n_envs: int, casts_observations: bool
) -> Expression:
    env = _format_unwrapped_env(printer, task, n_envs)
    for wrapper, kwargs in task.wrappers:
        env = printer.format_call(wrapper, env, **kwargs)
    if task.action_range:
        low, high = task.action_range
        wrapper = "boundedpolicies.environments:ActionRange"
        env = printer.format_call(wrapper, env, low=list(low), high=list(high))
    if casts_observations:
        env = printer.format_call(FloatObservations, env)
    return env


def _format_unwrapped_env(printer: CodePrinter, task: Task, n_envs: int) -> Expression:
    """Return an expression for one environment, which is a new one each time if `n_envs` > 1."""
    source = task.source
    if isinstance(source, str):
        if n_envs == 1 and not task.kwargs:
            return _ENV
        return printer.format_call("gymnasium:make", get_importing_id(source), **task.kwargs)
    if isinstance(source, functools.partial) and source.func is copy.deepcopy:
        # `Task.from_env` has refused any instance whose copy differs from it.
        return _ENV if n_envs == 1 else printer.format_call("copy:deepcopy", _ENV)
    return printer.format_call(_MAKE_ENV, **task.kwargs)
