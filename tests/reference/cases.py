"""The reference table as one case for each value, extended with KL, icdf and entropy gradients."""

from functools import partial
from typing import NamedTuple

import torch
from mpmath import mp, mpf
from scipy import special
from torch.distributions import kl_divergence

from . import make_reference as reference

TOLERANCE = 1e-4
PROBABILITIES = (2.0**-10, 0.3125, 0.5, 1 - 2.0**-7)
_POINT_COLUMNS = {
    "log_prob": "log_prob",
    "log_prob/0": "dlogp_dp1",
    "log_prob/1": "dlogp_dp2",
    "cdf": "cdf",
}


class Case(NamedTuple):
    family: str
    quantity: str
    parameters: tuple
    argument: object
    expected: float

    def is_met_by(self, value):
        is_close = abs(value - self.expected) <= TOLERANCE * max(1, abs(self.expected))
        return is_close and (self.quantity != "variance" or value >= 0)


def evaluate_case(case, make_distribution):
    """Compute a case's quantity in float32, for any torch distribution on [−1, 1]."""
    parameters = [torch.tensor([value], requires_grad=True) for value in case.parameters]
    distribution = make_distribution(*parameters)
    name, _, parameter_index = case.quantity.partition("/")
    if name == "kl":
        other = make_distribution(*(torch.tensor([value]) for value in case.argument))
        value = kl_divergence(distribution, other)
    elif case.argument is not None:
        value = getattr(distribution, name)(torch.tensor([case.argument]))
    elif name != "entropy":
        value = getattr(distribution, name)
    elif getattr(distribution, "scores_atoms", False):
        value = distribution.entropy_at(1)  # The table's entropy is −E[log_prob].
    else:
        value = distribution.entropy()
    if parameter_index:
        (value,) = torch.autograd.grad(value.sum(), parameters[int(parameter_index)])
    assert value.dtype == torch.float32
    return value.item()


def generate_cases(seed):
    """Build every case for one seed. The quantity "name/i" is a derivative in parameter i."""
    all_cases = []
    with mp.workdps(60):
        for values in reference.generate_rows(seed):
            row = dict(zip(reference.COLUMNS, values, strict=True))
            family_name = row["family"].split("_")[0]
            parameters = (row["p1"], row["p2"])
            if row["x"] is None:
                entries = [(name, None, row[name]) for name in ("entropy", "mean", "variance")]
                entries += _generate_derived_cases(row["family"], *map(mpf, parameters))
            else:
                entries = [(name, row["x"], row[column]) for name, column in _POINT_COLUMNS.items()]
            for quantity, argument, expected in entries:
                all_cases.append(Case(family_name, quantity, parameters, argument, float(expected)))
    return all_cases


def _generate_derived_cases(name, p1, p2):
    family = reference.FAMILIES[name]
    step = min(p1, p2) / 10**12 if name in ("beta", "kumaraswamy") else p2 / 10**12
    for index, (d1, d2) in enumerate([(step, 0), (0, step)]):
        with mp.workdps(36 if name == "tanh_gaussian" else 90):
            difference = (
                family.compute_moments(p1 + d1, p2 + d2)[0]
                - family.compute_moments(p1 - d1, p2 - d2)[0]
            )
        yield f"entropy/{index}", None, difference / (2 * step)
    with mp.workdps(40):
        for probability in PROBABILITIES:
            yield "icdf", probability, _compute_quantile(family, p1, p2, probability)
    for factors in ((1.001, 1), (0.8, 1.3)):
        other = tuple(
            reference.round_to_float32(p * f) for p, f in zip((p1, p2), factors, strict=True)
        )
        with mp.extradps(reference.GUARD_DIGITS if name != "kumaraswamy" else -35):
            yield "kl", other, _KL_FUNCTIONS[name](p1, p2, *map(mpf, other))


