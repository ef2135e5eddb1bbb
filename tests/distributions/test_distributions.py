import copy
import math
import pickle

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import tensor
from torch.distributions import Independent, Normal, kl_divergence
from torch.distributions.utils import broadcast_all

from boundedpolicies import Beta, ClippedGaussian, TanhGaussian, TruncatedGaussian, families, family
from boundedpolicies.distributions import GLOBAL_NOISE, Noise
from boundedpolicies.heads.registry import get_exact_families

approx = pytest.approx
EXACT_FAMILIES = list(get_exact_families())
locations = st.floats(-4, 4, width=32)
log_scales = st.floats(-4, 2, width=32)


def make_leaf_tensors(*values):
    return [tensor(value, requires_grad=True) for value in values]


def make_float64_tensors(*values):
    return [tensor(value, dtype=torch.float64) for value in values]


def make_distribution(name, first, second):
    """Call a family's constructor, or `from_policy` if its parameters are vectors."""
    family_class = family(name)
    if not family_class._has_vector_parameters:
        return family_class(first, second)
    return family_class.from_policy(*broadcast_all(first, second))


@pytest.mark.parametrize(
    ("u", "correction", "log_prob"),
    [(0, 0, -0.91894), (1, 0.86756, -0.55138), (2.5, 3.62714, -0.4168)],
)
def test_tanh_correction_raises_the_density(u, correction, log_prob):
    action = tensor(math.tanh(u))
    exact, naive = (family(name)(0, 1).log_prob(action).item() for name in ("tanh", "tanh-naive"))
    assert (exact, exact - naive) == approx((log_prob, correction), abs=2e-5)


def test_saturated_tanh_has_exact_log_prob_and_gradient():
    class ZeroNoise(Noise):
        normal = staticmethod(torch.zeros_like)

    loc, scale = make_leaf_tensors(10.0, 1.0)
    action, log_prob = TanhGaussian(loc, scale).rsample_and_log_prob(noise=ZeroNoise())
    assert action == 1
    assert log_prob.item() == approx(17.69, abs=0.005)
    assert torch.autograd.grad(log_prob, loc)[0] == approx(2)


@pytest.mark.parametrize(("loc", "scale"), [(0, 7), (3, 7), (0.7, 1e-6), (-2, 0.4), (6, 1)])
def test_tanh_entropy_matches_mpmath_with_and_without_saturation(loc, scale):
    breakpoints = sorted({-12, 12, min(12, max(-12, -loc / scale)), 0})
    log_cosh = mpmath.quad(
        lambda z: mpmath.npdf(z) * mpmath.log(mpmath.cosh(loc + scale * z)), breakpoints
    )
    expected = float(stats.norm(0, scale).entropy() - 2 * log_cosh)
    assert TanhGaussian(*make_float64_tensors(loc, scale)).entropy().item() == approx(
        expected, abs=1e-7
    )


def test_tanh_median_mean_and_mode_match_numerical_values():
    distribution = TanhGaussian(*make_float64_tensors(0.3, 1.0))
    assert distribution.median == distribution.deterministic == math.tanh(0.3)
    u = np.linspace(-6, 6, 600_001)
    weights = stats.norm(0.3).pdf(u)
    assert distribution.mean.item() == approx(np.average(np.tanh(u), weights=weights), abs=1e-6)
    assert distribution.mode.item() == approx(
        np.tanh(u[np.argmax(weights * np.cosh(u) ** 2)]), abs=1e-5
    )
    assert distribution.log_prob(-0.9) > distribution.log_prob(-0.2)  # The second peak.


def test_tanh_mode_is_twice_differentiable():
    parameters = [value.requires_grad_() for value in make_float64_tensors(0.3, 0.5)]
    assert torch.autograd.gradcheck(lambda *p: TanhGaussian(*p).mode, parameters)
    assert torch.autograd.gradgradcheck(lambda *p: TanhGaussian(*p).mode, parameters)


@pytest.mark.parametrize("distance", [40, 1e3, 1e6, 1e9])
def test_far_tail_mass_gradient_matches_mpmath(distance):
    loc, scale = make_leaf_tensors(0.0, 1 / distance)
    (gradient,) = torch.autograd.grad(ClippedGaussian(loc, scale).log_prob(1.0), loc)
    with mpmath.workdps(80):
        z = 1 / mpmath.mpf(scale.item())
        assert gradient.item() == approx(float(z * mpmath.npdf(z) / mpmath.ncdf(-z)), rel=1e-6)


