"""The Beta distribution."""

from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from . import unimodal_beta
from .base import BoundedDistribution, Statistic, in_float64
from .incomplete_beta import compute_log_density, compute_log_tail_ratio, log_beta
from .noise import GLOBAL_NOISE, Noise
from .numerics import LOG_2, ConstantTable, can_read_values, log1mexp

#: At this concentration one Gamma sample in 10⁷ underflows. No policy outputs a lower one.
_MIN_DIRECT_CONCENTRATION = 0.025
_MAX_HALLEY_STEP_COUNT = 201
#: A traced graph cannot test for convergence, so it always takes this many steps. Concentrations
#: from 1e-3 to 1e8 need up to 19.
_TRACED_HALLEY_STEP_COUNT = 24
#: From this many elements, a series in float32 takes less CPU time than `lgamma` in float64.
_MIN_SERIES_SIZE = 1024
# On small tensors, a 0-dimensional tensor is a faster operand than a Python number.
_TWO = torch.tensor(2, dtype=torch.float32, device="cpu")
_MINUS_TWO = -_TWO
_LOG_2 = torch.tensor(LOG_2, dtype=torch.float64, device="cpu")
_LOGIT_GAINS = ConstantTable(torch.tensor([2.0, -2.0], device="cpu"))


class TwoConcentrations(BoundedDistribution):
    """A family with two positive shape parameters, as in torch's `Beta` and `Kumaraswamy`.

    Args:
        concentration1: Increasing it moves probability towards the upper bound.
        concentration0: Increasing it moves probability towards the lower bound. The two are
            broadcast together.
        validate_args: Whether to validate parameters and arguments; by default, torch's setting.
    """

    arg_constraints = {  # noqa: RUF012
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
    }

    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self,
        concentration1: Tensor | float,
        concentration0: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(concentration1, concentration0, validate_args=validate_args)

    def _mode_or_bound(self, peak: Tensor) -> Tensor:
        """Select the mode, which is the interior maximum `peak` if both concentrations exceed 1.

        Otherwise it is the bound with the higher density, or the upper bound in a tie. For the
        uniform distribution it is 0.
        """
        a, b = self.parameters
        bound = torch.where(a < b, -1.0, 1.0) * ((a != 1) | (b != 1))
        return torch.where((a > 1) & (b > 1), peak, bound)


