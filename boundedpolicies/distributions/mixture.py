"""A mixture of tanh-Gaussians."""

import math
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import softplus

from .base import BoundedDistribution, in_float64
from .configurable import check_integer_option
from .noise import GLOBAL_NOISE, Noise
from .numerics import (
    LOG_2,
    LOG_SQRT_2PI,
    ConstantTable,
    atanh,
    log_normal_tail,
    normal_pdf,
    normal_tail,
)
from .quadrature import apply_in_chunks, make_gauss_legendre_rule
from .tanh import TanhGaussian

MAX_COMPONENT_COUNT = 32

#: The standard deviation of the components' initial means, in units of σ. Identical components
#: would get identical gradients, and would never separate.
_INITIAL_SEPARATION = 0.6
#: It contains `log_scale_range`, so it only limits what the extra outputs add.
_COMPONENT_LOG_SCALE_RANGE = (-21.0, 3.0)
#: With a fixed spread, this much weight is shared equally. Otherwise a distant component with a
#: negligible weight could hold all of the variance.
_UNIFORM_WEIGHT = 0.1

_BISECTION_COUNT = 62
_MEAN_SHIFT_COUNT = 12
_MODE_ITERATION_COUNT = 30
_MIN_DENSITY = 1e-30
#: KL's integral is split at this many points across each component, spaced in standard deviations.
_KL_BREAKPOINT_COUNT = 7
_KL_BREAKPOINT_SPACING = 2.25
_KL_RULE = make_gauss_legendre_rule(6).T.tolist()


def _make_normal_rule(node_count: int, limit: float) -> ConstantTable:
    """Build the trapezoidal rule for a standard normal z: z, z² / 2 and weights, as columns."""
    nodes = torch.linspace(-limit, limit, node_count, dtype=torch.float64, device="cpu")
    half_squares = nodes.square() / 2
    return ConstantTable(torch.stack([nodes, half_squares, (-half_squares).softmax(0)])[..., None])


_FLOAT32_ENTROPY_RULE = _make_normal_rule(13, 4.2)
_FLOAT64_ENTROPY_RULE = _make_normal_rule(57, 7.0)