def test_clipped_soft_sample_corrects_the_sign_of_the_entropy_gradient():
    loc = torch.full((400_000,), 0.9, requires_grad=True)
    distribution = ClippedGaussian(loc, 0.1)
    _, sampled = distribution.rsample_and_log_prob()
    _, closed_form = distribution.soft_sample(GLOBAL_NOISE, 1.0)
    gradients = [
        -torch.autograd.grad(value.sum(), loc)[0].mean().item() for value in (sampled, closed_form)
    ]
    assert gradients == approx([-2.42, 4.17], abs=0.03)


def test_resolution_counts_an_atom_as_a_bin():
    assert ClippedGaussian(5.0, 0.1).entropy_at(1) == approx(0, abs=1e-6)
    assert ClippedGaussian(5.0, 0.1).entropy_at(0.01) == approx(math.log(0.01))


def test_truncated_mean_is_within_bounds():
    assert TruncatedGaussian(1.5, 0.1).mean.item() == approx(0.981, abs=5e-4)


@pytest.mark.parametrize("concentrations", [(0.2, 5), (5, 0.1), (0.001, 0.002)])
def test_beta_samples_that_round_to_a_bound_have_finite_log_prob(concentrations):
    distribution = Beta(*concentrations)
    action, log_prob = distribution.rsample_and_log_prob([20_000])
    assert (action.abs() == 1).float().mean() > 0.01
    assert log_prob.isfinite().all()
    assert distribution.log_prob(action).isfinite().all()
    assert (action < 0).float().mean() == approx(stats.beta(*concentrations).cdf(0.5), abs=0.015)


@pytest.mark.parametrize(("a", "b"), [(66575, 1.5), (3, 1e4), (1e6, 1e6), (1, 1), (0.3, 2)])
def test_beta_gradient_is_unbiased(a, b):
    parameters = [torch.full((200_000,), float(value), requires_grad=True) for value in (a, b)]
    gradients = torch.autograd.grad(Beta(*parameters).rsample().sum(), parameters)
    exact = [2 * b / (a + b) ** 2, -2 * a / (a + b) ** 2]
    assert [g.double().mean().item() for g in gradients] == approx(exact, rel=0.01)


def test_kl_between_narrow_betas_is_positive():
    exact = kl_divergence(
        *(torch.distributions.Beta(*make_float64_tensors(1e4, b)) for b in (1e4, 10_001))
    )
    assert kl_divergence(Beta(1e4, 1e4), Beta(1e4, 10_001)).item() == approx(exact.item(), rel=1e-4)


def test_beta_always_has_a_mode():
    distribution = Beta(tensor([1, 1, 3, 0.5, 0.2, 3]), tensor([1, 3, 1, 0.5, 0.7, 2]))
    assert distribution.mode.tolist() == approx([0, -1, 1, 1, -1, 1 / 3])


@pytest.mark.parametrize(("a", "b"), [(2.0, 3.0), (0.4, 1.0), (30.0, 7.5)])
def test_beta_cdf_and_icdf_are_differentiable(a, b):
    parameters = [value.requires_grad_() for value in make_float64_tensors(a, b)]
    assert torch.autograd.gradcheck(lambda a, b: Beta(a, b).cdf(0.2), parameters)
    assert torch.autograd.gradcheck(lambda a, b: Beta(a, b).icdf(0.3), parameters)


def test_beta_cdf_and_its_gradient_match_scipy_in_a_large_batch():
    a, b = 10 ** np.random.default_rng(0).uniform(0, 5, (2, 10_000))
    b[::3] = np.ceil(b[::3])
    t = stats.beta(a, b).rvs(random_state=0)
    parameters = make_leaf_tensors(a, b)
    cdf = Beta(*parameters).cdf(tensor(2 * t - 1))
    _, gradient = torch.autograd.grad(cdf.sum(), parameters)
    upper_cdf, lower_cdf = (stats.beta(a, b * factor).cdf(t) for factor in (1 + 1e-6, 1 - 1e-6))
    assert cdf.tolist() == approx(stats.beta(a, b).cdf(t), abs=1e-8)
    assert (gradient.numpy() * b).tolist() == approx(
        (upper_cdf - lower_cdf) / 2e-6, rel=1e-4, abs=1e-5
    )


@pytest.mark.parametrize(
    "compute_quantity",
    [
        lambda x: Beta(1e5 + x, 1e5).cdf(0.0),
        lambda x: TanhGaussian(x, 0.7).variance,
    ],
    ids=["beta-cdf", "tanh-variance"],
)
def test_saved_tensor_memory_is_bounded_in_a_large_batch(compute_quantity):
    batch = torch.rand(50_000, dtype=torch.float64, requires_grad=True)
    saved_tensors = []

    def record_tensor(saved):
        saved_tensors.append(saved)
        return saved

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda saved: saved):
        values = compute_quantity(batch)
    sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved_tensors}
    assert sum(sizes.values()) < 60 * batch.nbytes
    batch_gradient, slice_gradient = (
        torch.autograd.grad(x.sum(), batch)[0] for x in (values, compute_quantity(batch[:9]))
    )
    torch.testing.assert_close(batch_gradient[:9], slice_gradient[:9])


