"""Selection of action dimensions, without copying an index to the device in every call."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .numerics import ConstantTable, is_traced


def select_dimensions(values: Tensor, indices: Sequence[int]) -> Tensor:
    """Return `values[..., indices]`, which is a view if the indices are evenly spaced.

    Args:
        values: A tensor of shape (..., dimension_count).
        indices: One or more non-negative indices of the last axis.
    """
    if is_traced(values):
        return values[..., list(indices)]
    index = _create_index(tuple(indices))
    if isinstance(index, slice):
        return values[..., index]
    return values[..., index.get_like(values, torch.int64)]


@functools.cache
def _create_index(indices: tuple[int, ...]) -> slice | ConstantTable:
    start = indices[0]
    stop = indices[-1] + 1
    step = indices[1] - start if len(indices) > 1 else 1
    if step > 0 and indices == tuple(range(start, stop, step)):
        return slice(start, stop, step)
    with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
        return ConstantTable(torch.tensor(indices, device="cpu"))
