"""Adam with gradient clipping, in one pass over each run's parameters."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from .compiler import FloatArray, compile_kernel


@functools.partial(compile_kernel, reassociate=True)
def _compute_squared_norm(values: FloatArray) -> np.float32:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return total


@compile_kernel
def apply_adam(
    parameters: tuple[FloatArray, ...],
    gradients: tuple[FloatArray, ...],
    exp_avgs: tuple[FloatArray, ...],
    exp_avg_sqs: tuple[FloatArray, ...],
    step_counts: FloatArray,
    learning_rates: FloatArray,
    active: NDArray[np.bool_],
    max_grad_norms: FloatArray,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """Implement `StackedAdam.step`. Each array in a tuple has shape (n_runs, size).

    The other arrays have shape (n_runs,). An infinite `max_grad_norms` skips the clipping.
    """
    weight1 = np.float32(1 - beta1)
    weight2 = np.float32(1 - beta2)
    for run in range(len(step_counts)):
        if not active[run]:
            continue
        clip_coefficient = np.float32(1)
        if math.isfinite(max_grad_norms[run]):
            squared_norm = 0.0
            for gradient in gradients:
                squared_norm += _compute_squared_norm(gradient[run])
            ratio = max_grad_norms[run] / (math.sqrt(squared_norm) + 1e-6)
            clip_coefficient = np.float32(np.minimum(ratio, 1))

        step_counts[run] += 1
        step_size = np.float32(learning_rates[run] / (1 - beta1 ** step_counts[run]))
        std_scale = np.float32(1 / math.sqrt(1 - beta2 ** step_counts[run]))
        for tensor_index in range(len(parameters)):
            parameter = parameters[tensor_index][run]
            run_gradient = gradients[tensor_index][run]
            exp_avg = exp_avgs[tensor_index][run]
            exp_avg_sq = exp_avg_sqs[tensor_index][run]
            for index in range(len(parameter)):
                value = run_gradient[index] * clip_coefficient
                mean = exp_avg[index] + weight1 * (value - exp_avg[index])
                mean_square = np.float32(beta2) * exp_avg_sq[index] + weight2 * value * value
                exp_avg[index] = mean
                exp_avg_sq[index] = mean_square
                denominator = np.sqrt(mean_square) * std_scale + np.float32(epsilon)
                parameter[index] -= step_size * mean / denominator
