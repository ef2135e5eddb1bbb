"""Bounded policies for PPO and its relatives. Saved models name this module.

As with SB3's own Gaussian, actions enter and leave in the environment's units. That is the one
convention which the rollouts of PPO and of RecurrentPPO, and cloning libraries, all follow.
"""

import functools
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor

from ..distributions import BoundedDistribution
from ..errors import InputError
from ..heads import ActionHead, OutputLayer
from ..heads.bounds_penalty import add_to_loss
from ..heads.task_units import compute_float32_spacing
from ..settings import format_trpo_penalty_error
from .distribution import BoxDistribution
from .options import BoundedPolicy

#: On [−1, 1], the largest acceptable gap between adjacent float32 actions.
_MAX_FLOAT32_SPACING = 1e-3


class BoundedOnPolicy(OutputLayer, BoundedPolicy):
    """Feeds a stock actor-critic's `action_net` and `log_std` to an `ActionHead`."""

    location_layer = "action_net"
    #: During `_call_with_location`, it receives the location output.
    _recorded_locations: list[Tensor] | None = None

    def _build(self, lr_schedule: Schedule) -> None:
        self.box.reject_dimensions(
            compute_float32_spacing(self.box) >= _MAX_FLOAT32_SPACING,
            "is too narrow for its offset: SB3 keeps on-policy actions in float32",
            "Wrap the environment in gymnasium.wrappers.RescaleAction(env, -1.0, 1.0).",
        )
        super()._build(lr_schedule)
        starts_as_stock = self.head.spread is None and not self._options.get("squash_output")
        needs_transform = self.box.has_wide_dimension or (self.use_sde and not self.box.is_unit)
        action_head = ActionHead(
            self.head,
            self.box,
            on_policy=True,
            use_sde=self.use_sde,
            in_task_units=starts_as_stock and needs_transform,
        )
        self.install_action_head(action_head, self._options.get("log_std_init"))
        self._needs_float64 = not all(
            cls.is_float32_accurate for cls in self.head.dimensions_by_class
        )
        # A fixed log_std is now a buffer, and extra outputs add a layer.
        optimizer_kwargs = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        self.optimizer = self.optimizer_class(self.parameters(), **optimizer_kwargs)

    def get_unit_distribution(self, obs: PyTorchObs) -> BoundedDistribution:
        """Return the variable dimensions' distribution on [−1, 1]. Not for a recurrent policy."""
        return self.get_distribution(obs).distribution  # type: ignore[no-any-return,operator]

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> BoxDistribution:
        outputs = self.compute_outputs(latent_pi)
        if self._recorded_locations is not None:
            self._recorded_locations.append(outputs[0])
        if self._needs_float64:  # Cast once here, and not in each method of the distribution.
            outputs = [output.double() for output in outputs]
        action_head = self.action_head
        distribution = action_head.get_distribution(outputs)
        epsilon = action_head.boundary_epsilon
        return BoxDistribution(self, self.box, epsilon, distribution, latent_pi)

    def _call_with_location(self, method: Any, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        """Return the result of a stock `method`, and the location output that it computed."""
        locations: list[Tensor] = []
        self._recorded_locations = locations
        try:
            result = method(*args, **kwargs)
        finally:
            self._recorded_locations = None
        return result, locations[-1]

    def evaluate_actions(self, obs: PyTorchObs, actions: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return the values, log-probs and entropies, as the stock policy does.

        The bounds penalty is added to a loss that uses both the values and the log-probs, as those
        of PPO and A2C do. Behaviour cloning uses no values, so it gets no penalty.
        """
        evaluate_stock = super().evaluate_actions  # type: ignore[misc]
        if not (self.head.bounds_penalty and torch.is_grad_enabled()):
            return evaluate_stock(obs, actions, *args, **kwargs)
        results, location = self._call_with_location(evaluate_stock, obs, actions, *args, **kwargs)
        values, log_probs, entropies = results
        penalties = self.action_head.compute_bounds_penalties(location)
        penalty = self._average_penalties(penalties, actions)
        values, log_probs = add_to_loss(penalty, values, log_probs)
        return values, log_probs, entropies

    def _average_penalties(self, penalties: Tensor, actions: Tensor) -> Tensor:
        """Average `penalties`, of shape (batch_size,), over the samples that the loss includes."""
        return penalties.mean()


class BoundedActorCriticPolicy(BoundedOnPolicy, ActorCriticPolicy):
    """A policy for PPO, A2C and TRPO with any family, for vector, Dict or image input."""

    @functools.cached_property
    def _has_custom_modules(self) -> bool:
        """Whether a user's module might cache an inference-mode tensor, which cannot train."""
        packages = {
            type(module).__module__.partition(".")[0]
            for module in self.modules()
            if module not in (self, self.action_head)
        }
        return not packages <= {"torch", "stable_baselines3"}

    def forward(self, obs: Tensor, deterministic: bool = False) -> Any:
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or self._has_custom_modules:
            return super().forward(obs, deterministic)
        with torch.inference_mode():  # It cuts the overhead of a rollout's many small operations.
            actions, values, log_probs = super().forward(obs, deterministic)
        return actions.clone(), values.clone(), log_probs.clone()

    def get_distribution(self, obs: PyTorchObs) -> Any:
        if not (self.head.bounds_penalty and torch.is_grad_enabled()):
            return super().get_distribution(obs)
        distribution, location = self._call_with_location(super().get_distribution, obs)
        if location.requires_grad and not torch.compiler.is_compiling():
            # A policy cannot see its algorithm, but only TRPO differentiates this result twice.
            location.register_hook(self._refuse_second_derivative)
        return distribution

    def _refuse_second_derivative(self, gradient: Tensor) -> None:
        if torch.is_grad_enabled():  # In a backward pass, this is `create_graph`.
            raise InputError(format_trpo_penalty_error(self.head.bounds_penalty))