@given(st.floats(1, 1e4), st.floats(-3, 3))
def test_truncated_moments_keep_their_relative_precision(loc, log10_scale):
    scale = 10**log10_scale
    with mpmath.workdps(60):
        near_z, far_z = ((mpmath.mpf(loc) - bound) / scale for bound in (1, -1))
        mass = mpmath.ncdf(-near_z) - mpmath.ncdf(-far_z)
        near_density = mpmath.npdf(near_z) / mass
        far_density = mpmath.npdf(far_z) / mass
        variance = scale**2 * (
            1 + near_z * near_density - far_z * far_density - (near_density - far_density) ** 2
        )
    assert TruncatedGaussian(*make_float64_tensors(loc, scale)).variance / float(
        variance
    ) == approx(1, rel=1e-4)


@given(locations, log_scales, st.floats(0.001, 0.999))
def test_beta_and_truncated_match_scipy(location, log_scale, probability):
    outputs = make_float64_tensors(location, log_scale)
    scale = math.exp(log_scale)
    beta = Beta.from_policy(*outputs)
    bounds = ((-1 - location) / scale, (1 - location) / scale)
    for distribution, reference in (
        (beta, stats.beta(*map(float, beta.parameters), -1, 2)),
        (TruncatedGaussian.from_policy(*outputs), stats.truncnorm(*bounds, location, scale)),
    ):
        action = float(reference.ppf(probability))
        assert distribution.icdf(probability).item() == approx(action, abs=1e-7)
        assert distribution.cdf(action).item() == approx(probability, abs=1e-6)
        assert distribution.log_prob(action).item() == approx(reference.logpdf(action), abs=1e-6)


@pytest.mark.parametrize("name", EXACT_FAMILIES)
@given(locations, log_scales, locations, log_scales)
def test_kl_is_never_negative(name, a, b, c, d):
    p, q = (family(name).from_policy(tensor(x), tensor(y)) for x, y in ((a, b), (c, d)))
    assert kl_divergence(p, q) >= 0


@pytest.mark.parametrize("name", EXACT_FAMILIES)
def test_kl_curvature_is_the_fisher_information(name):
    outputs = tensor([0.6, -0.8], dtype=torch.float64)
    fixed_distribution = family(name).from_policy(*outputs)
    hessian = torch.autograd.functional.hessian(
        lambda outputs: kl_divergence(family(name).from_policy(*outputs), fixed_distribution),
        outputs,
    )
    sample_outputs = outputs.repeat(1_000_000, 1).requires_grad_()
    distribution = family(name).from_policy(*sample_outputs.T)
    (scores,) = torch.autograd.grad(
        distribution.log_likelihood(distribution.sample(), 1e-9).sum(), sample_outputs
    )
    torch.testing.assert_close(hessian, scores.T.cov(), rtol=0.05, atol=0.03)


@pytest.mark.parametrize("name", families())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shapes_and_dtype_follow_the_inputs(name, dtype):
    distribution = make_distribution(
        name, tensor([[1.5], [2.0]], dtype=dtype), tensor([1.2, 2, 3], dtype=dtype)
    )
    for variant in (distribution, distribution.rescaled(-2, 5), distribution.map(lambda p: p[:0])):
        point = tensor(0.25, dtype=dtype)
        results = [
            *(variant.mean, variant.variance, variant.median, variant.mode, variant.deterministic),
            *(
                variant.entropy(),
                variant.boundary_mass(0.01),
                kl_divergence(variant, variant),
                variant.sample(),
            ),
            *(
                variant.log_prob(point),
                variant.cdf(point),
                variant.icdf(point),
                *variant.rsample_and_log_prob(),
            ),
        ]
        assert {(result.shape, result.dtype) for result in results} == {
            (variant.batch_shape, dtype)
        }
    assert Independent(distribution, 1).log_prob(
        distribution.expand([4, 2, 3]).rsample([5])
    ).shape == (5, 4, 2)


