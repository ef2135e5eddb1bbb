"""Gamma samples from prefetched uniform numbers, which are consumed as torch's CPU sampler does.

The method is that of Marsaglia and Tsang (2000), with normal numbers from the Box–Muller transform.
That gives a pair, whose second number is kept for the next draw.

The functions share these arguments, for one run or with a first axis for the runs.

    uniforms: Consecutive float64 numbers from a run's generator.
    cursor: The index of the next unused one, and that of the last pair's first one.
    spare_normal: One element, which is the pair's second number, or NaN if that has been used.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .compiler import compile_kernel

# torch has these constants in float32.
_ONE = np.float32(1)
_ONE_THIRD = np.float32(1 / 3)
_SQUEEZE_COEFFICIENT = np.float32(0.0331)


@compile_kernel
def _draw_uniform(uniforms: NDArray[np.float64], cursor: NDArray[np.intp]) -> float:
    """Return the next number. Past the end, return one that ends the rejection loop."""
    index = cursor[0]
    cursor[0] += 1
    return uniforms[index] if index < len(uniforms) else 0.25


@compile_kernel
def _draw_normal(
    uniforms: NDArray[np.float64], cursor: NDArray[np.intp], spare_normal: NDArray[np.float64]
) -> float:
    normal: float = spare_normal[0]
    if not math.isnan(normal):
        spare_normal[0] = math.nan
        return normal
    cursor[1] = cursor[0]
    angle = 2 * math.pi * _draw_uniform(uniforms, cursor)
    radius = math.sqrt(-2 * math.log1p(-_draw_uniform(uniforms, cursor)))
    spare_normal[0] = radius * math.sin(angle)
    return radius * math.cos(angle)


@compile_kernel
def _draw_gamma(
    concentration: Any,
    uniforms: NDArray[np.float64],
    cursor: NDArray[np.intp],
    spare_normal: NDArray[np.float64],
) -> float:
    if concentration == 0:
        return 0.0
    factor = 1.0
    if concentration < 1:  # Gamma(c + 1) × U^(1/c) has the distribution Gamma(c).
        factor = (1 - _draw_uniform(uniforms, cursor)) ** (_ONE / concentration)
        concentration += _ONE
    shifted: float = np.float64(concentration - _ONE_THIRD)
    scale = 1 / np.sqrt(9 * shifted)
    while True:
        normal = _draw_normal(uniforms, cursor, spare_normal)
        root = 1 + scale * normal
        if root <= 0:
            continue
        cube: float = root * root * root
        uniform = 1 - _draw_uniform(uniforms, cursor)
        square = normal * normal
        if uniform < 1 - _SQUEEZE_COEFFICIENT * square * square:
            return factor * shifted * cube
        if np.log(uniform) < square / 2 + shifted * (1 - cube + np.log(cube)):
            return factor * shifted * cube


@compile_kernel
def fill_gammas(
    concentrations: NDArray[Any],
    uniforms: NDArray[np.float64],
    cursors: NDArray[np.intp],
    spare_normals: NDArray[np.float64],
    samples: NDArray[Any],
) -> bool:
    """Fill `samples`, shaped like `concentrations` (n_runs, size), and advance the runs' state.

    Returns:
        Whether every run had enough `uniforms`. If not, the state is unchanged.
    """
    next_cursors = cursors.copy()
    next_spare_normals = spare_normals.copy()
    smallest_sample = np.finfo(samples.dtype).tiny
    for run in range(len(samples)):
        for index in range(samples.shape[1]):
            concentration = concentrations[run, index]
            sample = _draw_gamma(
                concentration, uniforms[run], next_cursors[run], next_spare_normals[run]
            )
            # As in `StackedNoise.gamma`, a concentration that is not finite gives NaN.
            samples[run, index] = np.maximum(sample, smallest_sample) + 0 * concentration
        if next_cursors[run, 0] > uniforms.shape[1]:
            return False
    for run in range(len(samples)):
        cursors[run, 0], cursors[run, 1] = next_cursors[run]
        spare_normals[run, 0] = next_spare_normals[run, 0]
    return True
