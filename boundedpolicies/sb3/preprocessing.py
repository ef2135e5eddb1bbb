"""Finds the observation preprocessing that a model was trained with, or raises `InputError`.

`export_module`, `convert`, `diagnose` and `load_cell` all use `get_preprocessing`.
"""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)

from ..errors import InputError
from ..evaluation.wrappers import (
    get_clip_range,
    has_learned_state,
    holds_running_statistics,
    iterate_wrappers,
)
from .agent import unwrap_compiled
from .normalization import get_vec_layers, has_vec_normalize_trace, load_statistics
from .stages import FrameStack, Normalization, Stage, UnsupportedStage, get_shapes

StatisticsSource = VecEnv | gym.Env[Any, Any] | str | PathLike[str]
#: A `VecNormalize`, its file or a wrapped environment; several, innermost first; or False for none.
Statistics = StatisticsSource | Sequence[StatisticsSource] | Literal[False]

#: These need no stage. Images are transposed wherever the next stage's shape requires it.
TRANSPARENT_VEC_WRAPPERS = (VecCheckNan, VecMonitor, VecTransposeImage, VecVideoRecorder)
_UNBOUNDED = (-np.inf, np.inf)


class RestoredVecEnv(DummyVecEnv):
    """Marks an environment whose wrappers were restored from the files of the model's training."""


@dataclass
class Preprocessing:
    """The stages between raw observations and a policy. Every list is innermost first.

    Attributes:
        learned_wrappers: The first environment's Gymnasium wrappers that have learned state.
        env_stages: The first of those, and each wrapper outside it that changes observations.
        vec_stages: The `VecEnv` wrappers that change observations.
        remote_wrapper_names: Custom wrappers in a `SubprocVecEnv`, which cannot be inspected.
        has_remote_statistics: Whether a wrapper in a `SubprocVecEnv` has an `obs_rms`.
    """

    learned_wrappers: list[Any] = field(default_factory=list)
    env_stages: list[Stage] = field(default_factory=list)
    vec_stages: list[Stage] = field(default_factory=list)
    remote_wrapper_names: list[str] = field(default_factory=list)
    has_remote_statistics: bool = False

    @property
    def stages(self) -> list[Stage]:
        return self.env_stages + self.vec_stages

    @property
    def has_normalization(self) -> bool:
        return any(isinstance(stage, Normalization) for stage in self.stages)

    @property
    def has_frame_stack(self) -> bool:
        return any(isinstance(stage, FrameStack) for stage in self.vec_stages)

    @property
    def vec_normalizers(self) -> list[Any]:
        """The `VecNormalize` wrappers that normalise observations."""
        return [stage.wrapper for stage in self.vec_stages if isinstance(stage, Normalization)]

    def check_statistics_are_local(self) -> None:
        """Raise `InputError` if statistics are in another process."""
        if self.has_remote_statistics:
            raise InputError(
                "The model's observations are normalised inside SubprocVecEnv, whose wrappers "
                "cannot be inspected. Make one local env with the same wrappers, call "
                "env.set_wrapper_attr('obs_rms', model.env.get_attr('obs_rms')[0]), and pass it "
                "as vec_normalize, in a list before any VecNormalize."
            )


