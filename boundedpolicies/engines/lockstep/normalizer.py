"""SB3's `VecNormalize`, for a stack of runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.running_mean_std import RunningMeanStd
from torch import Tensor

from ...sb3.normalization import get_statistics_by_key


class StackedNormalizer:
    """Running statistics per run, with the options of the models' `VecNormalize` wrappers.

    A method does nothing if the option that it needs, `norm_obs` or `norm_reward`, is off. The
    statistics are on the host. A tensor on another device is normalised with those that
    `copy_statistics_to_device` last copied, so that a gradient step transfers nothing.
    """

    def __init__(self, models: Sequence[Any], observation_size: int, device: torch.device) -> None:
        n_runs = len(models)
        self._vec_normalizers = [model.get_vec_normalize_env() for model in models]
        self._options = self._vec_normalizers[0]  # The runs share epsilon and the clipping limits.
        self.norm_obs = self._options is not None and self._options.norm_obs
        self.norm_reward = self._options is not None and self._options.norm_reward
        self._obs_rms = RunningMeanStd(shape=(n_runs, 1, observation_size))
        self._return_rms = RunningMeanStd(shape=(n_runs, 1, 1))
        self._returns = np.zeros((n_runs, models[0].n_envs, 1))
        self._gamma = np.reshape([model.gamma for model in models], (n_runs, 1, 1))
        self._device_obs_mean = torch.zeros(n_runs, observation_size, 1, device=device)
        self._device_obs_std = torch.ones_like(self._device_obs_mean)
        self._device_return_std = torch.ones(n_runs, 1, 1, device=device)

    def copy_statistics_to_device(self) -> None:
        """Update the device's copy of the statistics in place. A CPU needs no copy."""
        if self._device_obs_mean.is_cpu:
            return
        if self.norm_obs:
            self._device_obs_mean.copy_(torch.from_numpy(self._obs_rms.mean.mT))
            self._device_obs_std.copy_(torch.from_numpy(self._compute_std(self._obs_rms).mT))
        if self.norm_reward:
            self._device_return_std.copy_(torch.from_numpy(self._compute_std(self._return_rms)))

    def update_obs_rms(self, observations: NDArray[Any]) -> None:
        """Add observations of shape (n_runs, n_envs, observation_size) to the statistics."""
        if self.norm_obs:
            _update_rms(self._obs_rms, observations)

    def update_return_rms(self, rewards: NDArray[Any], dones: NDArray[np.bool_]) -> None:
        """Add the discounted returns to the statistics. Both arrays are (n_runs, n_envs, 1)."""
        if self.norm_reward:
            self._returns = self._returns * self._gamma + rewards
            _update_rms(self._return_rms, self._returns)
            self._returns *= ~dones

    def normalize_observations(self, observations: Tensor) -> Tensor:
        """Standardise and clip observations of shape (n_runs, observation_size, n_samples)."""
        if not self.norm_obs:
            return observations
        if observations.is_cpu:
            mean = _convert_like(self._obs_rms.mean.mT, observations)
            std = _convert_like(self._compute_std(self._obs_rms).mT, observations)
        else:
            mean = self._device_obs_mean
            std = self._device_obs_std
        limit = self._options.clip_obs
        return (observations - mean).div_(std).clamp_(-limit, limit).float()

    def normalize_rewards(self, rewards: Tensor) -> Tensor:
        """Scale and clip rewards, of any three-dimensional shape whose first axis is the run."""
        if not self.norm_reward:
            return rewards
        if rewards.is_cpu:
            std = _convert_like(self._compute_std(self._return_rms), rewards)
        else:
            std = self._device_return_std
        limit = self._options.clip_reward
        return (rewards / std).clamp_(-limit, limit).float()

    def clip_terminal_observations(self, next_observations: Tensor, dones: Tensor) -> Tensor:
        """Return the next observations as SB3's `_store_transition` puts them in a replay buffer.

        `VecNormalize` keeps no raw copy of an episode's last observation, so SB3 unnormalises the
        normalised one, which was clipped to `clip_obs` standard deviations and cast to float32.

        Args:
            next_observations: Raw, (n_runs, n_envs, observation_size), on the CPU.
            dones: (n_runs, n_envs, 1), true where the observation is an episode's last.
        """
        if not self.norm_obs or not dones.any():
            return next_observations
        mean = torch.from_numpy(self._obs_rms.mean)
        std = torch.from_numpy(self._compute_std(self._obs_rms))
        normalized = self.normalize_observations(next_observations.mT).mT
        return torch.where(dones, normalized * std + mean, next_observations)

    def _compute_std(self, rms: RunningMeanStd) -> NDArray[np.float64]:
        std: NDArray[np.float64] = np.sqrt(rms.var + self._options.epsilon)
        return std

    def get_state(self, run_index: int) -> Any:
        """Return one run's statistics and discounted returns, for `set_state`."""
        moments = [
            (rms.mean[run_index], rms.var[run_index], rms.count)
            for rms in (self._obs_rms, self._return_rms)
        ]
        return moments, self._returns[run_index]

    def set_state(self, run_index: int, state: Any) -> None:
        moments, returns = state
        self._returns[run_index] = returns
        for rms, (mean, var, count) in zip((self._obs_rms, self._return_rms), moments, strict=True):
            rms.mean[run_index] = mean
            rms.var[run_index] = var
            rms.count = count

    def copy_to_vec_normalize(self, run_index: int, model: Any, observations: NDArray[Any]) -> None:
        """Give a run's `VecNormalize` and model the state that training in SB3 would have left.

        Args:
            run_index: The run's index in the stack.
            model: The run's SB3 model.
            observations: The run's current raw observations, (n_envs, observation_size).
        """
        vec_normalize = self._vec_normalizers[run_index]
        if vec_normalize is None:
            return
        vec_normalize.ret_rms.mean = self._return_rms.mean[run_index, 0, 0]
        vec_normalize.ret_rms.var = self._return_rms.var[run_index, 0, 0]
        vec_normalize.ret_rms.count = self._return_rms.count
        space = vec_normalize.observation_space
        if self.norm_obs:
            means = _unflatten_by_key(space, self._obs_rms.mean[run_index])
            variances = _unflatten_by_key(space, self._obs_rms.var[run_index])
            for key, obs_rms in get_statistics_by_key(vec_normalize).items():
                obs_rms.mean = means[key][0]
                obs_rms.var = variances[key][0]
                obs_rms.count = self._obs_rms.count

        # Loaders infer from these two attributes that a saved model needs its statistics.
        raw_observations = {}
        for key, values in _unflatten_by_key(space, observations).items():
            subspace = space if key is None else space[key]
            raw_observations[key] = values.astype(subspace.dtype)
        model._last_original_obs = raw_observations.get(None, raw_observations)
        model._last_obs = vec_normalize.normalize_obs(model._last_original_obs)


