"""The passes through SAC's critics. A backward pass directly follows its forward pass, while the
activations are in the cache, so all runs share one buffer for them.

The functions share these arguments, and those that `mlp.py` describes.

    weights: (n_runs × n_critics, parameter_count), with each run's critics in consecutive rows.
    inputs: (n_runs, input_size + 1, columns). A run's critics have the same input.
    activations: (n_critics, rows, columns), as scratch space.
    q_values: (n_critics, 1, columns), as scratch space.
    sample_count: The number of columns that are not padding.
"""

import numpy as np
from numpy.typing import NDArray

from .compiler import FloatArray, compile_kernel
from .mlp import LayerTable, backward, backward_to_input, forward
from .tiles import LANE_COUNT, permute_lanes


@compile_kernel
def _round_up_to_vectors(sample_count: int) -> int:
    return (sample_count + LANE_COUNT - 1) // LANE_COUNT * LANE_COUNT


@compile_kernel
def compute_td_gradient(
    weights: FloatArray,
    layer_table: LayerTable,
    inputs: FloatArray,
    activations: FloatArray,
    q_values: FloatArray,
    targets: FloatArray,
    td_errors: FloatArray,
    grad_weight: FloatArray,
    use_tanh: bool,
) -> None:
    """Fill `grad_weight` with the gradient of ½ mean (Q − targets)², for each critic.

    `targets` is (n_runs, 1, sample_count). `td_errors`, (n_runs, n_critics, sample_count), receives
    Q − targets.
    """
    n_runs, n_critics, sample_count = td_errors.shape
    batch_size = _round_up_to_vectors(sample_count)
    hidden = activations[0]
    outputs = q_values[0]
    for run in range(n_runs):
        for critic in range(n_critics):
            network = run * n_critics + critic
            parameters = weights[network]
            forward(parameters, layer_table, inputs[run], hidden, outputs, batch_size, use_tanh)
            # dL/dQ = (Q − target) / sample_count overwrites Q.
            for sample in range(sample_count):
                td_error = outputs[0, sample] - targets[run, 0, sample]
                td_errors[run, critic, sample] = td_error
                outputs[0, sample] = td_error / np.float32(sample_count)
            outputs[0, sample_count:] = 0
            backward(
                parameters,
                layer_table,
                inputs[run],
                hidden,
                outputs,
                grad_weight[network],
                batch_size,
                use_tanh,
            )


@compile_kernel
def compute_min_q(
    weights: FloatArray,
    layer_table: LayerTable,
    inputs: FloatArray,
    activations: FloatArray,
    q_values: FloatArray,
    min_q_values: FloatArray,
    grad_input: FloatArray,
    grad_scratch: FloatArray,
    use_tanh: bool,
) -> None:
    """Compute the minimum of each run's critics and, if `grad_input` has rows, its gradient.

    `min_q_values` is (n_runs, 1, sample_count). `grad_input`, (n_runs, feature_count,
    sample_count), receives the gradient in the input's last features. `grad_scratch` is
    (feature_count, columns).
    """
    n_critics = len(q_values)
    n_runs, feature_count, sample_count = grad_input.shape
    batch_size = _round_up_to_vectors(sample_count)
    min_critics = np.full(batch_size, -1, np.int32)  # No critic is selected in the padding.
    selected_samples = np.empty(batch_size, np.uint32)
    for run in range(n_runs):
        for critic in range(n_critics):
            forward(
                weights[run * n_critics + critic],
                layer_table,
                inputs[run],
                activations[critic if feature_count else 0],
                q_values[critic],
                batch_size,
                use_tanh,
            )
        _select_minimum(q_values, min_q_values[run, 0], min_critics)
        if feature_count == 0:
            continue

        # The gradient passes through one critic for each sample, so each skips the other samples.
        for critic in range(n_critics):
            hidden = activations[critic]
            count = _compact_columns(hidden, min_critics, critic, selected_samples)
            if count == 0:
                continue
            grad_output = q_values[critic]
            grad_output[0, :] = 1
            backward_to_input(
                weights[run * n_critics + critic],
                layer_table,
                hidden,
                grad_output,
                grad_scratch,
                _round_up_to_vectors(count),
                use_tanh,
            )
            for feature in range(feature_count):
                for index in range(count):
                    grad_input[run, feature, selected_samples[index]] = grad_scratch[feature, index]


@compile_kernel
def _select_minimum(q_values: FloatArray, minima: FloatArray, indices: NDArray[np.int32]) -> None:
    """Store each sample's lowest value and its first index. A NaN is lowest, as in `torch.min`."""
    for sample in range(len(minima)):
        minima[sample] = q_values[0, 0, sample]
        indices[sample] = 0
    for critic in range(1, len(q_values)):
        for sample in range(len(minima)):
            value = q_values[critic, 0, sample]
            is_lower = (value < minima[sample]) | np.isnan(value)
            minima[sample] = value if is_lower else minima[sample]
            indices[sample] = critic if is_lower else indices[sample]


@compile_kernel
def _compact_columns(
    matrix: FloatArray, labels: NDArray[np.int32], label: int, columns: NDArray[np.uint32]
) -> int:
    """Move the columns whose entry in `labels` equals `label` to the left, and return their count.

    `columns` receives their former indices.
    """
    lanes = np.zeros(LANE_COUNT, np.int32)
    count = 0
    for source in range(0, len(labels), LANE_COUNT):
        destination = count
        for lane in range(LANE_COUNT):  # Written without a branch, which would be unpredictable.
            lanes[count - destination] = lane
            columns[count] = source + lane
            count += labels[source + lane] == label
        for row in range(len(matrix)):
            permute_lanes(matrix, row, source, destination, lanes)
    return count
