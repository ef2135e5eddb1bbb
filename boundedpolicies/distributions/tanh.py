"""The tanh-Gaussian."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .base import in_float64
from .gaussian import BoundedGaussian
from .noise import GLOBAL_NOISE, Noise
from .numerics import LOG_2, LOG_SQRT_2PI, ConstantTable, atanh

# The logistic distribution is a scale mixture of Gaussians, so log(2 cosh u) = E|u + τZ| over a
# random τ. These (τ, weight) pairs are a least-squares fit of that mixture. They give log(2 cosh u)
# and tanh u to 1.3e-8 for every u, so the Gaussian expectations of both have closed forms.
_MIXTURE = (
    (0.3519477159819, 0.001752688466647),
    (0.4562317177831, 0.04000494515236),
    (0.5862364421273, 0.1833786303942),
    (0.7554175548318, 0.3247457165149),
    (0.977175593925, 0.2884346841008),
    (1.264269230302, 0.1340320205506),
    (1.632651651782, 0.02644873084033),
    (2.124984589276, 0.001202583980182),
)
#: Shape (2, components): 2τ², and the weight.
_MIXTURE_TABLE = ConstantTable(
    torch.tensor(
        [(2 * tau * tau, weight) for tau, weight in _MIXTURE], dtype=torch.float64, device="cpu"
    ).T
)
_ENTROPY_CONSTANT = LOG_SQRT_2PI + 0.5 + 2 * LOG_2
_MODE_ITERATION_COUNT = 45


class TanhGaussian(BoundedGaussian):
    """A = tanh(U), with U ~ Normal(loc, scale).

    The log-density is log N(u) − log(1 − tanh²u), computed from u with no epsilon. It is bimodal
    if scale² exceeds 1/2 and `loc` is near 0. `mode` is then the higher peak, or the positive one
    in a tie. tanh(loc) is the median, and the deterministic action.
    """

    def to_action(self, latent: Tensor) -> Tensor:
        return latent.tanh()

    def to_latent(self, action: Tensor) -> Tensor:
        return atanh(action)

    def _log_prob(self, z: Tensor, u: Tensor) -> Tensor:
        """Compute the log-density of tanh(u), given also the standardised latent `z`."""
        # −log(1 − tanh²u) = 2 log(1 + exp(2u)) − 2u − 2 log 2
        log_prob = self._gaussian_log_prob(z, offset=-2 * LOG_2)
        return log_prob.add_(softplus(u, beta=2, threshold=36), alpha=4).sub_(u, alpha=2)

    def score(self, latent: Tensor) -> Tensor:
        return self._log_prob(self.standardise(latent), latent)

    def rsample_and_log_prob(
        self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        distribution = self._expand_samples(sample_shape)
        z = noise.normal(distribution.loc)
        latent = distribution._unstandardise(z)
        return latent.tanh(), distribution._log_prob(z, latent)

    def entropy(self) -> Tensor:
        widths, weights = self._compute_mixture()
        t = self.loc / widths
        folded_means = torch.addcmul(
            self.loc * t.erf(), widths, (-t * t).exp(), value=math.pi**-0.5
        )
        mean_log_two_cosh = (weights * folded_means).sum(0)
        return (self.scale.log() + _ENTROPY_CONSTANT).sub(mean_log_two_cosh, alpha=2)

    def _compute_mixture(self) -> tuple[Tensor, Tensor]:
        """Compute √(2τ² + 2 scale²) and the weight of each component, along a new first axis."""
        table = _MIXTURE_TABLE.get_like(self.loc).reshape(2, -1, *[1] * self.loc.dim())
        twice_variances, weights = table.unbind()
        widths = torch.addcmul(twice_variances, self.scale, self.scale, value=2).sqrt()
        return widths, weights

    @property
    def mean(self) -> Tensor:
        widths, weights = self._compute_mixture()
        return (weights * (self.loc / widths).erf()).sum(0).clamp(-1, 1)

    @property
    @in_float64
    def mode(self) -> Tensor:
        # The mode solves u = |loc| + 2 scale² tanh u. Newton's method converges to it from above.
        abs_loc = self.loc.abs()
        twice_variance = 2 * self.scale.square()
        u = abs_loc + twice_variance
        for remaining_count in range(_MODE_ITERATION_COUNT, 0, -1):
            # From the root, the last two iterations give exact derivatives up to the third.
            if remaining_count >= 2:
                u = u.detach()
            action = u.tanh()
            derivative = (1 - twice_variance * (1 - action.square())).clamp_min(1e-14)
            residual = u - abs_loc - twice_variance * action
            u = u - residual / derivative
        return torch.where(self.loc < 0, -u, u).tanh()

    @property
    def overshoot(self) -> Tensor:
        """Zero, because tanh maps every location into [−1, 1]."""
        return torch.zeros_like(self.loc)

    def kl(self, other: Self) -> Tensor:
        return self.gaussian_kl(other)