def _convert_like(statistic: NDArray[np.float64], like: Tensor) -> Tensor:
    """Return a CPU tensor with the dtype of `like`. NumPy's cast is faster than torch's."""
    is_float64 = like.dtype == torch.float64
    return torch.from_numpy(statistic if is_float64 else statistic.astype(np.float32))


def _update_rms(rms: RunningMeanStd, values: NDArray[Any]) -> None:
    """Update each run's statistics with a batch of shape (n_runs, n_envs, size)."""
    count = values.shape[1]
    # For these small arrays, `ndarray.mean` is slower.
    mean = np.add.reduce(values, axis=1, keepdims=True) / count
    variance = np.add.reduce(np.square(values - mean), axis=1, keepdims=True) / count
    rms.update_from_moments(mean, variance, count)


def _unflatten_by_key(space: Any, rows: NDArray[Any]) -> dict[Any, NDArray[Any]]:
    """Copy rows (n_rows, observation_size) into an array (n_rows, *shape) per key of a Dict space.

    A Box has the single key None.
    """
    subspaces: Any = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
    arrays = {}
    start = 0
    for key, subspace in subspaces.items():
        stop = start + spaces.flatdim(subspace)
        arrays[key] = rows[:, start:stop].reshape(-1, *subspace.shape).copy()
        start = stop
    return arrays
