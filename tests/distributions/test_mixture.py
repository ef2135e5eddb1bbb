"""`TanhMixture` against torch's MixtureSameFamily, SciPy, mpmath and finite differences."""

import math

import mpmath
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import (
    Categorical,
    MixtureSameFamily,
    Normal,
    TanhTransform,
    TransformedDistribution,
    kl_divergence,
)
from torch.testing import assert_close

from boundedpolicies import TanhGaussian, TanhMixture, testing
from boundedpolicies.distributions import Noise
from tests.devices import META, forbid_host_transfers

#: Rows of logits, means and scales.
PARAMETERS = st.lists(
    st.tuples(st.floats(-5, 5), st.floats(-2, 2), st.floats(-4, 0.5).map(math.exp)),
    min_size=1,
    max_size=4,
).map(lambda components: torch.tensor(components, dtype=torch.float64).T)
#: A narrow component inside a wide one, which quadrature on the wide one's nodes would miss.
NESTED = torch.tensor([[0.0, -1.0, 0.5], [0.2, 0.5, -1.0], [2.0, 0.002, 0.1]], dtype=torch.float64)


def make_noise():
    return Noise(torch.Generator().manual_seed(0))


def make_latent_reference(logits, loc, scale):
    return MixtureSameFamily(Categorical(logits=logits), Normal(loc, scale))


def integrate(parameters, function):
    """Compute E[function(latent)] by the trapezoidal rule, on a grid finer than any scale."""
    step = parameters[2].min().item() / 3
    latents = torch.arange(-20, 20, min(step, 0.01), dtype=torch.float64)
    masses = make_latent_reference(*parameters).log_prob(latents).softmax(0)
    return (masses * function(latents)).sum()


def test_family_conforms():
    testing.check_family(TanhMixture)


@given(PARAMETERS)
def test_log_prob_and_cdf_match_torch(parameters):
    reference = TransformedDistribution(make_latent_reference(*parameters), TanhTransform())
    distribution = TanhMixture(*parameters)
    actions = torch.linspace(-0.999, 0.999, 21, dtype=torch.float64)
    assert_close(distribution.log_prob(actions), reference.log_prob(actions))
    assert_close(distribution.cdf(actions), reference.cdf(actions))


@settings(max_examples=20)
@given(PARAMETERS)
def test_summaries_match_numerical_integration(parameters):
    distribution = TanhMixture(*parameters)
    reference = make_latent_reference(*parameters)

    def compute_log_prob(latent):
        return reference.log_prob(latent) + 2 * latent.cosh().log()

    entropy = -integrate(parameters, compute_log_prob)
    assert_close(distribution.entropy(), entropy, atol=1e-6, rtol=0)
    assert_close(TanhMixture(*parameters.float()).entropy().double(), entropy, atol=3e-4, rtol=0)
    mean = integrate(parameters, torch.tanh)
    assert_close(distribution.mean, mean)
    assert_close(distribution.variance, integrate(parameters, lambda u: (u.tanh() - mean) ** 2))
    highest_log_prob = compute_log_prob(torch.linspace(-12, 12, 20_001).double()).max()
    assert distribution.log_prob(distribution.mode) >= highest_log_prob - 1e-6

    latents = torch.arange(-20, 20, 5e-4, dtype=torch.float64)
    log_ratios = reference.log_prob(latents) - make_latent_reference(*NESTED).log_prob(latents)
    kl = (reference.log_prob(latents).softmax(0) * log_ratios).sum()
    assert_close(kl_divergence(distribution, TanhMixture(*NESTED)), kl, atol=1e-4, rtol=1e-4)


def test_float32_entropy_and_tail_log_prob_match_mpmath():
    weights = NESTED[0].softmax(0).tolist()
    components = list(zip(weights, *NESTED[1:].tolist(), strict=True))

    def compute_density(u):
        return sum(weight * mpmath.npdf(u, loc, scale) for weight, loc, scale in components)

    def compute_log_prob(u):
        return mpmath.log(compute_density(u) * mpmath.cosh(u) ** 2)

    breakpoints = sorted(loc + z * scale for _, loc, scale in components for z in (-9, -3, 3, 9))
    entropy = -mpmath.quad(
        lambda u: compute_density(u) * compute_log_prob(u), breakpoints, maxdegree=3
    )
    distribution = TanhMixture(*NESTED.float())
    assert distribution.entropy().item() == pytest.approx(float(entropy), abs=1e-4)
    action = 1 - 2**-23
    expected = float(compute_log_prob(mpmath.atanh(action)))
    assert distribution.log_prob(torch.tensor(action)).item() == pytest.approx(expected, rel=1e-5)


@given(PARAMETERS, st.sampled_from([1e-12, 0.01, 0.4321, 0.9, 1 - 1e-12]))
def test_quantile_inverts_scipys_smaller_tail(parameters, probability):
    logits, loc, scale = parameters
    latent = TanhMixture(*parameters).quantile(torch.tensor(probability, dtype=torch.float64))
    compute_tail = stats.norm.cdf if probability < 0.5 else stats.norm.sf
    tail = logits.softmax(0).numpy() @ compute_tail(latent.item(), loc.numpy(), scale.numpy())
    assert tail == pytest.approx(min(probability, 1 - probability), rel=1e-9, abs=0)


