"""Formats the call of `pick` that a diagnosis recommends, with the model's own settings."""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from stable_baselines3 import A2C
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize

from ..codegen import CodePrinter, Expression, get_import_path
from ..engines import Setup
from ..engines.algorithms import ALGORITHMS, get_algorithm_classes, get_hyperparameter_specs
from ..engines.building import get_vec_normalize_kwargs
from ..engines.checks import apply_hyperparameters
from ..environments import Task
from ..errors import InputError
from ..sb3.agent import Agent
from ..sb3.options import HEAD_OPTIONS, BoundedPolicy
from ..sb3.preprocessing import TRANSPARENT_VEC_WRAPPERS, get_vec_stages
from ..sb3.stages import FrameStack, Stage, get_shapes, split_space

#: These are checked separately, or do not affect training.
_SUPPORTED_VEC_WRAPPERS = (VecNormalize, VecFrameStack, *TRANSPARENT_VEC_WRAPPERS)
_STOCK_BUFFER_MODULES = (
    "stable_baselines3.common.buffers",
    "sb3_contrib.common.recurrent.buffers",
)


def format_pick_call(
    model: BaseAlgorithm,
    agent: Agent,
    task: Task | None = None,
    vec_stages: Sequence[Stage] | None = None,
) -> str | None:
    """Return the source of a call that needs only the variables `pick`, `env` and `model`.

    A comment after the call names the settings that it cannot keep.

    Args:
        model: The diagnosed model.
        agent: Its policy, with its normalisation.
        task: The diagnosed task, for the `env_kwargs` and the `wrappers` around `env`.
        vec_stages: The preprocessing outside the task; by default that of `model.env`.

    Returns:
        None if `pick` cannot train the model's algorithm.
    """
    algorithms = {path.partition(":")[2]: name for name, (path, _) in ALGORITHMS.items()}
    algorithm = algorithms.get(type(model).__name__)
    if algorithm is None:
        return None
    setup = Setup(task or Task("env", "env"), model.num_timesteps, algorithm)
    hyperparameters, omitted_names = _format_hyperparameters(model, agent, setup)
    omitted_names += _find_unsupported_components(model, agent, setup)

    normalizer = _get_normalizer(model, agent)
    arguments = {
        "algorithm": Expression(f'"{algorithm}"'),
        "steps": model.num_timesteps,
        "hyperparameters": hyperparameters,
        "normalize_observations": bool(agent.normalizers),
        "normalize_rewards": bool(normalizer and normalizer.norm_reward),
    }
    if vec_stages is None:
        vec_stages = [] if model.env is None else get_vec_stages(model.env)
    stacks = [stage for stage in vec_stages if isinstance(stage, FrameStack)]
    is_task_stacked = task and get_shapes(task.spaces[0]) == get_shapes(model.observation_space)
    if stacks and not is_task_stacked:
        if len(stacks) == 1 and stacks[0] is vec_stages[-1] and _has_default_order(stacks[0]):
            arguments["frame_stack"] = stacks[0].n_stack
        else:
            omitted_names.append("VecFrameStack")
    for name, value in _get_task_arguments(setup.task).items():
        if source := _format_literal(value):
            arguments[name] = source
        else:
            omitted_names.append(name)
    # Print the id, because the user's `env` may be an instance that already includes these.
    has_task_arguments = "env_kwargs" in arguments or "wrappers" in arguments
    env_id = setup.task.source
    env = env_id if has_task_arguments and isinstance(env_id, str) else Expression("env")
    arguments = {name: value for name, value in arguments.items() if value}
    call = CodePrinter().format_call(Expression("pick"), env, Expression('"10m"'), **arguments)
    return (
        f"{call}  # This call cannot keep: {', '.join(omitted_names)}."
        if omitted_names
        else str(call)
    )


def _has_default_order(stack: FrameStack) -> bool:
    """Return whether the frames are stacked along the axis that `VecFrameStack` would choose."""
    if stack.input_space is None:
        return stack.channels_order is None
    orders = stack.channels_order
    for key, space in split_space(stack.input_space).items():
        is_first = is_image_space(space) and is_image_space_channels_first(space)
        if (orders if key is None else orders[key]) != ("first" if is_first else "last"):
            return False
    return True


def _format_hyperparameters(
    model: BaseAlgorithm, agent: Agent, setup: Setup
) -> tuple[dict[str, Any], list[str]]:
    """Return the `hyperparameters` as expressions, and the names of those that `pick` rejects."""
    settings, policy_kwargs = _get_changed_settings(model, agent, setup.algorithm)
    hyperparameters: dict[str, Any] = {}
    rejected_names = []
    for name, value in settings.items():
        if _is_accepted(setup, name, value):
            hyperparameters[name] = _format_literal(value) or Expression(f"model.{name}")
        else:
            rejected_names.append(name)
    for name, value in policy_kwargs.items():
        if name in HEAD_OPTIONS:
            source = format_head_option(name, value)
        elif _is_accepted(setup, name, value):
            source = _format_literal(value) or Expression(f"model.policy_kwargs[{name!r}]")
        else:
            rejected_names.append(name)
            continue
        hyperparameters.setdefault("policy_kwargs", {})[name] = source
    return hyperparameters, rejected_names


def format_head_option(name: str, value: Any) -> Expression:
    """Return an expression for a bounded policy's option, which needs only the variable `model`."""
    return _format_literal(value) or Expression(f"model.policy.head.{name}")


