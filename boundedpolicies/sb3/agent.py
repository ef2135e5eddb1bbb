"""Any SB3 policy with a Box action space, stock or bounded, as a distribution on [−1, 1]."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from ..distributions import BoundedDistribution, Noise
from ..heads import ActionBox, ActionHead, Head, OutputLayer, StockActionHead, StockHead
from ..heads.latent_noise import LatentNoise
from ..heads.output_layer import compute_log_std
from .normalization import normalize_observations
from .options import BoundedPolicy

#: The standard deviation that represents a deterministic policy.
_NEGLIGIBLE_STD = 1e-8


def unwrap_compiled(module: Any) -> Any:
    """Return the module that `torch.compile` wrapped, or `module` itself if it is not compiled."""
    while hasattr(module, "_orig_mod"):
        module = module._orig_mod
    return module


class Agent:
    """A policy, with the observation statistics that it was trained under.

    Args:
        policy: A stock or bounded policy, which may be compiled.
        normalizers: The wrappers that normalise its observations, from the innermost on.
        noise_period: The number of steps for which a gSDE policy keeps its noise weights.

    Attributes:
        policy: The policy, without any `torch.compile` wrapper.
        network: The module that has the output layers: the actor, or else the policy.
        action_head: The mapping from that module's outputs to a distribution.
        head: The equivalent options. Stock SAC is "tanh", stock PPO is "clipped-naive", and a
            deterministic policy such as TD3's is "clipped" with no noise.
    """

    def __init__(
        self, policy: BasePolicy, normalizers: Sequence[VecNormalize] = (), noise_period: int = 1
    ) -> None:
        self.policy: Any = unwrap_compiled(policy)
        self.network: Any = unwrap_compiled(getattr(self.policy, "actor", self.policy))
        self.normalizers = normalizers
        self.noise_period = noise_period
        self.box = ActionBox(self.policy.action_space)
        self.on_policy = isinstance(self.policy, ActorCriticPolicy)
        self.recurrent = hasattr(self.policy, "lstm_actor")
        self.stochastic = self.on_policy or hasattr(self.network, "log_std")
        self.action_head: ActionHead
        self.gsde: LatentNoise | None
        if isinstance(self.policy, BoundedPolicy):
            self.action_head = self.network.action_head
            self.gsde = self.network.gsde
        else:
            squash_output = self.policy.squash_output
            options = (
                StockHead.from_algorithm_type(not squash_output)
                if self.stochastic
                else Head("clipped")
            )
            self.action_head = StockActionHead(options, self.box, squash_output=squash_output)
            use_sde = getattr(self.network, "use_sde", False)
            self.gsde = LatentNoise(self.network.action_dist) if use_sde else None
        self.head = self.action_head.options

    @classmethod
    def from_model(cls, model: Any, normalizers: Sequence[VecNormalize] = ()) -> Self:
        """Wrap a model's policy, with the gSDE noise period that it was trained with."""
        periods = [model.sde_sample_freq] if model.sde_sample_freq > 0 else []
        if hasattr(model, "rollout_buffer"):
            periods.append(model.n_steps)
        elif model.use_sde and model.train_freq.unit == TrainFrequencyUnit.STEP:
            periods.append(model.train_freq.frequency)
        return cls(model.policy, normalizers, min(periods, default=sys.maxsize))

    @torch.no_grad()
    def sample_action(self, distribution: BoundedDistribution, step: int, noise: Noise) -> Tensor:
        """Sample an action on [−1, 1] from the last result of `get_distribution`.

        Args:
            distribution: Shape (batch_size, len(box.variable_dimensions)).
            step: The index within the episode, which decides when gSDE resamples its weights.
            noise: The source of random numbers.
        """
        if not self.gsde:
            return distribution.rsample(noise=noise)
        features = self._features
        if step % self.noise_period == 0:
            self._gsde_weights = noise.normal(features.unsqueeze(2).expand(-1, -1, self.box.size))
        gsde_noise = self.gsde.get_noise(
            features, self.network.log_std, self.box, self._gsde_weights
        )
        return distribution.rsample(noise=gsde_noise)

    def get_distribution(
        self, observations: Any, lstm_states: Any = None
    ) -> tuple[BoundedDistribution, Any]:
        """Return the action distribution, and the new LSTM states.

        The distribution is on [−1, 1], with shape (batch_size, len(box.variable_dimensions)).

        Args:
            observations: A batch of observations before normalisation.
            lstm_states: None at the start of an episode, and always for a feedforward policy.
        """
        obs, _ = self.policy.obs_to_tensor(normalize_observations(observations, self.normalizers))
        if not self.gsde:
            return self.get_distribution_from_tensors(obs, lstm_states)
        with self.record_features() as recorded_features:
            result = self.get_distribution_from_tensors(obs, lstm_states)
        self._features = recorded_features[-1]
        return result

    @property
    def location_layer(self) -> Any:
        return self.network.action_net if self.on_policy else self.network.mu

    @contextlib.contextmanager
    def record_features(self) -> Iterator[list[Tensor]]:
        """Yield a list that receives the location layer's input in each forward pass."""
        recorded_features: list[Tensor] = []

        def record_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            recorded_features.append(inputs[0])

        with self.location_layer.register_forward_pre_hook(record_input):
            yield recorded_features

    def compute_outputs(self, features: Tensor) -> list[Tensor]:
        """Return `action_head`'s outputs for `features` of shape (batch_size, feature_count)."""
        if isinstance(self.network, OutputLayer):
            return self.network.compute_outputs(features)
        log_std = compute_log_std(features, self.network.log_std, self.gsde)
        return [self.location_layer(features), log_std]

    @torch.no_grad()
    def get_distribution_from_tensors(
        self, obs: PyTorchObs, lstm_states: Any = None
    ) -> tuple[BoundedDistribution, Any]:
        """Return the result of `get_distribution`, for normalised observation tensors.

        It calls the policy's own methods, so that a subclass's overrides take effect.
        """
        if isinstance(self.action_head, StockActionHead):
            mean, std, lstm_states = self._get_stock_gaussian(obs, lstm_states)
            return self.action_head.convert_gaussian(mean, std), lstm_states
        if not self.on_policy:
            return self.network.get_unit_distribution(obs), None
        sb3_distribution, lstm_states = self._get_on_policy_distribution(obs, lstm_states)
        return sb3_distribution.distribution, lstm_states

    def _get_stock_gaussian(self, obs: PyTorchObs, lstm_states: Any) -> tuple[Tensor, Tensor, Any]:
        """Return a stock policy's mean, its standard deviation and its new LSTM states."""
        if not self.stochastic:
            action = self.policy._predict(obs, deterministic=True)
            return action, torch.full_like(action, _NEGLIGIBLE_STD), None
        if self.on_policy:
            sb3_distribution, lstm_states = self._get_on_policy_distribution(obs, lstm_states)
        else:
            mean, log_std, kwargs = self.network.get_action_dist_params(obs)
            sb3_distribution = self.network.action_dist.proba_distribution(mean, log_std, **kwargs)
        gaussian = sb3_distribution.distribution
        return gaussian.loc, gaussian.scale, lstm_states

    def _get_on_policy_distribution(self, obs: Any, lstm_states: Any) -> tuple[Any, Any]:
        if not self.recurrent:
            return self.policy.get_distribution(obs), None
        batch_size = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
        device = self.policy.device
        if lstm_states is None:
            lstm = self.policy.lstm_actor
            zeros = torch.zeros(lstm.num_layers, batch_size, lstm.hidden_size, device=device)
            lstm_states = (zeros, zeros)
        episode_starts = torch.zeros(batch_size, device=device)
        return self.policy.get_distribution(obs, lstm_states, episode_starts)  # type: ignore[no-any-return]
