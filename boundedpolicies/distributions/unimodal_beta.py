"""The quantile and log-density of Beta(a, b) for a, b ≥ 1, in float32 and without iteration.

They replace rejection sampling, `lgamma` and `digamma`, which are not vectorised on a CPU.
`concentrations` is a and b, stacked along a new first axis, and `logit` is logit T.

The quantile at probability Φ(z) is log(a / b) + F. With τ = 1/a + 1/b, k = (b − a) / (a + b) and
w = z√τ, F is smooth in (w, k, τ), also as the concentrations tend to infinity, and exchanging a and
b shows that it is odd in (w, k). So F = w E + k O, where E and O are polynomials in τ, k² and
q = w² / (w² + `SATURATION_CONSTANT`), fitted to the resolution of float32.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from .analytic import AnalyticResult, apply_with_analytic_gradient
from .beta_coefficients import COEFFICIENT_SHAPE, COEFFICIENTS
from .numerics import ConstantTable, can_read_values

#: The fit covers |z| up to this value, which a standard normal exceeds with probability 2e-9.
MAX_NORMAL_QUANTILE = 6.0
SATURATION_CONSTANT = 60.0

_TAU_POWER_COUNT = COEFFICIENT_SHAPE[0]
_Q_POWER_COUNT = COEFFICIENT_SHAPE[2] + 1  # The derivatives have one more power of q.
_K_POWER_COUNT = COEFFICIENT_SHAPE[3]
#: Smaller powers are set to 0, because arithmetic on denormal products is slow on some CPUs.
_MIN_POWER = 1e-16

#: Up to this many elements, one call of `pow` takes less time than a multiplication for each power.
_MAX_POW_SIZE = 128
_EXPONENTS = torch.arange(_Q_POWER_COUNT, dtype=torch.float32, device="cpu").unsqueeze(1)


def _make_scalars(*values: float) -> tuple[Tensor, ...]:
    """Build 0-dimensional tensors, which are faster operands than Python numbers."""
    return torch.tensor(values, dtype=torch.float32, device="cpu").unbind()


_SIGNS = ConstantTable(torch.tensor([1.0, -1.0], device="cpu"))
_ONE, _HALF, _TWELFTH = _make_scalars(1, 1 / 2, 1 / 12)
# The constants of `_compute_fraction`: the first two numerators of an asymptotic continued fraction
# and an offset for the remaining levels, fitted by least squares for c ≥ 1.
#: lgamma(c) − (c − 1/2) log c + c − log √(2π), to 8e-8.
_LOG_GAMMA_REMAINDER = _make_scalars(0.033416943, 0.312329715, 0.623528171)
#: c (log c − digamma(c)) − 1/2, to 4e-7.
_DIGAMMA_REMAINDER = _make_scalars(0.100422489, 0.491508420, 0.836865345)


def _make_derivative_matrix(power_count: int) -> Tensor:
    """Build the matrix that differentiates a column of coefficients, lowest power first."""
    return torch.arange(1, power_count, dtype=torch.float64, device="cpu").diag(1)


def _make_tables() -> list[ConstantTable]:
    """Build the tables of F, of its derivatives in the concentrations, and of ∂F/∂w.

    Each has shape (power of τ × polynomial, power of q × power of k²).
    """
    coefficients = torch.tensor(COEFFICIENTS, dtype=torch.float64, device="cpu")
    even, odd = pad(coefficients.view(COEFFICIENT_SHAPE), (0, 0, 0, 1)).unbind(1)
    tau_powers = torch.arange(_TAU_POWER_COUNT, device="cpu").view(-1, 1, 1)
    k_powers = 2 * torch.arange(_K_POWER_COUNT, device="cpu")
    q_derivative = _make_derivative_matrix(_Q_POWER_COUNT)
    times_q = coefficients.new_ones(_Q_POWER_COUNT - 1).diag(-1)
    times_complement = coefficients.new_ones(_Q_POWER_COUNT).diag() - times_q
    # (w/2) ∂/∂w = q (1 − q) ∂/∂q, and ∂q/∂w = 2w (1 − q)² / SATURATION_CONSTANT.
    radial = times_q @ times_complement @ q_derivative
    w_derivative = times_complement @ times_complement @ q_derivative * (2 / SATURATION_CONSTANT)

    value = [even, odd]
    concentration_derivatives = [
        # (w/2) ∂F/∂w + τ ∂F/∂τ: the factors of w and of k.
        radial @ even + (tau_powers + 0.5) * even,
        radial @ odd + tau_powers * odd,
        # ∂F/∂k: the factors of 1 and of wk.
        (k_powers + 1) * odd,
        2 * even @ _make_derivative_matrix(_K_POWER_COUNT).T,
    ]
    w_derivatives = [even + 2 * radial @ even, w_derivative @ odd]  # The factors of 1 and of wk.
    return [
        ConstantTable(torch.stack(polynomials, dim=1).flatten(0, 1).flatten(1))
        for polynomials in (value, concentration_derivatives, w_derivatives)
    ]


_VALUE_TABLE, _CONCENTRATION_DERIVATIVE_TABLE, _W_DERIVATIVE_TABLE = _make_tables()


def _compute_powers(values: Tensor, power_count: int) -> Tensor:
    """Compute the powers of `values` from 0 upwards, along a new first axis."""
    if can_read_values(values) and len(values) <= _MAX_POW_SIZE:
        return values.pow(_EXPONENTS[:power_count])
    powers = [torch.ones_like(values), values]
    while len(powers) < power_count:
        powers.append(powers[-1] * values)
    return hardshrink(torch.stack(powers), _MIN_POWER)


def _evaluate_polynomials(table: ConstantTable, basis: Tensor, tau: Tensor) -> tuple[Tensor, ...]:
    """Evaluate a table's polynomials, given the products of the powers of q and k² as `basis`."""
    rows = table.get_like(basis) @ basis
    *coefficients, result = rows.unflatten(0, (_TAU_POWER_COUNT, -1)).unbind()
    for coefficient in reversed(coefficients):
        result = coefficient.addcmul(result, tau)
    return tuple(result.unbind())


