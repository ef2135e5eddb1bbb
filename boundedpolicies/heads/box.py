"""An environment's action box, and conversions between it and [−1, 1]."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..distributions.indexing import select_dimensions
from ..distributions.rescaled import from_unit, to_unit
from ..errors import DivergedError, InputError

#: A range above this is more often a placeholder for "no limit" than a limit of the task.
PLACEHOLDER_RANGE = 100


class ActionBox:
    """A checked and flattened Gymnasium `Box`.

    Dimensions with low == high are constant, and the others variable. A policy's distribution
    covers only the variable dimensions, on [−1, 1].

    Attributes:
        low: A CPU tensor of shape (size,), in the task's units and the space's dtype.
        high: The upper bounds, likewise.
        range: high − low.
        variable_dimensions: The indices of the variable dimensions, `variable_count` of them.
        constant_dimension_count: The number of constant dimensions.
        placeholder_dimensions: The indices whose range exceeds `PLACEHOLDER_RANGE`.
    """

    def __init__(self, space: Any) -> None:
        if not hasattr(space, "low"):
            raise InputError(f"Bounded policies need a Box action space, but this one is {space}.")
        self.shape: tuple[int, ...] = space.shape
        self.low = torch.tensor(space.low, device="cpu").flatten()
        self.high = torch.tensor(space.high, device="cpu").flatten()
        self.size = len(self.low)
        if not self.low.is_floating_point():
            self.reject_dimensions(
                torch.ones(self.size),
                f"holds integers ({space.dtype})",
                "Give the Box a float dtype, or use a MultiDiscrete space and a stock policy.",
            )
        self.range = self.high - self.low
        self.reject_dimensions(
            ~self.range.float().isfinite(),
            "has no finite range in float32",
            "Set the limits that the task really has.",
        )
        self.variable_dimensions = _find_indices(self.range > 0)
        self.constant_dimension_count = self.size - len(self.variable_dimensions)
        if not self.variable_dimensions:
            raise InputError(
                f"Every dimension of {space} has low == high, so there is only one action."
            )
        self.is_unit = bool(((self.low == -1) & (self.high == 1)).all())
        #: Whether stock PPO's initial σ, 1 in the task's units, is anywhere below spread 0.5.
        self.has_wide_dimension = bool((self.range > 2).any())
        self.placeholder_dimensions = _find_indices(self.range > PLACEHOLDER_RANGE)
        # Indices into the variable dimensions followed by one zero, which the constant ones take.
        variable_indices = (self.range > 0).cumsum(0) - 1
        zero_index = len(self.variable_dimensions)
        self._source_indices = variable_indices.where(self.range > 0, zero_index).tolist()

    def reject_dimensions(self, is_invalid: Tensor, problem: str, remedy: str) -> None:
        """Raise `InputError` for the first dimension where `is_invalid` is true, if any."""
        invalid_indices = _find_indices(is_invalid)
        if not invalid_indices:
            return
        index = invalid_indices[0]
        coordinates = list(itertools.product(*map(range, self.shape)))[index]
        label = index if len(coordinates) < 2 else coordinates
        bounds = f"[{self.low[index]:g}, {self.high[index]:g}]"
        raise InputError(f"Action dimension {label}, {bounds}, {problem}. {remedy}")

    def select_variable_dimensions(self, values: Tensor) -> Tensor:
        """Select the variable dimensions: (..., size) to (..., variable_count)."""
        if not self.constant_dimension_count:
            return values
        return select_dimensions(values, self.variable_dimensions)

    def insert_constant_dimensions(self, action: Tensor) -> Tensor:
        """Insert 0 in each constant dimension: (..., variable_count) to (..., size)."""
        if not self.constant_dimension_count:
            return action
        return select_dimensions(torch.nn.functional.pad(action, (0, 1)), self._source_indices)

    def _get_bounds_like(self, values: Tensor) -> tuple[Tensor, Tensor]:
        # Even a `to` that copies nothing slows PPO's rollouts measurably.
        if values.dtype == self.low.dtype and values.is_cpu:
            return self.low, self.high
        return self.low.to(values), self.high.to(values)

    def to_unit(self, values: Tensor) -> Tensor:
        """Convert actions from the task's units to (batch_size, variable_count)."""
        values = values.reshape(-1, self.size)
        return self.select_variable_dimensions(to_unit(values, *self._get_bounds_like(values)))

    def from_unit(self, action: Tensor) -> Tensor:
        """Map (..., variable_count) on [−1, 1] to (..., size) in the task's units, unclamped."""
        return from_unit(self.insert_constant_dimensions(action), *self._get_bounds_like(action))

    def to_env_action(self, action: Tensor) -> Tensor:
        """Convert as `from_unit` does, but to (batch_size, *shape) and clamped to the box."""
        values = self.from_unit(action.to(torch.promote_types(action.dtype, self.low.dtype)))
        return values.clamp(*self._get_bounds_like(values)).reshape(-1, *self.shape)


def _find_indices(mask: Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()


def check_not_nan(action: Tensor) -> Tensor:
    """Return `action`, or raise `DivergedError` if it has a NaN. Exported graphs omit the check."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return action
    if torch.compiler.is_compiling():
        return action + _check_not_nan_in_graph(action.detach())  # type: ignore[no-any-return]
    _raise_if_nan(action)
    return action


def _raise_if_nan(action: Tensor) -> None:
    if math.isnan(action.sum().item()):
        raise DivergedError(
            "The policy's action is NaN: training has diverged, or an observation is not finite."
        )


@torch.library.custom_op("boundedpolicies::check_not_nan", mutates_args=())
def _check_not_nan_in_graph(action: Tensor) -> Tensor:
    """Check `action` without a graph break. The compiler drops the call unless its 0 is used."""
    _raise_if_nan(action)
    return action.new_zeros(())


_check_not_nan_in_graph.register_fake(lambda action: action.new_zeros(()))
