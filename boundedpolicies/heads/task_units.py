"""Conversions between a task's units, in which stock PPO works, and [−1, 1]."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..distributions.base import MIN_BOUNDARY_EPSILON
from .box import ActionBox
from .options import STOCK_SPREAD, Head

_FINITE_DIFFERENCE_STEP = 1e-6
_MIN_PROBE_LOG_SCALE = -12


class UnitTransform(NamedTuple):
    """An affine map from a network's first two outputs to the family's parameters.

    location = location_offset + location_gain × outputs[0], and
    log σ = log_scale_shift + outputs[1]. Each field has one value for each variable dimension.
    """

    location_offset: Tensor
    location_gain: Tensor
    log_scale_shift: Tensor

    @classmethod
    def create_identity(cls, dimension_count: int) -> Self:
        zeros = torch.zeros(dimension_count, dtype=torch.float64, device="cpu")
        return cls(zeros, torch.ones_like(zeros), zeros)


def compute_log_unit_length(box: ActionBox) -> Tensor:
    """Return log(2 / range), the log-length of one task unit on [−1, 1], with shape (box.size,).

    It is 0 in constant dimensions.
    """
    return (2 / box.range).log().nan_to_num(posinf=0)


def compute_float32_spacing(box: ActionBox) -> Tensor:
    """Return the largest gap between float32 actions, on [−1, 1], with shape (box.size,).

    It is 0 in constant dimensions.
    """
    magnitude = torch.maximum(box.low.abs(), box.high.abs()).float()
    spacing = 2 * (magnitude.nextafter(2 * magnitude) - magnitude) / box.range
    return spacing.where(box.range > 0, 0)


def compute_boundary_epsilon(box: ActionBox) -> float:
    """Return the distance from a bound, on [−1, 1], that storing an action can round away."""
    return max(MIN_BOUNDARY_EPSILON, 2 * float(compute_float32_spacing(box).max()))


def compute_task_unit_transform(options: Head, box: ActionBox) -> UnitTransform:
    """Return the float32 transform under which a family starts and moves as stock PPO's Gaussian.

    With outputs of zero, the action is 0 ± 1 in the task's units, as far as that fits in the box,
    and it moves by one task unit for each unit of the location output. A dimension whose range is
    at most 2 gets the identity. In a discrete family the unit is at least one bin, so that the
    policy explores the neighbouring bins.

    Args:
        options: The options of the box's variable dimensions.
        box: The action space.
    """
    low = box.select_variable_dimensions(box.low).double()
    high = box.select_variable_dimensions(box.high).double()
    bin_widths = [cls.get_bin_width() if cls.is_discrete else 0.0 for cls in options.families]
    bin_width = low.new_tensor(bin_widths)
    is_discrete = bin_width > 0
    unit_length = (2 / (high - low)).maximum(bin_width).clamp_max(2 * STOCK_SPREAD)
    initial_action = ((low + high) / (low - high)).clamp(unit_length - 1, 1 - unit_length)
    is_off_centre = initial_action != 0

    min_log_scale = torch.tensor([family.log_scale_range[0] for family in options.families])
    min_log_scale = min_log_scale.to(unit_length)
    log_scale = min_log_scale.clamp_min(_MIN_PROBE_LOG_SCALE).expand_as(unit_length)
    extra_outputs = unit_length.new_zeros(len(unit_length), options.output_count - 2)

    def compute_action(location: Tensor) -> Tensor:
        distribution = options.create_distribution(location, log_scale, extra_outputs)
        # A discrete action is a step function of the location, so it has no useful derivative.
        return location.where(is_discrete, options.get_deterministic_action(distribution))

    def compute_action_and_gradient(location: Tensor) -> tuple[Tensor, Tensor]:
        action = compute_action(location)
        shifted_action = compute_action(location + _FINITE_DIFFERENCE_STEP)
        return action, (shifted_action - action) / _FINITE_DIFFERENCE_STEP

    def compute_gain(gradient: Tensor) -> Tensor:
        return unit_length / gradient.where(is_off_centre, 1).maximum(unit_length)

    # Find the offset by bisection, because each family squashes its location differently.
    offset = torch.zeros_like(unit_length)
    for exponent in range(3, -30, -1):
        action, gradient = compute_action_and_gradient(offset)
        is_saturated = gradient < unit_length
        direction = torch.where(is_saturated, -offset, initial_action - action).sign()
        offset += 2.0**exponent * direction * is_off_centre

    _, location_gradient = compute_action_and_gradient(offset)
    std = options.create_distribution(offset, log_scale, extra_outputs).stddev
    scale_gradient = (std / log_scale.exp()).masked_fill(is_discrete, 1)
    shift = compute_gain(scale_gradient).log().clamp_min(min_log_scale)
    return UnitTransform(offset.float(), compute_gain(location_gradient).float(), shift.float())
