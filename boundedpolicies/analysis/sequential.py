"""Group-sequential significance levels, by alpha spending (Lan and DeMets 1983)."""

import functools
import math

import numpy as np
import scipy
from numpy.typing import NDArray

#: The exponent of the Kim-DeMets spending function, alpha × time^exponent.
SPENDING_EXPONENT = 2

_NODE_COUNT = 128
_MAX_BOUNDARY = 12.0

type _Array = NDArray[np.float64]


@functools.cache
def compute_nominal_level(
    sample_sizes: tuple[int, ...], spending_times: tuple[float, ...], significance_level: float
) -> float:
    """Return the two-sided level of the last analysis of a group-sequential test.

    The density of the statistic on the paths that have crossed no boundary is carried from each
    analysis to the next by quadrature (Armitage, McPherson and Rowe 1969).

    Args:
        sample_sizes: The cumulative sample size at each analysis so far. It increases strictly.
        spending_times: Each analysis's position in the plan. It increases strictly within (0, 1].
        significance_level: The probability of an error in any analysis of the whole plan.
    """
    spent_levels = significance_level * np.array(spending_times) ** SPENDING_EXPONENT
    if len(sample_sizes) == 1:
        return float(spent_levels[0])
    nodes, weights = _get_quadrature()
    statistics = np.zeros(1)
    probabilities = np.ones(1)
    previous_size = 0
    for size, level in zip(sample_sizes, np.diff(spent_levels, prepend=0), strict=True):
        means = statistics * math.sqrt(previous_size / size)
        std = math.sqrt(1 - previous_size / size)
        boundary = _solve_boundary(means, std, probabilities, level)
        statistics = boundary * nodes
        kernel = np.exp(-0.5 * ((statistics[:, None] - means) / std) ** 2)
        densities = kernel @ probabilities / (std * math.sqrt(2 * math.pi))
        probabilities = boundary * weights * densities
        previous_size = size
    return float(2 * scipy.special.ndtr(-boundary))


@functools.cache
def _get_quadrature() -> tuple[_Array, _Array]:
    return np.polynomial.legendre.leggauss(_NODE_COUNT)


def _solve_boundary(means: _Array, std: float, probabilities: _Array, level: float) -> float:
    """Return the b for which a symmetric mixture of normals has the mass `level` outside ±b."""

    def compute_excess(boundary: float) -> float:
        return float(2 * probabilities @ scipy.special.ndtr((means - boundary) / std) - level)

    return float(scipy.optimize.brentq(compute_excess, 0, _MAX_BOUNDARY))
