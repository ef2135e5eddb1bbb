"""The standard normal distribution truncated to [start, start + width], in float64.

A point is given by its `offset` from `start`. The interval's midpoint must not be negative. All
arguments are broadcast. In the far tail the interval's mass underflows, so separate formulas use
ratios of tail probabilities there.
"""

import torch
from torch import Tensor

from .numerics import (
    FAR_TAIL_THRESHOLD,
    LARGEST_BELOW_ONE,
    LOG_SQRT_2PI,
    ConstantTable,
    evaluate_piecewise,
    log_mills_ratio,
    normal_pdf,
    normal_tail,
)
from .quadrature import make_gauss_legendre_rule

_MIN_CLOSED_FORM_WIDTH = 0.01  # In a narrower interval, the closed-form variance cancels.
_NEGLIGIBLE_DECAY = 36.0  # exp(−36) is float64's resolution.
_NEWTON_ITERATION_COUNT = 3
_QUADRATURE_RULE = ConstantTable(make_gauss_legendre_rule(20))


def _compute_mass(start: Tensor, width: Tensor) -> Tensor:
    return normal_tail(start) - normal_tail(start + width)


def _compute_log_tail_ratio(start: Tensor, offset: Tensor) -> Tensor:
    """Compute log P(Z > start + offset | Z > start), for `start` in the far tail."""
    return log_mills_ratio(start + offset) - log_mills_ratio(start) - offset * (start + offset / 2)


def _compute_conditional_mass(start: Tensor, offset: Tensor) -> Tensor:
    """Compute P(Z ≤ start + offset | Z > start), for `start` in the far tail."""
    return -_compute_log_tail_ratio(start, offset).expm1()


def _compute_far_tail_log_density(start: Tensor, width: Tensor, offset: Tensor) -> Tensor:
    log_tail_density = -offset * (start + offset / 2) - log_mills_ratio(start)
    return log_tail_density - _compute_conditional_mass(start, width).log()


def _compute_normalised_log_density(z: Tensor, mass: Tensor) -> Tensor:
    """Compute log(pdf(z) / mass)."""
    return torch.addcmul(-LOG_SQRT_2PI - mass.log(), z, z, value=-0.5)


def compute_log_density(start: Tensor, width: Tensor, offset: Tensor) -> Tensor:
    """Compute the log-density at `start + offset`."""

    def compute_directly(start: Tensor, width: Tensor, offset: Tensor) -> Tensor:
        return _compute_normalised_log_density(start + offset, _compute_mass(start, width))

    is_far_tail = start > FAR_TAIL_THRESHOLD
    return evaluate_piecewise(
        is_far_tail, _compute_far_tail_log_density, compute_directly, start, width, offset
    )


def compute_cdf(start: Tensor, width: Tensor, offset: Tensor) -> Tensor:
    """Compute the probability below `start + offset`."""

    def compute_directly(start: Tensor, width: Tensor, offset: Tensor) -> Tensor:
        return _compute_mass(start, offset) / _compute_mass(start, width)

    def compute_far_tail(start: Tensor, width: Tensor, offset: Tensor) -> Tensor:
        return _compute_conditional_mass(start, offset) / _compute_conditional_mass(start, width)

    is_far_tail = start > FAR_TAIL_THRESHOLD
    return evaluate_piecewise(is_far_tail, compute_far_tail, compute_directly, start, width, offset)


def compute_quantile(start: Tensor, width: Tensor, probability: Tensor) -> Tensor:
    """Compute the offset at a cumulative `probability`, stacked with the log-density there."""

    def compute_directly(start: Tensor, width: Tensor, probability: Tensor) -> Tensor:
        start_tail = normal_tail(start)
        end_tail = normal_tail(start + width)
        tail = torch.lerp(start_tail, end_tail, probability).clamp(1e-300, LARGEST_BELOW_ONE)
        negative_z = torch.special.ndtri(tail)
        offset = -(negative_z + start)
        log_density = _compute_normalised_log_density(negative_z, start_tail - end_tail)
        return torch.stack([offset, log_density])

    def compute_far_tail(start: Tensor, width: Tensor, probability: Tensor) -> Tensor:
        target = torch.log1p(
            -probability.clamp_max(LARGEST_BELOW_ONE) * _compute_conditional_mass(start, width)
        )
        # Newton's method, starting from the quantile of the limiting exponential distribution.
        offset = -target / start
        for _ in range(_NEWTON_ITERATION_COUNT):
            residual = _compute_log_tail_ratio(start, offset) - target
            offset = offset + residual * log_mills_ratio(start + offset).exp()
        return torch.stack([offset, _compute_far_tail_log_density(start, width, offset)])

    is_far_tail = start > FAR_TAIL_THRESHOLD
    return evaluate_piecewise(
        is_far_tail, compute_far_tail, compute_directly, start, width, probability
    )


def compute_moments(start: Tensor, width: Tensor) -> Tensor:
    """Compute the mean of the offset, stacked with its variance."""

    def compute_directly(start: Tensor, width: Tensor) -> Tensor:
        end = start + width
        mass = _compute_mass(start, width)
        start_density = normal_pdf(start) / mass
        end_density = normal_pdf(end) / mass
        mean = start_density - end_density
        mean_offset = mean - start
        variance = 1 + (start - mean) * start_density - (end - mean) * end_density
        return torch.stack([mean_offset, variance])

    def compute_by_quadrature(start: Tensor, width: Tensor) -> Tensor:
        nodes, weights = _QUADRATURE_RULE.get_like(start).reshape(2, -1, *[1] * start.dim())
        offsets = nodes * torch.minimum(width, _NEGLIGIBLE_DECAY / start.detach().clamp_min(1))
        masses = weights * (-offsets * (start + offsets / 2)).exp()
        masses = masses / masses.sum(0)
        mean_offset = (masses * offsets).sum(0)
        variance = (masses * (offsets - mean_offset).square()).sum(0)
        return torch.stack([mean_offset, variance])

    needs_quadrature = (start > FAR_TAIL_THRESHOLD) | (width < _MIN_CLOSED_FORM_WIDTH)
    return evaluate_piecewise(
        needs_quadrature, compute_by_quadrature, compute_directly, start, width
    )


def compute_entropy(start: Tensor, width: Tensor) -> Tensor:
    """Compute the differential entropy."""

    def compute_directly(start: Tensor, width: Tensor) -> Tensor:
        endpoints = torch.stack([start, start + width])
        start_tail, end_tail = normal_tail(endpoints)
        start_term, end_term = endpoints * normal_pdf(endpoints)
        mass = start_tail - end_tail
        return torch.addcdiv(
            mass.log() + (LOG_SQRT_2PI + 0.5), start_term - end_term, mass, value=0.5
        )

    def compute_far_tail(start: Tensor, width: Tensor) -> Tensor:
        mean_offset, variance = compute_moments(start, width).unbind()
        return variance / 2 - _compute_far_tail_log_density(start, width, mean_offset)

    is_far_tail = start > FAR_TAIL_THRESHOLD
    return evaluate_piecewise(is_far_tail, compute_far_tail, compute_directly, start, width)
