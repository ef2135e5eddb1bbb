"""The families outside SB3: in other libraries' losses, and compiled, exported or vmapped."""

import mpmath
import pytest
import torch
from scipy import stats
from torch.distributions import Independent, Normal

from boundedpolicies import Beta, ClippedGaussian, TanhGaussian, families, family
from boundedpolicies.distributions import GivenNoise
from boundedpolicies.distributions.mixed import Mixed
from boundedpolicies.heads.registry import get_plugin_package
from docs.examples import own_loop
from tests.reference import make_reference

BUILT_IN = [name for name in families() if not get_plugin_package(name)]
# Typical outputs, and outputs that select each family's far-tail branches.
OUTPUTS = [[[0.0, 0.9, -3], [20, -1.001, 5]], [[-1.0, 0.5, -5], [-4, -7, 2]]]
ACTIONS = torch.tensor([[0.1, 1, -1], [0.99, -0.9999, 0.3]])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", [name for name in BUILT_IN if family(name).has_rsample])
def test_compiled_and_vmapped_results_match_eager_results(name):
    family_class = family(name)

    def compute_results(location, log_scale, action):
        distribution = family_class(*family_class.from_policy(location, log_scale).parameters)
        sample, log_prob = distribution.rsample_and_log_prob()
        samples = [
            sample,
            log_prob,
            distribution.sample(),
            *distribution.rescaled(-1.0, 1.0).soft_sample(),
        ]
        return torch.stack([distribution.log_prob(action), distribution.entropy(), *samples])

    def evaluate_with_gradients(function):
        outputs = torch.tensor(OUTPUTS, requires_grad=True)
        values = function(*outputs, ACTIONS)
        deterministic_gradient, sampled_gradient = (
            torch.autograd.grad(x.sum(), outputs, retain_graph=True)[0]
            for x in values.split([2, 5])
        )
        assert values.isfinite().all()
        assert sampled_gradient.isfinite().all()
        assert values[[2, 4, 5]].abs().max() <= 1
        return values[:2], deterministic_gradient

    torch.compiler.reset()
    compiled = torch.compile(compute_results, fullgraph=True, backend="aot_eager")
    vmapped = torch.vmap(compute_results, out_dims=1, randomness="different")
    for function in (compiled, vmapped):
        torch.testing.assert_close(
            evaluate_with_gradients(function),
            evaluate_with_gradients(compute_results),
            rtol=1e-4,
            atol=1e-4,
        )


@pytest.mark.parametrize("name", ["beta", "truncated"])
def test_vmapped_samples_follow_the_cdf(name):
    outputs = torch.tensor([[0.5], [-0.5]]).double()
    sample = torch.vmap(lambda *x: family(name).from_policy(*x).rsample(), randomness="different")
    distribution = family(name).from_policy(*outputs)
    probabilities = distribution.cdf(sample(*outputs.expand(2, 5000)))
    assert stats.kstest(probabilities, "uniform").pvalue > 0.01


class PolicyOutputs(torch.nn.Module):
    """What a policy's forward pass computes from a distribution, including gSDE's sample."""

    def __init__(self, family_class):
        super().__init__()
        self.family_class = family_class

    def forward(self, location, log_scale, action):
        distribution = self.family_class.from_policy(location, log_scale)
        sample = distribution.rsample(noise=GivenNoise(action))
        log_likelihood = distribution.log_likelihood(action)
        return distribution.deterministic, distribution.mean, sample, log_likelihood


@pytest.mark.parametrize("name", ["tanh", "clipped", "truncated", "beta-wide", "student"])
def test_exported_graph_matches_eager_results_on_other_inputs(name):
    module = PolicyOutputs(family(name))
    example_inputs = tuple(torch.zeros(4, 3) for _ in range(3))
    dynamic_shapes = [{0: torch.export.Dim("batch")}] * 3
    exported = torch.export.export(module, example_inputs, dynamic_shapes=dynamic_shapes).module()
    inputs = (*torch.tensor(OUTPUTS), ACTIONS)
    torch.testing.assert_close(exported(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)


def test_traced_beta_quantile_converges_over_the_range_of_concentrations():
    a, b = 10 ** (11 * torch.rand(2, 2000, dtype=torch.float64) - 3)
    probabilities = torch.special.ndtr(12 * torch.rand_like(a) - 6)

    def compute_quantile(a, b, probability):
        return Beta(a, b).quantile(probability)

    actual = torch.vmap(compute_quantile)(a, b, probabilities)
    torch.testing.assert_close(actual, compute_quantile(a, b, probabilities))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda distribution: distribution,
        lambda distribution: distribution.rescaled(0.0, 300.0),
        lambda distribution: Independent(distribution, 1),
        lambda distribution: Mixed([distribution], [[0]]),
    ],
    ids=["plain", "rescaled", "independent", "mixed"],
)
def test_clipped_entropy_gradient_points_away_from_the_bound(wrap):
    loc = torch.tensor([0.9], requires_grad=True)
    (gradient,) = torch.autograd.grad(wrap(ClippedGaussian(loc, 0.2)).entropy().sum(), loc)
    assert gradient.item() == pytest.approx(-6.8, abs=0.05)


