"""Closed-form gradients, which replace the many nodes of an autograd graph by one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .numerics import is_traced

#: Maps one gradient for each output to one for each input, which autograd reduces to its shape.
type GradientFunction = Callable[..., tuple[Tensor | None, ...]]
#: A function's outputs, and the closure that computes its gradients.
type AnalyticResult = tuple[tuple[Tensor, ...], GradientFunction]


class _AnalyticGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, function: Callable[..., AnalyticResult], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, context.compute_gradients = function(*inputs)
        context.function = function
        context.save_for_backward(*inputs)
        return outputs

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved_tensors  # It raises if an input was modified in place.
        if not torch.is_grad_enabled():
            return None, *context.compute_gradients(*grad_outputs)
        # create_graph=True needs the intermediate results' graph, so repeat the call in autograd.
        # Aliases keep each derivative partial where one input was computed from another.
        aliases = [tensor.view_as(tensor) for tensor in inputs]
        outputs, _ = context.function(*aliases)
        variables = [alias for alias in aliases if alias.requires_grad]
        gradients = iter(torch.autograd.grad(outputs, variables, grad_outputs, create_graph=True))
        return None, *(next(gradients) if alias.requires_grad else None for alias in aliases)


def apply_with_analytic_gradient(
    function: Callable[..., AnalyticResult], *inputs: Tensor
) -> tuple[Tensor, ...]:
    """Return the outputs of `function(*inputs)`, with its closure as their backward pass.

    Traced graphs and higher derivatives differentiate the function's own operations instead.

    Args:
        function: Returns its outputs, each differentiable in every input, and a closure. The
            closure must not refer to an output, which would form a reference cycle.
        inputs: The function's arguments.
    """
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if needs_gradient and not any(is_traced(tensor) for tensor in inputs):
        return _AnalyticGradient.apply(function, *inputs)  # type: ignore[no-any-return]
    outputs, _ = function(*inputs)
    return outputs
