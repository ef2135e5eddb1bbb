"""PPO's two fused passes: the actors in a rollout, and a gradient step from the actor's loss on.

`mlp.py` describes the arguments that are named as there. Here they have a first axis for the runs.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .adam import apply_adam
from .compiler import FloatArray, compile_kernel
from .matmul import multiply
from .mlp import LayerTable, backward, forward
from .tiles import IDENTITY, RELU, TANH

_FLOATS_PER_CACHE_LINE = 16
# A larger network's data would evict itself from the L2 cache before its use.
_MAX_PREFETCHED_FLOAT_COUNT = 2**15


@compile_kernel
def forward_rows(
    transposed_layers: FloatArray,
    layer_table: LayerTable,
    inputs: FloatArray,
    scratch: FloatArray,
    outputs: FloatArray,
    use_tanh: bool,
) -> None:
    """Compute xᵀ Aᵀ for each layer, which vectorises over features and so suits few samples.

    Args:
        transposed_layers: (n_runs, element_count), with each layer's Aᵀ. Its rows are padded with
            zeros to a multiple of `LANE_COUNT`.
        layer_table: (n_layers, 3). For each Aᵀ: its offset, its height and its padded width.
        inputs: (n_runs, sample_count, input_size).
        scratch: (2, sample_count, columns), for a layer's input and output. It has more columns
            than any padded width or input size.
        outputs: (n_runs, sample_count, output_size).
        use_tanh: Whether the activation is tanh. Otherwise it is ReLU.
    """
    n_runs, sample_count, input_size = inputs.shape
    layer_count = len(layer_table)
    for run in range(n_runs):
        for sample in range(sample_count):
            for feature in range(input_size):
                scratch[0, sample, feature] = inputs[run, sample, feature]
        for layer in range(layer_count):
            offset, height, width = layer_table[layer]
            matrix = transposed_layers[run, offset : offset + height * width].reshape(height, width)
            for sample in range(sample_count):
                scratch[layer % 2, sample, height - 1] = 1
            activation = TANH if use_tanh else RELU
            epilogue = activation if layer < layer_count - 1 else IDENTITY
            layer_input = scratch[layer % 2][:, :height]
            multiply(scratch[(layer + 1) % 2], layer_input, matrix, width, epilogue)
        for sample in range(sample_count):
            for feature in range(outputs.shape[2]):
                outputs[run, sample, feature] = scratch[layer_count % 2, sample, feature]


@intrinsic
def _prefetch_element(typing_context: Any, values: Any, index: Any) -> Any:
    """Start to load the cache line of `values[index]`, without waiting for it."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        pointer = builder.bitcast(builder.gep(array.data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # For reading, into the L2 cache, as data.
        builder.call(function, [pointer, *map(cgutils.int32_t, (0, 2, 1))])

    return types.void(values, types.intp), emit_code


@compile_kernel
def _prefetch(values: FloatArray) -> None:
    """Load a contiguous array in order. A backward pass's strides defeat the CPU's prefetcher."""
    if values.size <= _MAX_PREFETCHED_FLOAT_COUNT:
        for index in range(0, values.size, _FLOATS_PER_CACHE_LINE):
            _prefetch_element(values, index)


@compile_kernel
def _compute_value_gradient(
    values: FloatArray,
    old_values: FloatArray,
    returns: FloatArray,
    error_weight: np.float32,
    clip_range: np.float32,
    errors: FloatArray,
) -> None:
    """Fill one run's `errors`, and replace its padded `values` by dL/d(values)."""
    for sample in range(len(errors)):
        change = values[sample] - old_values[sample]
        is_clipped = abs(change) > clip_range
        clipped_value = old_values[sample] + np.copysign(clip_range, change)
        error = (clipped_value if is_clipped else values[sample]) - returns[sample]
        errors[sample] = error
        values[sample] = np.float32(0) if is_clipped else error_weight * error
    values[len(errors) :] = 0


@compile_kernel
def apply_gradients(
    layer_tables: tuple[LayerTable, LayerTable],
    inputs: FloatArray,
    actor_activations: FloatArray,
    critic_activations: FloatArray,
    values: FloatArray,
    gradients: tuple[FloatArray, FloatArray],
    batch_size: int,
    use_tanh: bool,
    error_weights: FloatArray,
    clip_ranges: FloatArray,
    value_errors: FloatArray,
    grad_output: FloatArray,
    grad_log_std: FloatArray,
    old_values: FloatArray,
    returns: FloatArray,
    parameters: tuple[FloatArray, FloatArray, FloatArray],
    exp_avgs: tuple[FloatArray, FloatArray, FloatArray],
    exp_avg_sqs: tuple[FloatArray, FloatArray, FloatArray],
    step_counts: FloatArray,
    learning_rates: FloatArray,
    active: NDArray[np.bool_],
    max_grad_norms: FloatArray,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """Implement `ActorCritic.apply_gradients`, one run at a time so that it stays in the cache.

    The arguments from `parameters` on are `apply_adam`'s, for the actor, the critic and log σ.

    Args:
        layer_tables: The actor's and the critic's.
        actor_activations: Those of the actors' forward pass on `inputs`.
        critic_activations, values: Scratch matrices for one critic, with no axis for the runs.
        gradients: Scratch rows (1, parameter_count), for one actor and one critic.
        error_weights, clip_ranges: (n_runs,), dL/d(value) for a unit error, and `clip_range_vf`.
        value_errors: Receives the method's result.
        grad_output, grad_log_std, old_values, returns: The method's arguments.
    """
    actor_table, critic_table = layer_tables
    grad_actor, grad_critic = gradients
    for run in range(len(inputs)):
        actor = parameters[0][run]
        critic = parameters[1][run]
        _prefetch(critic)
        forward(critic, critic_table, inputs[run], critic_activations, values, batch_size, use_tanh)
        _compute_value_gradient(
            values[0],
            old_values[run, 0],
            returns[run, 0],
            error_weights[run],
            clip_ranges[run],
            value_errors[run, 0],
        )
        if not active[run]:
            continue
        _prefetch(actor)
        backward(
            critic,
            critic_table,
            inputs[run],
            critic_activations,
            values,
            grad_critic[0],
            batch_size,
            use_tanh,
        )
        _prefetch(actor_activations[run].reshape(-1))
        backward(
            actor,
            actor_table,
            inputs[run],
            actor_activations[run],
            grad_output[run],
            grad_actor[0],
            batch_size,
            use_tanh,
        )
        rows = slice(run, run + 1)
        apply_adam(
            _select_rows(parameters, rows),
            (grad_actor, grad_critic, grad_log_std[rows]),
            _select_rows(exp_avgs, rows),
            _select_rows(exp_avg_sqs, rows),
            step_counts[rows],
            learning_rates[rows],
            active[rows],
            max_grad_norms[rows],
            beta1,
            beta2,
            epsilon,
        )


@compile_kernel
def _select_rows(arrays: tuple[FloatArray, ...], rows: slice) -> tuple[FloatArray, ...]:
    return arrays[0][rows], arrays[1][rows], arrays[2][rows]