def _compute_quantile(family, p1, p2, probability):
    """Compute the quantile by bisection, to 1/50 of the tolerance."""
    if isinstance(family, reference.Beta):
        low, high = _bracket_beta_quantile(family, p1, p2, probability)
    else:
        low, high = _bisect_cdf(partial(family.cdf, p1, p2), probability, mpf(-1), mpf(1))
    return (low + high) / 2


def _bracket_beta_quantile(family, a, b, probability):
    """Bisect SciPy's cdf within Cantelli's bounds, and verify the bracket with mpmath's.

    mpmath's series is too slow for every step, at concentrations near 1e6.
    """

    def compute_scipy_cdf(x):
        return special.betainc(float(a), float(b), float((1 + x) / 2))

    _, mean, variance = family.compute_moments(a, b)
    low = max(mpf(-1), mean - mp.sqrt(variance * (1 - probability) / probability))
    high = min(mpf(1), mean + mp.sqrt(variance * probability / (1 - probability)))
    low, high = _bisect_cdf(compute_scipy_cdf, probability, low, high)
    with mp.workdps(25):
        assert low == -1 or family.cdf(a, b, low) < probability + 1e-9
        assert high == 1 or family.cdf(a, b, high) > probability - 1e-9
    return low, high


def _bisect_cdf(cdf, probability, low, high):
    while high - low > TOLERANCE / 25:
        middle = (low + high) / 2
        if cdf(middle) < probability:
            low = middle
        else:
            high = middle
    return low, high


def _integrate_interior_log_ratio(loc, scale, other_loc, other_scale):
    """Integrate p and p log(p / q) over (−1, 1), for the Gaussian densities p and q."""
    _, _, m0, m1, m2 = reference.integrate_interior(loc, scale)
    loc_difference = loc - other_loc
    second_moment = (
        loc_difference**2 * m0 + 2 * loc_difference * scale * m1 + scale**2 * m2
    ) / other_scale**2
    return m0, m0 * mp.log(other_scale / scale) + (second_moment - m2) / 2


def _compute_kl_tanh(loc, scale, other_loc, other_scale):
    second_moment = (scale**2 + (loc - other_loc) ** 2) / other_scale**2
    return mp.log(other_scale / scale) + (second_moment - 1) / 2


def _compute_kl_truncated(*parameters):
    mass, integral = _integrate_interior_log_ratio(*parameters)
    return integral / mass + mp.log(reference.integrate_interior(*parameters[2:])[2] / mass)


def _compute_kl_clipped(*parameters):
    _, total = _integrate_interior_log_ratio(*parameters)
    family = reference.ClippedGaussian()
    for bound in (-1, 1):
        log_mass = family.log_prob(*parameters[:2], bound)
        other_log_mass = family.log_prob(*parameters[2:], bound)
        total += mp.exp(log_mass) * (log_mass - other_log_mass)
    return total


def _compute_kl_beta(a, b, c, d):
    mean_logs = [mp.digamma(x) - mp.digamma(a + b) for x in (a, b)]
    normalisers = reference.log_beta(c, d) - reference.log_beta(a, b)
    return normalisers + (a - c) * mean_logs[0] + (b - d) * mean_logs[1]


def _compute_kl_kumaraswamy(a, b, c, d):
    # With E exponential, T^a = 1 − exp(−E / b).
    def integrand(e):
        log_power = mp.log1p(-mp.exp(-e / b)) if e > b else mp.log(-mp.expm1(-e / b))
        return mp.exp(-e) * mp.log(-mp.expm1(log_power * c / a))

    mean_log_complement = mp.quad(integrand, [0, 0.01, 1, 10, 80])
    return (
        mp.log(a * b / (c * d))
        - (a - c) * mp.harmonic(b) / a
        - (b - 1) / b
        - (d - 1) * mean_log_complement
    )


_KL_FUNCTIONS = {
    "tanh_gaussian": _compute_kl_tanh,
    "clipped_gaussian": _compute_kl_clipped,
    "truncated_gaussian": _compute_kl_truncated,
    "beta": _compute_kl_beta,
    "kumaraswamy": _compute_kl_kumaraswamy,
}
