"""One minibatch step of SB3's `PPO.train`, for a stack of independent runs.

The networks and the loss are differentiated by hand. Autograd covers only the action distribution,
from the actor's outputs to the log-probability and the entropy. No step reads a tensor's value.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .actor_critic import create_actor_critic, create_rollout_actor
from .actors import StackedHeads, compute_gradients
from .adam import StackedAdam
from .networks import create_rollout_mlp
from .ppo_parameters import PPOParameters
from .rollout_buffer import RolloutBatch
from .stack import Stack
from .transfer import ParameterViews, get_layer_views, get_views_with_adam_state
from .weights import StackedWeights, get_extra_output_layers, get_layer_widths, get_linear_layers


class Minibatch(NamedTuple):
    """The constants of one gradient step, each of shape (n_runs, field_size, batch_size).

    With the normalised advantage A, the probability ratio r and the clip range ε, a sample's
    policy loss is −min(A r, A clip(r, 1 − ε, 1 + ε)), which equals max(−A r, −A − |A| ε).
    """

    observations: Tensor
    actions: Tensor
    old_log_probs: Tensor
    old_values: Tensor
    returns: Tensor
    ratio_weights: Tensor  # −A / batch_size
    min_policy_losses: Tensor  # (−A − |A| ε) / batch_size


class PPOLosses(NamedTuple):
    """One minibatch's values under SB3's names, each of shape (n_runs,)."""

    loss: Tensor
    approx_kl: Tensor
    policy_gradient_loss: Tensor
    value_loss: Tensor
    entropy_loss: Tensor
    clip_fraction: Tensor


class StackedPPO:
    """Every run's networks and optimiser.

    Attributes:
        actor: One network per run. Its outputs are the locations, and then any extra outputs.
        critic: One network per run, for the state's value.
        log_std: The state-independent log-scale, of shape (n_runs, action_size).
        max_kl: (n_runs,), the approximate KL divergence above which a run's update stops early.
            It is None if no run has a `target_kl`.
    """

    def __init__(self, stack: Stack) -> None:
        models = stack.models
        policy = stack.first_model.policy
        n_runs = len(stack)
        self.stack = stack
        self.heads = StackedHeads(stack)
        self.ent_coef = stack.to_column(m.ent_coef for m in models)
        self.vf_coef = stack.to_column(m.vf_coef for m in models).flatten()
        self.clip_range_vf = torch.full_like(self.vf_coef, math.inf)
        self.max_kl: Tensor | None = None
        if any(m.target_kl for m in models):
            self.max_kl = stack.to_column(1.5 * (m.target_kl or math.inf) for m in models).flatten()
        self._has_fixed_spread = not all(m.policy.log_std.requires_grad for m in models)
        self._uses_entropy = any(m.ent_coef for m in models)

        output_size = (self.heads.output_count - 1) * stack.action_size  # All but log σ.
        actor_widths = [*get_layer_widths(policy.mlp_extractor.policy_net), output_size]
        critic_widths = get_layer_widths(*_get_critic_modules(policy))
        self.actor = StackedWeights(n_runs, actor_widths, stack.device)
        self.critic = StackedWeights(n_runs, critic_widths, stack.device)
        self.log_std = torch.zeros(n_runs, stack.action_size, device=stack.device)
        trained_tensors = [self.actor.flat, self.critic.flat, self.log_std]
        self.optimizer = StackedAdam(n_runs, trained_tensors, policy.optimizer.defaults)

        self._log_std_rows = self.log_std.unsqueeze(1)

        parameters = PPOParameters(
            actor=self.actor,
            critic=self.critic,
            use_tanh=policy.activation_fn is nn.Tanh,
            optimizer=self.optimizer,
            max_grad_norm=stack.to_column(m.max_grad_norm for m in models).flatten(),
            vf_coef=self.vf_coef,
            clip_range_vf=self.clip_range_vf,
        )
        n_envs = stack.first_model.n_envs
        self._rollout_actor = create_rollout_actor(parameters, n_envs)
        self._rollout_critic = create_rollout_mlp(self.critic, n_envs, parameters.use_tanh)
        # One for each batch size: a rollout's last minibatch can be smaller.
        self._get_networks = functools.cache(functools.partial(create_actor_critic, parameters))

    def update_schedules(self, progress_remaining: float) -> None:
        """Set the learning rates and clip ranges. `progress_remaining` falls from 1 to 0."""
        stack = self.stack
        self.optimizer.learning_rates = [m.lr_schedule(progress_remaining) for m in stack.models]
        self.clip_range = stack.to_column(m.clip_range(progress_remaining) for m in stack.models)
        clip_range_vf = stack.to_column(
            m.clip_range_vf(progress_remaining) if m.clip_range_vf else math.inf
            for m in stack.models
        )
        self.clip_range_vf.copy_(clip_range_vf.flatten())

    def start_rollout(self, length: int) -> None:
        """Prepare for `length` calls of `sample_actions`, with the current weights."""
        self._rollout_actor.load_weights()
        self.heads.start_prefetching(length)

    def sample_actions(self, observations: Tensor) -> Tensor:
        """Map (n_runs, n_envs, observation_size) to actions (n_runs, n_envs, action_size)."""
        actor_outputs = self._rollout_actor.forward(observations)
        outputs = self._get_head_outputs(actor_outputs, self._log_std_rows)
        return self.heads.sample(*outputs, to_store=True)

    def predict_values(self, observations: Tensor) -> Tensor:
        """Map (n_runs, n_envs, observation_size) to values (n_runs, n_envs, 1)."""
        self._rollout_critic.input.copy_(observations.mT)
        return self._rollout_critic.forward(self.critic, save_for_backward=False).mT

    def _get_head_outputs(self, actor_outputs: Tensor, log_std: Tensor) -> list[Tensor]:
        """Convert the actor's (n_runs, sample_count, output_size) to the outputs of `heads`."""
        if self.heads.output_count == 2:  # A split would add a node to autograd's graph.
            return [actor_outputs, log_std]
        action_size = self.stack.action_size
        sizes = [action_size, actor_outputs.shape[2] - action_size]
        location, extra_outputs = torch.split(actor_outputs, sizes, dim=2)
        return [location, log_std, torch.unflatten(extra_outputs, 2, (action_size, -1))]

    def evaluate_chunk(self, chunk: RolloutBatch) -> None:
        """Fill in the `old_values` and `old_log_probs` of a chunk of whole minibatches."""
        n_runs, _, sample_count = chunk.observations.shape
        batch_size = min(self.stack.first_model.batch_size, sample_count)
        actor_outputs = chunk.actions.new_empty(n_runs, self.actor.widths[-1], sample_count)
        networks = self._get_networks(batch_size)
        for start in range(0, sample_count, batch_size):
            samples = slice(start, start + batch_size)
            actor_outputs[:, :, samples] = networks.forward_actor(chunk.observations[:, :, samples])
            chunk.old_values[:, :, samples] = networks.forward_critic()
        head_outputs = self._get_head_outputs(actor_outputs.mT, self._log_std_rows)
        (log_probs,) = self.heads.evaluate_actions(head_outputs, chunk.actions.mT)
        chunk.old_log_probs.copy_(log_probs)

    def split_minibatches(self, chunk: RolloutBatch) -> Iterator[Minibatch]:
        """Compute the constants of a chunk's minibatches together, and yield each minibatch."""
        model = self.stack.first_model
        n_runs, _, sample_count = chunk.advantages.shape
        batch_size = min(model.batch_size, sample_count)
        advantages = chunk.advantages.view(n_runs, -1, batch_size)
        if model.normalize_advantage and batch_size > 1:
            centered = advantages - advantages.mean(dim=2, keepdim=True)
            norm = torch.linalg.vector_norm(centered, dim=2, keepdim=True)
            std = norm / math.sqrt(batch_size - 1)
            ratio_weights = centered.div_(std.add_(1e-8).mul_(-batch_size))
        else:
            ratio_weights = advantages / -batch_size
        ratio_weights = ratio_weights.view(n_runs, 1, sample_count)
        fields = Minibatch(
            observations=chunk.observations,
            actions=chunk.actions,
            old_log_probs=chunk.old_log_probs,
            old_values=chunk.old_values,
            returns=chunk.old_values + chunk.advantages,
            ratio_weights=ratio_weights,
            min_policy_losses=ratio_weights - ratio_weights.abs().mul_(self.clip_range),
        )
        if sample_count == batch_size:
            return iter([fields])
        return map(Minibatch, *(field.split(batch_size, dim=2) for field in fields), strict=True)

    def update(
        self, batch: Minibatch, active: Tensor | None, logged_losses: list[PPOLosses] | None = None
    ) -> Tensor | None:
        """Take one gradient step in the `active` runs that are within `max_kl`.

        The runs are independent, so the sum of their mean losses gives each its own gradient.

        Args:
            batch: The minibatch.
            active: A mask (n_runs,). None stands for all runs, and requires `max_kl` to be None.
            logged_losses: If it is a list, the minibatch's losses are appended to it.

        Returns:
            `active` without the runs that exceed `max_kl`.
        """
        batch_size = batch.observations.shape[2]
        networks = self._get_networks(batch_size)
        # These two are the leaves of autograd's graph.
        actor_outputs = networks.forward_actor(batch.observations).mT.requires_grad_()
        log_std = self._log_std_rows.detach().requires_grad_()
        log_probs, *entropies = self.heads.evaluate_actions(
            self._get_head_outputs(actor_outputs, log_std),
            batch.actions.mT,
            with_entropy=self._uses_entropy or logged_losses is not None,
        )
        log_ratio = log_probs.detach() - batch.old_log_probs
        ratio = log_ratio.exp()
        # An unclipped policy loss is proportional to exp(log_prob), and so is its own derivative.
        grad_log_probs = ratio * batch.ratio_weights
        grad_log_probs.masked_fill_(grad_log_probs < batch.min_policy_losses, 0)
        if self._uses_entropy:
            loss_terms = [log_probs, entropies[0]]
            grad_entropies = (self.ent_coef / -batch_size).expand_as(log_probs)
            grad_loss_terms = [grad_log_probs, grad_entropies]
        else:
            loss_terms = [log_probs]
            grad_loss_terms = [grad_log_probs]
        grad_outputs, grad_log_std = compute_gradients(
            loss_terms, [actor_outputs, log_std], grad_loss_terms
        )
        if self._has_fixed_spread:
            grad_log_std = grad_log_std * self.heads.learns_spread

        if self.max_kl is not None and active is not None:
            active = active & ~(_estimate_kl(log_ratio, ratio) > self.max_kl)
        value_errors = networks.apply_gradients(
            grad_outputs.mT, grad_log_std.squeeze(1), batch.old_values, batch.returns, active
        )
        if logged_losses is not None:
            logged_losses.append(self._compute_losses(batch, log_ratio, value_errors, entropies[0]))
        return active

    def _compute_losses(
        self, batch: Minibatch, log_ratio: Tensor, value_errors: Tensor, entropies: Tensor
    ) -> PPOLosses:
        """Return the values to log. Each tensor argument is (n_runs, 1, batch_size)."""
        ratio = log_ratio.exp()
        unclipped_losses = ratio * batch.ratio_weights
        is_clipped = unclipped_losses < batch.min_policy_losses
        policy_loss = batch.min_policy_losses.where(is_clipped, unclipped_losses).sum(dim=(1, 2))
        value_loss = value_errors.square().mean(dim=(1, 2))
        entropy_loss = -entropies.detach().mean(dim=(1, 2))
        loss = policy_loss + self.vf_coef * value_loss
        return PPOLosses(
            loss=loss + self.ent_coef.flatten() * entropy_loss,
            approx_kl=_estimate_kl(log_ratio, ratio),
            policy_gradient_loss=policy_loss,
            value_loss=value_loss,
            entropy_loss=entropy_loss,
            clip_fraction=((ratio - 1).abs() > self.clip_range).float().mean(dim=(1, 2)),
        )

    def get_parameter_views(self, model: Any, run_index: int) -> ParameterViews:
        """Pair each parameter and optimiser tensor of a run's SB3 model with its stacked view."""
        policy = model.policy
        actor_modules = get_linear_layers(*_get_actor_modules(policy))
        critic_modules = get_linear_layers(*_get_critic_modules(policy))

        def get_views(actor_flat: Tensor, critic_flat: Tensor, log_std: Tensor) -> ParameterViews:
            yield from get_layer_views(actor_modules, self.actor, run_index, actor_flat)
            yield from get_layer_views(critic_modules, self.critic, run_index, critic_flat)
            yield policy.log_std, log_std[run_index]

        return get_views_with_adam_state(get_views, policy.optimizer, self.optimizer, run_index)


def _estimate_kl(log_ratio: Tensor, ratio: Tensor) -> Tensor:
    """Return SB3's `approx_kl`, (n_runs,), from probability ratios (n_runs, 1, batch_size)."""
    return (ratio - 1 - log_ratio).mean(dim=(1, 2))


def _get_actor_modules(policy: Any) -> tuple[nn.Module, ...]:
    return policy.mlp_extractor.policy_net, policy.action_net, *get_extra_output_layers(policy)


def _get_critic_modules(policy: Any) -> tuple[nn.Module, nn.Module]:
    return policy.mlp_extractor.value_net, policy.value_net
