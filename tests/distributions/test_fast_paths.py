"""The paths that training takes: their accuracy, their gradients, and their use on a GPU."""

import gc
import weakref

import numpy as np
import pytest
import torch
from scipy import special, stats

from boundedpolicies import Beta, TruncatedGaussian, families, family
from boundedpolicies.distributions import (
    GivenNoise,
    Noise,
    numerics,
    truncated_direct,
    unimodal_beta,
)
from boundedpolicies.distributions.indexing import select_dimensions
from boundedpolicies.heads import Head
from boundedpolicies.heads.clamp import clamp_with_inward_gradient
from boundedpolicies.heads.registry import get_plugin_package
from tests.devices import META, forbid_host_transfers
from tests.distributions.fit_beta_quantile import compute_logit_quantile

BUILT_IN = [name for name in families() if not get_plugin_package(name)]
CONTINUOUS = [
    name for name in BUILT_IN if family(name).output_count == 2 and family(name).has_rsample
]


class NoiseWithoutGamma(Noise):
    """torch's Gamma sampler has no meta kernel outside `forbid_host_transfers`."""

    gamma = staticmethod(torch.abs)


def draw_beta_cases(case_count):
    """Draw float32 concentrations over a policy's range, many of them near 1, and normals."""
    generator = np.random.default_rng(1)
    exponents = 6.1 * generator.random((2, case_count)) ** generator.integers(1, 5, (2, case_count))
    concentrations = torch.tensor(10**exponents, dtype=torch.float32)
    return concentrations, torch.tensor(generator.uniform(-6, 6, case_count), dtype=torch.float32)


def test_unimodal_beta_quantile_matches_scipy():
    concentrations, z = draw_beta_cases(10_000)
    a, b = concentrations.double().numpy()
    expected = compute_logit_quantile(a, b, z.double().numpy())
    std = np.sqrt(1 / a + 1 / b)
    errors = np.abs(unimodal_beta.compute_quantile(concentrations, z).numpy() - expected)
    rounding = 2 * np.finfo(np.float32).eps * np.maximum(1, np.abs(expected))
    assert np.all(errors < rounding + 2e-3 * std)
    assert np.all(np.maximum(errors - rounding, 0) / std * stats.norm.pdf(z) < 1e-6)


def test_unimodal_beta_quantile_gradients_match_scipy():
    concentrations, z = draw_beta_cases(1500)
    inputs = [concentrations.requires_grad_(), (z * 0.6).requires_grad_()]
    grad_concentrations, grad_z = torch.autograd.grad(
        unimodal_beta.compute_quantile(*inputs).sum(), inputs
    )
    a, b = concentrations.detach().double().numpy()
    z = inputs[1].detach().double().numpy()

    def differentiate(a_step, b_step, z_step):
        upper = compute_logit_quantile(a * (1 + a_step), b * (1 + b_step), z + z_step)
        lower = compute_logit_quantile(a * (1 - a_step), b * (1 - b_step), z - z_step)
        return (upper - lower) / (2 * (a_step + b_step + z_step))

    actual = [*(grad_concentrations * concentrations).detach(), grad_z]
    for gradient, steps in zip(actual, 1e-4 * np.eye(3), strict=True):
        errors = np.abs(gradient.numpy() / differentiate(*steps) - 1)
        assert errors.max() < 1e-3
        assert np.average(errors, weights=stats.norm.pdf(z)) < 1e-5


def test_unimodal_beta_log_prob_and_gradients_match_scipy():
    concentrations, z = draw_beta_cases(5000)
    logit = unimodal_beta.compute_quantile(concentrations, z)
    log_prob = unimodal_beta.compute_log_prob(concentrations.requires_grad_(), logit)
    (gradient,) = torch.autograd.grad(log_prob.sum(), concentrations)

    c = concentrations.detach().double().numpy()
    log_points = special.log_expit(np.outer([1, -1], logit.double().numpy()))
    expected = ((c - 1) * log_points).sum(0) - special.betaln(*c) - np.log(2)
    expected_gradient = log_points - special.digamma(c) + special.digamma(c.sum(0))
    # A rounding error of T or 1 − T changes the log-density by about this much.
    tolerance = 1e-6 * (1 + z.abs().numpy()) * (3 + np.sqrt(c.min(0)))
    assert np.all(np.abs(log_prob.detach().numpy() - expected) < tolerance)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-5, atol=1e-6)
    # The gradient in log σ is this sum, whose terms cancel.
    assert np.all(np.abs((c * (gradient.numpy() - expected_gradient)).sum(0)) < 2 * tolerance)


