"""Draws random indices from many NumPy generators in one call."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .compiler import compile_kernel


@intrinsic
def _draw_uint32(typing_context: Any, function_address: Any, state_address: Any) -> Any:
    """Call a bit generator's `next_uint32`. Numba cannot cache a call through ctypes."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(cgutils.int32_t, [cgutils.voidptr_t])
        function = builder.inttoptr(arguments[0], function_type.as_pointer())
        return builder.call(function, [builder.inttoptr(arguments[1], cgutils.voidptr_t)])

    return types.uint32(types.uintp, types.uintp), emit_code


@compile_kernel
def draw_indices(addresses: NDArray[np.uintp], stop: int, indices: NDArray[np.int64]) -> None:
    """Fill each row of `indices` as `RandomState.randint(stop)` would, for 1 ≤ stop ≤ 2³².

    Args:
        addresses: (n_runs, 2), those of each bit generator's `next_uint32` and of its state.
        stop: The exclusive upper bound.
        indices: (n_runs, batch_size).
    """
    if stop == 1:  # NumPy then draws nothing.
        indices[:] = 0
        return
    mask = 1
    while mask < stop - 1:
        mask = 2 * mask + 1
    for run in range(len(indices)):
        count = 0
        while count < indices.shape[1]:  # The next draw overwrites a rejected one.
            index = _draw_uint32(addresses[run, 0], addresses[run, 1]) & mask
            indices[run, count] = index
            count += index < stop
