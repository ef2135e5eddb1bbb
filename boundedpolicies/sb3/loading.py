"""Loads a saved SB3 model, and detects its algorithm. This runs the file's pickled code."""

import base64
import copy
import importlib.util
import io
import json
import pickle
import pkgutil
import re
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from ..errors import InputError

#: A study writes these files next to each model's file.
TASK_SUFFIX = ".task.pkl"
STATISTICS_SUFFIX = ".vecnormalize.pkl"

# A file does not name its algorithm. The first row whose keys are all in the file identifies it.
_ALGORITHMS_BY_SAVED_KEYS = (
    ({"value_target.pth"}, "boundedpolicies.sb3:SACv1"),
    ({"top_quantiles_to_drop_per_net"}, "sb3_contrib:TQC"),
    ({"target_entropy", "policy_delay"}, "sb3_contrib:CrossQ"),
    ({"target_entropy"}, "stable_baselines3:SAC"),
    ({"target_policy_noise"}, "stable_baselines3:TD3"),
    ({"lstm_actor"}, "sb3_contrib:RecurrentPPO"),
    ({"cg_max_steps"}, "sb3_contrib:TRPO"),
    ({"clip_range"}, "stable_baselines3:PPO"),
    ({"gae_lambda"}, "stable_baselines3:A2C"),
    ({"n_delta"}, "sb3_contrib:ARS"),
)
_SCHEDULE_KEYS = ("learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "delta_std")
_REPLAY_DEFAULTS: dict[str, Any] = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}


def load_model(path: Path, env: VecEnv | None = None) -> BaseAlgorithm:
    """Load a model on the CPU for inference, with `env` attached if it is given.

    An off-policy model keeps its saved `buffer_size` and replay settings, but its
    `replay_buffer` is None: the buffer is not allocated.
    """
    path = path if path.is_file() else path.with_name(f"{path.name}.zip")
    check_not_legacy_gym(path)
    data, saved_keys = _read_archive(path)
    class_name = _detect_algorithm(path, data, saved_keys)
    custom_objects = _get_custom_objects(path, data)
    is_off_policy = "buffer_size" in data
    # SB3 allocates a buffer only if the attribute is None.
    overrides = {"replay_buffer": object()} if is_off_policy else {}
    try:
        with warnings.catch_warnings():
            # SB3 takes the buffer class that it chose itself for n_steps > 1 as a custom one.
            warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")
            model: Any = pkgutil.resolve_name(class_name).load(
                path, env, device="cpu", custom_objects=custom_objects, **overrides
            )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load {path} as {class_name}: {error!r}") from error
    if is_off_policy:
        model.replay_buffer = None
    return model  # type: ignore[no-any-return]


def _read_archive(path: Path) -> tuple[dict[str, Any], set[str]]:
    """Return the model's attributes as JSON, and the names of all its attributes and modules."""
    try:
        with zipfile.ZipFile(path) as archive:
            data = json.loads(archive.read("data"))
            weights = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
            module_names = {key.partition(".")[0] for key in weights}
            return data, {*archive.namelist(), *data, *module_names}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except zipfile.BadZipFile, KeyError, ValueError:
        raise InputError(f"{path} is not a model that SB3's `model.save` wrote.") from None


def _detect_algorithm(path: Path, data: dict[str, Any], saved_keys: set[str]) -> str:
    for keys, class_name in _ALGORITHMS_BY_SAVED_KEYS:
        if keys <= saved_keys:
            is_td3 = class_name.endswith("TD3")
            if is_td3 and data["policy_delay"] == 1 and data["target_noise_clip"] == 0:
                return "stable_baselines3:DDPG"
            return class_name
    raise InputError(f"{path} was not saved by an SB3 algorithm for Box action spaces.")


def _get_custom_objects(path: Path, data: dict[str, Any]) -> dict[str, Any]:
    """Return substitutes for attributes that inference does not use and that cannot be loaded."""
    custom_objects: dict[str, Any] = {}
    for key, value in data.items():
        if not (isinstance(value, dict) and ":serialized:" in value):
            continue
        pickled = base64.b64decode(value[":serialized:"])
        is_incompatible = _get_incompatible_python(pickled, path) is not None
        if key in _SCHEDULE_KEYS and is_incompatible:
            custom_objects[key] = lambda progress_remaining: 1e-4 * progress_remaining
        elif key in _REPLAY_DEFAULTS and (is_incompatible or not _can_unpickle(pickled)):
            custom_objects[key] = copy.copy(_REPLAY_DEFAULTS[key])
        else:
            check_python_version(pickled, path, key)
    return custom_objects


def _can_unpickle(pickled: bytes) -> bool:
    try:
        pickle.loads(pickled)
    except ImportError, AttributeError:
        return False
    return True


def check_python_version(pickled: bytes, model_path: Path, name: str) -> None:
    """Raise `InputError` if `pickled` holds bytecode of another Python version.

    Args:
        pickled: The pickled value of an attribute or a task.
        model_path: The model's file, which records the Python version that saved it.
        name: The value's name, for the error message.
    """
    if version := _get_incompatible_python(pickled, model_path):
        raise InputError(
            f"The {name} of {model_path} holds code that Python {version} compiled, which no other "
            "version can run. Load it in that version, and save it with that code in a module."
        )


def _get_incompatible_python(pickled: bytes, model_path: Path) -> str | None:
    """Return the Python version that saved the model, if it differs and `pickled` has bytecode.

    cloudpickle stores lambdas and a script's definitions as bytecode, which crashes other versions.
    """
    if b"_make_function" not in pickled:
        return None
    system_info = zipfile.Path(model_path, "system_info.txt").read_text()
    match = re.search(r"Python: (\d+\.\d+)", system_info)
    current_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return match[1] if match and match[1] != current_version else None


def check_not_legacy_gym(path: Path) -> None:
    """Raise `InputError` if the model `path` needs the `gym` package, which is not installed."""
    if zipfile.is_zipfile(path) and not importlib.util.find_spec("gym"):
        data = zipfile.Path(path, "data")
        if data.exists() and b"<class 'gym.spaces." in data.read_bytes():
            raise InputError(
                f"{path} was saved with the old `gym` package, as RL Zoo's published agents were. "
                "It opens only with that installed: pip install gym shimmy"
            )
