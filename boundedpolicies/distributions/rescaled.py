"""The affine map between [−1, 1] and another interval, for actions and for distributions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl

from .constants import ACTION_RESOLUTION, BOUNDARY_MARGIN
from .noise import GLOBAL_NOISE, Noise
from .numerics import is_traced

if TYPE_CHECKING:
    from .base import BoundedDistribution


def from_unit(action: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Map `action` from [−1, 1] onto [low, high]. The bounds map exactly, with no overshoot."""
    return torch.lerp(low, high, action.new_full((), 0.5).add(action, alpha=0.5))


def to_unit(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Map `value` from [low, high] onto [−1, 1]. The bounds map exactly."""
    fraction = (value - low) / (high - low)
    return fraction.new_full((), -1).add(fraction, alpha=2)


class Rescaled(Distribution):
    """The immutable distribution of low + (high − low)(A + 1)/2.

    Its members are those of `BoundedDistribution`, in the units of `low` and `high`. A density
    includes the Jacobian of the map, and the probability of an atom or a bin does not.

    Args:
        unit: The distribution of A, on [−1, 1].
        low: The finite lower bound. It is broadcast with the batch shape of `unit`.
        high: The upper bound, likewise. It must exceed `low`.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    _event_shape = torch.Size()

    unit: BoundedDistribution
    low: Tensor
    high: Tensor

    def __init__(
        self, unit: BoundedDistribution, low: Tensor | float, high: Tensor | float
    ) -> None:
        device = unit.parameters[0].device
        low = torch.as_tensor(low, dtype=unit.dtype, device=device)
        high = torch.as_tensor(high, dtype=unit.dtype, device=device)
        if not is_traced(low) and not ((low < high) & (high - low).isfinite()).all():
            raise ValueError(f"Expected finite bounds with low < high, but got {low=} and {high=}.")
        batch_shape = torch.broadcast_shapes(unit.batch_shape, low.shape, high.shape)
        attributes = self.__dict__
        attributes["unit"] = unit.expand(batch_shape)
        attributes["has_rsample"] = unit.has_rsample
        attributes["low"] = low
        attributes["high"] = high
        attributes["_batch_shape"] = batch_shape

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Cannot set {name!r}: {type(self).__name__} is immutable.")

    def __repr__(self) -> str:
        return f"{self.unit!r}.rescaled({self.low}, {self.high})"

    def _from_unit(self, action: Tensor) -> Tensor:
        return from_unit(action, self.low, self.high)

    def _to_unit(self, value: Tensor | float) -> Tensor:
        value = torch.as_tensor(value, dtype=self.dtype, device=self.low.device)
        return to_unit(value, self.low, self.high)

    @property
    def _half_width(self) -> Tensor:
        return (self.high - self.low) / 2

    @property
    def _log_jacobian(self) -> Tensor:
        log_jacobian = self._half_width.log()
        return torch.zeros_like(log_jacobian) if self.unit.is_discrete else log_jacobian

    def _compute_log_jacobian(self, action: Tensor) -> Tensor:
        log_jacobian = self._log_jacobian
        if self.unit.scores_atoms:
            return log_jacobian * (action.abs() < 1)
        return log_jacobian

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def dtype(self) -> torch.dtype:
        return self.unit.dtype

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Rescaled:
        return Rescaled(self.unit.expand(torch.Size(batch_shape)), self.low, self.high)

    def rescaled(self, low: Tensor | float, high: Tensor | float) -> Rescaled:
        return Rescaled(self.unit, low, high)

    def rsample(self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE) -> Tensor:
        return self._from_unit(self.unit.rsample(sample_shape, noise))

    def rsample_and_log_prob(
        self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        action, log_prob = self.unit.rsample_and_log_prob(sample_shape, noise)
        return self._from_unit(action), log_prob - self._compute_log_jacobian(action)

    def soft_sample(
        self,
        noise: Noise = GLOBAL_NOISE,
        resolution: float = ACTION_RESOLUTION,
        path_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        action, log_prob = self.unit.soft_sample(noise, resolution, path_only)
        return self._from_unit(action), log_prob - self._log_jacobian

    def entropy_at(self, resolution: float = ACTION_RESOLUTION) -> Tensor:
        # `resolution` is a width on [−1, 1], so an atom's bin is rescaled as the density is.
        return self.unit.entropy_at(resolution) + self._log_jacobian

    def log_prob(self, value: Tensor | float) -> Tensor:
        action = self._to_unit(value)
        return self.unit.log_prob(action) - self._compute_log_jacobian(action)

    def cdf(self, value: Tensor | float) -> Tensor:
        return self.unit.cdf(self._to_unit(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self._from_unit(self.unit.icdf(value))

    def boundary_mass(self, margin: float = BOUNDARY_MARGIN) -> Tensor:
        return self.unit.boundary_mass(margin)

    def entropy(self) -> Tensor:
        return self.entropy_at()

    @property
    def atoms(self) -> tuple[Tensor, Tensor]:
        return self.unit.atoms

    @property
    def mean(self) -> Tensor:
        return self._from_unit(self.unit.mean)

    @property
    def variance(self) -> Tensor:
        return self.unit.variance * self._half_width.square()

    @property
    def median(self) -> Tensor:
        return self._from_unit(self.unit.median)

    @property
    def mode(self) -> Tensor:
        return self._from_unit(self.unit.mode)

    @property
    def deterministic(self) -> Tensor:
        return self._from_unit(self.unit.deterministic)

    @property
    def deterministic_sample(self) -> Tensor:
        """`deterministic`, under the name that TorchRL reads."""
        return self.deterministic


def _compute_kl(p: Rescaled, q: Rescaled) -> Tensor:
    if not is_traced(p.low) and not ((p.low == q.low) & (p.high == q.high)).all():
        raise ValueError(
            f"KL needs both distributions on one interval, but got [{p.low}, {p.high}] "
            f"and [{q.low}, {q.high}]."
        )
    return kl_divergence(p.unit, q.unit)


register_kl(Rescaled, Rescaled)(_compute_kl)
