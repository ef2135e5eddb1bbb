"""Forward and backward passes through many MLPs at once, without autograd.

Activations have shape (n_networks, width, batch_size). With the batch as the last axis, even the
narrow first and last layers vectorise. Each layer's input x ends in a row of ones, so its matrix
A = [W | b] applies the bias within the product. For a layer with activation f:

    forward:   z = A x, and the next layer's input is [f(z); 1]
    backward:  dL/dA = (dL/dz) xᵀ
               dL/dz of the layer before = (Wᵀ dL/dz) ⊙ f′, where f′ is computed from x
"""

import functools
import timeit
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from .weights import StackedWeights

# A wider layer exceeds the CPU's cache, and then torch's backward pass is faster.
_MAX_FUSED_WIDTH = 512


class BatchedMLP(Protocol):
    """Preallocated buffers for passes with one batch size, through weights of one layout.

    A method's result may be a buffer that its next call overwrites.

    Attributes:
        input: (n_networks, input_size, batch_size). Write the batch here before `forward`.
    """

    input: Tensor

    def forward(self, weights: StackedWeights, save_for_backward: bool = True) -> Tensor:
        """Return the outputs, (n_networks, output_size, batch_size), in float32.

        After a call with `save_for_backward` true, the gradient can be computed once.
        """

    def compute_grad_weight(self, weights: StackedWeights, grad_output: Tensor) -> Tensor:
        """Return dL/d`weights.flat`, given `grad_output`, which is dL/d(outputs)."""


def should_use_kernels(layout: StackedWeights) -> bool:
    """Return whether the compiled kernels support `layout`, and train it faster than torch."""
    is_supported = layout.flat.is_cpu and layout.dtype == torch.float32
    return is_supported and max(layout.widths[1:]) <= _MAX_FUSED_WIDTH


def create_training_mlp(
    layout: StackedWeights, batch_size: int, use_tanh: bool = False
) -> BatchedMLP:
    """Return the fastest implementation for minibatches. The activation is tanh or ReLU."""
    if should_use_kernels(layout):
        return _create_fused_mlp(layout, batch_size, use_tanh)
    return create_torch_mlp(layout, batch_size, use_tanh)


def create_torch_mlp(layout: StackedWeights, batch_size: int, use_tanh: bool) -> TorchMLP:
    """Return the implementation that uses torch's matrix products, in the layout's dtype."""
    mlp_class = Bfloat16MLP if layout.dtype == torch.bfloat16 else TorchMLP
    return mlp_class(layout, batch_size, use_tanh)


def create_rollout_mlp(layout: StackedWeights, n_envs: int, use_tanh: bool = False) -> BatchedMLP:
    """Return the fastest for one sample per environment, where bfloat16 gains a CPU nothing."""
    if layout.flat.is_cpu:
        return _create_fused_mlp(layout, n_envs, use_tanh)
    return create_training_mlp(layout, n_envs, use_tanh)


def _create_fused_mlp(layout: StackedWeights, batch_size: int, use_tanh: bool) -> BatchedMLP:
    from .fused import FusedMLP  # Imports Numba, which only a process that trains needs.

    return FusedMLP(layout, batch_size, use_tanh)