def _get_changed_settings(
    model: Any, agent: Agent, algorithm: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the algorithm's and the policy's arguments that differ from their defaults."""
    defaults = {
        name: parameter.default for name, parameter in get_hyperparameter_specs(algorithm).items()
    }
    defaults["target_entropy"] = -agent.box.size  # SB3 replaces "auto" with this.
    settings = {
        name: _restore_argument(value) for name, value in vars(model).items() if name in defaults
    }
    policy_kwargs = dict(model.policy_kwargs)
    policy_kwargs.pop("use_sde", None)
    if isinstance(agent.policy, BoundedPolicy):
        for name in HEAD_OPTIONS:
            policy_kwargs.pop(name, None)
        policy_kwargs |= {name: getattr(agent.head, name) for name in agent.head.options}
    if getattr(model, "replay_buffer_class", None) is NStepReplayBuffer:
        # SB3 derives these two from the algorithm's own arguments.
        buffer_kwargs = settings["replay_buffer_kwargs"]
        settings["replay_buffer_kwargs"] = {
            name: buffer_kwargs[name] for name in buffer_kwargs if name not in ("n_steps", "gamma")
        }
    if getattr(settings.get("replay_buffer_class"), "__module__", None) in _STOCK_BUFFER_MODULES:
        del settings["replay_buffer_class"]  # SB3 chose it.
    if isinstance(model, A2C):
        _restore_rms_prop_arguments(settings, policy_kwargs)
    changed_settings = {
        name: value for name, value in settings.items() if value not in (defaults[name], None, {})
    }
    return changed_settings, policy_kwargs


def _restore_argument(value: Any) -> Any:
    """Return a setting as the user passed it, before SB3 converted it."""
    if isinstance(value, TrainFreq):
        return value.frequency if value.unit.value == "step" else (value.frequency, "episode")
    if isinstance(value, FloatSchedule):
        value = value.value_schedule
    return value.val if isinstance(value, ConstantSchedule) else value


def _restore_rms_prop_arguments(settings: dict[str, Any], policy_kwargs: dict[str, Any]) -> None:
    """Recover `use_rms_prop` and `rms_prop_eps`, which A2C stores only in `policy_kwargs`."""
    if "optimizer_class" not in policy_kwargs:
        settings["use_rms_prop"] = False
        return
    optimizer_kwargs = policy_kwargs.get("optimizer_kwargs") or {}
    stock_kwargs = {"alpha": 0.99, "eps": optimizer_kwargs.get("eps"), "weight_decay": 0}
    if policy_kwargs["optimizer_class"] is torch.optim.RMSprop and optimizer_kwargs == stock_kwargs:
        settings["rms_prop_eps"] = optimizer_kwargs["eps"]
        del policy_kwargs["optimizer_class"]
        del policy_kwargs["optimizer_kwargs"]


def _is_accepted(setup: Setup, name: str, value: Any) -> bool:
    if inspect.isfunction(value) and value.__module__.startswith("boundedpolicies."):
        return False  # The loader's placeholder for a schedule that another Python compiled.
    try:
        apply_hyperparameters(setup, {name: value}, learn_spread=True)
    except InputError:
        return False
    return True


def _format_literal(value: Any) -> Expression | None:
    """Return an expression for `value` that needs no import, or None if there is none."""
    printer = CodePrinter()
    try:
        source = printer.format_value(value)
    except InputError:
        return None
    return None if printer.imports else source


def _get_task_arguments(task: Task) -> dict[str, Any]:
    wrappers = []
    for wrapper, kwargs in task.wrappers:
        path = get_import_path(wrapper) or wrapper
        wrappers.append((path, dict(kwargs)) if kwargs else path)
    arguments = {"env_kwargs": dict(task.kwargs), "wrappers": wrappers}
    return {name: value for name, value in arguments.items() if value}


def _get_normalizer(model: BaseAlgorithm, agent: Agent) -> VecNormalize | None:
    return model.get_vec_normalize_env() or next(iter(agent.normalizers), None)


def _find_unsupported_components(model: Any, agent: Agent, setup: Setup) -> Iterator[str]:
    """Yield the name of each component of the model's training that `pick` cannot reproduce."""
    algorithm_class, bounded_policy_class = get_algorithm_classes(setup.algorithm)
    if type(agent.policy) not in (bounded_policy_class, *algorithm_class.policy_aliases.values()):
        yield f"the policy class {type(agent.policy).__name__}"
    buffer_class = getattr(model, "rollout_buffer_class", None)
    if buffer_class and buffer_class.__module__ not in _STOCK_BUFFER_MODULES:
        yield f"rollout_buffer_class={buffer_class.__name__}"
    vec_env = model.env
    while isinstance(vec_env, VecEnvWrapper):
        if not isinstance(vec_env, _SUPPORTED_VEC_WRAPPERS):
            yield type(vec_env).__name__
        vec_env = vec_env.venv
    if normalizer := _get_normalizer(model, agent):
        defaults = inspect.signature(VecNormalize).parameters
        expected = {name: defaults[name].default for name in ("clip_obs", "clip_reward", "epsilon")}
        if normalizer.norm_reward:
            expected["gamma"] = model.gamma
        for name, value in expected.items():
            if not math.isclose(getattr(normalizer, name), value):
                yield f"VecNormalize's {name}={getattr(normalizer, name)}"
        keys = get_vec_normalize_kwargs(setup, model.observation_space).get("norm_obs_keys", ())
        if normalizer.norm_obs and set(normalizer.norm_obs_keys or ()) != set(keys):
            yield "VecNormalize's norm_obs_keys"
