"""Validates hyperparameters and runs, so that invalid input is reported before training."""

import contextlib
import dataclasses
import math
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pydantic
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer

from ..errors import InputError, format_unknown_name
from ..sb3.stages import split_space
from ..settings import check_is_supported
from .action_noise import check_action_noise_shape, copy_action_noise, create_action_noise
from .algorithms import ACTIVATIONS, get_hyperparameter_specs, is_on_policy
from .building import build_model, make_envs
from .class_names import CLASS_HYPERPARAMETERS, resolve_class
from .run import Run, Setup
from .schedules import SCHEDULE_NAMES, normalize_schedule_text

#: The default `ent_coef` of an off-policy run whose spread is fixed.
FIXED_TEMPERATURE = 0.1

_POSITIVE = (math.ulp(0), math.inf)
#: The inclusive minimum and maximum of every number in a hyperparameter's value.
_VALID_RANGES = {
    **dict.fromkeys(("learning_rate", "clip_range", "max_grad_norm", "target_kl"), _POSITIVE),
    **dict.fromkeys(("gamma", "tau", "gae_lambda"), (0, 1)),
    **dict.fromkeys(("learning_starts", "ent_coef", "vf_coef"), (0, math.inf)),
    **dict.fromkeys(("buffer_size", "batch_size", "train_freq", "n_steps"), (1, math.inf)),
    **dict.fromkeys(("n_epochs", "n_critics", "target_update_interval"), (1, math.inf)),
    "gradient_steps": (-1, math.inf),
    "net_arch": (1, 16_384),
    "n_envs": (1, 1024),
}

_GOAL_KEYS = {"achieved_goal", "desired_goal"}


def apply_hyperparameters(setup: Setup, changes: Mapping[str, Any], learn_spread: bool) -> Setup:
    """Return a copy of `setup` with validated hyperparameters.

    Args:
        setup: The setup to copy.
        changes: Values by hyperparameter name. They are converted to the types that SB3 declares.
        learn_spread: Whether the spread is trained. If not, `ent_coef` cannot be automatic, and
            defaults to `FIXED_TEMPERATURE`.

    Raises:
        InputError: If a name is unknown or a value is invalid.
    """
    known_parameters = get_hyperparameter_specs(setup.algorithm)
    hyperparameters = dict(setup.hyperparameters)
    for name, value in changes.items():
        check_is_supported(name, value)
        if name not in known_parameters:
            raise InputError(
                format_unknown_name(f"{setup.algorithm} hyperparameter", name, known_parameters)
            )
        if name == "action_noise" and isinstance(value, dict):
            value = create_action_noise(value, setup.task.box.shape)
        try:
            hyperparameters[name] = _convert_value(name, value, known_parameters[name].annotation)
        except pydantic.ValidationError as error:
            raise InputError(f"{name} = {value!r}: {error.errors()[0]['msg']}.") from None
    if setup.task.num_envs is not None:
        n_envs = setup.task.resolve_n_envs(hyperparameters.get("n_envs"))
        hyperparameters["n_envs"] = _convert_value("n_envs", n_envs, int)

    ent_coef = (setup.settings | hyperparameters).get("ent_coef")
    if not learn_spread and isinstance(ent_coef, str):
        if "ent_coef" in hyperparameters:
            raise InputError(
                "an automatic ent_coef runs away when the spread is fixed, as the target entropy "
                f"can be unattainable, but got {ent_coef=}. Give a number, or set "
                "learn_spread = true."
            )
        hyperparameters["ent_coef"] = FIXED_TEMPERATURE
    return dataclasses.replace(setup, hyperparameters=hyperparameters)


def _convert_value(name: str, value: Any, annotation: Any) -> Any:
    """Convert a hyperparameter's value to the type `annotation`, and check its range."""
    if name == "action_noise":
        return None if value is None else copy_action_noise(value)
    if name == "replay_buffer_class" and value is None:
        return None
    if name in CLASS_HYPERPARAMETERS:
        return _convert_class(name, value)
    if name in SCHEDULE_NAMES and isinstance(value, str):
        return normalize_schedule_text(name, value)
    if name == "net_arch" and isinstance(value, int):
        value = [value]
    if name in ("ent_coef", "target_entropy") and isinstance(value, str):
        value = value.strip().lower()
        if not value.startswith("auto"):
            annotation = float
    if isinstance(value, bool) and annotation is not bool:
        raise InputError(f"{name} cannot be {str(value).lower()}.")
    value = pydantic.TypeAdapter(annotation).validate_python(value)

    low, high = _VALID_RANGES.get(name, (-math.inf, math.inf))
    for number in _flatten_numbers(value):
        if not (low <= number <= high and math.isfinite(number)):
            valid_range = "above 0" if (low, high) == _POSITIVE else f"in [{low:g}, {high:g}]"
            raise InputError(f"{name} must be finite and {valid_range}, but is {value!r}.")
    return value