@pytest.mark.parametrize("name", families())
def test_distribution_is_immutable_and_stateless(name):
    distribution = make_distribution(name, 1.5, 2.0)
    initial_log_prob = distribution.log_prob(0.3)
    distribution.rsample_and_log_prob([3])
    assert distribution.log_prob(0.3) == initial_log_prob
    assert pickle.loads(pickle.dumps(copy.deepcopy(distribution))).log_prob(0.3) == initial_log_prob
    with pytest.raises(AttributeError, match="immutable"):
        distribution.loc = 0


@pytest.mark.parametrize("name", EXACT_FAMILIES)
def test_cdf_and_icdf_at_the_bounds(name):
    distribution = make_distribution(name, 0.3, 0.4)
    assert distribution.cdf(tensor([-2.0, -1, 1, 2])).tolist() == approx(
        [0, distribution.atoms[0].item(), 1, 1]
    )
    assert distribution.icdf(tensor([0.0, 1])).tolist() == [-1, 1]
    assert distribution.boundary_mass(0) == approx(sum(distribution.atoms).item())
    assert distribution.unchecked(*distribution.parameters).log_prob(1.5) == -math.inf


def test_rescaled_beta_matches_scipy():
    distribution = Beta(*make_float64_tensors(2.0, 5.0)).rescaled(-3, 7)
    reference = stats.beta(2, 5, -3, 10)
    actual = (
        distribution.log_prob(1.0),
        distribution.cdf(1.0),
        distribution.icdf(0.2),
        distribution.entropy(),
        distribution.mean,
        distribution.variance,
    )
    expected = (
        reference.logpdf(1),
        reference.cdf(1),
        reference.ppf(0.2),
        reference.entropy(),
        reference.mean(),
        reference.var(),
    )
    assert [value.item() for value in actual] == approx(expected)


def test_rescaled_atoms_have_no_jacobian_term():
    distribution = ClippedGaussian(*make_float64_tensors(0.5, 1.0)).rescaled(0, 10)
    reference = stats.norm(7.5, 5)
    log_probs = distribution.log_prob(tensor([0, 4, 10], dtype=torch.float64))
    assert log_probs.tolist() == approx(
        [reference.logcdf(0), reference.logpdf(4), reference.logsf(10)]
    )
    actions, log_probs = distribution.rsample_and_log_prob([200_000])
    is_on_bound = (actions == 0) | (actions == 10)
    bin_width = 0.01 * 5  # The action resolution, rescaled from [−1, 1] to [0, 10].
    log_densities = torch.where(is_on_bound, log_probs - math.log(bin_width), log_probs)
    assert -log_densities.mean() == approx(distribution.entropy().item(), abs=0.01)


@given(st.integers(-99, 99), st.integers(1, 99))
def test_rescaled_samples_reach_the_bounds_exactly(start, width):
    low = tensor(start / 10)
    high = tensor((start + width) / 10)
    samples = ClippedGaussian(0.0, 3.0).rescaled(low, high).sample([100])
    assert (samples.min(), samples.max()) == (low, high)


@pytest.mark.parametrize("name", ["clipped", "tanh"])
def test_treatments_sample_the_same_actions_with_the_gaussian_log_prob(name):
    loc = torch.randn(500)
    scale = torch.rand(500) + 0.1
    samples = []
    for distribution in (
        family(name)(loc, scale),
        family(f"{name}-naive")(loc, scale),
        Normal(loc, scale),
    ):
        torch.manual_seed(1)
        samples.append(
            distribution.rsample()
            if isinstance(distribution, Normal)
            else distribution.rsample_and_log_prob()
        )
    (action, _), (naive_action, naive_log_prob), unbounded = samples
    assert torch.equal(action, naive_action)
    torch.testing.assert_close(naive_log_prob, distribution.log_prob(unbounded))


@pytest.mark.parametrize(
    ("make_invalid_call", "message"),
    [
        (lambda: TanhGaussian(0, 0), "finite scale above 0"),
        (lambda: ClippedGaussian(tensor([0, math.nan]), 1), "finite loc"),
        (lambda: Beta(1, math.inf), "concentration0"),
        (lambda: Beta(1, 1).log_prob(1.01), r"value in \[-1, 1\].*1.01"),
        (lambda: Beta(1, 1).icdf(2), "probabilities"),
        (lambda: Beta(1, 1).boundary_mass(0.7), "margin=0.7"),
        (lambda: Beta(1, 1).rescaled(2, 2), "low < high"),
        (lambda: kl_divergence(Beta(1, 1).rescaled(0, 1), Beta(1, 1).rescaled(0, 2)), "interval"),
        (lambda: family("betta"), "Did you mean 'beta'.*tanh"),
    ],
)
def test_invalid_input_error_names_the_cause(make_invalid_call, message):
    with pytest.raises(ValueError, match=message):
        make_invalid_call()