def _compute_flat_quantile(concentrations: Tensor, z: Tensor) -> AnalyticResult:
    inverse_a, inverse_b = concentrations.reciprocal().unbind()
    tau = inverse_a + inverse_b
    k = (inverse_a - inverse_b) / tau
    sqrt_tau = tau.sqrt()
    w = z * sqrt_tau
    squared_w = w * w
    squared_k = k * k
    q_powers = _compute_powers(squared_w / (squared_w + SATURATION_CONSTANT), _Q_POWER_COUNT)
    basis = (q_powers.unsqueeze(1) * _compute_powers(squared_k, _K_POWER_COUNT)).flatten(0, 1)
    even, odd = _evaluate_polynomials(_VALUE_TABLE, basis, tau)
    logit = (inverse_b / inverse_a).log() + torch.addcmul(w * even, k, odd)

    def compute_gradients(grad_logit: Tensor) -> tuple[Tensor, Tensor | None]:
        w_factor, k_factor, unit_factor, wk_factor = _evaluate_polynomials(
            _CONCENTRATION_DERIVATIVE_TABLE, basis, tau
        )
        wk = w * k
        k_derivative = unit_factor.addcmul(wk, wk_factor)
        # The sum and the difference of −a ∂F/∂a and −b ∂F/∂b.
        total = torch.addcmul(w * w_factor, k, k_factor)
        difference = k_derivative.addcmul(squared_k, k_derivative, value=-1).addcmul(k, total)
        twice_log_derivatives = total.addcmul(_SIGNS.get_along_new_axis(z), difference - 2)
        grad_concentrations = twice_log_derivatives * (grad_logit * -0.5) / concentrations
        if not z.requires_grad:
            return grad_concentrations, None
        unit_factor, wk_factor = _evaluate_polynomials(_W_DERIVATIVE_TABLE, basis, tau)
        return grad_concentrations, unit_factor.addcmul(wk, wk_factor) * sqrt_tau * grad_logit

    return (logit,), compute_gradients


