"""PPO's actors and critics, with the value loss and the optimiser's step."""

from typing import Protocol

import torch
from torch import Tensor

from .networks import create_rollout_mlp, create_training_mlp, should_use_kernels
from .ppo_parameters import PPOParameters
from .weights import StackedWeights

# With more environments, the batch fills a vector, and the weights need no transposed copy.
_MAX_ROW_SAMPLE_COUNT = 8


class ActorCritic(Protocol):
    """Preallocated buffers for minibatches of one size. The next call may overwrite a result."""

    def forward_actor(self, observations: Tensor) -> Tensor:
        """Map (n_runs, observation_size, batch_size) to (n_runs, output_size, batch_size)."""

    def forward_critic(self) -> Tensor:
        """Return the values, (n_runs, 1, batch_size), of the last `forward_actor`'s input."""

    def apply_gradients(
        self,
        grad_output: Tensor,
        grad_log_std: Tensor,
        old_values: Tensor,
        returns: Tensor,
        active: Tensor | None,
    ) -> Tensor:
        """Add the value loss to the loss of the last `forward_actor`, and take one step of Adam.

        Args:
            grad_output: That loss's gradient in the result of `forward_actor`.
            grad_log_std: Its gradient in log σ, (n_runs, action_size).
            old_values, returns: (n_runs, 1, batch_size).
            active: (n_runs,), true for the runs to update. None stands for all.

        Returns:
            Each clipped value minus its return, (n_runs, 1, batch_size), in inactive runs too.
        """


class RolloutActor(Protocol):
    """The actors' forward pass for one sample per environment."""

    def load_weights(self) -> None:
        """Call this between a change of the actors' weights and the next `forward`."""

    def forward(self, observations: Tensor) -> Tensor:
        """Map CPU observations (n_runs, n_envs, observation_size) to (n_runs, n_envs, outputs).

        The result is contiguous, and the next call may overwrite it.
        """


def create_actor_critic(parameters: PPOParameters, batch_size: int) -> ActorCritic:
    """Return the fastest implementation for the networks' device and widths."""
    if should_use_kernels(parameters.actor) and should_use_kernels(parameters.critic):
        from .fused_ppo import FusedActorCritic  # Imports Numba.

        return FusedActorCritic(parameters, batch_size)
    return SeparateActorCritic(parameters, batch_size)


def create_rollout_actor(parameters: PPOParameters, n_envs: int) -> RolloutActor:
    """Return the fastest implementation for the actors' device and `n_envs`."""
    if should_use_kernels(parameters.actor) and n_envs <= _MAX_ROW_SAMPLE_COUNT:
        from .fused_ppo import RowActor  # Imports Numba.

        return RowActor(parameters.actor, n_envs, parameters.use_tanh)
    return ColumnActor(parameters.actor, n_envs, parameters.use_tanh)


class SeparateActorCritic:
    """Implements `ActorCritic` with one `BatchedMLP` for each network, on any device."""

    def __init__(self, parameters: PPOParameters, batch_size: int) -> None:
        self._parameters = parameters
        self._actor_mlp = create_training_mlp(parameters.actor, batch_size, parameters.use_tanh)
        self._critic_mlp = create_training_mlp(parameters.critic, batch_size, parameters.use_tanh)
        self._error_weights = (2 * parameters.vf_coef / batch_size).view(-1, 1, 1)
        self._clip_range = parameters.clip_range_vf.view(-1, 1, 1)

    def forward_actor(self, observations: Tensor) -> Tensor:
        self._actor_mlp.input.copy_(observations)
        return self._actor_mlp.forward(self._parameters.actor)

    def forward_critic(self) -> Tensor:
        self._critic_mlp.input.copy_(self._actor_mlp.input)
        return self._critic_mlp.forward(self._parameters.critic)

    def apply_gradients(
        self,
        grad_output: Tensor,
        grad_log_std: Tensor,
        old_values: Tensor,
        returns: Tensor,
        active: Tensor | None,
    ) -> Tensor:
        parameters = self._parameters
        values = self.forward_critic()
        changes = values - old_values
        is_clipped = changes.abs() > self._clip_range
        clipped_values = old_values + self._clip_range.copysign(changes)
        errors = torch.where(is_clipped, clipped_values, values) - returns
        grad_values = (errors * self._error_weights).masked_fill_(is_clipped, 0)
        gradients = [
            self._actor_mlp.compute_grad_weight(parameters.actor, grad_output),
            self._critic_mlp.compute_grad_weight(parameters.critic, grad_values),
            grad_log_std,
        ]
        parameters.optimizer.step(gradients, active, parameters.max_grad_norm)
        return errors


class ColumnActor:
    """Implements `RolloutActor` with a `BatchedMLP`, which has one column for each sample."""

    def __init__(self, actor: StackedWeights, n_envs: int, use_tanh: bool) -> None:
        self._actor = actor
        self._mlp = create_rollout_mlp(actor, n_envs, use_tanh)
        self._input = self._mlp.input.mT

    def load_weights(self) -> None:
        """Do nothing, as `forward` reads the weights themselves."""

    def forward(self, observations: Tensor) -> Tensor:
        self._input.copy_(observations)
        return self._mlp.forward(self._actor, save_for_backward=False).mT.contiguous()
