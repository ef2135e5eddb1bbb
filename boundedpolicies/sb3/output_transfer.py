"""Transfers one policy's output layers to another's, exactly or by a fit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..heads.fitting import fit_linear_outputs
from ..heads.shape_fitting import fit_extra_outputs, get_bin_widths
from ..heads.task_units import UnitTransform
from .agent import Agent

#: One state in this many is held out, to measure the fit.
_HOLDOUT_INTERVAL = 4
#: At this σ, in bin widths, a discrete family's mean is a smooth function near its mode.
_SMOOTH_MODE_SCALE = 0.6


def get_action_signature(agent: Agent) -> list[Any]:
    """Return a value that is equal for policies that map equal outputs to equal actions."""
    head = agent.head
    by_dimension = []
    for family in head.families:
        extra_outputs = [torch.zeros(family.output_count - 2)] if family.output_count > 2 else []
        distribution = family.from_policy(*torch.zeros(2), *extra_outputs)
        statistic = head.deterministic or family.deterministic_statistic
        by_dimension.append((type(distribution.corrected()), statistic))
    repeat_count = agent.box.size // len(by_dimension)
    return [*(by_dimension * repeat_count), head.bounded_location]


def _have_equal_families(source: Agent, target: Agent) -> bool:
    def list_families(agent: Agent) -> list[Any]:
        return agent.head.families * (agent.box.size // len(agent.head.families))

    return list_families(source) == list_families(target)


def _get_full_transform(agent: Agent) -> UnitTransform:
    """Return the agent's unit transform for every dimension, on the policy's device."""
    fields = torch.stack(UnitTransform.create_identity(agent.box.size))
    fields[:, agent.box.variable_dimensions] = torch.stack(agent.action_head.get_unit_transform())
    return UnitTransform(*fields.to(agent.policy.device))


def _split_location_layer(agent: Agent) -> tuple[nn.Linear, nn.Module]:
    """Return the linear layer, and what follows it, such as gSDE's `clip_mean`."""
    layer = agent.location_layer
    if isinstance(layer, nn.Linear):
        return layer, nn.Identity()
    if isinstance(layer, nn.Sequential) and isinstance(layer[0], nn.Linear):
        return layer[0], layer[1:]
    raise InputError(
        f"convert needs an output layer that is an nn.Linear, or an nn.Sequential that starts with "
        f"one, but {type(agent.policy).__name__} has {type(layer).__name__}."
    )


@torch.no_grad()
def copy_outputs(source: Agent, target: Agent, with_noise: bool) -> None:
    """Give `target` the source's location on [−1, 1], and its log σ if `with_noise`.

    The noise includes any extra outputs, if both policies interpret those in the same way.
    """
    source_transform = _get_full_transform(source)
    target_transform = _get_full_transform(target)
    source_linear, _ = _split_location_layer(source)
    target_linear, _ = _split_location_layer(target)
    gain_ratio = source_transform.location_gain / target_transform.location_gain
    unit_bias = (
        source_transform.location_offset + source_transform.location_gain * source_linear.bias
    )
    target_linear.weight.copy_(source_linear.weight * gain_ratio.unsqueeze(1))
    target_linear.bias.copy_(
        (unit_bias - target_transform.location_offset) / target_transform.location_gain
    )

    if not with_noise:
        return
    if target.head.output_count > 2 and _have_equal_families(source, target):
        extra_weights = source.network.extra_output_layer.state_dict()
        target.network.extra_output_layer.load_state_dict(extra_weights)
    source_log_std = source.network.log_std
    if isinstance(source_log_std, nn.Module):
        target.network.log_std.load_state_dict(source_log_std.state_dict())
        return
    shift = source_transform.log_scale_shift - target_transform.log_scale_shift
    if source_log_std.shape[-1] == 1:  # Without full_std, gSDE has one column for all dimensions.
        shift = shift.mean()
    target.network.log_std.copy_(source_log_std + shift)