def _convert_class(name: str, value: Any) -> str | type:
    """Return the class that `value` denotes, or its key if it is one of `ACTIVATIONS`."""
    cls = resolve_class(name, value)
    return cls.__name__.lower() if cls in ACTIVATIONS.values() else cls


def _flatten_numbers(value: Any) -> list[float]:
    """Return every number in a value that may nest dictionaries, lists and tuples."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [number for item in value for number in _flatten_numbers(item)]
    return [value] if isinstance(value, int | float) else []


def validate_run(run: Run) -> None:
    """Raise an `InputError` if the run could not start.

    It builds the run's model with one environment and a replay buffer of one transition. It
    does not reset or step the environment, and restores the global random generators.
    """
    setup = run.setup
    min_steps = setup.settings["n_envs"]
    train_freq = setup.settings.get("train_freq")
    if isinstance(train_freq, int):
        min_steps *= train_freq
    if setup.steps < min_steps:
        raise InputError(f"steps is {setup.steps}, but one update needs {min_steps}.")
    _check_frame_stack(setup)
    _check_hindsight_replay(setup)

    hyperparameters = {**setup.hyperparameters, "n_envs": 1}
    if "buffer_size" in setup.settings:
        hyperparameters["buffer_size"] = 1
    reduced_setup = dataclasses.replace(setup, hyperparameters=hyperparameters)
    reduced_run = dataclasses.replace(run, setup=reduced_setup)
    try:
        # SB3's warnings would describe the reduced model, and not the run's.
        with warnings.catch_warnings(action="ignore"), _preserve_global_rng_state():
            (env,) = make_envs(reduced_run)
            with contextlib.closing(env):
                build_model(reduced_run, [env], cast_observations=False)
            if hyperparameters.get("action_noise") is not None:
                check_action_noise_shape(hyperparameters["action_noise"], setup.task.box.shape)
    except InputError:
        raise
    except Exception as error:
        # SB3's own errors do not say which of these held the argument that it refuses.
        unchecked = [
            f"{name} = {value!r}"
            for name, value in setup.hyperparameters.items()
            if name.endswith(("_class", "_kwargs", "_fn"))
        ]
        hint = f". Check {', '.join(unchecked)}." if unchecked else ""
        raise InputError(f"SB3 refuses these settings: {error!r}{hint}") from error


def _check_frame_stack(setup: Setup) -> None:
    task = setup.task
    if task.frame_stack == 1:
        return
    space = task.spaces[0]
    if not all(isinstance(subspace, spaces.Box) for subspace in split_space(space).values()):
        raise InputError(
            f"frame_stack = {task.frame_stack} needs observations that are a Box or a Dict of "
            f"Boxes, but they are {space}."
        )
    is_normalized = task.normalize_observations or task.normalize_rewards
    if is_normalized and not is_on_policy(setup.algorithm):
        raise InputError(
            f"frame_stack = {task.frame_stack} cannot be combined with normalize_observations or "
            f"normalize_rewards in {setup.algorithm}, as SB3 would store single frames in the "
            "replay buffer. Stack frames with the wrapper "
            "gymnasium.wrappers:FrameStackObservation instead."
        )


def _check_hindsight_replay(setup: Setup) -> None:
    buffer_class = setup.settings.get("replay_buffer_class")
    if buffer_class is None or not issubclass(buffer_class, HerReplayBuffer):
        return
    setting = f"replay_buffer_class = {buffer_class.__name__}"
    space = setup.task.spaces[0]
    if not split_space(space).keys() >= _GOAL_KEYS:
        raise InputError(
            f"{setting} needs Dict observations with the keys {sorted(_GOAL_KEYS)}, but they are "
            f"{space}."
        )
    if setup.task.frame_stack > 1:
        raise InputError(
            f"{setting} cannot be combined with frame_stack = {setup.task.frame_stack}, as it "
            "would compute rewards from stacked goals."
        )


@contextlib.contextmanager
def _preserve_global_rng_state() -> Iterator[None]:
    """Restore Python's, NumPy's and torch's global generators, which a seeded SB3 model seeds."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
