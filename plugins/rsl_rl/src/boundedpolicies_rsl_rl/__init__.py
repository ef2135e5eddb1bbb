"""Every boundedpolicies family as an action distribution for rsl_rl's PPO."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from rsl_rl.modules.distribution import Distribution
from torch import Tensor, nn

from boundedpolicies import BoundedDistribution
from boundedpolicies.errors import InputError, format_unknown_name
from boundedpolicies.heads import ActionBox, ActionHead, Head
from boundedpolicies.heads.bounds_penalty import add_to_loss
from boundedpolicies.heads.weights import MarkedNetwork

type Bound = float | Sequence[float]


class _OutputHead(MarkedNetwork):
    """An action head with its log σ. Calling it maps network outputs to deterministic actions."""

    location_layer = "markers"

    def __init__(self, options: Head, box: ActionBox) -> None:
        super().__init__()
        in_task_units = options.spread is None and box.has_wide_dimension
        self.action_head = ActionHead(options, box, on_policy=True, in_task_units=in_task_units)
        initial_log_std = self.action_head.get_initial_log_std().float()
        self.log_std = nn.Parameter(initial_log_std, requires_grad=options.learn_spread)
        self.markers = nn.Identity()  # Its buffers name the family in a checkpoint.
        self.set_units(in_task_units)

    def get_outputs(self, mlp_output: Tensor) -> tuple[Tensor, ...]:
        """Split the network's output into the action head's outputs, in float32."""
        mlp_output = mlp_output.float()
        location = mlp_output[..., 0, :]
        log_std = self.log_std.expand_as(location)
        if self.action_head.output_count == 2:
            return location, log_std
        return location, log_std, mlp_output[..., 1:, :].mT

    def forward(self, mlp_output: Tensor) -> Tensor:
        head = self.action_head
        distribution = head.get_distribution(self.get_outputs(mlp_output))
        action = head.options.get_deterministic_action(distribution)
        return head.box.to_env_action(action).view_as(mlp_output[..., 0, :])


class BoundedActionDistribution(Distribution):  # type: ignore[misc]  # rsl_rl has no types.
    """An actor's output distribution, for `distribution_cfg`. Actions are in the task's units.

    As in rsl_rl's `GaussianDistribution`, log σ is one parameter for each action dimension. The
    network gives the location and any further outputs of the family, (..., output, output_dim).
    Log-probabilities and entropies are those on [−1, 1], summed over the action dimensions.

    Args:
        output_dim: The number of action dimensions, which rsl_rl supplies.
        distribution: The family, or a list with one for each action dimension.
        action_range: The lower and upper bound, each a number or a list with `output_dim` entries.
        options: The other options of `boundedpolicies.heads.Head`, such as `spread`.
    """

    def __init__(
        self,
        output_dim: int,
        distribution: Any,
        action_range: tuple[Bound, Bound] = (-1.0, 1.0),
        **options: Any,
    ) -> None:
        super().__init__(output_dim)
        self.box = _create_box(action_range, output_dim)
        self.output_head = _OutputHead(_create_options(distribution, options), self.box)

    @property
    def action_head(self) -> ActionHead:
        return self.output_head.action_head

    @property
    def input_dim(self) -> list[int]:
        return [self.action_head.output_count - 1, self.output_dim]

    def init_mlp_weights(self, mlp: Any) -> None:
        """Start the outputs after the location at zero, as every family expects."""
        nn.init.zeros_(mlp.output_layer.weight[self.output_dim :])
        nn.init.zeros_(mlp.output_layer.bias[self.output_dim :])

    def update(self, mlp_output: Tensor) -> None:
        if self.action_head.options.bounds_penalty and mlp_output.requires_grad:
            penalties = self.action_head.compute_bounds_penalties(mlp_output[..., 0, :])
            (mlp_output,) = add_to_loss(penalties.mean(), mlp_output)
        self._outputs = self.output_head.get_outputs(mlp_output)
        self._distribution: BoundedDistribution = self.action_head.get_distribution(self._outputs)

    def sample(self) -> Tensor:
        with torch.no_grad():  # PPO also samples in each update, and discards the result.
            return self.box.from_unit(self._distribution.sample_to_store())

    def log_prob(self, outputs: Tensor) -> Tensor:
        actions = self.box.to_unit(outputs).view(self._distribution.batch_shape)
        epsilon = self.action_head.boundary_epsilon
        return self._distribution.log_likelihood(actions, epsilon).sum(-1)

    @property
    def entropy(self) -> Tensor:
        return self._distribution.entropy_at(self.action_head.options.action_resolution).sum(-1)

    @property
    def mean(self) -> Tensor:
        return self.box.from_unit(self._distribution.mean)

    @property
    def std(self) -> Tensor:
        """The standard deviation of the executed action."""
        unit_std = self.box.insert_constant_dimensions(self._distribution.stddev)
        return unit_std * self.box.range.to(unit_std) / 2

    @property
    def params(self) -> tuple[Tensor, ...]:
        return self._outputs

    def kl_divergence(
        self, old_params: tuple[Tensor, ...], new_params: tuple[Tensor, ...]
    ) -> Tensor:
        old_distribution = self.action_head.get_distribution(old_params)
        new_distribution = self.action_head.get_distribution(new_params)
        return torch.distributions.kl_divergence(old_distribution, new_distribution).sum(-1)

    def deterministic_output(self, mlp_output: Tensor) -> Tensor:
        action: Tensor = self.output_head(mlp_output)
        return action

    def as_deterministic_output_module(self) -> nn.Module:
        return copy.deepcopy(self.output_head)


def _create_box(action_range: tuple[Bound, Bound], output_dim: int) -> ActionBox:
    try:
        low, high = (
            np.broadcast_to(np.asarray(bound, np.float32), output_dim) for bound in action_range
        )
        space = Box(low, high)
    except (TypeError, ValueError) as error:
        raise InputError(
            "action_range must be (low, high) with low <= high, each a number or a list of "
            f"{output_dim}, but is {action_range!r}."
        ) from error
    return ActionBox(space)


def _create_options(distribution: Any, options: dict[str, Any]) -> Head:
    valid_names = [field.name for field in dataclasses.fields(Head)]
    for name in options:
        if name not in valid_names:
            raise InputError(format_unknown_name("distribution_cfg key", name, valid_names))
    return Head(distribution, **options)
