"""The original soft actor-critic, with a state-value network."""

import copy
from typing import Any

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.sac.policies import SACPolicy
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from ..errors import InputError


class SoftValueNetwork(BaseModel):
    """V(s), with the architecture of one of the policy's critics."""

    features_extractor: Any

    def __init__(self, policy: SACPolicy) -> None:
        extractor = policy.make_features_extractor()
        super().__init__(
            policy.observation_space,
            policy.action_space,
            features_extractor=extractor,
            normalize_images=policy.normalize_images,
        )
        net_arch: Any = policy.critic_kwargs["net_arch"]
        self.net = nn.Sequential(
            *create_mlp(extractor.features_dim, 1, net_arch, policy.activation_fn)
        )

    def forward(self, obs: PyTorchObs) -> Tensor:
        return self.net(self.extract_features(obs, self.features_extractor))  # type: ignore[no-any-return]


class SACv1(SAC):
    """SAC of Haarnoja et al. (2018): Q bootstraps from the target copy of a soft value network.

    It takes SAC's arguments. The temperature is fixed; the paper's reward scale is 1 / ent_coef.

    Args:
        ent_coef: The temperature, which must be a number.
    """

    def __init__(self, *args: Any, ent_coef: float = 0.2, **kwargs: Any) -> None:
        if isinstance(ent_coef, str):
            raise InputError(f"SACv1 needs a fixed temperature, a number, but got {ent_coef=}.")
        super().__init__(*args, ent_coef=ent_coef, **kwargs)  # type: ignore[misc]

    def _setup_model(self) -> None:
        super()._setup_model()
        self.value = SoftValueNetwork(self.policy).to(self.device)
        self.value_target = copy.deepcopy(self.value).eval()
        options = {"lr": self.lr_schedule(1), **self.policy.optimizer_kwargs}
        self.value.optimizer = self.policy.optimizer_class(self.value.parameters(), **options)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        assert self.replay_buffer is not None
        self.policy.set_training_mode(True)
        self._update_learning_rate([net.optimizer for net in (self.actor, self.critic, self.value)])
        for _ in range(gradient_steps):
            if self.use_sde:
                self.actor.reset_noise()
            batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
            action, log_prob = self.actor.action_log_prob(batch.observations)
            min_q_value = torch.cat(self.critic(batch.observations, action), dim=1).amin(
                dim=1, keepdim=True
            )
            soft_value = min_q_value - self.ent_coef_tensor * log_prob.unsqueeze(1)
            self._apply_gradients("actor", -soft_value.mean())
            value_loss = mse_loss(self.value(batch.observations), soft_value.detach()) / 2
            self._apply_gradients("value", value_loss)

            with torch.no_grad():
                discount = self.gamma if batch.discounts is None else batch.discounts
                next_value = self.value_target(batch.next_observations)
                target_q_value = batch.rewards + (1 - batch.dones) * discount * next_value
            q_values = self.critic(batch.observations, batch.actions)
            losses = [mse_loss(q_value, target_q_value) for q_value in q_values]
            self._apply_gradients("critic", torch.stack(losses).sum() / 2)

            if self._n_updates % self.target_update_interval == 0:
                polyak_update(self.value.parameters(), self.value_target.parameters(), self.tau)
                buffer_pairs = zip(self.value.buffers(), self.value_target.buffers(), strict=True)
                for source, target in buffer_pairs:
                    target.copy_(source)
            self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/ent_coef", self.ent_coef_tensor.item())

    def _apply_gradients(self, network_name: str, loss: Tensor) -> None:
        optimizer = getattr(self, network_name).optimizer
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        self.logger.record_mean(f"train/{network_name}_loss", loss.item())

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "value", "value.optimizer", "value_target"], variables
