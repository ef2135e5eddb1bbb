"""The density and lower tail of logit T for T ~ Beta(a, b), in float64.

Throughout, `total` is a + b and `t` is sigmoid(logit). All arguments are broadcast.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .numerics import ConstantTable, can_read_values, evaluate_piecewise
from .quadrature import apply_in_chunks, make_gauss_laguerre_rule


def _make_double_exponential_rule(step: float = 0.15) -> Tensor:
    """Build the nodes exp(u − exp(−u)) on (0, ∞) and their weights, with shape (2, 48)."""
    u = step * torch.arange(-21, 27, dtype=torch.float64, device="cpu")
    nodes = (u - (-u).exp()).exp()
    return torch.stack([nodes, step * nodes * (1 + (-u).exp())])


_GENERAL_RULE = ConstantTable(_make_double_exponential_rule())
#: Beyond this many standard deviations a tail is nearly exponential, and eight nodes suffice.
_FAR_TAIL_STD_COUNT = 10
_FAR_TAIL_RULE = ConstantTable(make_gauss_laguerre_rule(8))
#: Up to this many elements, selecting those in the far tail costs more time than it saves.
_MAX_SINGLE_RULE_SIZE = 4096


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """Compute the log of the Beta function B(a, b)."""
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def compute_log_density(a: Tensor, b: Tensor, logit: Tensor) -> Tensor:
    """Compute the log-density of logit T at `logit`."""
    return a * logsigmoid(logit) + b * logsigmoid(-logit) - log_beta(a, b)


def compute_log_tail_ratio(a: Tensor, b: Tensor, logit: Tensor) -> Tensor:
    """Compute log(lower tail / density) at `logit`, for logit ≤ log((a + 1) / (b + 1))."""
    # One step of DLMF 8.17.20 raises a above 1, so that the remaining integrand decays quickly.
    t = logit.sigmoid()
    total = a + b
    inputs = (a + 1, total + 1, t)
    integrate_tail = functools.partial(apply_in_chunks, _integrate_tail)
    # A test of the size would specialise a compiled graph to a range of batch sizes.
    if not can_read_values(t) or max(t.numel(), total.numel()) <= _MAX_SINGLE_RULE_SIZE:
        ratio = integrate_tail(*inputs)
    else:
        derivative, sqrt_curvature = _compute_decay_rates(*inputs)
        is_far_tail = derivative > _FAR_TAIL_STD_COUNT * sqrt_curvature.clamp_min(1)
        integrate_far_tail = functools.partial(apply_in_chunks, _integrate_far_tail)
        ratio = evaluate_piecewise(is_far_tail, integrate_far_tail, integrate_tail, *inputs)
    return ((1 + total * t * ratio) / a).log()


@torch.no_grad()
def _compute_decay_rates(a: Tensor, total: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the log-density's derivative in the logit, and the square root of its curvature."""
    derivative = (a - total * t).clamp_min(0)
    sqrt_curvature = (total * t * (1 - t)).sqrt()
    return derivative, sqrt_curvature


def _integrate_tail(a: Tensor, total: Tensor, t: Tensor) -> Tensor:
    derivative, sqrt_curvature = _compute_decay_rates(a, total, t)
    return _apply_rule(_GENERAL_RULE, derivative + sqrt_curvature, a, total, t)


def _integrate_far_tail(a: Tensor, total: Tensor, t: Tensor) -> Tensor:
    derivative = (a - total * t).detach()
    return _apply_rule(_FAR_TAIL_RULE, derivative, a, total, t)


def _apply_rule(
    rule: ConstantTable, decay_rate: Tensor, a: Tensor, total: Tensor, t: Tensor
) -> Tensor:
    """Integrate the density below logit(t), divided by its value at logit(t).

    Args:
        rule: Nodes on (0, ∞) and their weights, with shape (2, nodes).
        decay_rate: The integrand's approximate exponential decay rate, which scales the nodes.
            It is a vector, as are `a`, `total` and `t`.
    """
    nodes, weights = rule.get_like(t).unbind()
    shift = nodes.unsqueeze(1) / -decay_rate
    log_ratio = torch.addcmul(a * shift, total, (t * shift.expm1()).log1p(), value=-1)
    return weights @ log_ratio.clamp_min(-200).exp() / decay_rate
