"""A clamp whose gradient can move an out-of-range parameter back into range."""

from typing import Any

import torch
from torch import Tensor

from ..distributions.numerics import can_read_values


class _InwardGradientClamp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, low: float, high: float) -> Tensor:
        clamped = values.clamp(low, high)
        context.save_for_backward(values - clamped)
        return clamped

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (excess,) = context.saved_tensors
        return gradient * (gradient * excess >= 0), None, None


def clamp_with_inward_gradient(values: Tensor, low: float, high: float) -> Tensor:
    """Clamp `values` to [low, high]. Outside it, pass only gradients whose descent leads back."""
    if not values.requires_grad:
        return values.clamp(low, high)
    if can_read_values(values) and values.numel():
        minimum, maximum = values.detach().aminmax()
        if low <= minimum.item() and maximum.item() <= high:
            return values
    return _InwardGradientClamp.apply(values, low, high)  # type: ignore[no-any-return]
