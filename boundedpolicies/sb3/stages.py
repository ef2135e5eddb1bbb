"""The stages of observation preprocessing, and how to apply them to a Gymnasium environment."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation, TransformObservation
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import StackedObservations, VecNormalize, VecTransposeImage

from ..errors import InputError
from .normalization import get_statistics_by_key

type Env = gym.Env[Any, Any]


@dataclass(frozen=True)
class Normalization:
    """clip((observation − mean) / sqrt(var + epsilon), *clip_range), by `wrapper`'s statistics."""

    wrapper: VecNormalize | NormalizeObservation[Any, Any]
    clip_range: tuple[float, float]

    @property
    def name(self) -> str:
        return type(self.wrapper).__name__

    @property
    def sample_count(self) -> float:
        """The number of observations that the statistics were computed from."""
        statistics = get_statistics_by_key(self.wrapper).values()
        return float(min((item.count for item in statistics), default=np.inf))

    def transform(self, observation: Any) -> Any:
        """Normalise an observation or a batch, without updating the statistics."""
        if isinstance(self.wrapper, VecNormalize):
            return self.wrapper.normalize_obs(observation)
        statistics = self.wrapper.obs_rms
        std = np.sqrt(statistics.var + self.wrapper.epsilon)
        return np.clip((observation - statistics.mean) / std, *self.clip_range).astype(np.float32)


@dataclass(frozen=True)
class FrameStack:
    """SB3's `VecFrameStack`. `input_space` is that of one frame, or None if it is unknown."""

    n_stack: int
    channels_order: Any = None
    input_space: gym.Space[Any] | None = None
    name = "VecFrameStack"


@dataclass(frozen=True)
class UnsupportedStage:
    """A wrapper that may change observations, and that cannot be reproduced."""

    name: str
    has_learned_state: bool = False


type Stage = Normalization | FrameStack | UnsupportedStage


def split_space(space: gym.Space[Any]) -> dict[Any, Any]:
    """Return the subspaces of a Dict space by key, or any other space under the key None."""
    return dict(space.spaces) if isinstance(space, gym.spaces.Dict) else {None: space}


def get_shapes(space: gym.Space[Any]) -> dict[Any, Any]:
    """Return each subspace's shape, with images channels first as the policy takes them."""
    return {key: part.shape for key, part in split_space(_transpose_space(space)).items()}


def wrap_env(env: Env, stages: Sequence[Stage], policy_space: gym.Space[Any]) -> Env:
    """Apply `stages`, with frozen statistics, to an environment.

    Args:
        env: An environment, which may already stack frames, unless normalisation comes first.
        stages: The stages to apply, innermost first.
        policy_space: The observation space of the model.
    """
    normalizations = [stage for stage in stages if isinstance(stage, Normalization)]
    required_space = normalizations[0].wrapper.observation_space if normalizations else policy_space
    is_normalized = False
    for stage in stages:
        if isinstance(stage, Normalization):
            env = _wrap_normalization(env, stage)
            is_normalized = True
        elif isinstance(stage, UnsupportedStage):
            if is_normalized or stage.has_learned_state:
                raise InputError(
                    f"The model's observations pass through {stage.name}, which cannot be "
                    "reproduced. Pass an env that includes it as a Gymnasium wrapper. If it leaves "
                    "observations unchanged, pass only the VecNormalize inside it as vec_normalize."
                )
        elif is_normalized or get_shapes(env.observation_space) != get_shapes(required_space):
            env = _FrameStackWrapper(_match_image_layout(env, stage.input_space), stage)
    return env


def _wrap_normalization(env: Env, stage: Normalization) -> Env:
    space = stage.wrapper.observation_space
    env = _match_image_layout(env, space)
    if _get_raw_shapes(env.observation_space) != _get_raw_shapes(space):
        raise InputError(
            f"The {stage.name} statistics are for observations in {space}, but env gives "
            f"{env.observation_space}. If {stage.name} was inside VecFrameStack, pass the env "
            "without frame stacking: frames are stacked after they are normalised."
        )
    # The wrapper deep-copies its arguments, which an unpickled VecNormalize does not support.
    return TransformObservation(env, lambda observation: stage.transform(observation), space)


class _FrameStackWrapper(gym.Wrapper[Any, Any, Any, Any]):
    """`VecFrameStack` for one environment. `FrameStackObservation` would add a new axis."""

    def __init__(self, env: Env, stage: FrameStack) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self._stack = StackedObservations(1, stage.n_stack, space, stage.channels_order)
        self.observation_space = self._stack.stacked_observation_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return _remove_batch_axis(self._stack.reset(_add_batch_axis(observation))), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        stacked, _ = self._stack.update(_add_batch_axis(observation), np.array([False]), [{}])
        return _remove_batch_axis(stacked), *rest


def _add_batch_axis(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _add_batch_axis(part) for key, part in observation.items()}
    return np.asarray(observation)[None]


def _remove_batch_axis(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _remove_batch_axis(part) for key, part in batch.items()}
    return batch[0].copy()


def _get_raw_shapes(space: gym.Space[Any]) -> dict[Any, Any]:
    return {key: part.shape for key, part in split_space(space).items()}


def _is_channels_last(space: Any) -> bool:
    return is_image_space(space) and not is_image_space_channels_first(space)


def _transpose_space(space: Any) -> Any:
    if isinstance(space, gym.spaces.Dict):
        transposed = copy.deepcopy(space)
        for key, part in space.items():
            transposed[key] = _transpose_space(part)
        return transposed
    return VecTransposeImage.transpose_space(space) if _is_channels_last(space) else space


def _match_image_layout(env: Env, expected_space: gym.Space[Any] | None) -> Env:
    """Transpose images to channels first if the next stage came after `VecTransposeImage`."""
    space = env.observation_space
    if expected_space is None or _get_raw_shapes(space) == _get_raw_shapes(expected_space):
        return env
    image_keys = [key for key, part in split_space(space).items() if _is_channels_last(part)]
    if not image_keys:
        return env

    def transpose_images(observation: Any) -> Any:
        if image_keys == [None]:
            return VecTransposeImage.transpose_image(observation)
        images = {key: VecTransposeImage.transpose_image(observation[key]) for key in image_keys}
        return observation | images

    return TransformObservation(env, transpose_images, _transpose_space(space))