class Beta(TwoConcentrations):
    """A = 2T − 1, with T ~ Beta(α, β) for α = `concentration1` and β = `concentration0`.

    The latent is logit T, drawn as the log-ratio of two Gamma samples. It never saturates, and
    its gradient stays finite and unbiased where that of torch's Beta does not. In float32, a
    distribution from `from_policy` instead evaluates a fitted quantile function in
    `rsample_and_log_prob` and for gSDE. The deterministic action is the mean.
    """

    deterministic_statistic = "mean"
    location_statistic: ClassVar[Statistic | None] = "mode"
    log_scale_range = (-7.0, 2.0)  # Concentrations up to 1.2e6.
    is_float32_accurate = True

    #: Both concentrations along a first axis, if they are in float32 and at least 1 by
    #: construction. That selects `unimodal_beta` without a read of their values.
    _unimodal_concentrations: Tensor | None = None

    @classmethod
    def from_policy(cls, location: Tensor, log_scale: Tensor) -> Self:
        """Build the Beta with mode m = tanh(location), and α, β = 1 + (1 ± m) / (2σ²)."""
        # (1 ± m) / 2 = sigmoid(±2 location), which does not cancel near a bound.
        fractions = (location * _LOGIT_GAINS.get_along_new_axis(location)).sigmoid()
        inverse_variance = (log_scale * _MINUS_TWO).exp()
        concentrations = torch.addcmul(location.new_ones(()), fractions, inverse_variance)
        distribution = cls.unchecked(*concentrations.unbind())
        if concentrations.dtype == torch.float32:
            distribution.__dict__["_unimodal_concentrations"] = concentrations
        return distribution

    def to_action(self, latent: Tensor) -> Tensor:
        return (latent / _TWO).tanh()

    def to_latent(self, action: Tensor) -> Tensor:
        half_latent = action.atanh()
        return half_latent + half_latent

    def draw(self, noise: Noise) -> Tensor:
        if self._unimodal_concentrations is not None:
            # One action is drawn in fewer operations this way than through the fitted quantile.
            gammas = noise.gamma(self._unimodal_concentrations.movedim(0, -1))
            return torch.div(*gammas.unbind(-1)).log()
        concentrations = torch.stack(self.parameters, dim=-1)
        # A NaN compares False, so a diverged run does not change how many random numbers the other
        # runs in its batch consume.
        if (
            not can_read_values(concentrations)
            or (concentrations < _MIN_DIRECT_CONCENTRATION).any()
        ):
            # Gamma(c) can underflow. Gamma(c + 1) × U^(1/c) has the same distribution.
            log_uniform = noise.uniform(concentrations).log()
            log_gammas = noise.gamma(concentrations + 1).log().addcdiv(log_uniform, concentrations)
        else:
            log_gammas = noise.gamma(concentrations).log()
        return torch.sub(*log_gammas.unbind(-1))

    def _draw_monotonic(self, noise: Noise) -> Tensor:
        concentrations = self._unimodal_concentrations
        if concentrations is None:
            return super()._draw_monotonic(noise)
        return unimodal_beta.compute_quantile(concentrations, noise.normal(self.concentration1))

    def rsample(self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE) -> Tensor:
        if sample_shape or self._unimodal_concentrations is None:
            return super().rsample(sample_shape, noise)
        return self.to_action(noise.draw_latent(self))

    def rsample_and_log_prob(
        self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        if sample_shape or self._unimodal_concentrations is None:
            return super().rsample_and_log_prob(sample_shape, noise)
        latent = self._draw_monotonic(noise)
        return self.to_action(latent), self.score(latent)

    def score(self, latent: Tensor) -> Tensor:
        concentrations = self._unimodal_concentrations
        # A test of the size would specialise a compiled graph, so that is excluded first.
        if (
            concentrations is not None
            and not torch.compiler.is_compiling()
            and latent.numel() >= _MIN_SERIES_SIZE
            and latent.shape == self.batch_shape
            and can_read_values(latent)
        ):
            return unimodal_beta.compute_log_prob(concentrations, latent)
        # The terms below cancel to a small fraction of a + b, so they need float64.
        a = self.concentration1.double()
        b = self.concentration0.double()
        latent = latent.double()
        total = a + b
        log_kernel = torch.addcmul(latent, total - _TWO, logsigmoid(latent))
        log_kernel = log_kernel.addcmul(b, latent, value=-1)
        log_prob = log_kernel + (total.lgamma() - a.lgamma() - b.lgamma() - _LOG_2)
        return log_prob.to(self.dtype)

    def _compute_outer_tail(self, latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the tail that extends from `latent` away from the distribution's centre.

        Returns:
            Whether it is the upper tail, its log-probability, and the latent's log-density.
        """
        a, b = self.parameters
        is_upper = latent > ((a + 1) / (b + 1)).log()
        log_density = compute_log_density(a, b, latent)
        # The upper tail is the lower tail of the reflected distribution.
        log_ratio = compute_log_tail_ratio(
            b.where(is_upper, a), a.where(is_upper, b), (-latent).where(is_upper, latent)
        )
        return is_upper, log_density + log_ratio, log_density

    def log_tails(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        is_upper, log_outer_tail, _ = self._compute_outer_tail(latent)
        log_complement = log1mexp(log_outer_tail)
        log_lower_tail = log_complement.where(is_upper, log_outer_tail)
        log_upper_tail = log_outer_tail.where(is_upper, log_complement)
        return log_lower_tail, log_upper_tail

    def quantile(self, level: Tensor) -> Tensor:
        # The latent's log-tails are concave, so Newton's method converges from any initial value.
        with torch.no_grad():
            # The initial value is the Cornish–Fisher expansion, to its skewness term.
            a, b = self.parameters
            trigamma_a = a.polygamma(1)
            trigamma_b = b.polygamma(1)
            z = torch.special.ndtri(level)
            std = (trigamma_a + trigamma_b).sqrt()
            skewness = ((trigamma_b - trigamma_a) / std).clamp(-1, 1)
            latent = a.digamma() - b.digamma() + std * (z + skewness * (z * z - 1) / 6)
            tolerance = 0.03 * std.clamp_max(1)
            if not can_read_values(latent):
                latent = self._refine_quantile_traced(latent, level, tolerance)
            else:
                latent = self._refine_quantile(latent, level, tolerance, _MAX_HALLEY_STEP_COUNT)
        # Only this last step is differentiated. It gives the implicit gradient.
        step, _ = self._compute_newton_step(latent, level)
        return latent + step

    def _compute_newton_step(self, latent: Tensor, probability: Tensor) -> tuple[Tensor, Tensor]:
        """Compute Newton's step towards the quantile at `probability`, and the derivative it uses.

        The equation is solved for the log of the lower tail if probability ≤ 1/2, and otherwise
        for the log of the upper tail.
        """
        is_upper, log_outer_tail, log_density = self._compute_outer_tail(latent)
        log_tail = log_outer_tail.where(
            is_upper == (probability > 0.5), (-log_outer_tail.expm1()).log()
        )
        derivative = (log_density - log_tail).detach().exp().copysign(0.5 - probability.detach())
        residual = torch.minimum(probability, 1 - probability).log() - log_tail
        return residual / derivative, derivative

    def _compute_halley_step(self, latent: Tensor, probability: Tensor) -> Tensor:
        """Compute Halley's step towards the quantile at `probability`, with its length limited."""
        a, b = self.parameters
        newton_step, derivative = self._compute_newton_step(latent, probability)
        max_step = 1 + latent.abs()
        relative_curvature = a - (a + b) * latent.sigmoid() - derivative
        step = newton_step / (1 + newton_step * relative_curvature / 2).clamp(0.6, 2)
        return step.clamp(-max_step, max_step)

    def _refine_quantile(
        self, latent: Tensor, probability: Tensor, tolerance: Tensor, max_step_count: int
    ) -> Tensor:
        """Iterate Halley's method on each element until its step is at most `tolerance`."""
        step = self._compute_halley_step(latent, probability)
        latent = latent + step
        is_active = step.abs() > tolerance
        if max_step_count == 1 or not is_active.any():
            return latent
        active = Beta.unchecked(*(tensor.masked_select(is_active) for tensor in self.parameters))
        arguments = [tensor.masked_select(is_active) for tensor in (latent, probability, tolerance)]
        active_latent, active_probability, active_tolerance = arguments
        refined = active._refine_quantile(
            active_latent, active_probability, active_tolerance, max_step_count - 1
        )
        return latent.masked_scatter(is_active, refined)

    def _refine_quantile_traced(
        self, latent: Tensor, probability: Tensor, tolerance: Tensor
    ) -> Tensor:
        """Compute `_refine_quantile` with a fixed step count, and a mask in place of a branch."""
        is_active = torch.ones_like(latent, dtype=torch.bool)
        for _ in range(_TRACED_HALLEY_STEP_COUNT):
            step = self._compute_halley_step(latent, probability)
            latent = torch.where(is_active, latent + step, latent)
            is_active = is_active & (step.abs() > tolerance)
        return latent

    @in_float64
    def entropy(self) -> Tensor:
        a, b = self.parameters
        total = a + b
        digamma_terms = torch.addcmul((a - 1) * a.digamma(), b - 1, b.digamma())
        return torch.addcmul(log_beta(a, b) - digamma_terms, total - 2, total.digamma()) + LOG_2

    @property
    def mean(self) -> Tensor:
        a, b = self.parameters
        return (a - b) / (a + b)

    @property
    def variance(self) -> Tensor:
        a, b = self.parameters
        return 4 * (a / (a + b)) * (b / (a + b)) / (a + b + 1)

    @property
    def mode(self) -> Tensor:
        a, b = self.parameters
        peak = (a - b) / ((a - 1) + (b - 1)).clamp_min(1e-30)
        return self._mode_or_bound(peak.clamp(-1, 1))

    def kl(self, other: Self) -> Tensor:
        a, b = self.parameters
        other_a, other_b = other.parameters
        digamma_total = (a + b).digamma()
        a_term = (a - other_a) * (a.digamma() - digamma_total)
        b_term = (b - other_b) * (b.digamma() - digamma_total)
        return a_term + b_term + log_beta(other_a, other_b) - log_beta(a, b)
