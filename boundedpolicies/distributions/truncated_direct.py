"""The truncated Gaussian's quantile and log-density with analytic gradients, for training batches.

They are valid while `loc` is within `FAR_TAIL_THRESHOLD` scales of [−1, 1]. `truncated_normal` has
the general forms. All arguments are in float64, and are broadcast.

A point x is standardised as y = (loc − x) × `gain`, where `gain` is 1 / (√2 scale) with the sign of
`loc`. Then erfc(y) is twice the Gaussian's mass below x if `loc` is positive, and otherwise above
x, which keeps its relative precision when `loc` is outside.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .analytic import AnalyticResult, apply_with_analytic_gradient
from .numerics import LARGEST_BELOW_ONE, SQRT_HALF

#: exp(−600) is negligible in every sum, and `exp` is slow where its result underflows.
_MIN_EXPONENT = -600.0
# On small tensors, a 0-dimensional tensor is a faster operand than a Python number.
_SQRT_HALF = torch.tensor(SQRT_HALF, dtype=torch.float64, device="cpu")
_ERF_DERIVATIVE_AT_ZERO = torch.tensor(4 / math.pi, dtype=torch.float64, device="cpu").sqrt()
_HALF = torch.tensor(0.5, dtype=torch.float64, device="cpu")


class _Bounds(NamedTuple):
    """The standardised bounds −1 and 1, and erfc of each."""

    gain: Tensor
    lower: Tensor
    upper: Tensor
    lower_tail: Tensor
    upper_tail: Tensor


def _standardise_bounds(loc: Tensor, scale: Tensor) -> _Bounds:
    gain = torch.div(_SQRT_HALF, scale).copysign(loc)
    centre = loc * gain
    lower = centre + gain
    upper = centre - gain
    return _Bounds(gain, lower, upper, lower.erfc(), upper.erfc())


def _compute_kernel(y: Tensor) -> Tensor:
    """Compute exp(−y²), outside autograd."""
    return (y * y).neg_().clamp_min_(_MIN_EXPONENT).exp_()


def _compute_inverse_mass(bounds: _Bounds) -> Tensor:
    """Compute 1 / ∫ exp(−y²) dy from the upper bound's y to the lower bound's."""
    return _ERF_DERIVATIVE_AT_ZERO / (bounds.upper_tail - bounds.lower_tail)


def _compute_normaliser_derivatives(
    bounds: _Bounds, inverse_mass: Tensor, lower_kernel: Tensor, upper_kernel: Tensor
) -> tuple[Tensor, Tensor]:
    """Differentiate log(gain × inverse_mass) in loc × gain, and in log scale."""
    loc_derivative = (upper_kernel - lower_kernel) * inverse_mass
    moment = torch.addcmul(bounds.lower * lower_kernel, bounds.upper, upper_kernel, value=-1)
    return loc_derivative, torch.addcmul(moment.new_full((), -1), moment, inverse_mass)


def _compute_log_prob(loc: Tensor, scale: Tensor, action: Tensor) -> AnalyticResult:
    bounds = _standardise_bounds(loc, scale)
    inverse_mass = _compute_inverse_mass(bounds)
    y = (loc - action) * bounds.gain
    log_prob = (bounds.gain * inverse_mass).log().addcmul(y, y, value=-1)

    def compute_gradients(grad_log_prob: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        loc_derivative, scale_derivative = _compute_normaliser_derivatives(
            bounds, inverse_mass, _compute_kernel(bounds.lower), _compute_kernel(bounds.upper)
        )
        scaled_gradient = grad_log_prob * bounds.gain
        grad_loc = loc_derivative.sub(y, alpha=2) * scaled_gradient
        grad_scale = scale_derivative.addcmul(y, y, value=2) * grad_log_prob / scale
        return grad_loc, grad_scale, 2 * y * scaled_gradient if action.requires_grad else None

    return (log_prob,), compute_gradients


def compute_log_prob(loc: Tensor, scale: Tensor, action: Tensor) -> Tensor:
    """Compute the log-density at `action`, in [−1, 1]."""
    (log_prob,) = apply_with_analytic_gradient(_compute_log_prob, loc, scale, action)
    return log_prob


def _compute_quantile_and_log_prob(
    loc: Tensor, scale: Tensor, probability: Tensor
) -> AnalyticResult:
    bounds = _standardise_bounds(loc, scale)
    inverse_mass = _compute_inverse_mass(bounds)
    tail = torch.lerp(bounds.lower_tail, bounds.upper_tail, probability) * _HALF
    z = torch.special.ndtri(tail.clamp(1e-300, LARGEST_BELOW_ONE))  # z = −√2 y
    action = loc.addcdiv(z, bounds.gain, value=SQRT_HALF).clamp(-1, 1)
    log_prob = (bounds.gain * inverse_mass).log().addcmul(z, z, value=-0.5)

    def compute_gradients(
        grad_action: Tensor, grad_log_prob: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        # erfc(y) interpolates the bounds' erfc, so dy is a weighted sum of the bounds' changes.
        y = z * -SQRT_HALF
        grad_offset = grad_action / bounds.gain
        grad_y = grad_offset.addcmul(y, grad_log_prob, value=2).neg()
        grad_tail = grad_y / _compute_kernel(y)
        lower_kernel = _compute_kernel(bounds.lower)
        upper_kernel = _compute_kernel(bounds.upper)
        grad_lower = grad_tail * lower_kernel * (1 - probability)
        grad_upper = grad_tail * upper_kernel * probability
        loc_derivative, scale_derivative = _compute_normaliser_derivatives(
            bounds, inverse_mass, lower_kernel, upper_kernel
        )
        grad_centre = (grad_lower + grad_upper).addcmul(loc_derivative, grad_log_prob)
        grad_log_scale = (
            (scale_derivative * grad_log_prob)
            .addcmul(y, grad_offset, value=-1)
            .addcmul(bounds.lower, grad_lower, value=-1)
            .addcmul(bounds.upper, grad_upper, value=-1)
        )
        grad_probability = -grad_tail / inverse_mass if probability.requires_grad else None
        return (
            grad_action.addcmul(grad_centre, bounds.gain),
            grad_log_scale / scale,
            grad_probability,
        )

    return (action, log_prob), compute_gradients


def compute_quantile_and_log_prob(
    loc: Tensor, scale: Tensor, probability: Tensor
) -> tuple[Tensor, ...]:
    """Compute the action at a cumulative `probability`, in (0, 1), and the log-density there."""
    return apply_with_analytic_gradient(_compute_quantile_and_log_prob, loc, scale, probability)