def _compute_statistics(agent: Agent, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the deterministic action and the standard deviation, on [−1, 1]."""
    distribution = agent.action_head.get_distribution(outputs)
    return agent.head.get_deterministic_action(distribution), (distribution.variance + 1e-20).sqrt()


def _compute_smooth_statistics(agent: Agent, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Like `_compute_statistics`, with a differentiable substitute for a discrete action."""
    action, std = _compute_statistics(agent, outputs)
    bin_widths = get_bin_widths(agent.action_head, action)
    if not bin_widths.any():
        return action, std
    location, _, *extra_outputs = outputs
    shift = agent.action_head.get_unit_transform().log_scale_shift.to(action)
    log_scale = (_SMOOTH_MODE_SCALE * bin_widths).where(bin_widths > 0, 1).log() - shift
    log_scale = agent.box.insert_constant_dimensions(log_scale)
    narrow = agent.action_head.get_distribution([location, log_scale, *extra_outputs])
    return narrow.mean.where(bin_widths > 0, action), std


@torch.no_grad()
def _compute_float64_outputs(agent: Agent, features: Tensor) -> list[Tensor]:
    """Return the agent's outputs, each with the leading shape (state_count, box.size)."""
    location, log_scale, *extra_outputs = agent.compute_outputs(features.float())
    return [output.double() for output in (location, log_scale.expand_as(location), *extra_outputs)]


def _get_weight_views(layer: nn.Linear | Tensor) -> list[Tensor]:
    """Return views of shape (input_count, output_count). The last one is the bias, as one row."""
    if isinstance(layer, Tensor):
        return [layer.data.unsqueeze(0)]
    return [layer.weight.data.T, layer.bias.data.unsqueeze(0)]


def fit_outputs(source: Agent, target: Agent, features: Tensor, with_noise: bool) -> dict[str, Any]:
    """Fit the target's output layers to the source, and return the errors on held-out states.

    Args:
        source: The policy to match.
        target: A bounded policy with the same hidden layers.
        features: The output layers' float64 input, with shape (state_count, feature_count).
        with_noise: Whether to fit the noise too: a learned log σ, and the extra outputs if both
            policies have some. gSDE's parameters are never fitted.

    Returns:
        `action_gap` and `spread_gap`: the worst dimension's mean error, as a fraction of the range.
    """
    is_held_out = torch.arange(len(features), device=features.device) % _HOLDOUT_INTERVAL == 0
    training_features = features[~is_held_out]
    source_outputs = _compute_float64_outputs(source, training_features)
    action, std = _compute_statistics(source, source_outputs)
    fits_shape = with_noise and source.head.output_count > 2 and target.head.output_count > 2
    if fits_shape:
        # Start from one peak that covers all of the source's, with the extra outputs at zero.
        action = source.action_head.get_distribution(source_outputs).mean
        for view in _get_weight_views(target.network.extra_output_layer):
            view.zero_()
    fits_log_scale = with_noise and target.head.learn_spread and not target.gsde
    _fit_location_and_scale(target, training_features, action, std, fits_log_scale)
    if fits_shape:
        _fit_extra_output_layer(source, target, training_features)

    held_out = features[is_held_out]
    expected = _compute_statistics(source, _compute_float64_outputs(source, held_out))
    actual = _compute_statistics(target, _compute_float64_outputs(target, held_out))
    errors = (torch.stack(actual) - torch.stack(expected)).abs()
    action_gap, spread_gap = (errors.mean(dim=1).amax(dim=1) / 2).tolist()
    return {"exact": False, "action_gap": action_gap, "spread_gap": spread_gap}


def _fit_extra_output_layer(source: Agent, target: Agent, features: Tensor) -> None:
    source_outputs, target_outputs = (
        [output.float() for output in _compute_float64_outputs(agent, features)]
        for agent in (source, target)
    )
    change = fit_extra_outputs(
        source.action_head, source_outputs, target.action_head, target_outputs, features
    )
    weight, bias = _get_weight_views(target.network.extra_output_layer)
    weight.add_(change[:-1])
    bias.add_(change[-1:])


def _fit_location_and_scale(
    target: Agent, features: Tensor, action: Tensor, std: Tensor, fits_log_scale: bool
) -> None:
    """Fit `action` and `std`, which are on [−1, 1] with shape (state_count, variable_count)."""
    box = target.box
    # Large actions count by their relative error: a very wide box is often used only near 0.
    action_weights = 1 / (1 + box.select_variable_dimensions(box.from_unit(action)).abs())
    action_weights = action_weights / action_weights.mean(0)

    # Each fitted output is linear in the features, or a constant. The others keep their values.
    location_linear, location_activation = _split_location_layer(target)
    layer_views = [_get_weight_views(location_linear)]
    if fits_log_scale:
        layer_views.append(_get_weight_views(target.network.log_std))
    fixed_outputs = _compute_float64_outputs(target, features)[len(layer_views) :]

    def compute_target_statistics(fitted_outputs: Tensor) -> tuple[Tensor, Tensor]:
        location, *other_outputs = map(box.insert_constant_dimensions, fitted_outputs)
        outputs = [location_activation(location), *other_outputs, *fixed_outputs]
        return _compute_smooth_statistics(target, outputs)

    initial_weights = [
        torch.cat(views)[:, box.variable_dimensions].double() for views in layer_views
    ]
    # At the source's location, this family's action may have zero gradient.
    initial_weights[0].zero_()
    features_and_ones = nn.functional.pad(features, (0, 1), value=1)
    inputs = [features_and_ones[:, -len(weights) :] for weights in initial_weights]
    with torch.enable_grad():
        fitted_weights = fit_linear_outputs(
            compute_target_statistics, inputs, initial_weights, (action, std), action_weights
        )
    for views, weights in zip(layer_views, fitted_weights, strict=True):
        blocks = weights.detach().split([len(view) for view in views])
        for view, block in zip(views, blocks, strict=True):
            view[:, box.variable_dimensions] = block.to(view)
