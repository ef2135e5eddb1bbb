"""Conversion and validation of a distribution's constructor arguments."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint
from torch.distributions.utils import broadcast_all

from .numerics import is_traced


def broadcast_parameters(parameters: Sequence[Tensor | float]) -> list[Tensor]:
    """Convert `parameters` to tensors of one shape and one floating-point dtype."""
    tensors = broadcast_all(*parameters)
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    if not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    return [tensor.to(dtype) for tensor in tensors]


def check_parameter(family_name: str, name: str, value: Tensor, constraint: Constraint) -> None:
    """Raise `ValueError` unless `value` is finite and above the constraint's lower bound.

    A traced tensor is not checked, because its values cannot be read.
    """
    if is_traced(value) or value.numel() == 0:
        return
    minimum, maximum = map(float, value.detach().aminmax())
    lower_bound = getattr(constraint, "lower_bound", -math.inf)
    if lower_bound < minimum <= maximum < math.inf:
        return
    requirement = f"a finite {name}"
    if math.isfinite(lower_bound):
        requirement += f" above {lower_bound:g}"
    raise ValueError(
        f"{family_name} needs {requirement}, but got values from {minimum:g} to {maximum:g}."
    )
