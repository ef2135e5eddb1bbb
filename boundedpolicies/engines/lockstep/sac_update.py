"""One gradient step of SB3's `SAC.train`, for a stack of independent runs.

The networks are differentiated by hand, through `BatchedMLP` and `BatchedCritics`. Autograd covers
only the action distribution, from the actor's outputs to the action and its log-probability.

A step neither reads a tensor's value on the host nor copies one from it, so a GPU never waits.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .actors import StackedHeads, compute_gradients
from .adam import StackedAdam
from .critics import BatchedCritics, create_critics
from .networks import BatchedMLP, create_rollout_mlp, create_training_mlp
from .stack import Stack
from .transfer import ParameterViews, get_layer_views, get_views_with_adam_state
from .weights import StackedWeights, get_extra_output_layers, get_layer_widths, get_linear_layers


class ReplayBatch(NamedTuple):
    """Transitions, each field of shape (n_runs, field_size, batch_size)."""

    observations: Tensor
    actions: Tensor  # On [−1, 1].
    next_observations: Tensor
    rewards: Tensor
    not_terminated: Tensor  # 0 after termination, and 1 otherwise, even after truncation.


class SACLosses(NamedTuple):
    """One gradient step's values under SB3's names, each of shape (n_runs,)."""

    ent_coef: Tensor
    ent_coef_loss: Tensor
    critic_loss: Tensor
    actor_loss: Tensor


class StackedSAC:
    """Every run's networks, temperature α and optimisers.

    Attributes:
        actor: One network per run. Its outputs are the locations, the log-scales and any extra
            outputs.
        critic, critic_target: `n_critics` consecutive networks per run.
        log_temperature: log α, of shape (n_runs, 1, 1).
    """

    def __init__(self, stack: Stack) -> None:
        model = stack.first_model
        models = stack.models
        self.stack = stack
        self.heads = StackedHeads(stack)
        self.n_runs = len(stack)
        self.n_critics = model.critic.n_critics
        self.gamma = stack.to_column(m.gamma for m in models)
        self.target_entropy = stack.to_column(float(m.target_entropy) for m in models)
        tau = stack.to_column(m.tau for m in models)
        self.tau = tau.repeat_interleave(self.n_critics).unsqueeze(1)  # One row per critic.

        dtype = getattr(torch, stack.first_run.precision)
        output_size = self.heads.output_count * stack.action_size
        actor_widths = [*get_layer_widths(model.actor.latent_pi), output_size]
        critic_widths = get_layer_widths(model.critic.q_networks[0])
        critic_count = self.n_runs * self.n_critics
        self.actor = StackedWeights(self.n_runs, actor_widths, stack.device, dtype)
        self.critic = StackedWeights(critic_count, critic_widths, stack.device, dtype)
        self.critic_target = StackedWeights(critic_count, critic_widths, stack.device, dtype)
        self._use_tanh = model.policy.activation_fn is nn.Tanh

        # A fixed temperature is `ent_coef_tensor`. A learned one is loaded with the weights.
        self._learns_temperature = [m.log_ent_coef is not None for m in models]
        self._temperature_mask = torch.tensor(self._learns_temperature, device=stack.device)
        temperature = stack.to_column(getattr(m, "ent_coef_tensor", 1) for m in models)
        self.log_temperature = temperature.log()

        defaults = model.actor.optimizer.defaults
        self.actor_optimizer = StackedAdam(self.n_runs, [self.actor.flat], defaults)
        self.critic_optimizer = StackedAdam(self.n_runs, [self.critic.flat], defaults)
        self.temperature_optimizer = StackedAdam(self.n_runs, [self.log_temperature], defaults)

    # The MLPs are created on first use, so that the warm-up steps do not wait for Numba's import.

    @cached_property
    def _rollout_mlp(self) -> BatchedMLP:
        return create_rollout_mlp(self.actor, self.stack.first_model.n_envs, self._use_tanh)

    @cached_property
    def _actor_mlp(self) -> BatchedMLP:
        return create_training_mlp(self.actor, self.stack.first_model.batch_size, self._use_tanh)

    @cached_property
    def _critics(self) -> BatchedCritics:
        batch_size = self.stack.first_model.batch_size
        action_size = self.stack.action_size
        return create_critics(self.critic, self.n_critics, action_size, batch_size, self._use_tanh)

    def sample_actions(self, observations: Tensor) -> Tensor:
        """Map (n_runs, observation_size, n_envs) to (n_runs, n_envs, action_size), on [−1, 1]."""
        self._rollout_mlp.input.copy_(observations)
        outputs = self._rollout_mlp.forward(self.actor, save_for_backward=False)
        return self.heads.sample(*self._split_outputs(outputs))

    def _split_outputs(self, outputs: Tensor) -> list[Tensor]:
        """Return views of the actor's (n_runs, output_size, batch_size), as `heads` takes them."""
        size = self.stack.action_size
        if self.heads.output_count == 2:
            return list(outputs.mT.split_with_sizes([size, size], dim=2))
        extra_size = (self.heads.output_count - 2) * size
        location, log_scale, extra = outputs.mT.split_with_sizes([size, size, extra_size], dim=2)
        return [location, log_scale, extra.unflatten(2, (size, -1))]

    def update_schedules(self, progress_remaining: float) -> None:
        """Set the learning rates. `progress_remaining` falls from 1 to 0, as in SB3."""
        learning_rates = [model.lr_schedule(progress_remaining) for model in self.stack.models]
        for optimizer in (self.actor_optimizer, self.critic_optimizer, self.temperature_optimizer):
            optimizer.learning_rates = learning_rates

    def update(
        self, batch: ReplayBatch, update_target: bool, losses: list[SACLosses] | None = None
    ) -> None:
        """Update the temperature, the critics, the actor and, if `update_target`, the targets.

        The gradients need no loss values, so those are computed only to append them to `losses`.
        """
        # Both passes share one MLP, so the one that is differentiated must be the last.
        next_outputs = self._forward_actor(batch.next_observations, save_for_backward=False)
        outputs = self._forward_actor(batch.observations, save_for_backward=True)
        for output in outputs:
            output.requires_grad_()

        # a ~ π(·|s), and then a′ ~ π(·|s′), in the order in which SB3 draws their noise.
        actions, log_probs = self.heads.soft_sample(*outputs)
        next_actions, next_log_probs = self.heads.soft_sample(*next_outputs)

        # As in SB3, this step's losses use α from before its update.
        temperature = self.log_temperature.exp()
        self._update_temperature(log_probs.detach())

        # y = r + γ (min Q′(s′, a′) − α log π(a′|s′))
        critics = self._critics
        critics.set_input(batch.next_observations, next_actions.mT)
        next_q_values = critics.compute_min_q(self.critic_target)
        next_values = next_q_values.addcmul(temperature, next_log_probs, value=-1)
        discounts = self.gamma * batch.not_terminated
        target_q_values = batch.rewards.addcmul(discounts, next_values)

        # Minimise ½ Σᵢ mean (Qᵢ(s, a) − y)², for the stored actions.
        critics.set_input(batch.observations, batch.actions)
        td_errors, grad_weight = critics.compute_td_gradient(self.critic, target_q_values)
        self.critic_optimizer.step([grad_weight])
        self.critic.sync_compute_weights()

        critics.set_input(None, actions.detach().mT)
        q_values, grad_q = critics.compute_min_q_gradient(self.critic)
        if losses is not None:
            losses.append(
                self._compute_losses(temperature, log_probs.detach(), td_errors, q_values)
            )
        self._update_actor(outputs, actions, log_probs, grad_q, temperature)

        if update_target:  # θ′ ← (1 − τ) θ′ + τ θ
            self.critic_target.flat.lerp_(self.critic.flat, self.tau)
            self.critic_target.sync_compute_weights()

    def _compute_losses(
        self, temperature: Tensor, log_probs: Tensor, td_errors: Tensor, q_values: Tensor
    ) -> SACLosses:
        """`td_errors` has a row per critic, and `q_values` is the critics' minimum."""
        temperature_losses = -temperature.log() * (log_probs + self.target_entropy)
        actor_losses = temperature * log_probs - q_values
        return SACLosses(
            ent_coef=temperature.flatten(),
            ent_coef_loss=temperature_losses.mean(dim=(1, 2)),
            critic_loss=td_errors.square().mean(dim=2).sum(dim=1) / 2,
            actor_loss=actor_losses.mean(dim=(1, 2)),
        )

    def summarize_losses(self, losses: list[SACLosses]) -> list[dict[str, float]]:
        """Return each run's means over the gradient steps of one update, by SB3's tags."""
        means = torch.stack([torch.stack(step_losses) for step_losses in losses]).mean(dim=0)
        tags = [f"train/{name}" for name in SACLosses._fields]
        scalars_by_run = [dict(zip(tags, values, strict=True)) for values in means.T.tolist()]
        for run_index, scalars in enumerate(scalars_by_run):
            scalars["train/learning_rate"] = self.actor_optimizer.learning_rates[run_index]
            if not self._learns_temperature[run_index]:
                del scalars["train/ent_coef_loss"]
        return scalars_by_run

    def _update_temperature(self, log_probs: Tensor) -> None:
        """Minimise L = −log α · mean(log π + target entropy), in the runs that learn α."""
        if any(self._learns_temperature):
            grad_log_temperature = -log_probs.mean(dim=2, keepdim=True) - self.target_entropy
            self.temperature_optimizer.step([grad_log_temperature], self._temperature_mask)

    def _update_actor(
        self,
        outputs: list[Tensor],
        actions: Tensor,
        log_probs: Tensor,
        grad_q: Tensor,
        temperature: Tensor,
    ) -> None:
        """Minimise L = mean(α log π(a|s) − min Q(s, a)).

        Args:
            outputs: The actor's last outputs, from which autograd has recorded the next two.
            actions: The reparameterised samples, (n_runs, batch_size, action_size).
            log_probs: Their log-probabilities, (n_runs, 1, batch_size).
            grad_q: d min Q / da at those actions, (n_runs, action_size, batch_size).
            temperature: α, (n_runs, 1, 1).
        """
        batch_size = log_probs.shape[2]
        # dL/da = −(d min Q / da) / batch_size, and dL/d log π = α / batch_size
        grad_actions = grad_q.mT.contiguous() / -batch_size
        grad_log_probs = (temperature / batch_size).expand_as(log_probs)

        # Backpropagate through the distribution, and then through the actor.
        grad_location, grad_log_scale, *grad_extra = compute_gradients(
            [actions, log_probs], outputs, [grad_actions, grad_log_probs]
        )
        grad_log_scale = grad_log_scale * self.heads.learns_spread  # 0 if the spread is fixed.
        gradients = [grad_location, grad_log_scale, *grad_extra]
        grad_output = torch.cat([gradient.flatten(2).mT for gradient in gradients], dim=1)
        grad_weight = self._actor_mlp.compute_grad_weight(self.actor, grad_output)
        self.actor_optimizer.step([grad_weight])
        self.actor.sync_compute_weights()

    def _forward_actor(self, observations: Tensor, save_for_backward: bool) -> list[Tensor]:
        """Map (n_runs, observation_size, batch_size) to new tensors, as `heads` takes them."""
        self._actor_mlp.input.copy_(observations)
        outputs = self._split_outputs(self._actor_mlp.forward(self.actor, save_for_backward))
        return [output.clone(memory_format=torch.contiguous_format) for output in outputs]

    def get_parameter_views(self, model: Any, run_index: int) -> ParameterViews:
        """Pair each parameter and optimiser tensor of a run's SB3 model with its stacked view."""

        def get_actor_views(flat: Tensor) -> ParameterViews:
            actor = model.actor
            modules = get_linear_layers(actor.latent_pi, actor.mu, actor.log_std)
            modules += get_extra_output_layers(actor)
            return get_layer_views(modules, self.actor, run_index, flat)

        def get_critic_views(critic: Any, flat: Tensor) -> ParameterViews:
            for index, network in enumerate(critic.q_networks, start=run_index * self.n_critics):
                yield from get_layer_views(get_linear_layers(network), self.critic, index, flat)

        def get_temperature_views(column: Tensor) -> ParameterViews:
            yield model.log_ent_coef, column[run_index, 0]

        yield from get_views_with_adam_state(
            get_actor_views, model.actor.optimizer, self.actor_optimizer, run_index
        )
        get_online_views = partial(get_critic_views, model.critic)
        yield from get_views_with_adam_state(
            get_online_views, model.critic.optimizer, self.critic_optimizer, run_index
        )
        yield from get_critic_views(model.critic_target, self.critic_target.flat)
        if self._learns_temperature[run_index]:
            optimizer = model.ent_coef_optimizer
            yield from get_views_with_adam_state(
                get_temperature_views, optimizer, self.temperature_optimizer, run_index
            )
