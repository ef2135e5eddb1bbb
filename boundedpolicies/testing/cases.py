"""The network outputs at which a family is checked, and assertions that report them."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..distributions import BoundedDistribution

Family = type[BoundedDistribution]

_TYPICAL_LOCATIONS = (-0.9, 0.0, 0.4)
_TYPICAL_SCALES = (0.04, 0.3, 1.0)
#: Extra outputs are drawn uniformly from ± these limits.
_TYPICAL_EXTRA_LIMIT = 0.7
_EXTREME_EXTRA_LIMITS = (0.0, 1.0, 30.0)
_EXTREME_LOCATIONS = (-100.0, -20, -5, -1, 0, 0.5, 1, 1.001, 3, 9, 20)


@dataclass(frozen=True)
class Cases:
    """A family, with a batch of network outputs. Every checked tensor's last axis is the case.

    Attributes:
        family: The class to check.
        outputs: Shape (case_count, output_count): the location, log σ, and any extra outputs.
    """

    family: Family
    outputs: Tensor

    @classmethod
    def create_typical(cls, family: Family) -> Self:
        """Build nine float64 cases, with extra outputs that differ in each."""
        points = itertools.product(_TYPICAL_LOCATIONS, map(math.log, _TYPICAL_SCALES))
        return cls._create(family, [(*point, _TYPICAL_EXTRA_LIMIT) for point in points])

    @classmethod
    def create_extreme(cls, family: Family) -> Self:
        """Build float32 cases that span all that a policy can output."""
        low, high = family.log_scale_range
        log_scales = (low, (low + high) / 2, 0, high)
        extra_limits = _EXTREME_EXTRA_LIMITS if family.output_count > 2 else (0.0,)
        points = itertools.product(_EXTREME_LOCATIONS, log_scales, extra_limits)
        cases = cls._create(family, list(points))
        return cases.with_outputs(cases.outputs.float())

    @classmethod
    def create_initial(cls, family: Family, location: float, scale: float) -> Self:
        """Build one float64 case, whose extra outputs are zero as at the start of training."""
        return cls._create(family, [(location, math.log(scale), 0.0)])

    @classmethod
    def _create(cls, family: Family, points: list[tuple[float, float, float]]) -> Self:
        """Build a case from each (location, log σ, limit of the extra outputs)."""
        table = torch.tensor(points, dtype=torch.float64)
        extra_outputs = table.new_empty(len(table), family.output_count - 2)
        extra_outputs.uniform_(-1, 1, generator=torch.Generator().manual_seed(0))
        return cls(family, torch.cat([table[:, :2], table[:, 2:] * extra_outputs], dim=1))

    def with_outputs(self, outputs: Tensor) -> Self:
        return replace(self, outputs=outputs)

    def make_distribution(self, outputs: Tensor | None = None) -> BoundedDistribution:
        """Build the distribution of `outputs`, shape (..., output_count); by default the cases'."""
        outputs = self.outputs if outputs is None else outputs
        extra_outputs = [outputs[..., 2:]] if self.family.output_count > 2 else []
        return self.family.from_policy(outputs[..., 0], outputs[..., 1], *extra_outputs)

    def assert_all(self, condition: Tensor | bool, message: str) -> None:
        """Raise unless `condition` holds everywhere, with the first case at which it does not."""
        is_failed = ~self._group_by_case(torch.as_tensor(condition)).all(0)
        if is_failed.any():
            index = int(is_failed.byte().argmax())
            raise AssertionError(f"{message}, {self._format_case(index)}")

    def assert_close(
        self, actual: Tensor, expected: Tensor | float, tolerance: Tensor | float, name: str
    ) -> None:
        """Raise unless `actual` is within `tolerance`, with the case that has the largest error."""
        error = (actual - expected).detach().abs()
        excessive_error = error.nan_to_num(math.inf, math.inf).masked_fill(error <= tolerance, -1)
        max_error, index = self._group_by_case(excessive_error).amax(0).max(0)
        if max_error >= 0:
            raise AssertionError(
                f"{name} has an error of {float(max_error):.3g}, {self._format_case(int(index))}"
            )

    def _group_by_case(self, values: Tensor) -> Tensor:
        """Reshape `values` to (-1, case_count). A scalar applies to every case."""
        case_count = len(self.outputs)
        return values.expand(*values.shape[:-1], case_count).reshape(-1, case_count)

    def _format_case(self, index: int) -> str:
        outputs = self.outputs[index].detach()
        values = {"location": outputs[0], "log_scale": outputs[1]}
        if len(outputs) > 2:
            values["extra_outputs"] = outputs[2:]
        distribution = self.make_distribution(outputs.unsqueeze(0))
        parameters = {name: getattr(distribution, name)[0] for name in distribution.arg_constraints}
        return (
            f"at from_policy({_format_arguments(values)}), "
            f"which is {self.family.__name__}({_format_arguments(parameters)})"
        )


def _format_arguments(arguments: dict[str, Tensor]) -> str:
    def format_value(value: Tensor) -> str:
        return f"[{', '.join(map(format_value, value))}]" if value.dim() else f"{value.item():.6g}"

    return ", ".join(f"{name}={format_value(value)}" for name, value in arguments.items())