def compute_quantile(concentrations: Tensor, z: Tensor) -> Tensor:
    """Compute the logit whose cumulative probability is Φ(z), with an error below 1e-6 in that.

    Args:
        concentrations: Shape (2, *batch_shape).
        z: Shape `batch_shape`. It is clamped to ±`MAX_NORMAL_QUANTILE`.
    """
    flat_z = z.clamp(-MAX_NORMAL_QUANTILE, MAX_NORMAL_QUANTILE).flatten()
    (logit,) = apply_with_analytic_gradient(
        _compute_flat_quantile, concentrations.reshape(2, -1), flat_z
    )
    return logit.view(z.shape)


def _compute_fraction(c: Tensor, constants: tuple[Tensor, ...]) -> Tensor:
    """Compute (1/12) / (c + first / (c + second / (c + offset)))."""
    first, second, offset = constants
    return _TWELFTH / c.addcdiv(first, c.addcdiv(second, c + offset))


def _compute_log_prob(concentrations: Tensor, logit: Tensor) -> AnalyticResult:
    # Stirling's formula cancels the terms of order a + b analytically. What remains of them is
    # Σ c (log r − (r − 1)), where r is the ratio of T to its mean, and of 1 − T to its mean.
    signs = _SIGNS.get_along_new_axis(logit)
    points = (logit * signs).sigmoid()
    a, b = concentrations.unbind()
    total = a + b
    means = concentrations / total
    ratios = points / means
    divergences = ratios.log() - (ratios - _ONE)
    remainders = _compute_fraction(concentrations, _LOG_GAMMA_REMAINDER)
    a_term, b_term = remainders.addcmul(concentrations, divergences, value=-1).unbind()
    t, complement = points.unbind()
    log_factor = ((a * means[1] / (8 * math.pi)).sqrt() / (t * complement)).log()
    log_prob = log_factor + (_compute_fraction(total, _LOG_GAMMA_REMAINDER) - a_term - b_term)

    def compute_gradients(grad_log_prob: Tensor) -> tuple[Tensor, Tensor | None]:
        # ∂/∂a = log(T / mean) + (log a − digamma(a)) − (log total − digamma(total)). Writing the
        # first term through r − 1 keeps a ∂/∂a + b ∂/∂b accurate, where its terms cancel.
        ratio_a, ratio_b = ratios.unbind()
        log_ratios = divergences.addcmul(signs * (ratio_a - ratio_b), means.flip(0))
        derivatives = log_ratios.addcdiv(
            _compute_fraction(concentrations, _DIGAMMA_REMAINDER) + _HALF, concentrations
        ).addcdiv(_compute_fraction(total, _DIGAMMA_REMAINDER) + _HALF, total, value=-1)
        if not logit.requires_grad:
            return derivatives * grad_log_prob, None
        logit_derivative = torch.addcmul((a - _ONE) * complement, b - _ONE, t, value=-1)
        return derivatives * grad_log_prob, logit_derivative * grad_log_prob

    return (log_prob,), compute_gradients


def compute_log_prob(concentrations: Tensor, logit: Tensor) -> Tensor:
    """Compute the log-density of the action 2T − 1 at `logit`.

    Its error is about that from rounding the action to float32.

    Args:
        concentrations: Shape (2, *batch_shape), on the CPU.
        logit: Shape `batch_shape`, with magnitudes below 60.
    """
    (log_prob,) = apply_with_analytic_gradient(_compute_log_prob, concentrations, logit)
    return log_prob
