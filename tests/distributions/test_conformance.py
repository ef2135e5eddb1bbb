import pytest
import torch

from boundedpolicies import Beta, ClippedGaussian, TanhGaussian, family, testing
from boundedpolicies.distributions import BoundedDistribution
from boundedpolicies.exact import best_values, bias_map

BUILT_IN = ["tanh", "clipped", "truncated", "beta", "beta-wide"]
TREATMENTS = ["clipped-naive", "clipped-misscored", "tanh-naive"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_family_conforms(name):
    testing.check_family(family(name))


@pytest.mark.parametrize("name", [*BUILT_IN, *TREATMENTS])
def test_samples_at_extreme_outputs_are_finite(name):
    testing.check_extremes(family(name), samples=1_000_000)


@pytest.mark.parametrize("name", TREATMENTS)
def test_treatments_have_the_requested_spread(name):
    testing.check_spread(family(name))


class TooWideSamples(Beta):
    def draw(self, noise):
        return 1.1 * super().draw(noise)


class MedianAsMean(TanhGaussian):
    mean = TanhGaussian.median


class MedianAsMode(TanhGaussian):
    mode = TanhGaussian.median


class GaussianEntropy(TanhGaussian):
    entropy = TanhGaussian.gaussian_entropy


class GaussianKL(ClippedGaussian):
    kl = ClippedGaussian.gaussian_kl


class SampledAtoms(ClippedGaussian):
    def soft_sample(self, noise, resolution, path_only):
        return self.rsample_and_log_prob(noise=noise)


class UnitBinEntropy(ClippedGaussian):
    def entropy(self):
        return self.entropy_at(1)


class IgnoredResolution(ClippedGaussian):
    def entropy_at(self, resolution=0.01):
        return super().entropy_at(1)


class HalfDetached(Beta):
    def draw(self, noise):
        latent = super().draw(noise)
        return (latent + latent.detach()) / 2


class UnstableJacobian(TanhGaussian):
    def _log_prob(self, z, u):
        return self._gaussian_log_prob(z) - torch.log(1 - u.tanh() ** 2)


class DoubleSpread(TanhGaussian):
    @classmethod
    def from_policy(cls, location, log_scale):
        return cls.unchecked(location, 2 * log_scale.exp())


class GlobalGenerator(TanhGaussian):
    def draw(self, noise):
        return self.loc + self.scale * torch.randn_like(self.loc)


@pytest.mark.parametrize(
    ("faulty_family", "check", "message"),
    [
        (family("clipped-naive"), testing.check_total_mass, "total"),
        (TooWideSamples, testing.check_samples, "samples' cdf"),
        (MedianAsMean, testing.check_summaries, "mean"),
        (MedianAsMode, testing.check_summaries, "mode"),
        (GaussianEntropy, testing.check_summaries, "entropy"),
        (UnitBinEntropy, testing.check_summaries, "safe to train on"),
        (IgnoredResolution, testing.check_summaries, r"entropy_at\(0.01\)"),
        (GaussianKL, testing.check_kl, "KL"),
        (SampledAtoms, testing.check_gradients, "sampled entropy"),
        (HalfDetached, testing.check_gradients, "reparameterised"),
        (UnstableJacobian, testing.check_extremes, "not finite"),
        (DoubleSpread, testing.check_spread, "realised spread"),
        (GlobalGenerator, testing.check_streams, "noise"),
    ],
)
def test_faulty_family_is_rejected(faulty_family, check, message):
    with pytest.raises(AssertionError, match=message):
        check(faulty_family)


def test_all_failures_are_listed():
    with pytest.raises(AssertionError, match=r"(?s)check_total_mass.*check_summaries"):
        testing.check_family(family("tanh-naive"))


class AtomsWithoutClosedForm(ClippedGaussian):
    entropy_at = BoundedDistribution.entropy_at


def test_family_with_atoms_needs_no_closed_form_entropy():
    testing.check_summaries(AtomsWithoutClosedForm)
    loc = torch.tensor([0.0, 0.9, -1.0, 1.5, 30.0, 0.2], requires_grad=True)
    scale = torch.tensor([1.0, 0.2, 0.01, 0.3, 0.1, 1e-4], requires_grad=True)
    results = []
    for family_class in (AtomsWithoutClosedForm, ClippedGaussian):
        entropy = family_class(loc, scale).entropy()
        results.append([entropy, *torch.autograd.grad(entropy.sum(), [loc, scale])])
    actual, expected = results
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class ThreeOutputs(TanhGaussian):
    output_count = 3

    @classmethod
    def from_policy(cls, location, log_scale, extra_outputs):
        return super().from_policy(location + extra_outputs[..., 0], log_scale)


def test_family_with_extra_outputs_works_in_check_family_and_the_exact_map():
    testing.check_family(ThreeOutputs)
    names = [f"{__name__}:ThreeOutputs", "tanh"]
    assert bias_map([0.5], [0.2], distributions=names).effects["mean_shift"].nunique() == 1
    assert best_values(spreads=[0.2], distributions=names).dropna()["soft_value"].nunique() == 1
