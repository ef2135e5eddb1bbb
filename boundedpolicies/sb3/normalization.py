"""Reads and applies `VecNormalize` statistics. `preprocessing` decides which a model needs."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from ..errors import InputError


def get_vec_layers(env: VecEnv | None) -> list[VecEnv]:
    """Return `env` and every `VecEnv` inside it, innermost first."""
    return [] if env is None else [*get_vec_layers(vars(env).get("venv")), env]


def get_normalizers(env: VecEnv | None) -> list[VecNormalize]:
    """Return the `VecNormalize` layers of `env` that normalise observations, innermost first."""
    layers = get_vec_layers(env)
    return [layer for layer in layers if isinstance(layer, VecNormalize) and layer.norm_obs]


def load_statistics(path: Path) -> VecNormalize:
    """Load a file that `VecNormalize.save` wrote. This runs its pickled code."""
    try:
        statistics = pickle.loads(path.read_bytes())
    except Exception as error:
        raise InputError(f"Cannot load {path}: {error!r}") from None
    if not isinstance(statistics, VecNormalize):
        raise InputError(f"{path} is not a file that `VecNormalize.save` wrote.")
    return statistics


def normalize_observations(observations: Any, layers: Sequence[VecNormalize]) -> Any:
    """Apply each layer's statistics to `observations`, without updating them."""
    for layer in layers:
        observations = layer.normalize_obs(observations)
    return observations


def get_statistics_by_key(layer: Any) -> dict[Any, Any]:
    """Return a wrapper's `RunningMeanStd` by Dict key, or under None for a Box observation."""
    return layer.obs_rms if isinstance(layer.obs_rms, dict) else {None: layer.obs_rms}


def has_vec_normalize_trace(model: BaseAlgorithm) -> bool:
    """Return whether the last observations that SB3 saves with a model imply `VecNormalize`."""
    last_observation = model._last_obs
    raw_observation = model._last_original_obs
    if isinstance(model, OnPolicyAlgorithm):
        return raw_observation is not None
    if last_observation is None or raw_observation is None:
        return False
    # Off-policy models keep a raw observation either way, but normalising casts to float32.
    return _get_dtypes(last_observation) != _get_dtypes(raw_observation)


def _get_dtypes(observation: Any) -> list[Any]:
    parts = observation.values() if isinstance(observation, dict) else [observation]
    return [part.dtype for part in parts]
