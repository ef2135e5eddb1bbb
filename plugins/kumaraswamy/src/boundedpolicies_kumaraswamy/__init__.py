"""The Kumaraswamy family for boundedpolicies."""

import math
from typing import Self

import torch
from torch import Tensor

from boundedpolicies.distributions import TwoConcentrations, in_float64
from boundedpolicies.distributions.numerics import LOG_2, log1mexp

_EULER_GAMMA = 0.5772156649015329
_GUMBEL_STD = math.pi / math.sqrt(6)


class Kumaraswamy(TwoConcentrations):
    """A = 2T − 1, where P(T ≤ t) = 1 − (1 − tᵃ)ᵇ, a = `concentration1` and b = `concentration0`.

    It resembles Beta, but has a closed-form quantile. The latent is log T. The distribution
    remains skewed towards the lower bound as σ tends to 0.
    """

    # b grows like exp(1/σ): below spread 0.009 its gradient overflows float32.
    log_scale_range = (-4.0, 2.0)

    @classmethod
    def from_policy(cls, location: Tensor, log_scale: Tensor) -> Self:
        """Build the distribution whose mode is tanh(location).

        As a grows, the standard deviation of T tends to its mode × π / (a√6).
        """
        mode = (2 * location.double().clamp(-6, 6)).sigmoid()
        x = 2 * _GUMBEL_STD * mode / log_scale.exp()
        a_minus_one = x * (x + 1) / (x + 3)  # About x − 2 for a small σ, and never negative.
        a = 1 + a_minus_one
        b = (a_minus_one * mode.pow(-a) + 1) / a
        return cls.unchecked(a.to(location.dtype), b.to(location.dtype))

    def to_action(self, latent: Tensor) -> Tensor:
        return 1 + 2 * latent.expm1()

    def to_latent(self, action: Tensor) -> Tensor:
        return torch.where(action < 0, action.log1p() - LOG_2, ((action - 1) / 2).log1p())

    def score(self, latent: Tensor) -> Tensor:
        a, b = self.parameters
        return (a * b / 2).log() + (a - 1) * latent + (b - 1) * log1mexp(a * latent)

    def log_tails(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        a, b = self.parameters
        log_upper_tail = b * log1mexp(a * latent)
        # Where tᵃ is close to underflow, the lower tail is b tᵃ.
        is_far_tail = a * latent < -300
        log_lower_tail = torch.where(
            is_far_tail, b.log() + a * latent, log1mexp(log_upper_tail.where(~is_far_tail, -1))
        )
        return log_lower_tail, log_upper_tail

    def quantile(self, level: Tensor) -> Tensor:
        a, b = self.parameters
        return log1mexp((torch.log1p(-level) / b).clamp_min(-700)) / a

    @in_float64
    def entropy(self) -> Tensor:
        a, b = self.parameters
        harmonic_number = (b + 1).digamma() + _EULER_GAMMA
        return 1 - 1 / b + (1 - 1 / a) * harmonic_number - (a * b / 2).log()

    @property
    @in_float64
    def mode(self) -> Tensor:
        a, b = (parameter.clamp_min(1 + 1e-12) for parameter in self.parameters)
        peak = 2 * ((a - 1) / (a * b - 1)).pow(1 / a) - 1
        return self._mode_or_bound(peak)