def get_preprocessing(
    model: BaseAlgorithm, vec_normalize: Statistics | None, *, allow_unknown: bool
) -> Preprocessing:
    """Return a model's preprocessing, or raise `InputError` if statistics are missing.

    Args:
        model: Its environment, if it has one, supplies what `vec_normalize` does not.
        vec_normalize: Replaces the `VecNormalize` layers of the model's environment.
        allow_unknown: Whether to assume no normalisation for loaded weights that have no
            statistics and no evidence of `VecNormalize`.
    """
    attached = _inspect_sources([] if model.env is None else [model.env])
    sources = _load_sources(vec_normalize)
    explicit = _inspect_sources(sources)
    has_explicit_wrappers = bool(explicit.learned_wrappers)
    innermost_vec_env = next(iter(get_vec_layers(model.env)), None)
    if not isinstance(innermost_vec_env, RestoredVecEnv):
        if not has_explicit_wrappers:
            _check_sample_counts(model, attached.env_stages, model.num_timesteps // model.n_envs)
        if vec_normalize is None:
            _check_sample_counts(model, attached.vec_stages, model.num_timesteps)
            _check_statistics_are_present(model, attached, allow_unknown)
    if vec_normalize is None:
        return attached
    vec_stages = attached.vec_stages
    if not (sources and all(isinstance(source, gym.Env) for source in sources)):
        vec_stages = _merge_vec_stages(explicit.vec_stages, attached.vec_stages)
    return dataclasses.replace(
        explicit if has_explicit_wrappers or model.env is None else attached,
        vec_stages=vec_stages,
        remote_wrapper_names=[],
    )


def has_loaded_weights(model: BaseAlgorithm) -> bool:
    """Return whether the weights may come from elsewhere than training in `model.env`."""
    policy = unwrap_compiled(model.policy)
    network = unwrap_compiled(getattr(policy, "actor", policy))
    if hasattr(network, "weights_loaded"):
        return bool(network.weights_loaded)
    return model.num_timesteps + model._n_updates > 0 and not has_trained_in_env(model)


def has_trained_in_env(model: BaseAlgorithm) -> bool:
    """Return whether the last call of `learn` was on this object, and took at least one step."""
    # The logger is not saved with a model.
    return hasattr(model, "_logger") and model.num_timesteps > model._num_timesteps_at_start


def _check_sample_counts(model: BaseAlgorithm, stages: list[Stage], step_count: int) -> None:
    """Raise `InputError` for statistics from fewer observations than the model trained on."""
    min_count = max(1, step_count) if has_loaded_weights(model) else min(1, step_count)
    for stage in stages:
        if isinstance(stage, Normalization) and stage.sample_count < min_count:
            remedy = "pass the env whose wrapper has the trained obs_rms as vec_normalize."
            if isinstance(stage.wrapper, VecNormalize):
                remedy = (
                    "pass the trained VecNormalize or its saved file as vec_normalize, or "
                    "vec_normalize=False if there was none."
                )
            raise InputError(
                f"The {stage.name} in the model's environment has statistics from "
                f"{stage.sample_count:.0f} observations, but the model has trained for "
                f"{model.num_timesteps} steps. A model's file does not include them: {remedy}"
            )


def _check_statistics_are_present(
    model: BaseAlgorithm, attached: Preprocessing, allow_unknown: bool
) -> None:
    if model.get_vec_normalize_env() is None and has_vec_normalize_trace(model):
        raise InputError(
            "This model was trained under VecNormalize, whose statistics are not in its file. "
            "Pass the wrapper or its saved file as vec_normalize. If it normalised only rewards, "
            "pass vec_normalize=False."
        )
    has_statistics = attached.has_remote_statistics or attached.has_normalization
    if has_loaded_weights(model) and not (has_statistics or allow_unknown):
        raise InputError(
            "Loaded weights do not record how their observations were normalised. As "
            "vec_normalize, pass the trained VecNormalize or its saved file, or the env with the "
            "trained NormalizeObservation. If there was neither, pass vec_normalize=False."
        )


def _load_sources(statistics: Any) -> list[Any]:
    if statistics is None or statistics is False:
        return []
    if isinstance(statistics, list | tuple):
        return [source for item in statistics for source in _load_sources(item)]
    if isinstance(statistics, str | PathLike):
        return [load_statistics(Path(statistics))]
    if not isinstance(statistics, VecEnv | gym.Env):
        raise InputError(
            "vec_normalize takes a VecNormalize, a path, a wrapped environment or False, but got "
            f"{statistics!r}."
        )
    return [statistics]


def _inspect_sources(sources: list[Any]) -> Preprocessing:
    preprocessing = Preprocessing()
    layers = [
        layer
        for source in sources
        for layer in (get_vec_layers(source) if isinstance(source, VecEnv) else [source])
    ]
    for layer in dict.fromkeys(layers):
        if isinstance(layer, gym.Env | DummyVecEnv):
            env = layer.envs[0] if isinstance(layer, DummyVecEnv) else layer
            if not preprocessing.learned_wrappers:
                _inspect_env(env, preprocessing)
        elif isinstance(layer, SubprocVecEnv):
            _inspect_remote_env(layer, preprocessing)
        elif stage := _create_vec_stage(layer):
            preprocessing.vec_stages.append(stage)
    return preprocessing


def get_vec_stages(env: VecEnv) -> list[Stage]:
    """Return a stage for each `VecEnv` wrapper that changes observations, innermost first."""
    stages = map(_create_vec_stage, get_vec_layers(env))
    return [stage for stage in stages if stage]


def _create_vec_stage(layer: VecEnv) -> Stage | None:
    if isinstance(layer, VecNormalize):
        clip_range = (-float(layer.clip_obs), float(layer.clip_obs))
        return Normalization(layer, clip_range) if layer.norm_obs else None
    if isinstance(layer, VecFrameStack):
        return _create_frame_stack_stage(layer)
    if "venv" in vars(layer) and not isinstance(layer, TRANSPARENT_VEC_WRAPPERS):
        return UnsupportedStage(type(layer).__name__, holds_running_statistics(layer))
    return None


def _inspect_env(env: gym.Env[Any, Any], preprocessing: Preprocessing) -> None:
    stages = preprocessing.env_stages
    for wrapper in reversed(list(iterate_wrappers(env))):
        name = type(wrapper).__name__
        if has_learned_state(wrapper):
            preprocessing.learned_wrappers.append(wrapper)
            is_standard = type(wrapper) is NormalizeObservation
            unsupported = UnsupportedStage(name, has_learned_state=True)
            stages.append(Normalization(wrapper, _UNBOUNDED) if is_standard else unsupported)
        elif stages:
            clip_range = get_clip_range(wrapper)
            if clip_range == _UNBOUNDED:
                continue
            previous = stages[-1]
            if (
                clip_range
                and isinstance(previous, Normalization)
                and previous.clip_range == _UNBOUNDED
            ):
                stages[-1] = Normalization(previous.wrapper, clip_range)
            else:
                stages.append(UnsupportedStage(name))


def _inspect_remote_env(env: SubprocVecEnv, preprocessing: Preprocessing) -> None:
    # Only small values are requested: a reply that cannot be pickled would terminate the worker.
    description = env.env_method("__str__", indices=0)[0]
    # It is "<Monitor<Pendulum instance>>", or "<Monitor<Pendulum<Pendulum-v1>>>" with a spec.
    names = re.findall(r"<(\w+)(?=<)", description)
    if " instance>" not in description:
        names = names[:-1]
    known_names = {*gym.wrappers.__all__, "Monitor", "ActionRange"}
    preprocessing.remote_wrapper_names += [name for name in names if name not in known_names]
    preprocessing.has_remote_statistics = env.has_attr("obs_rms")


def _create_frame_stack_stage(layer: VecFrameStack) -> FrameStack:
    stack = layer.stacked_obs
    parts = getattr(stack, "sub_stacked_observations", {None: stack})
    orders = {key: "first" if part.channels_first else "last" for key, part in parts.items()}
    return FrameStack(stack.n_stack, orders.get(None, orders), stack.observation_space)


def _merge_vec_stages(explicit: list[Stage], attached: list[Stage]) -> list[Stage]:
    """Add the attached frame stacks to the explicit stages, ordered by their shapes."""
    if any(isinstance(stage, FrameStack) for stage in explicit):
        return explicit
    merged = list(explicit)
    for stack in attached:
        if isinstance(stack, FrameStack) and stack.input_space is not None:
            inner_indices = [
                index
                for index, stage in enumerate(merged)
                if isinstance(stage, FrameStack)
                or (
                    isinstance(stage, Normalization)
                    and get_shapes(stage.wrapper.observation_space) == get_shapes(stack.input_space)
                )
            ]
            merged.insert(max(inner_indices, default=-1) + 1, stack)
    return merged
