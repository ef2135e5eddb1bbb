"""The `BatchedMLP` and `BatchedCritics` that run the compiled kernels: on a CPU, in float32."""

import math

import numpy as np
import torch
from torch import Tensor

from .kernels import critics, mlp
from .kernels.compiler import FloatArray
from .kernels.tiles import LANE_COUNT
from .weights import StackedWeights

_FLOATS_PER_CACHE_LINE = 16


class KernelLayout:
    """Allocates the NumPy buffers that `kernels.mlp` describes, for one batch size."""

    def __init__(self, layout: StackedWeights, batch_size: int) -> None:
        self._batch_size = batch_size
        self.padded_batch_size = math.ceil(batch_size / LANE_COUNT) * LANE_COUNT
        self._input_size, *hidden_widths, _ = layout.widths
        weight_offsets = np.cumsum([0, *layout.sizes[:-1]])
        self._activation_offsets = np.cumsum([0, *(width + 1 for width in hidden_widths)])
        self.table = np.column_stack([weight_offsets, layout.shapes, self._activation_offsets])

    def allocate_zeros(self, matrix_count: int, row_count: int) -> FloatArray:
        """Return zeros of shape (matrix_count, row_count, at least the padded batch size)."""
        # A row stride of an odd number of cache lines maps the rows to different cache sets.
        cache_line_count = math.ceil(self.padded_batch_size / _FLOATS_PER_CACHE_LINE) | 1
        row_length = cache_line_count * _FLOATS_PER_CACHE_LINE
        # Unlike NumPy, torch aligns an allocation to a cache line.
        return torch.zeros(matrix_count, row_count, row_length).numpy()

    def allocate_inputs(self, matrix_count: int) -> FloatArray:
        """Return matrices that end in a row of ones, which multiplies the bias."""
        inputs = self.allocate_zeros(matrix_count, self._input_size + 1)
        inputs[:, -1] = 1
        return inputs

    def allocate_activations(self, matrix_count: int) -> FloatArray:
        """Return matrices with a row of ones after each hidden layer's rows."""
        activations = self.allocate_zeros(matrix_count, self._activation_offsets[-1])
        activations[:, self._activation_offsets[1:] - 1] = 1
        return activations

    def view_as_tensor(self, buffer: FloatArray) -> Tensor:
        """Return a tensor that shares the buffer's memory, without the padding."""
        return torch.from_numpy(buffer[..., : self._batch_size])


class FusedMLP:
    """Implements `BatchedMLP` with `kernels.mlp`."""

    def __init__(self, layout: StackedWeights, batch_size: int, use_tanh: bool = False) -> None:
        self._layout = KernelLayout(layout, batch_size)
        self._use_tanh = use_tanh
        n_networks = len(layout.flat)
        self._inputs = self._layout.allocate_inputs(n_networks)
        self._saved_activations = self._layout.allocate_activations(n_networks)
        self._scratch_activations = self._layout.allocate_activations(1)
        self._outputs = self._layout.allocate_zeros(n_networks, layout.widths[-1])
        self._grad_output = self._layout.allocate_zeros(n_networks, layout.widths[-1])
        self._grad_weight = torch.empty_like(layout.flat)

        self.input = self._layout.view_as_tensor(self._inputs[:, :-1])
        self._output_tensor = self._layout.view_as_tensor(self._outputs)
        self._grad_output_tensor = self._layout.view_as_tensor(self._grad_output)

    def forward(self, weights: StackedWeights, save_for_backward: bool = True) -> Tensor:
        mlp.forward_stack(
            weights.flat.numpy(),
            self._layout.table,
            self._inputs,
            self._saved_activations if save_for_backward else self._scratch_activations,
            self._outputs,
            self._layout.padded_batch_size,
            self._use_tanh,
        )
        return self._output_tensor

    def compute_grad_weight(self, weights: StackedWeights, grad_output: Tensor) -> Tensor:
        self._grad_output_tensor.copy_(grad_output)
        mlp.backward_stack(
            weights.flat.numpy(),
            self._layout.table,
            self._inputs,
            self._saved_activations,
            self._grad_output,
            self._grad_weight.numpy(),
            self._layout.padded_batch_size,
            self._use_tanh,
        )
        return self._grad_weight


class FusedCritics:
    """Implements `BatchedCritics` with `kernels.critics`."""

    def __init__(
        self,
        layout: StackedWeights,
        n_critics: int,
        action_size: int,
        batch_size: int,
        use_tanh: bool = False,
    ) -> None:
        kernel_layout = KernelLayout(layout, batch_size)
        n_runs = len(layout.flat) // n_critics
        inputs = kernel_layout.allocate_inputs(n_runs)
        self._observation_input = kernel_layout.view_as_tensor(inputs[:, : -1 - action_size])
        self._action_input = kernel_layout.view_as_tensor(inputs[:, -1 - action_size : -1])
        self._use_tanh = use_tanh
        self._common_arguments = (
            kernel_layout.table,
            inputs,
            kernel_layout.allocate_activations(n_critics),
            kernel_layout.allocate_zeros(n_critics, 1),
        )
        self._grad_scratch = kernel_layout.allocate_zeros(1, action_size)[0]
        self._min_q_values = torch.empty(n_runs, 1, batch_size)
        self._td_errors = torch.empty(n_runs, n_critics, batch_size)
        self._grad_weight = torch.empty_like(layout.flat)
        self._grad_actions = torch.empty(n_runs, action_size, batch_size)
        self._empty_gradient = torch.empty(n_runs, 0, batch_size)

    def set_input(self, observations: Tensor | None, actions: Tensor) -> None:
        if observations is not None:
            self._observation_input.copy_(observations)
        self._action_input.copy_(actions)

    def compute_min_q(self, weights: StackedWeights) -> Tensor:
        self._call_min_q_kernel(weights, self._empty_gradient)
        return self._min_q_values

    def compute_min_q_gradient(self, weights: StackedWeights) -> tuple[Tensor, Tensor]:
        self._call_min_q_kernel(weights, self._grad_actions)
        return self._min_q_values, self._grad_actions

    def _call_min_q_kernel(self, weights: StackedWeights, grad_input: Tensor) -> None:
        critics.compute_min_q(
            weights.flat.numpy(),
            *self._common_arguments,
            self._min_q_values.numpy(),
            grad_input.numpy(),
            self._grad_scratch,
            self._use_tanh,
        )

    def compute_td_gradient(
        self, weights: StackedWeights, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        critics.compute_td_gradient(
            weights.flat.numpy(),
            *self._common_arguments,
            targets.contiguous().numpy(),
            self._td_errors.numpy(),
            self._grad_weight.numpy(),
            self._use_tanh,
        )
        return self._td_errors, self._grad_weight