@pytest.mark.parametrize(
    "outputs", [(0.0, 2.0), (0.7, -0.5), (-4.0, -2.0), (9.0, -7.0), (0.3, -7.0)]
)
def test_beta_policy_samples_follow_the_cdf_and_have_unbiased_gradients(outputs):
    sample_count = 50_000
    batch = torch.tensor(outputs).repeat(sample_count, 1).requires_grad_()
    noise = Noise(torch.Generator().manual_seed(0))
    distribution = Beta.from_policy(*batch.T)
    action, log_prob = distribution.soft_sample(noise)

    exact_outputs = torch.tensor(outputs, dtype=torch.float64, requires_grad=True)
    exact = Beta.from_policy(*exact_outputs)
    reference = stats.beta(*(parameter.item() for parameter in exact.parameters))
    for latent in (distribution.draw(noise), distribution._draw_monotonic(noise)):
        assert stats.kstest(latent.detach().double().sigmoid(), reference.cdf).pvalue > 1e-3
    for estimate, expected in ((action, exact.mean), (-log_prob, exact.entropy())):
        (gradients,) = torch.autograd.grad(estimate.sum(), batch, retain_graph=True)
        (expected_gradient,) = torch.autograd.grad(expected, exact_outputs, retain_graph=True)
        tolerance = 5 * gradients.std(0) / sample_count**0.5 + 1e-6
        assert ((gradients.double().mean(0) - expected_gradient).abs() < tolerance).all()


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (unimodal_beta.compute_quantile, [[[1.0, 2.5, 40], [1.2, 90, 3]], [0.3, -2, 4]]),
        (truncated_direct.compute_log_prob, [[0.2, -3, 9], [0.4], [0.9, -0.8, 0.99]]),
        (truncated_direct.compute_quantile_and_log_prob, [[0.2, -3, 5], [0.4], [0.1, 0.5, 0.9]]),
    ],
)
def test_analytic_gradients_match_finite_differences_to_second_order(function, values):
    inputs = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_gradient_with_create_graph_is_equal_where_inputs_depend_on_each_other():
    outputs = torch.randn(2, 2000).clamp(-2, 2).requires_grad_()
    _, log_prob = Beta.from_policy(*outputs).rsample_and_log_prob()
    torch.testing.assert_close(
        torch.autograd.grad(log_prob.sum(), outputs, create_graph=True),
        torch.autograd.grad(log_prob.sum(), outputs),
        rtol=1e-3,
        atol=1e-3,
    )


@pytest.mark.parametrize("family_class", [Beta, TruncatedGaussian])
def test_analytic_gradients_leave_no_reference_cycle(family_class):
    outputs = torch.zeros(2, 2000, requires_grad=True)
    reference = weakref.ref(outputs)
    gc.disable()
    try:
        family_class.from_policy(*outputs).rsample_and_log_prob()
        del outputs
        assert reference() is None
    finally:
        gc.enable()


def compute_training_terms(head, outputs, z):
    """Compute what SAC and PPO take from a head, and the gradient of each, for given normals."""
    distribution = head.create_distribution(*outputs)
    noise = GivenNoise(z)
    terms = [
        *head.soft_sample(distribution, noise),
        distribution.log_likelihood(distribution.sample_to_store(noise).detach()),
        distribution.entropy_at(),
    ]
    gradients = [torch.autograd.grad(x.sum(), outputs, retain_graph=True)[0] for x in terms]
    return terms, gradients


@pytest.mark.parametrize("name", CONTINUOUS)
@pytest.mark.parametrize("max_location", [0.3, 2.5, 6])
def test_cpu_shortcuts_match_the_branch_free_path(name, max_location, monkeypatch):
    locations = max_location * (2 * torch.rand(1024) - 1)
    outputs = torch.stack([locations, -1.5 - torch.rand(1024) * (max_location > 1)])
    z = torch.randn(1024).clamp(-3, 3)
    actual = compute_training_terms(Head(name), outputs.requires_grad_(), z)
    monkeypatch.setattr(numerics, "_PLAIN_TENSOR_TYPES", ())  # No tensor's values can be read.
    expected = compute_training_terms(Head(name), outputs, z)
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    "options",
    [
        *({"distribution": name} for name in CONTINUOUS),
        {"distribution": ["beta", "tanh", "truncated", "tanh", "tanh"]},
        {"distribution": "beta", "entropy_gradient": "path"},
        {"distribution": "truncated", "bounded_location": True},
        {"distribution": "clipped", "straight_through": True},
        {"distribution": "clipped", "inward_gradient": True},
    ],
    ids=str,
)
def test_training_terms_need_no_transfer_between_host_and_device(options):
    head = Head(**options)
    outputs = torch.zeros(2, 4, 5, device=META, requires_grad=True)

    def compute_gradient(noise):
        distribution = head.create_distribution(*outputs)
        stored_action = distribution.sample_to_store(noise).detach()
        terms = [
            *head.soft_sample(distribution, noise),
            distribution.log_likelihood(stored_action),
            distribution.entropy_at(),
        ]
        return torch.autograd.grad(sum(terms).sum(), outputs)[0]

    compute_gradient(NoiseWithoutGamma())  # The first call copies constant tables to the device.
    with forbid_host_transfers():
        assert compute_gradient(Noise()).shape == outputs.shape


def test_clamp_gradient_inside_the_range_is_independent_of_other_elements():
    for values in ([0.5, -1.0], [0.5, -1.0, 3.0]):
        tensor = torch.tensor(values, requires_grad=True)
        (gradient,) = torch.autograd.grad(-clamp_with_inward_gradient(tensor, -1, 1).sum(), tensor)
        assert gradient.tolist() == [-1, -1, 0][: len(values)]


@pytest.mark.parametrize("indices", [[2], [0, 1], [1, 3], [3, 1], [0, 1, 3], [0, 0, 1]])
def test_select_dimensions_matches_list_indexing(indices):
    values = torch.randn(3, 4, requires_grad=True)
    with torch.inference_mode():  # The cached index must remain usable under autograd.
        select_dimensions(values, indices)
    assert torch.equal(select_dimensions(values, indices), values[..., indices])