class TanhMixture(BoundedDistribution):
    """A = tanh(U), for U from a mixture of Gaussians. Each element has its own mixture.

    `rsample` differentiates through the cdf (implicit reparameterisation), so its gradient is
    unbiased for the weights too. The deterministic action is `location`, because the mean and the
    median can lie between two peaks.

    A policy's extra outputs are the components' logits, the offsets of their means from the
    location, and the offsets of their log-scales. While those are zero, U has the location as its
    mean and σ as its standard deviation. With a fixed spread, it has them for any extra outputs.

    Args:
        logits: The unnormalised log-weights, with shape `(*batch_shape, component_count)`. The
            attribute of this name is normalised, as `unchecked` expects it.
        loc: The components' means before tanh. The three are broadcast together.
        scale: The components' positive standard deviations before tanh.
        validate_args: Whether to validate parameters and arguments; by default, torch's setting.
    """

    arg_constraints = {  # noqa: RUF012
        "logits": constraints.real_vector,
        "loc": constraints.real_vector,
        "scale": constraints.independent(constraints.positive, 1),
    }
    logits: Tensor
    loc: Tensor
    scale: Tensor

    option_names = ("n_components",)
    #: The number of components that `from_policy` creates.
    n_components: ClassVar[int] = 3
    constrains_fixed_spread = True

    is_float32_accurate = True
    deterministic_statistic = "location"
    no_sde_reason = "gSDE has one Gaussian noise scale, and each component of a mixture has its own"

    def __init__(
        self, logits: Tensor, loc: Tensor, scale: Tensor, validate_args: bool | None = None
    ) -> None:
        super().__init__(logits, loc, scale, validate_args=validate_args)
        self._set_parameters([self.logits.log_softmax(-1), self.loc, self.scale], validate_args)

    @classmethod
    def check_options(cls) -> None:
        check_integer_option("n_components", cls.n_components, 1, MAX_COMPONENT_COUNT)

    @classmethod
    def count_outputs(cls) -> int:
        return 2 + 3 * cls.n_components

    @classmethod
    def from_policy(
        cls, location: Tensor, log_scale: Tensor, extra_outputs: Tensor | None = None
    ) -> Self:
        count = cls.n_components
        if extra_outputs is None:
            extra_outputs = location.new_zeros(*location.shape, 3 * count)
        logits, offsets, log_scale_offsets = extra_outputs.chunk(3, dim=-1)
        initial_offsets, initial_log_scale = _make_initial_components(count, location)
        location = location.unsqueeze(-1)
        log_scale = log_scale.unsqueeze(-1)
        log_scale_offsets = log_scale_offsets + initial_log_scale
        if cls.has_fixed_spread:
            logits, offsets, log_scale_offsets = _standardise_components(
                logits, offsets + initial_offsets, log_scale_offsets
            )
            loc = torch.addcmul(location, log_scale.exp(), offsets)
        else:
            logits = logits.log_softmax(-1)
            loc = torch.addcmul(location + offsets, log_scale.exp(), initial_offsets)
        scale = (log_scale + log_scale_offsets).clamp(*_COMPONENT_LOG_SCALE_RANGE).exp()
        return cls.unchecked(logits, loc, scale)

    @property
    def components(self) -> TanhGaussian:
        """The components, with the batch shape `(*batch_shape, component_count)`."""
        return TanhGaussian.unchecked(self.loc, self.scale)

    @property
    def weights(self) -> Tensor:
        """The components' probabilities, with shape `(*batch_shape, component_count)`."""
        return self.logits.softmax(-1)

    # Probabilities

    def to_action(self, latent: Tensor) -> Tensor:
        return latent.tanh()

    def to_latent(self, action: Tensor) -> Tensor:
        return atanh(action)

    def _standardise(self, latent: Tensor) -> Tensor:
        """Compute each component's (latent − loc) / scale, along a new last axis."""
        return (latent.unsqueeze(-1) - self.loc) / self.scale

    def _compute_log_kernels(self, latent: Tensor) -> Tensor:
        """Compute each component's weighted log-density of `latent`, without log √(2π)."""
        z = self._standardise(latent)
        return torch.addcmul(self.logits - self.scale.log(), z, z, value=-0.5)

    def score(self, latent: Tensor) -> Tensor:
        # −log(1 − tanh²u) = 2 log(1 + exp(2u)) − 2u − 2 log 2
        log_prob = self._compute_log_kernels(latent).logsumexp(-1) - (LOG_SQRT_2PI + 2 * LOG_2)
        return log_prob.add(softplus(latent, beta=2, threshold=36), alpha=4).sub(latent, alpha=2)

    def log_tails(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        z = self._standardise(latent)
        log_lower_tail = (self.logits + log_normal_tail(-z)).logsumexp(-1)
        log_upper_tail = (self.logits + log_normal_tail(z)).logsumexp(-1)
        return log_lower_tail, log_upper_tail

    def quantile(self, level: Tensor) -> Tensor:
        # Each level is matched by its smaller tail, which has the full relative precision.
        sign = torch.where(level > 0.5, -1, 1)
        tail = level.where(level <= 0.5, 1 - level)
        with torch.no_grad():
            # The mixture's quantile lies between the lowest and highest of its components'.
            bounds = self.components.quantile(level.unsqueeze(-1))
            low = bounds.amin(-1)
            high = bounds.amax(-1)
            weights = self.weights
            for _ in range(_BISECTION_COUNT):
                middle = (low + high) / 2
                z = self._standardise(middle) * sign.unsqueeze(-1)
                is_below = sign * ((weights * normal_tail(-z)).sum(-1) - tail) < 0
                low = middle.where(is_below, low)
                high = high.where(is_below, middle)
        z = self._standardise(high)
        tail_at_root = (self.weights * normal_tail(-z * sign.unsqueeze(-1))).sum(-1)
        return self._attach_implicit_gradient(high, z, sign * (tail_at_root - tail))

    # Sampling

    def _draw_component(self, noise: Noise) -> Tensor:
        """Draw a component, and a latent from it. The result has no gradient for the weights."""
        cumulative = self.logits.exp().cumsum(-1)
        total = cumulative[..., -1:]
        # Scaling by the rounded total prevents the selection of a last component with no weight.
        indices = torch.searchsorted(cumulative, noise.uniform(total) * total)
        indices = indices.clamp_max(cumulative.shape[-1] - 1)  # NaN is sorted last.
        loc = self.loc.gather(-1, indices)
        return torch.addcmul(loc, self.scale.gather(-1, indices), noise.normal(loc)).squeeze(-1)

    def draw(self, noise: Noise) -> Tensor:
        if not (torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters)):
            return self._draw_component(noise)
        with torch.no_grad():
            latent = self._draw_component(noise)
        z = self._standardise(latent)
        cdf = (self.weights * normal_tail(-z)).sum(-1)
        return self._attach_implicit_gradient(latent, z, cdf)

    def _attach_implicit_gradient(self, latent: Tensor, z: Tensor, cdf: Tensor) -> Tensor:
        """Return `latent`, with the gradient that keeps `cdf` constant: −∇cdf / density.

        Args:
            latent: A tensor without a gradient.
            z: `_standardise(latent)`.
            cdf: The cdf at `latent` up to a constant, as a function of the parameters.
        """
        with torch.no_grad():
            density = (self.logits.exp() * normal_pdf(z) / self.scale).sum(-1)
        return torch.addcdiv(latent, cdf.detach() - cdf, density.clamp_min(_MIN_DENSITY))

    def sample_to_store(self, noise: Noise = GLOBAL_NOISE) -> Tensor:
        return self._draw_component(noise).detach().tanh()

    # Statistics

    def entropy(self) -> Tensor:
        joint_entropy = (self.logits.exp() * (self.components.entropy() - self.logits)).sum(-1)
        return joint_entropy - self._compute_component_uncertainty()

    def _compute_component_uncertainty(self) -> Tensor:
        """Compute the conditional entropy of the component, given the action.

        The components are added from the widest to the narrowest. Adding the weighted density φ to
        the sum F of the wider ones contributes ∫ φ g(F / φ), where
        g(r) = log(1 + r) + r log(1 + 1 / r). F is smooth on the scale of φ, so a few nodes
        across φ are accurate for any ratio of scales.
        """
        scales, order = self.scale.sort(descending=True)
        logits = self.logits.gather(-1, order)
        table = torch.stack([self.loc.gather(-1, order), scales, logits - scales.log()])
        # Shape (3, component_count, 1, element_count), so that the inner loops are long.
        table = table.reshape(3, -1, 1, logits.shape[-1]).transpose(1, 3).contiguous()
        locs, scales, log_heights = table.unbind()
        rule = _FLOAT64_ENTROPY_RULE if self.dtype == torch.float64 else _FLOAT32_ENTROPY_RULE
        nodes, half_squares, node_weights = rule.get_like(locs).unbind()

        integrals = [locs.new_zeros(locs.shape[-1])]
        for index in range(1, len(locs)):
            wider_scales = scales[:index]
            # Subtracting the means first preserves a scale below their rounding error.
            offsets = (locs[index] - locs[:index]) / wider_scales
            z = torch.addcmul(offsets, scales[index] / wider_scales, nodes)
            log_ratios = (log_heights[:index] - log_heights[index]) + half_squares
            # Beyond these limits, either g or φ is negligible.
            ratio = torch.addcmul(log_ratios, z, z, value=-0.5).clamp(-30, 40).exp().sum(0)
            integrand = torch.addcmul(ratio.log1p(), ratio, ratio.reciprocal().log1p())
            integrals.append(node_weights[:, 0] @ integrand)
        return (logits.exp() * torch.stack(integrals, dim=-1).view_as(logits)).sum(-1)

    @property
    def mean(self) -> Tensor:
        return (self.weights * self.components.mean).sum(-1).clamp(-1, 1)

    @property
    @in_float64
    def variance(self) -> Tensor:
        components = self.components
        offsets = components.mean - self.mean.unsqueeze(-1)
        return (self.weights * (components.variance + offsets.square())).sum(-1)

    @property
    def location(self) -> Tensor:
        """tanh of a peak of the density before tanh. With one component, it is tanh(loc).

        The peak is found by mean shift, from the component mean at which the density is highest.
        """
        # The TorchScript-based ONNX exporter mistranslates a negative axis in `movedim`.
        starts = self.loc.movedim(len(self.batch_shape), 0)
        log_densities = self._compute_log_kernels(starts).logsumexp(-1)
        latent = starts.gather(0, log_densities.argmax(0, keepdim=True)).squeeze(0)
        log_heights = self.logits.sub(self.scale.log(), alpha=3)
        for _ in range(_MEAN_SHIFT_COUNT):
            z = self._standardise(latent)
            latent = (torch.addcmul(log_heights, z, z, value=-0.5).softmax(-1) * self.loc).sum(-1)
        return latent.tanh()

    @property
    @in_float64
    def mode(self) -> Tensor:
        """The highest peak of the action's density, or one of them in a tie."""
        with torch.no_grad():
            # A component's own peaks lie within 2 scale² of its mean.
            half_widths = 2 * self.scale.square()
            starts = torch.cat([self.loc + half_widths, self.loc, self.loc - half_widths], dim=-1)
            latents = starts.movedim(len(self.batch_shape), 0)
            for _ in range(_MODE_ITERATION_COUNT):
                gradient, curvature, curvature_bound = self._differentiate_score(latents)
                # The step from the bound always ascends. Newton's converges faster near a peak.
                safe_latents = latents + gradient / curvature_bound
                newton_latents = latents + gradient / curvature
                is_newton_better = self.score(newton_latents) >= self.score(safe_latents)
                latents = newton_latents.where(is_newton_better, safe_latents)
            latent = latents.gather(0, self.score(latents).argmax(0, keepdim=True)).squeeze(0)
        gradient, curvature, _ = self._differentiate_score(latent)
        return (latent + (gradient - gradient.detach()) / curvature.detach()).tanh()

    def _differentiate_score(self, latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute `score`'s derivative, its negated second derivative, and that one's upper bound.

        The second result is clamped to be positive.
        """
        posterior = self._compute_log_kernels(latent).softmax(-1)
        component_gradients = -self._standardise(latent) / self.scale
        gradient = (posterior * component_gradients).sum(-1)
        residuals = component_gradients - gradient.unsqueeze(-1)
        gradient_variance = (posterior * residuals.square()).sum(-1)
        bound = (posterior / self.scale.square()).sum(-1)
        action = latent.tanh()
        curvature = bound - gradient_variance - 2 * (1 - action.square())
        return gradient + 2 * action, curvature.maximum(1e-6 * bound), bound

    def kl(self, other: Self) -> Tensor:
        count = self.logits.shape[-1]

        def compute_kl(*columns: Tensor) -> Tensor:
            rows = torch.stack(columns, dim=-1)
            return _integrate_kl(
                _create_from_rows(rows[:, : 3 * count]), _create_from_rows(rows[:, 3 * count :])
            )

        return apply_in_chunks(
            compute_kl, *torch.cat([*self.parameters, *other.parameters], dim=-1).unbind(-1)
        )


def _make_initial_components(count: int, like: Tensor) -> tuple[Tensor, float]:
    """Return evenly spaced means and one log-scale, whose equal mixture has the variance 1."""
    if count == 1:
        return like.new_zeros(1), 0.0
    limit = _INITIAL_SEPARATION * math.sqrt(3 * (count - 1) / (count + 1))
    means = torch.linspace(-limit, limit, count, dtype=like.dtype, device=like.device)
    return means, math.log1p(-(_INITIAL_SEPARATION**2)) / 2


def _standardise_components(
    logits: Tensor, means: Tensor, log_scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-weights, means and log-scales of a mixture with mean 0 and variance 1."""
    weights = logits.softmax(-1) * (1 - _UNIFORM_WEIGHT) + _UNIFORM_WEIGHT / logits.shape[-1]
    means = means - (weights * means).sum(-1, keepdim=True)
    log_scales = log_scales.clamp(-10, 10)
    second_moments = torch.addcmul((2 * log_scales).exp(), means, means)
    std = (weights * second_moments).sum(-1, keepdim=True).sqrt()
    return weights.log(), means / std, log_scales - std.log()


def _create_from_rows(rows: Tensor) -> TanhMixture:
    """Build mixtures from their concatenated logits, means and scales, and normalise the logits."""
    logits, loc, scale = rows.chunk(3, dim=-1)
    return TanhMixture(logits, loc, scale, validate_args=False)


def _integrate_kl(p: TanhMixture, q: TanhMixture) -> Tensor:
    """Compute KL(p ‖ q) for the batch shape (element_count,), by Gauss–Legendre quadrature.

    The intervals resolve every component of both. The integrand, p log(p / q) − p + q, is zero to
    second order where p = q, so TRPO gets a zero gradient and a positive semi-definite Hessian.
    """
    with torch.no_grad():
        loc = torch.cat([p.loc, q.loc], dim=-1).T
        scale = torch.cat([p.scale, q.scale], dim=-1).T
        steps = torch.arange(_KL_BREAKPOINT_COUNT, dtype=loc.dtype, device=loc.device)
        z = (steps - _KL_BREAKPOINT_COUNT // 2).reshape(-1, 1, 1) * _KL_BREAKPOINT_SPACING
        breakpoints = torch.addcmul(loc, scale, z).flatten(0, 1).sort(dim=0).values
        widths = breakpoints.diff(dim=0)
    kl = torch.zeros_like(loc[0])
    for node, weight in _KL_RULE:
        latent = breakpoints[:-1].add(widths, alpha=node)
        log_p = p._compute_log_kernels(latent).logsumexp(-1) - LOG_SQRT_2PI
        log_q = q._compute_log_kernels(latent).logsumexp(-1) - LOG_SQRT_2PI
        integrand = log_p.exp() * (log_p - log_q - 1) + log_q.exp()
        kl = kl + weight * (widths * integrand).sum(0)
    return kl
