"""Base classes for families with a location and a scale."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import constraints

from .base import BoundedDistribution
from .noise import GLOBAL_NOISE, Noise
from .numerics import LOG_SQRT_2PI, log_normal_tail


class LocationScale(BoundedDistribution):
    """A family whose parameters are a location and a scale before bounding.

    Args:
        loc: The location. Any finite value is valid.
        scale: The positive scale, in the units of `loc`. The two are broadcast together.
        validate_args: Whether to validate parameters and arguments; by default, torch's setting.
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012

    loc: Tensor
    scale: Tensor

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ) -> None:
        super().__init__(loc, scale, validate_args=validate_args)

    @classmethod
    def from_policy(cls, location: Tensor, log_scale: Tensor) -> Self:
        return cls.unchecked(location, log_scale.exp())

    def standardise(self, latent: Tensor) -> Tensor:
        """Compute (latent − loc) / scale."""
        return (latent - self.loc) / self.scale

    @property
    def overshoot(self) -> Tensor:
        return (self.loc.abs() - 1).clamp_min(0) / 2


class Squashed(LocationScale):
    """A = tanh(U), for a latent U that is symmetric about `loc`."""

    def to_action(self, latent: Tensor) -> Tensor:
        return latent.tanh()

    def to_latent(self, action: Tensor) -> Tensor:
        return action.atanh()

    @property
    def median(self) -> Tensor:
        return self.loc.tanh()

    @property
    def overshoot(self) -> Tensor:
        """Zero, because tanh maps every location into [−1, 1]."""
        return torch.zeros_like(self.loc)


class BoundedGaussian(LocationScale):
    """A = to_action(U), for the latent U ~ Normal(loc, scale).

    Sampling has no cancellation error, so it runs in the parameters' dtype.
    """

    is_float32_accurate = True

    def draw(self, noise: Noise) -> Tensor:
        return self._unstandardise(noise.normal(self.loc))

    def _draw_monotonic(self, noise: Noise) -> Tensor:
        return self.draw(noise)

    def rsample(self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE) -> Tensor:
        return self.to_action(self._expand_samples(sample_shape).draw(noise))

    def _unstandardise(self, z: Tensor) -> Tensor:
        """Compute loc + scale × z."""
        return torch.addcmul(self.loc, self.scale, z)

    def _gaussian_log_prob(self, z: Tensor, offset: float = 0.0) -> Tensor:
        """Compute `offset` plus the Gaussian log-density of the latent loc + scale × z."""
        exponent = torch.addcmul(z.new_full((), offset - LOG_SQRT_2PI), z, z, value=-0.5)
        return exponent - self.scale.log()

    def gaussian_score(self, latent: Tensor) -> Tensor:
        """Compute the log-density of `latent` before bounding."""
        return self._gaussian_log_prob(self.standardise(latent))

    def gaussian_entropy(self) -> Tensor:
        """Compute the entropy before bounding."""
        return self.scale.log() + (LOG_SQRT_2PI + 0.5)

    def gaussian_kl(self, other: Self) -> Tensor:
        """Compute KL(self ‖ other) before bounding."""
        scale_ratio = self.scale / other.scale
        second_moment = scale_ratio.square() + other.standardise(self.loc).square()
        return (second_moment - 1) / 2 - scale_ratio.log()

    def log_tails(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        z = self.standardise(latent)
        return log_normal_tail(-z), log_normal_tail(z)

    def quantile(self, level: Tensor) -> Tensor:
        return self._unstandardise(torch.special.ndtri(level))

    @property
    def median(self) -> Tensor:
        return self.to_action(self.loc)
