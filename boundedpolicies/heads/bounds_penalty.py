"""The `bounds_penalty` option: a term that a policy adds to the loss of an unmodified algorithm."""

from typing import Any

import torch
from torch import Tensor

#: The penalty starts at this distance from the centre of the box, in half-ranges. The value and
#: the formula are those of `bound_loss` in rl_games 1.6.5, algos_torch/a2c_continuous.py.
SOFT_BOUND = 1.1
#: The weight that `diagnose` suggests and `pick` tries. docs/findings.md compares it with others.
SUGGESTED_PENALTY_WEIGHT = 0.1


def compute_squared_excess(location: Tensor) -> Tensor:
    """Return max(|location| − `SOFT_BOUND`, 0)², elementwise, for a location in half-ranges."""
    return (location.abs() - SOFT_BOUND).relu().square()


class _AddToLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, penalty: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        if not torch.compiler.is_compiling():
            context.set_materialize_grads(False)  # An unused output's gradient is then None.
        context.save_for_backward(torch.ones_like(penalty))
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad_penalty,) = context.saved_tensors
        if any(gradient is None for gradient in gradients):
            return None, *gradients
        return grad_penalty, *gradients


def add_to_loss(penalty: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Return copies of `tensors` that add the gradient of `penalty` to a loss that uses them all.

    The added gradient does not depend on the loss's coefficients, which may be zero. No value
    changes, and a loss that omits one of the copies gets no penalty. A graph from `torch.compile`
    cannot detect an omitted output, so it always adds the penalty.

    Args:
        penalty: The term to add. If it is not a scalar, its elements are summed.
        tensors: Tensors of any shape, from which the algorithm computes its loss.
    """
    return _AddToLoss.apply(penalty, *tensors)  # type: ignore[no-any-return]
