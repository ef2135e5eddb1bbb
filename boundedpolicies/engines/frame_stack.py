"""Reproduces a model's `VecFrameStack` in evaluation, and after a checkpoint is loaded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecFrameStack

from ..environments import Env, FloatObservations
from ..sb3.agent import Agent
from ..sb3.normalization import get_normalizers
from ..sb3.preprocessing import get_vec_stages
from ..sb3.stages import wrap_env


def prepare_agent(model: BaseAlgorithm, envs: Sequence[Env]) -> tuple[Agent, list[Env]]:
    """Return an agent and environments that together preprocess observations as `model.env` does.

    Args:
        model: A result of `build_model`.
        envs: Environments of its task. The returned ones are these, or wrap them.
    """
    if not isinstance(model.env, VecFrameStack):
        return Agent.from_model(model, get_normalizers(model.env)), list(envs)
    # Frames are stacked after they are normalised, so the environments have to do both.
    stages = get_vec_stages(model.env)
    wrapped_envs = [
        wrap_env(FloatObservations(env), stages, model.observation_space) for env in envs
    ]
    return Agent.from_model(model), wrapped_envs


def restore_frame_stack(model: Any) -> None:
    """Set any `VecFrameStack` of `model` to the last observation, which a checkpoint restored."""
    if isinstance(model.env, VecFrameStack) and model._last_obs is not None:
        stack = model.env.stacked_obs
        if isinstance(model._last_obs, dict):
            for key, substack in stack.sub_stacked_observations.items():
                substack.stacked_obs = np.array(model._last_obs[key])
        else:
            stack.stacked_obs = np.array(model._last_obs)