def test_sample_gradient_is_the_finite_difference_of_its_quantile():
    parameters = NESTED.unsqueeze(1).repeat(1, 50, 1).requires_grad_()
    latent = TanhMixture(*parameters).draw(make_noise())
    (gradient,) = torch.autograd.grad(latent.sum(), parameters)
    probabilities = make_latent_reference(*NESTED).cdf(latent.detach())
    steps = 1e-7 * torch.eye(9, dtype=torch.float64).reshape(9, 3, 3).movedim(1, 0).unsqueeze(2)
    upper = TanhMixture(*(NESTED[:, None, None] + steps)).quantile(probabilities)
    lower = TanhMixture(*(NESTED[:, None, None] - steps)).quantile(probabilities)
    expected = ((upper - lower) / 2e-7).reshape(3, 3, 50).mT
    assert_close(gradient, expected, atol=1e-5, rtol=1e-5)


def test_weights_get_an_unbiased_gradient_across_two_peaks():
    logits = torch.tensor([0.0, 0.5]).repeat(100_000, 1).requires_grad_()
    loc = torch.tensor([-0.5, 0.5])
    action = TanhMixture(logits, loc, 0.2).rsample(noise=make_noise())
    (gradients,) = torch.autograd.grad(action.sum(), logits)
    weights = logits[0].detach().softmax(0)
    means = TanhGaussian(loc, 0.2).mean
    expected = weights * (means - weights @ means)
    assert_close(gradients.mean(0), expected, atol=0, rtol=0.03)


def test_kl_has_zero_gradient_and_the_fisher_information_as_hessian():
    def compute_kl(parameters):
        return kl_divergence(TanhMixture(*parameters), TanhMixture(*NESTED))

    assert torch.autograd.functional.jacobian(compute_kl, NESTED).abs().max() < 1e-12
    latents = torch.arange(-15, 15, 5e-4, dtype=torch.float64)
    copies = NESTED.unsqueeze(1).repeat(1, len(latents), 1).requires_grad_()
    log_probs = make_latent_reference(*copies).log_prob(latents)
    scores = torch.autograd.grad(log_probs.sum(), copies)[0].movedim(1, 0).flatten(1)
    fisher = scores.T @ (log_probs.detach().softmax(0).unsqueeze(1) * scores)
    hessian = torch.autograd.functional.hessian(compute_kl, NESTED).reshape(9, 9)
    assert_close(hessian, fisher, atol=0.01, rtol=0.02)


@given(st.integers(1, 6), st.integers(0, 1000), st.booleans())
def test_latent_has_the_location_and_scale_initially_or_with_a_fixed_spread(count, seed, is_fixed):
    family = TanhMixture.configure(n_components=count)
    extra_outputs = torch.zeros(3 * count, dtype=torch.float64)
    if is_fixed:
        family = family.with_fixed_spread()
        extra_outputs.normal_(0, 3, generator=torch.Generator().manual_seed(seed))
    outputs = torch.tensor([0.3, math.log(0.2)], dtype=torch.float64)
    latent = make_latent_reference(*family.from_policy(*outputs, extra_outputs).parameters)
    assert (latent.mean.item(), latent.stddev.item()) == pytest.approx((0.3, 0.2))


def test_deterministic_action_is_on_a_peak_and_not_between_two():
    separated = TanhMixture(torch.tensor([0.0, 0.01]), torch.tensor([-0.5, 0.5]), 0.05)
    assert separated.deterministic.item() == pytest.approx(math.tanh(0.5))
    overlapping = TanhMixture(torch.zeros(2), torch.tensor([0.1, 0.5]), 0.4)
    assert overlapping.deterministic.item() == pytest.approx(math.tanh(0.3), abs=1e-5)


def test_entropy_and_demonstrations_have_finite_gradients_at_extreme_outputs():
    corners = torch.cartesian_prod(torch.tensor([-100.0, 0, 9]), torch.tensor([-20.0, 0, 2]))
    extra_outputs = torch.randn(3, 50, 9, 9) * torch.tensor([0.0, 1, 100]).reshape(3, 1, 1, 1)
    outputs = torch.cat([corners.expand(3, 50, 9, 2), extra_outputs], dim=-1).requires_grad_()
    demonstrations = torch.tensor([-1.0, 0.3, 1.0]).reshape(3, 1, 1, 1)
    for family in (TanhMixture, TanhMixture.with_fixed_spread()):
        distribution = family.from_policy(outputs[..., 0], outputs[..., 1], outputs[..., 2:])
        for value in (distribution.entropy(), distribution.log_likelihood(demonstrations)):
            (gradient,) = torch.autograd.grad(value.sum(), outputs, retain_graph=True)
            assert value.isfinite().all()
            assert gradient.isfinite().all()


@pytest.mark.parametrize("family", [TanhMixture, TanhMixture.with_fixed_spread()])
def test_training_calls_transfer_nothing_to_the_host(family):
    outputs = torch.zeros(4, 3, 11, device=META, requires_grad=True)

    def run_update():
        distribution = family.from_policy(outputs[..., 0], outputs[..., 1], outputs[..., 2:])
        log_prob = distribution.log_likelihood(distribution.sample_to_store())
        (log_prob + distribution.entropy_at() + sum(distribution.soft_sample())).sum().backward()

    run_update()  # The first call copies constant tables to the device.
    with forbid_host_transfers():
        run_update()
    assert outputs.grad.shape == outputs.shape
