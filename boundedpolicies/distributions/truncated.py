"""The truncated Gaussian."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from . import truncated_direct, truncated_normal
from .base import in_float64
from .gaussian import LocationScale
from .noise import GLOBAL_NOISE, Noise
from .numerics import FAR_TAIL_THRESHOLD, is_known_above, is_known_below

#: If twice the Gaussian's mass in [−1, 1] is smaller, a difference of erf values is inaccurate.
_MIN_TWICE_MASS = 1e-3
# On small tensors, a 0-dimensional tensor is a faster operand than a Python number.
_SQRT_2 = torch.tensor(2, dtype=torch.float64, device="cpu").sqrt()
_ERF_DERIVATIVE_AT_ZERO = torch.tensor(4 / math.pi, dtype=torch.float64, device="cpu").sqrt()


class TruncatedGaussian(LocationScale):
    """Normal(loc, scale), conditioned on lying in [−1, 1].

    With `loc` far outside, it tends to an exponential distribution at the nearer bound, which is
    often narrower than the spacing of floats there. Computations therefore use the action's offset
    from that bound, in units of `scale`. The deterministic action is the mode: the clamped `loc`.
    """

    closed = True
    free_location = True
    deterministic_statistic = "mode"

    def _compute_interval(self) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the bound nearer to `loc` (±1), and the standardised interval's start and width.

        The interval is oriented so that it starts at that bound.
        """
        one = torch.ones_like(self.loc)
        bound = one.copysign(self.loc.detach())
        start = (bound * self.loc - one) / self.scale
        width = (one + one) / self.scale
        return bound, start, width

    def _to_offset(self, bound: Tensor, action: Tensor) -> Tensor:
        return (bound - action) / (bound * self.scale)

    def _from_offset(self, bound: Tensor, offset: Tensor) -> Tensor:
        return torch.addcmul(bound, bound * self.scale, offset, value=-1).clamp(-1, 1)

    def _is_known_outside_far_tail(self) -> bool:
        """Return whether every `loc` is within `FAR_TAIL_THRESHOLD` scales of [−1, 1]."""
        return is_known_below(self.loc.abs().sub(self.scale, alpha=FAR_TAIL_THRESHOLD), 1)

    def _compute_erf_terms(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """Compute the terms of the fast path, or return None if it would be inaccurate.

        They are 1 / (√2 scale), and twice the Gaussian's mass in [−1, loc] and in [−1, 1].
        """
        if not self.loc.is_cpu:  # The accuracy cannot be checked without a read.
            return None
        inverse_width = (self.scale * _SQRT_2).reciprocal()
        twice_lower_mass = inverse_width.addcmul(self.loc, inverse_width).erf()
        twice_upper_mass = inverse_width.addcmul(self.loc, inverse_width, value=-1).erf()
        twice_mass = twice_lower_mass + twice_upper_mass
        if not is_known_above(twice_mass, _MIN_TWICE_MASS):
            return None
        return inverse_width, twice_lower_mass, twice_mass

    def draw(self, noise: Noise) -> Tensor:
        erf_terms = self._compute_erf_terms()
        if erf_terms is None:
            return super().draw(noise)
        inverse_width, twice_lower_mass, twice_mass = erf_terms
        distance = twice_lower_mass.addcmul(
            noise.uniform(twice_mass), twice_mass, value=-1
        ).erfinv()
        return self.loc.addcdiv(distance, inverse_width, value=-1).clamp(-1, 1)

    def to_action(self, latent: Tensor) -> Tensor:
        return latent

    def to_latent(self, action: Tensor) -> Tensor:
        return action.clamp(-1, 1)

    def score(self, latent: Tensor) -> Tensor:
        erf_terms = self._compute_erf_terms()
        if erf_terms is not None:
            inverse_width, _, twice_mass = erf_terms
            distance = (latent - self.loc) * inverse_width
            log_peak_density = (inverse_width / twice_mass * _ERF_DERIVATIVE_AT_ZERO).log()
            return log_peak_density.addcmul(distance, distance, value=-1)
        if self._is_known_outside_far_tail():
            return truncated_direct.compute_log_prob(self.loc, self.scale, latent)
        bound, start, width = self._compute_interval()
        offset = self._to_offset(bound, latent)
        return truncated_normal.compute_log_density(start, width, offset) - self.scale.log()

    def log_tails(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        bound, start, width = self._compute_interval()
        offset_cdf = truncated_normal.compute_cdf(start, width, self._to_offset(bound, latent))
        lower_tail = torch.where(bound > 0, 1 - offset_cdf, offset_cdf)
        return lower_tail.clamp_min(1e-300).log(), (1 - lower_tail).clamp_min(1e-300).log()

    def _invert_cdf(self, probability: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the action at a cumulative `probability`, and the log-density of its offset."""
        bound, start, width = self._compute_interval()
        offset_probability = torch.where(bound > 0, 1 - probability, probability)
        offset, log_density = truncated_normal.compute_quantile(start, width, offset_probability)
        return self._from_offset(bound, offset), log_density

    def quantile(self, level: Tensor) -> Tensor:
        action, _ = self._invert_cdf(level)
        return action

    def rsample_and_log_prob(
        self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        distribution = self.double()._expand_samples(sample_shape)
        loc, scale = distribution.parameters
        probability = noise.uniform(loc)
        if distribution._is_known_outside_far_tail():
            action, log_prob = truncated_direct.compute_quantile_and_log_prob(
                loc, scale, probability
            )
        else:
            action, log_density = distribution._invert_cdf(probability)
            log_prob = log_density - scale.log()
        return action.to(self.dtype), log_prob.to(self.dtype)

    @in_float64
    def entropy(self) -> Tensor:
        _, start, width = self._compute_interval()
        return truncated_normal.compute_entropy(start, width) + self.scale.log()

    @property
    @in_float64
    def mean(self) -> Tensor:
        bound, start, width = self._compute_interval()
        mean_offset = truncated_normal.compute_moments(start, width)[0]
        return self._from_offset(bound, mean_offset)

    @property
    @in_float64
    def variance(self) -> Tensor:
        _, start, width = self._compute_interval()
        offset_variance = truncated_normal.compute_moments(start, width)[1]
        return offset_variance * self.scale.square()

    @property
    def mode(self) -> Tensor:
        return self.loc.clamp(-1, 1)

    def kl(self, other: Self) -> Tensor:
        # Both log-densities are quadratic, so their expectations follow from the first two moments.
        bound, start, width = self._compute_interval()
        other_bound, other_start, other_width = other._compute_interval()
        mean_offset, offset_variance = truncated_normal.compute_moments(start, width).unbind()
        scale_ratio = self.scale / other.scale
        other_offset = torch.where(
            bound == other_bound, mean_offset * scale_ratio, other_width - mean_offset * scale_ratio
        )
        return (
            truncated_normal.compute_log_density(start, width, mean_offset)
            - truncated_normal.compute_log_density(other_start, other_width, other_offset)
            + offset_variance * (scale_ratio.square() - 1) / 2
            - scale_ratio.log()
        )
