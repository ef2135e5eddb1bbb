"""Measures of the bounds' effect in each action dimension, for studies, diagnoses and logs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..distributions import BoundedDistribution
from ..heads import Head

Array = NDArray[Any]

_HISTOGRAM_BIN_COUNT = 40
_HISTOGRAM_EDGE_TOLERANCE = 1e-6
_MAX_STATE_COUNT = 1024


def _subsample_states(distribution: BoundedDistribution) -> BoundedDistribution:
    state_count = distribution.batch_shape[0]
    if state_count <= _MAX_STATE_COUNT:
        return distribution
    # A regular stride could alias with the number of episodes that ran in parallel.
    indices = np.random.default_rng(0).choice(state_count, _MAX_STATE_COUNT, replace=False)
    return distribution.map(lambda parameter: parameter[indices])


def _average_over_states(by_state: dict[str, Tensor]) -> dict[str, Array]:
    return {name: values.double().mean(dim=0).cpu().numpy() for name, values in by_state.items()}


def compute_bound_measures(distribution: BoundedDistribution) -> dict[str, Array]:
    """Return means over states, for a distribution of shape (state_count, dimension_count)."""
    distribution = _subsample_states(distribution)
    by_state = {
        "realised_spread": distribution.stddev / 2,
        "boundary_mass": distribution.boundary_mass(),
        "overshoot": distribution.overshoot,
    }
    return _average_over_states(by_state)


def compute_diagnostic_measures(distribution: BoundedDistribution, head: Head) -> dict[str, Array]:
    """Return `compute_bound_measures` and the diagnostic ones, each of shape (dimension_count,).

    The box in use is the span of the middle 99% of noiseless actions. The log-densities are
    means over the policy's samples: the true one, and that which a treatment uses instead. For a
    discrete family the true one is the mean log-probability of a bin.
    """
    distribution = _subsample_states(distribution)
    by_state = {"log_density": -distribution.corrected().entropy_at(1)}
    if head.is_naive:
        by_state["naive_log_density"] = -distribution.entropy_at(1)
    actions = head.get_deterministic_action(distribution).cpu().numpy()
    low, high = np.quantile(actions, [0.005, 0.995], axis=0)
    in_use = {"box_in_use": (high - low) / 2, "lowest_in_use": low, "highest_in_use": high}
    return compute_bound_measures(distribution) | in_use | _average_over_states(by_state)


def compute_action_histogram(actions: Tensor) -> Array:
    """Return the fraction of actions in each bin of [−1, 1], as (dimension_count, bin_count)."""
    # A discrete family's actions can lie on the bins' edges, where rounding would choose the bin.
    columns = np.minimum(actions.cpu().numpy().T.astype(float) + _HISTOGRAM_EDGE_TOLERANCE, 1)
    counts = [np.histogram(column, _HISTOGRAM_BIN_COUNT, range=(-1, 1))[0] for column in columns]
    return np.divide(counts, len(actions))
