"""Gathers a minibatch of transitions, and transposes it in the same pass."""

import numpy as np
from numpy.typing import NDArray

from .compiler import FloatArray, compile_kernel

# This many rows are read at a time, so that their cache misses overlap.
_BLOCK_SIZE = 16


@compile_kernel
def gather_columns(rows: FloatArray, indices: NDArray[np.int64], columns: FloatArray) -> None:
    """Set columns[run, :, sample] = rows[run, indices[run, sample]], without checking bounds."""
    n_runs, row_size, batch_size = columns.shape
    for run in range(n_runs):
        for start in range(0, batch_size, _BLOCK_SIZE):
            stop = min(start + _BLOCK_SIZE, batch_size)
            for feature in range(row_size):
                # Numba tests a signed index for being negative at each access.
                for sample in range(np.uint64(start), np.uint64(stop)):
                    row = np.uint64(indices[run, sample])
                    columns[run, feature, sample] = rows[run, row, feature]