class TorchMLP(BatchedMLP):
    """Uses `torch.bmm`, on any device."""

    _relu_dtype = torch.float32  # ReLU's forward and backward kernels view activations as this.

    def __init__(self, layout: StackedWeights, batch_size: int, use_tanh: bool = False) -> None:
        self._layout = layout
        self._batch_size = batch_size
        self._use_tanh = use_tanh
        input_size, *hidden_widths, _ = layout.widths

        # "Augmented" buffers end in the row of ones. The others are views without it.
        self._augmented_input = self._allocate_ones(input_size + 1).float()
        self.input = self._augmented_input[:, :-1]
        self._augmented_activations = [self._allocate_ones(width + 1) for width in hidden_widths]
        self._activations = [buffer[:, :-1] for buffer in self._augmented_activations]

        # The gradient at each hidden layer's activation f(z), and at its pre-activation z.
        # The former is temporary, so layers of equal width share a buffer.
        buffers_by_width = {width: self._allocate_ones(width + 1) for width in hidden_widths}
        self._grad_activations = [buffers_by_width[width] for width in hidden_widths]
        self._grad_hidden = [self._allocate_ones(width) for width in hidden_widths]
        self._grad_weight = torch.empty_like(layout.flat)
        self._grad_layers = layout.split_layers(self._grad_weight)

    def _allocate_ones(self, row_count: int) -> Tensor:
        n_networks = len(self._layout.flat)
        return self._layout.compute_weights[0].new_ones(n_networks, row_count, self._batch_size)

    def _apply_first_layer(self, matrix: Tensor) -> None:
        torch.bmm(matrix, self._augmented_input, out=self._activations[0])

    def _apply_output_layer(self, matrix: Tensor) -> Tensor:
        return torch.bmm(matrix, self._augmented_activations[-1])

    def forward(self, weights: StackedWeights, save_for_backward: bool = True) -> Tensor:
        for layer, matrix in enumerate(weights.compute_weights[:-1]):
            if layer == 0:
                self._apply_first_layer(matrix)
            else:
                layer_input = self._augmented_activations[layer - 1]
                torch.bmm(matrix, layer_input, out=self._activations[layer])
            if self._use_tanh:
                self._activations[layer].tanh_()
            else:  # The augmented buffer is contiguous, and ReLU leaves its ones unchanged.
                self._augmented_activations[layer].view(self._relu_dtype).relu_()
        return self._apply_output_layer(weights.compute_weights[-1])

    def _backpropagate(
        self, weights: StackedWeights, grad_output: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each layer's index and dL/dz, from the output layer to the first."""
        hidden_layer_count = len(self._activations)
        grad_z = grad_output.to(weights.dtype).contiguous()
        yield hidden_layer_count, grad_z
        for layer in reversed(range(hidden_layer_count)):
            # dL/df(z) = Aᵀ dL/dz of the next layer, without the bias's row.
            next_matrix = weights.compute_weights[layer + 1]
            torch.bmm(next_matrix.mT, grad_z, out=self._grad_activations[layer])
            grad_activation = self._grad_activations[layer][:, :-1]
            activation = self._activations[layer]
            grad_z = self._grad_hidden[layer]
            if self._use_tanh:  # dL/dz = dL/df(z) ⊙ (1 − f(z)²)
                torch.ops.aten.tanh_backward.grad_input(
                    grad_activation, activation, grad_input=grad_z
                )
            else:  # dL/dz = dL/df(z) where f(z) > 0, and 0 elsewhere
                torch.ops.aten.threshold_backward.grad_input(
                    grad_activation.view(self._relu_dtype),
                    activation.view(self._relu_dtype),
                    0,
                    grad_input=grad_z.view(self._relu_dtype),
                )
            yield layer, grad_z

    def compute_grad_weight(self, weights: StackedWeights, grad_output: Tensor) -> Tensor:
        layer_inputs = [self._augmented_input.to(weights.dtype), *self._augmented_activations]
        for layer, grad_z in self._backpropagate(weights, grad_output):
            self._grad_layers[layer].copy_(torch.bmm(grad_z, layer_inputs[layer].mT))
        return self._grad_weight

    def compute_grad_input(
        self, weights: StackedWeights, grad_output: Tensor, feature_count: int
    ) -> Tensor:
        """Return dL/d`input[:, -feature_count:]`, given `grad_output`, which is dL/d(outputs)."""
        grad_z_by_layer = dict(self._backpropagate(weights, grad_output))
        # The rows of the first layer's Aᵀ for these features, which precede the bias's row.
        transposed = weights.compute_weights[0].mT[:, -1 - feature_count : -1].contiguous()
        return torch.bmm(transposed, grad_z_by_layer[0]).float()


class Bfloat16MLP(TorchMLP):
    """Computes the products in bfloat16, with extra precision for the inputs and outputs.

    bfloat16 cannot distinguish an action of 0.999 from 1, nor a value of 1,000 from 1,001. So each
    input and output is the sum of two bfloat16 numbers: its rounded value and the residual.
    """

    _relu_dtype = torch.int16  # It has the float's sign bit, and kernels four times as fast.

    def __init__(self, layout: StackedWeights, batch_size: int, use_tanh: bool = False) -> None:
        super().__init__(layout, batch_size, use_tanh)
        self._split_input = self._allocate_ones(2 * (layout.widths[0] + 1))
        self._rounded_input, self._input_residual = self._split_input.chunk(2, dim=1)

    def _apply_first_layer(self, matrix: Tensor) -> None:
        self._rounded_input.copy_(self._augmented_input)
        self._input_residual.copy_(self._augmented_input - self._rounded_input.float())
        # A x = [A | A] [rounded; residual]
        torch.bmm(torch.cat([matrix, matrix], dim=2), self._split_input, out=self._activations[0])

    def _apply_output_layer(self, matrix: Tensor) -> Tensor:
        layer_input = self._augmented_activations[-1]
        rounded = torch.bmm(matrix, layer_input)
        # baddbmm accumulates in float32, and rounds only after the subtraction.
        residual = torch.baddbmm(-rounded, matrix, layer_input)
        return rounded.float().add_(residual.float())


@functools.cache
def measure_bfloat16_slowdown() -> float:
    """Return the time of a forward pass on this CPU in bfloat16, divided by that in float32."""

    def measure_seconds(dtype: torch.dtype) -> float:
        weights = StackedWeights(2, [8, 256, 256, 1], torch.device("cpu"), dtype)
        mlp = create_training_mlp(weights, batch_size=128)
        return min(timeit.repeat(lambda: mlp.forward(weights), number=1, repeat=10))

    return measure_seconds(torch.bfloat16) / measure_seconds(torch.float32)
