"""The forward and backward passes of MLPs. `networks.py` gives the equations.

The functions share these arguments. Each matrix has a column per sample, followed by padding.

    weights: One network's row of `StackedWeights.flat`, (parameter_count,).
    layer_table: (n_layers, 4). For each layer: its matrix's offset in `weights`, that matrix's
        height and width, and the row of `activations` at which its output starts.
    inputs: (input_size + 1, columns). The last row is ones.
    activations: (rows, columns), with each hidden layer's output followed by a row of ones.
    outputs, grad_output: (output_size, columns). The padding of `grad_output` is zero.
    grad_weight: Receives dL/d(weights).
    batch_size: The number of columns to compute, which is a multiple of `LANE_COUNT`.
    use_tanh: Whether the activation is tanh. Otherwise it is ReLU.

In `forward_stack` and `backward_stack`, every float array has a first axis for the networks.
"""

import numpy as np
from numpy.typing import NDArray

from .compiler import FloatArray, compile_kernel
from .matmul import multiply, multiply_transposed
from .tiles import IDENTITY, RELU, RELU_BACKWARD, TANH, TANH_BACKWARD

LayerTable = NDArray[np.intp]


@compile_kernel
def _get_layer_matrix(weights: FloatArray, layer_table: LayerTable, layer: int) -> FloatArray:
    """Return a layer's view, (out_features, in_features + 1), of one network's flat weights."""
    offset, height, width, _ = layer_table[layer]
    return weights[offset : offset + height * width].reshape(height, width)


@compile_kernel
def forward(
    weights: FloatArray,
    layer_table: LayerTable,
    inputs: FloatArray,
    activations: FloatArray,
    outputs: FloatArray,
    batch_size: int,
    use_tanh: bool,
) -> None:
    """Fill `activations` and `outputs`."""
    layer_input = inputs
    for layer in range(len(layer_table)):
        _, height, width, first_row = layer_table[layer]
        if layer < len(layer_table) - 1:
            layer_output = activations[first_row : first_row + height + 1]
            epilogue = TANH if use_tanh else RELU
        else:
            layer_output = outputs
            epilogue = IDENTITY
        # The slice has the strided type of a transposed matrix, so `multiply` is compiled once.
        matrix = _get_layer_matrix(weights, layer_table, layer)[:, :width]
        multiply(layer_output, matrix, layer_input, batch_size, epilogue)
        layer_input = layer_output


@compile_kernel
def backward(
    weights: FloatArray,
    layer_table: LayerTable,
    inputs: FloatArray,
    activations: FloatArray,
    grad_output: FloatArray,
    grad_weight: FloatArray,
    batch_size: int,
    use_tanh: bool,
) -> None:
    """Fill `grad_weight`, given the `activations` that `forward` filled.

    Each layer's dL/dz overwrites its activations, which halves the memory that the pass touches.
    """
    epilogue = TANH_BACKWARD if use_tanh else RELU_BACKWARD
    grad_z = grad_output
    for layer in range(len(layer_table) - 1, -1, -1):
        grad_matrix = _get_layer_matrix(grad_weight, layer_table, layer)
        if layer > 0:
            first_row = layer_table[layer - 1, 3]
            layer_input = activations[first_row : first_row + grad_matrix.shape[1]]
        else:
            layer_input = inputs
        multiply_transposed(grad_matrix, grad_z, layer_input, batch_size)  # dL/dA = (dL/dz) xᵀ
        if layer > 0:  # dL/dz of the layer before = (Wᵀ dL/dz) ⊙ f′
            transposed = _get_layer_matrix(weights, layer_table, layer).T[:-1]
            multiply(layer_input, transposed, grad_z, batch_size, epilogue)
            grad_z = layer_input[:-1]


@compile_kernel
def backward_to_input(
    weights: FloatArray,
    layer_table: LayerTable,
    activations: FloatArray,
    grad_output: FloatArray,
    grad_input: FloatArray,
    batch_size: int,
    use_tanh: bool,
) -> None:
    """Fill `grad_input` with dL/d(the input's last features), and overwrite `activations`."""
    grad_z = grad_output
    for layer in range(len(layer_table) - 1, -1, -1):
        transposed = _get_layer_matrix(weights, layer_table, layer).T[:-1]
        if layer > 0:
            first_row = layer_table[layer - 1, 3]
            result = activations[first_row : first_row + len(transposed)]
            epilogue = TANH_BACKWARD if use_tanh else RELU_BACKWARD
        else:
            result = grad_input
            epilogue = IDENTITY
        multiply(result, transposed[-len(result) :], grad_z, batch_size, epilogue)
        grad_z = result


@compile_kernel
def forward_stack(
    weights: FloatArray,
    layer_table: LayerTable,
    inputs: FloatArray,
    activations: FloatArray,
    outputs: FloatArray,
    batch_size: int,
    use_tanh: bool,
) -> None:
    """Call `forward` for each network. If `activations` has length 1, they all overwrite it."""
    for network in range(len(weights)):
        forward(
            weights[network],
            layer_table,
            inputs[network],
            activations[network % len(activations)],
            outputs[network],
            batch_size,
            use_tanh,
        )


@compile_kernel
def backward_stack(
    weights: FloatArray,
    layer_table: LayerTable,
    inputs: FloatArray,
    activations: FloatArray,
    grad_output: FloatArray,
    grad_weight: FloatArray,
    batch_size: int,
    use_tanh: bool,
) -> None:
    """Call `backward` for each network."""
    for network in range(len(weights)):
        backward(
            weights[network],
            layer_table,
            inputs[network],
            activations[network],
            grad_output[network],
            grad_weight[network],
            batch_size,
            use_tanh,
        )
