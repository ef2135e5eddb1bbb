"""`Discretized` against torch's Categorical, SciPy and mpmath."""

import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from boundedpolicies import Discretized, testing
from boundedpolicies.distributions import Noise
from tests.devices import META, forbid_host_transfers

LOGITS = st.lists(st.floats(-30, 30), min_size=2, max_size=50).map(
    lambda values: torch.tensor(values, dtype=torch.float64)
)


@pytest.mark.parametrize("n_bins", [2, 10, 41])
def test_family_conforms(n_bins):
    testing.check_family(Discretized, n_bins=n_bins)


@given(LOGITS)
def test_probabilities_match_torch_and_scipy(logits):
    distribution = Discretized(logits)
    categorical = Categorical(logits=logits)
    actions = np.linspace(-1, 1, len(logits))
    assert_close(distribution.log_prob(torch.tensor(actions)), categorical.logits)
    assert_close(distribution.entropy(), categorical.entropy())
    assert_close(
        kl_divergence(distribution, Discretized(logits.flip(0))),
        kl_divergence(categorical, Categorical(logits=logits.flip(0))),
    )
    reference = stats.rv_discrete(values=(actions, categorical.probs.numpy()))
    assert distribution.mean.item() == pytest.approx(reference.mean(), abs=1e-12)
    assert distribution.variance.item() == pytest.approx(reference.var(), abs=1e-12)
    assert distribution.cdf(torch.tensor(actions)).numpy() == pytest.approx(reference.cdf(actions))
    assert distribution.icdf(0.3141).item() == pytest.approx(reference.ppf(0.3141), abs=1e-12)
    assert distribution.mode.item() == pytest.approx(actions[categorical.logits.argmax()])


@given(LOGITS, st.floats(-2, 2), st.floats(-3, 2))
def test_extra_outputs_can_express_any_categorical(logits, location, log_scale):
    family = Discretized.configure(n_bins=len(logits))
    outputs = torch.tensor([location, log_scale], dtype=torch.float64)
    extra_outputs = logits - family.from_policy(*outputs).logits
    assert_close(family.from_policy(*outputs, extra_outputs).probs, logits.softmax(0))


def test_float32_log_probs_match_a_gaussian_on_the_bins_in_mpmath():
    location = 0.375
    scale = 0.125
    kernels = [mpmath.npdf(mpmath.mpf(index) / 20, location, scale) for index in range(-20, 21)]
    expected = [float(mpmath.log(kernel / mpmath.fsum(kernels))) for kernel in kernels]
    distribution = Discretized.from_policy(*torch.tensor([location, math.log(scale)]))
    assert distribution.logits.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("n_bins", [11, 41, 1001])
def test_realised_spread_is_within_2_percent_even_below_the_bin_width(n_bins):
    scales = torch.logspace(-8, math.log10(0.25), 400)
    family = Discretized.configure(n_bins=n_bins)
    stddev = family.from_policy(torch.zeros_like(scales), scales.log()).stddev
    assert_close(stddev, scales, rtol=0.022, atol=0)


@given(st.integers(2, 4096), st.sampled_from([torch.float32, torch.float64]))
def test_bins_include_both_bounds_exactly_and_are_symmetric(n_bins, dtype):
    actions = Discretized(torch.zeros(n_bins, dtype=dtype)).enumerate_support()
    assert (actions[0], actions[-1]) == (-1, 1)
    assert torch.equal(actions, -actions.flip(0))


def test_an_action_between_bins_has_the_probability_of_the_nearest():
    distribution = Discretized(torch.tensor([0.2, 0.3, 0.5]).log())
    actions = torch.tensor([-1.0001, -0.51, -0.49, 0.49, 0.51, 1.0, math.nan])
    expected = torch.tensor([0.2, 0.2, 0.3, 0.3, 0.5, 0.5, math.nan])
    assert_close(distribution.log_likelihood(actions).exp(), expected, equal_nan=True)


def test_rescaling_changes_no_probability():
    distribution = Discretized(torch.tensor([0.2, 0.3, 0.5]).log())
    rescaled = distribution.rescaled(-2.2, 2.9)
    assert_close(rescaled.log_prob(torch.tensor([-2.2, 0.35, 2.9])), distribution.logits)
    assert_close(rescaled.entropy(), distribution.entropy())


class LargestUniform(Noise):
    def uniform(self, like):
        return torch.full_like(like, 1 - 2**-24)


def test_a_bin_without_probability_is_never_sampled():
    logits = torch.randn(1000, 41)
    logits[:, -1] = -1000
    distribution = Discretized(logits)
    assert distribution.sample_to_store(LargestUniform()).max() < 1
    assert distribution.rsample(noise=LargestUniform()).max() < 1


def test_nan_logits_give_nan_actions():
    distribution = Discretized.from_policy(torch.tensor([math.nan, 0]), torch.zeros(2))
    for action in (distribution.sample_to_store(), distribution.sample(), distribution.mode):
        assert action.isnan().tolist() == [True, False]


def test_reparameterised_sampling_is_refused_with_the_reason():
    distribution = Discretized(torch.zeros(3, requires_grad=True))
    for method in (distribution.rsample, distribution.soft_sample):
        with pytest.raises(NotImplementedError, match="no reparameterised gradient"):
            method()
    assert distribution.sample([4]).shape == (4,)


@pytest.mark.parametrize(
    ("logits", "message"),
    [(0.0, "last axis"), ([0.0], "at least 2 bins"), ([0.0, math.nan], "finite logits")],
)
def test_invalid_logits_are_rejected(logits, message):
    with pytest.raises(ValueError, match=message):
        Discretized(torch.tensor(logits))


def test_training_calls_transfer_nothing_to_the_host():
    outputs = torch.zeros(4, 3, 43, device=META, requires_grad=True)
    with forbid_host_transfers():
        distribution = Discretized.from_policy(outputs[..., 0], outputs[..., 1], outputs[..., 2:])
        log_prob = distribution.log_likelihood(distribution.sample_to_store())
        (log_prob + distribution.entropy_at()).sum().backward()
    assert outputs.grad.shape == outputs.shape


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.filterwarnings("ignore:torch.searchsorted")
def test_compiled_and_vmapped_results_match_eager_results():
    family = Discretized.configure(n_bins=7)

    def compute_results(outputs, action):
        distribution = family.from_policy(outputs[..., 0], outputs[..., 1], outputs[..., 2:])
        log_prob = distribution.log_likelihood(action)
        return log_prob, distribution.entropy(), distribution.sample_to_store()

    inputs = (torch.randn(4, 3, 9, requires_grad=True), 2 * torch.rand(4, 3) - 1)
    compiled = torch.compile(compute_results, fullgraph=True, backend="aot_eager")
    for function in (compiled, torch.vmap(compute_results, randomness="different")):
        *results, sample = function(*inputs)
        assert_close(results, list(compute_results(*inputs)[:2]))
        assert torch.isin(sample, torch.arange(-3, 4) / 3).all()