@pytest.mark.parametrize("bounds", [(-1.0, 1.0), (0.0, 300.0)])
def test_clipped_training_entropies_are_equal(bounds):
    loc = torch.tensor(0.9, requires_grad=True)
    distribution = ClippedGaussian(loc, 0.2).rescaled(*bounds)
    for entropy in (distribution.entropy_at(), -distribution.soft_sample()[1]):
        assert entropy == distribution.entropy()
        assert torch.autograd.grad(entropy, loc)[0].item() == pytest.approx(-6.8, abs=0.05)


@pytest.mark.parametrize(("loc", "scale"), [(0, 1), (0.9, 0.2), (-1, 0.001), (3, 0.5), (0.2, 100)])
def test_clipped_entropy_matches_mpmath(loc, scale):
    reference = make_reference.ClippedGaussian()
    parameters = (mpmath.mpf(loc), mpmath.mpf(scale))
    unit_bin_entropy, _, _ = reference.compute_moments(*parameters)
    atom_mass = sum(mpmath.exp(reference.log_prob(*parameters, bound)) for bound in (-1, 1))
    expected = float(unit_bin_entropy + atom_mass * mpmath.log(0.01))
    assert ClippedGaussian(loc, scale).entropy().item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", families())
def test_deterministic_sample_is_the_deterministic_action(name):
    """TorchRL executes this attribute if it exists, and otherwise the mode."""
    unit = family(name).from_policy(torch.tensor([-0.4, 0.3]), torch.zeros(2))
    for distribution in (unit, unit.rescaled(0, 10)):
        expected = distribution.deterministic
        assert torch.equal(distribution.deterministic_sample, expected)
        assert torch.equal(Independent(distribution, 1).deterministic_sample, expected)


def test_independent_is_unchanged_for_other_distributions():
    def get_action(loc):
        distribution = Independent(Normal(loc, 1.0, validate_args=False), 1, validate_args=False)
        return getattr(distribution, "deterministic_sample", loc + 1)

    compiled = torch.compile(get_action, fullgraph=True, backend="eager")
    for function in (get_action, compiled):
        assert function(torch.zeros(2)).tolist() == [1, 1]
    distribution = Independent(Normal(torch.zeros(2), 1.0), 1)
    distribution.deterministic_sample = 3
    assert distribution.deterministic_sample == 3


@pytest.mark.parametrize("location", [-4, 0, 0.7])
@pytest.mark.parametrize("scale", [0.01, 0.4, 2, 7])
def test_wide_beta_matches_mpmath(location, scale):
    weight = (1 + mpmath.sqrt(1 + 2 * scale**2)) / (8 * scale**2)
    a, b = (weight * (1 + mpmath.exp(2 * sign * location)) for sign in (1, -1))
    distribution = family("beta-wide").from_policy(
        torch.tensor(location * 1.0), torch.tensor(scale).log()
    )
    action = float(distribution.mean)
    t = (mpmath.mpf(action) + 1) / 2
    log_density = (
        (a - 1) * mpmath.log(t) + (b - 1) * mpmath.log(1 - t) - mpmath.log(2 * mpmath.beta(a, b))
    )
    assert distribution.log_prob(action).item() == pytest.approx(
        float(log_density), rel=1e-4, abs=1e-4
    )
    assert action == pytest.approx(float(mpmath.tanh(location)), abs=1e-5)
    if location == 0:
        assert distribution.stddev / TanhGaussian(0.0, scale).stddev == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("name", families())
def test_example_loop_learns(name):
    rewards = own_loop.train(name, iteration_count=12)
    assert rewards[-1] > rewards[0] / 3  # Rewards are negative, with an optimum near 0.
