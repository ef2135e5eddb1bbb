"""The three passes that SAC makes through its critics, for a stack of runs."""

from typing import Protocol

import torch
from torch import Tensor

from .networks import create_torch_mlp, should_use_kernels
from .weights import StackedWeights


class BatchedCritics(Protocol):
    """Preallocated buffers for one batch size, and `n_critics` consecutive networks per run.

    A method's result may be a buffer that the next call overwrites.
    """

    def set_input(self, observations: Tensor | None, actions: Tensor) -> None:
        """Copy in tensors (n_runs, size, batch_size). None keeps the last observations."""

    def compute_min_q(self, weights: StackedWeights) -> Tensor:
        """Return minᵢ Qᵢ(s, a), (n_runs, 1, batch_size)."""

    def compute_min_q_gradient(self, weights: StackedWeights) -> tuple[Tensor, Tensor]:
        """Return `compute_min_q`, and its gradient in a, (n_runs, action_size, batch_size)."""

    def compute_td_gradient(
        self, weights: StackedWeights, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Differentiate L = ½ Σᵢ mean (Qᵢ(s, a) − y)², for `targets` y, (n_runs, 1, batch_size).

        Returns:
            Qᵢ(s, a) − y, (n_runs, n_critics, batch_size), and dL/d`weights.flat`.
        """


def create_critics(
    layout: StackedWeights, n_critics: int, action_size: int, batch_size: int, use_tanh: bool
) -> BatchedCritics:
    """Return the fastest implementation. The activation is tanh or ReLU."""
    if should_use_kernels(layout):
        from .fused import FusedCritics  # Imports Numba, which only a process that trains needs.

        return FusedCritics(layout, n_critics, action_size, batch_size, use_tanh)
    return TorchCritics(layout, n_critics, action_size, batch_size, use_tanh)


class TorchCritics(BatchedCritics):
    """Uses a `TorchMLP`, on any device."""

    def __init__(
        self,
        layout: StackedWeights,
        n_critics: int,
        action_size: int,
        batch_size: int,
        use_tanh: bool = False,
    ) -> None:
        self._mlp = create_torch_mlp(layout, batch_size, use_tanh)
        self._action_size = action_size
        self._batch_size = batch_size
        self._run_shape = (len(layout.flat) // n_critics, n_critics)
        self._critic_indices = torch.arange(n_critics, device=layout.flat.device).view(1, -1, 1)
        inputs = self._mlp.input.unflatten(0, self._run_shape)
        self._observation_input = inputs[:, :, :-action_size]
        self._action_input = inputs[:, :, -action_size:]

    def set_input(self, observations: Tensor | None, actions: Tensor) -> None:
        if observations is not None:
            self._observation_input.copy_(observations.unsqueeze(1))
        self._action_input.copy_(actions.contiguous().unsqueeze(1))

    def _compute_q_values(self, weights: StackedWeights) -> Tensor:
        return self._mlp.forward(weights).view(*self._run_shape, self._batch_size)

    def compute_min_q(self, weights: StackedWeights) -> Tensor:
        return self._compute_q_values(weights).amin(dim=1, keepdim=True)

    def compute_min_q_gradient(self, weights: StackedWeights) -> tuple[Tensor, Tensor]:
        min_q_values, min_indices = self._compute_q_values(weights).min(dim=1, keepdim=True)
        # d min Q / dQᵢ is 1 for the lowest critic, and 0 for the others.
        grad_output = (self._critic_indices == min_indices).float().view(-1, 1, self._batch_size)
        grad_input = self._mlp.compute_grad_input(weights, grad_output, self._action_size)
        return min_q_values, grad_input.unflatten(0, self._run_shape).sum(dim=1)

    def compute_td_gradient(
        self, weights: StackedWeights, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        td_errors = self._compute_q_values(weights) - targets
        grad_output = td_errors.view(-1, 1, self._batch_size) / self._batch_size  # dL/dQᵢ
        return td_errors, self._mlp.compute_grad_weight(weights, grad_output)
