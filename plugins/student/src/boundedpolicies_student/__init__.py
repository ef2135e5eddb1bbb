"""A heavy-tailed family for boundedpolicies."""

import math
from typing import Self

import torch
from torch import Tensor

from boundedpolicies.distributions import Squashed
from boundedpolicies.distributions.numerics import LOG_2, log1mexp, log_two_cosh


class SquashedStudentT(Squashed):
    """A = tanh(loc + scale × T), where T is Student's t with four degrees of freedom.

    Four is the smallest number that gives both a finite variance and a closed-form quantile. The
    latent is the value before tanh. Its tails decay more slowly than tanh saturates, so the density
    is unbounded at both bounds, and `mode` is the bound nearer to `loc`.
    """

    @classmethod
    def from_policy(cls, location: Tensor, log_scale: Tensor) -> Self:
        return cls.unchecked(location, log_scale.exp() / math.sqrt(2))  # T has variance 2.

    def score(self, latent: Tensor) -> Tensor:
        t = self.standardise(latent)
        latent_log_density = math.log(3 / 8) - 2.5 * torch.log1p(t * t / 4) - self.scale.log()
        return latent_log_density + 2 * (log_two_cosh(latent) - LOG_2)

    def log_tails(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        # P(T > |t|) = g²(3 − g)/4 for g = 1 − |t|/√(4 + t²). This form of g avoids cancellation.
        t = self.standardise(latent)
        abs_t = torch.where(t < 0, -t, t)  # Unlike abs, this has a non-zero gradient at 0.
        root = (4 + t * t).sqrt()
        g = 4 / (root * (root + abs_t))
        log_outer_tail = 2 * g.log() + ((3 - g) / 4).log()
        log_complement = log1mexp(log_outer_tail)
        log_lower_tail = log_outer_tail.where(t < 0, log_complement)
        log_upper_tail = log_complement.where(t < 0, log_outer_tail)
        return log_lower_tail, log_upper_tail

    def quantile(self, level: Tensor) -> Tensor:
        # The root of the cubic in `log_tails`, by the triple-angle identity.
        angle = 2 / 3 * torch.minimum(level, 1 - level).sqrt().asin()
        g = 2 * (angle / 2).sin().square() + math.sqrt(3) * angle.sin()
        abs_t = 2 * (1 - g) / (g * (2 - g)).sqrt()
        return self.loc + self.scale * torch.where(level < 0.5, -abs_t, abs_t)

    @property
    def mode(self) -> Tensor:
        return torch.where(self.loc < 0, -1.0, 1.0).to(self.dtype)
