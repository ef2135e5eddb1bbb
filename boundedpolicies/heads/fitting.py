"""Fits output layers so that their family matches given actions and standard deviations."""

from collections.abc import Callable
from itertools import combinations_with_replacement

import torch
from torch import Tensor, nn

_ITERATION_COUNT = 25
_INITIAL_DAMPING = 1e-2
# Less damping would fit closer, but with weights so large that further training is unstable.
_MIN_DAMPING = 1e-4
# A squashing family cannot reach a bound, so fitting one would make its weights diverge.
MAX_TARGET_ACTION = 0.998
# Where a family cannot match both, the action matters more than its standard deviation.
_STD_WEIGHT = 0.1


def fit_linear_outputs(
    compute_statistics: Callable[[Tensor], tuple[Tensor, Tensor]],
    inputs: list[Tensor],
    initial_weights: list[Tensor],
    targets: tuple[Tensor, Tensor],
    action_weights: Tensor,
) -> list[Tensor]:
    """Return each output's weights, fitted by Levenberg–Marquardt in each action dimension.

    Args:
        compute_statistics: Maps outputs of shape (output, state, dimension) to the deterministic
            action and the standard deviation, each of shape (state, dimension).
        inputs: For each output, a tensor of shape (state, input).
        initial_weights: For each output, a tensor of shape (input, dimension).
        targets: The deterministic action and the standard deviation to match, on [−1, 1].
        action_weights: The factor on each action's residual, with shape (state, dimension).
    """
    target_action = targets[0].clamp(-MAX_TARGET_ACTION, MAX_TARGET_ACTION)
    target_std = targets[1]
    input_sizes = [len(matrix) for matrix in initial_weights]

    def compute_residuals(weights: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the outputs, the action's and std's residuals, and each dimension's loss."""
        matrices = weights.split(input_sizes)
        outputs = torch.stack([x @ matrix for x, matrix in zip(inputs, matrices, strict=True)])
        action, std = compute_statistics(outputs.requires_grad_())
        residuals = [action_weights * (action - target_action), _STD_WEIGHT * (std - target_std)]
        return outputs, residuals, torch.stack(residuals).detach().square().sum((0, 1))

    weights = torch.cat(initial_weights)
    dimension_count = weights.shape[1]
    damping = weights.new_full([dimension_count], _INITIAL_DAMPING)
    float32_inputs = [x.float() for x in inputs]
    for _ in range(_ITERATION_COUNT):
        outputs, residuals, loss = compute_residuals(weights)
        jacobian = torch.stack(
            [torch.autograd.grad(r.sum(), outputs, retain_graph=True)[0] for r in residuals]
        )
        grad_outputs = (jacobian * torch.stack(residuals).detach().unsqueeze(1)).sum(0)
        grad_weights = torch.cat([x.T @ grad for x, grad in zip(inputs, grad_outputs, strict=True)])
        steps = [
            _solve_step(float32_inputs, jacobian[..., i], grad_weights[:, i], damping[i])
            for i in range(dimension_count)
        ]
        candidate_weights = weights - torch.stack(steps, dim=1)
        _, _, candidate_loss = compute_residuals(candidate_weights)
        is_improved = candidate_loss < loss
        weights = candidate_weights.where(is_improved, weights)
        damping = (damping / 4).where(is_improved, damping * 8).clamp_min(_MIN_DAMPING)
    return list(weights.split(input_sizes))


def _solve_step(
    inputs: list[Tensor], jacobian: Tensor, gradient: Tensor, damping: Tensor
) -> Tensor:
    """Return one dimension's step, for a Jacobian of shape (residual, output, state).

    The Gauss–Newton matrix takes nearly all of a fit's time. It affects only the step's direction,
    so it is accumulated in float32.
    """
    products = (jacobian.unsqueeze(1) * jacobian.unsqueeze(2)).sum(0)
    scale = products.max() + 1e-30
    state_weights = nn.functional.hardshrink(products / scale, 1e-20).float()  # Denormals are slow.
    blocks: dict[tuple[int, int], Tensor] = {}
    for (row, left), (column, right) in combinations_with_replacement(enumerate(inputs), 2):
        blocks[row, column] = left.T @ (state_weights[row, column].unsqueeze(1) * right)
        blocks[column, row] = blocks[row, column].T
    indices = range(len(inputs))
    rows = [torch.cat([blocks[row, column] for column in indices], dim=1) for row in indices]
    curvature = torch.cat(rows).double()
    curvature.diagonal().add_(damping * (curvature.diagonal().mean() + 1e-30))
    return torch.linalg.solve(curvature, gradient / scale)  # type: ignore[no-any-return]
