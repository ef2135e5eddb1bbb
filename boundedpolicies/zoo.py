"""Reads a task's settings from the hyperparameter files of RL Zoo, which is the package `rl_zoo3`.

The package is not imported here: that is slow, and replaces Gymnasium's `TimeLimit`.
"""

import dataclasses
import functools
import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from .engines.class_names import resolve_class
from .errors import InputError, format_unknown_name

#: The algorithms whose file has another name.
_FILE_NAMES = {"sac-v1": "sac", "recurrent-ppo": "ppo_lstm"}
#: Importing this module registers RL Zoo's own tasks, and those of the packages that it knows.
_REGISTRATION_MODULE = "rl_zoo3.import_envs"
#: The names that the Python expressions in RL Zoo's files may use.
_EXPRESSION_NAMES = {
    "nn": torch.nn,
    "th": torch,
    "HerReplayBuffer": HerReplayBuffer,
    "RMSpropTFLike": RMSpropTFLike,
}
_EXPRESSION_KEYS = ("policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "normalize")
_GSDE_NAMES = ("use_sde", "sde_sample_freq", "use_sde_at_warmup", "use_expln", "log_std_init")


@dataclass(frozen=True)
class ZooEntry:
    """One entry of RL Zoo, in the terms of a study. The defaults stand for having no entry.

    Attributes:
        steps: Its `n_timesteps`.
        hyperparameters: The algorithm's and the policy's arguments, and `n_envs`.
        env_kwargs: Keyword arguments for `gymnasium.make`.
        wrappers: Pairs of "module:Class" and keyword arguments, innermost first.
        normalize_observations: `VecNormalize`'s `norm_obs`.
        normalize_rewards: `VecNormalize`'s `norm_reward`.
        frame_stack: `VecFrameStack`'s `n_stack`.
    """

    steps: int | None = None
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[tuple[str, Mapping[str, Any]], ...] = ()
    normalize_observations: bool = False
    normalize_rewards: bool = False
    frame_stack: int = 1

    def replace_settings(self, **settings: Any) -> Self:
        """Return a copy with each of `settings` that is not None."""
        changes = {name: value for name, value in settings.items() if value is not None}
        return dataclasses.replace(self, **changes)

    def merge_hyperparameters(
        self, overrides: Mapping[str, Any], *, has_spread: bool, learn_spread: bool
    ) -> dict[str, Any]:
        """Return the entry's hyperparameters under the user's, without those that conflict.

        Args:
            overrides: The user's own hyperparameters.
            has_spread: Whether the user sets the initial spread.
            learn_spread: Whether the spread is trained.
        """
        dropped_names: set[str] = set()
        allows_gsde = overrides.get("use_sde", learn_spread and not has_spread)
        if self.hyperparameters.get("use_sde") and not allows_gsde:
            dropped_names.update(_GSDE_NAMES)  # Without gSDE, log_std_init has another scale.
        if has_spread:
            dropped_names.add("log_std_init")
        if not learn_spread and isinstance(self.hyperparameters.get("ent_coef"), str):
            dropped_names.add("ent_coef")
        if "replay_buffer_class" in overrides and not _is_her(overrides["replay_buffer_class"]):
            dropped_names.add("replay_buffer_kwargs")
        kept = {name: x for name, x in self.hyperparameters.items() if name not in dropped_names}
        return kept | dict(overrides)


def _is_her(buffer_class: Any) -> bool:
    return resolve_class("replay_buffer_class", buffer_class) is HerReplayBuffer


def load_zoo_entry(algorithm: str, env_id: str, zoo: bool | str) -> ZooEntry:
    """Return RL Zoo's settings for a task.

    Args:
        algorithm: A key of `ALGORITHMS`.
        env_id: The task's Gymnasium id, which may be ``module:EnvId``.
        zoo: The name of an entry, False for none, or True for that of `env_id`. If only other
            versions of `env_id` have an entry, True selects the highest one.

    Raises:
        InputError: If RL Zoo is not installed, has no such entry, or has a setting in it that
            cannot be reproduced.
    """
    if zoo is False:
        return ZooEntry()
    if not isinstance(zoo, bool | str):
        raise InputError(f"zoo must be true, false or the name of an entry, but is {zoo!r}.")
    entries = read_zoo_entries(algorithm)
    requested_name = env_id.rpartition(":")[2] if zoo is True else zoo.strip()
    name = _find_entry_name(requested_name, entries)
    if name is None:
        kind = f"{algorithm} entry"
        raise InputError(
            f"zoo: {format_unknown_name(kind, requested_name, entries, list_all=False)} RL Zoo has "
            "no tuned settings for it. Set zoo to the id of a similar task, or to false for SB3's "
            "defaults."
        )
    return _convert_entry(name, entries[name])


@functools.cache
def read_zoo_entries(algorithm: str) -> Mapping[str, Mapping[str, Any]]:
    """Return the entries of RL Zoo's file for `algorithm` by name, as they are written there."""
    spec = importlib.util.find_spec("rl_zoo3")
    if spec is None or spec.origin is None:
        raise InputError('zoo needs RL Zoo: pip install "boundedpolicies[zoo]"')
    import yaml

    file_name = f"hyperparams/{_FILE_NAMES.get(algorithm, algorithm)}.yml"
    package_directory = Path(spec.origin).parent
    # A checkout of RL Zoo has the files beside the package.
    has_files = (package_directory / "hyperparams").is_dir()
    path = (package_directory if has_files else package_directory.parent) / file_name
    return yaml.safe_load(path.read_text("utf-8"))  # type: ignore[no-any-return]


def get_zoo_source[Source](algorithm: str, source: Source) -> Source | str:
    """Return a task's source, with RL Zoo's module in front if it is an id that RL Zoo registers.

    The result does not depend on what this process has registered, as it is part of a run's key.
    """
    if not isinstance(source, str) or ":" in source:
        return source
    spec = gym.registry.get(source)
    is_built_in = spec is not None and str(spec.entry_point).startswith("gymnasium.")
    if is_built_in or _find_entry_name(source, read_zoo_entries(algorithm)) is None:
        return source
    return f"{_REGISTRATION_MODULE}:{source}"


def _find_entry_name(env_id: str, entries: Mapping[str, Any]) -> str | None:
    if env_id in entries:
        return env_id
    pattern = re.escape(re.sub(r"-v\d+$", "", env_id)) + r"-v(\d+)"
    matches = (re.fullmatch(pattern, name) for name in entries)
    names_by_version = {int(match[1]): match[0] for match in matches if match}
    return names_by_version[max(names_by_version)] if names_by_version else None


def _convert_entry(name: str, entry: Mapping[str, Any]) -> ZooEntry:
    """Interpret each key as RL Zoo's `ExperimentManager` does."""
    settings = dict(entry)
    for key in _EXPRESSION_KEYS:
        if isinstance(settings.get(key), str):
            # The text is part of the installed package, and never the user's.
            settings[key] = eval(settings[key], dict(_EXPRESSION_NAMES))
    _check_entry(name, settings)
    settings.pop("policy", None)  # The observation space selects among SB3's own policies.
    settings.pop("monitor_kwargs", None)  # They affect only RL Zoo's logs.
    settings |= settings.pop("policy_kwargs", None) or {}
    noise = {"type": settings.pop("noise_type", None), "std": settings.pop("noise_std", None)}
    if noise["type"] is not None:
        settings["action_noise"] = noise

    normalize = settings.pop("normalize", False)
    if not isinstance(normalize, dict):
        normalize = {"norm_obs": normalize, "norm_reward": normalize}
    steps = int(settings.pop("n_timesteps"))
    env_kwargs = settings.pop("env_kwargs", None) or {}
    wrappers = _convert_wrappers(settings.pop("env_wrapper", None) or [])
    frame_stack = settings.pop("frame_stack", None) or 1
    return ZooEntry(
        steps=steps,
        hyperparameters=settings,
        env_kwargs=env_kwargs,
        wrappers=wrappers,
        normalize_observations=bool(normalize.get("norm_obs", True)),
        normalize_rewards=bool(normalize.get("norm_reward", True)),
        frame_stack=frame_stack,
    )


def _check_entry(name: str, settings: Mapping[str, Any]) -> None:
    """Raise an `InputError` for a setting that would otherwise be lost."""
    keys = [key for key in ("callback", "vec_env_wrapper") if key in settings]
    if "." in settings.get("policy", ""):
        keys.append("policy")
    normalize = settings.get("normalize")
    if isinstance(normalize, dict) and normalize.keys() - {"norm_obs", "norm_reward"}:
        keys.append("normalize")
    if keys:
        values = ", ".join(f"{key} = {settings[key]!r}" for key in keys)
        raise InputError(
            f"zoo: the entry {name} has {values}, which cannot be reproduced. Set zoo to false, "
            "and give its other settings yourself."
        )


def _convert_wrappers(entries: Any) -> tuple[tuple[str, Mapping[str, Any]], ...]:
    """Convert `env_wrapper`: "module.Class", or a list of those and of {"module.Class": kwargs}."""
    wrappers = []
    for entry in entries if isinstance(entries, list) else [entries]:
        path, kwargs = next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
        module_name, _, class_name = path.rpartition(".")
        wrappers.append((f"{module_name}:{class_name}", kwargs))
    return tuple(wrappers)
