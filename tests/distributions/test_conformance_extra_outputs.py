"""`check_family` rejects faulty discrete and multi-output families, and reports where."""

import math
import re

import pytest
import torch
from torch.distributions import constraints

from boundedpolicies import BoundedDistribution, Discretized, TanhGaussian, TanhMixture, testing


class FiveBins(Discretized):
    n_bins = 5


class Unnormalised(FiveBins):
    @classmethod
    def from_policy(cls, location, log_scale, extra_outputs):
        return cls.unchecked(super().from_policy(location, log_scale).logits + extra_outputs)


class JitteredSamples(FiveBins):
    def sample_to_store(self, noise):
        return 0.999 * super().sample_to_store(noise)


class ReversedSamples(FiveBins):
    def sample_to_store(self, noise):
        return -super().sample_to_store(noise)


class HistogramEntropy(FiveBins):
    def entropy(self):
        return super().entropy() + math.log(self.get_bin_width())


class MeanAction(FiveBins):
    deterministic_statistic = "mean"


class ReversedKL(FiveBins):
    def kl(self, other):
        return Discretized.kl(other, self)


class DetachedLikelihood(FiveBins):
    def log_likelihood(self, action, edge=0):
        return (self.score(action) + self.score(action).detach()) / 2


class InfiniteBetweenBins(FiveBins):
    def log_likelihood(self, action, edge=0):
        return self.score(action).where(torch.isin(action, self.enumerate_support()), -math.inf)


class DetachedLastBin(Discretized):
    @classmethod
    def from_policy(cls, location, log_scale, extra_outputs):
        last_output = extra_outputs[..., -1:].detach()
        extra_outputs = torch.cat([extra_outputs[..., :-1], last_output], dim=-1)
        return super().from_policy(location, log_scale, extra_outputs)


class TwoComponents(TanhMixture):
    n_components = 2


class NoWeightGradient(TwoComponents):
    def draw(self, noise):
        return self._draw_component(noise)


class JointEntropy(TwoComponents):
    def _compute_component_uncertainty(self):
        return 0


class EqualWeightMean(TwoComponents):
    @property
    def mean(self):
        return self.components.mean.mean(-1)


class SymmetricComponents(TwoComponents):
    @classmethod
    def from_policy(cls, location, log_scale, extra_outputs):
        logits, offsets, log_scales = extra_outputs.chunk(3, dim=-1)
        scale = (log_scale.unsqueeze(-1) + log_scales).exp()
        return cls.unchecked(logits.log_softmax(-1), location.unsqueeze(-1) + offsets, scale)


class UnboundedExtraScale(TanhGaussian):
    output_count = 3

    @classmethod
    def from_policy(cls, location, log_scale, extra_outputs):
        return super().from_policy(location, log_scale + 5 * extra_outputs[..., 0])


@pytest.mark.parametrize(
    ("faulty_family", "check", "message"),
    [
        (Unnormalised, testing.check_total_mass, "total probability"),
        (JitteredSamples, testing.check_samples, "not in enumerate_support"),
        (ReversedSamples, testing.check_samples, "cdf, from sample_to_store"),
        (HistogramEntropy, testing.check_summaries, "entropy"),
        (MeanAction, testing.check_summaries, "deterministic is not in"),
        (ReversedKL, testing.check_kl, "KL"),
        (DetachedLikelihood, testing.check_gradients, "gradient of log_likelihood"),
        (DetachedLastBin, testing.check_gradients, "gradient"),
        (InfiniteBetweenBins, testing.check_extremes, "demonstration"),
        (NoWeightGradient, testing.check_gradients, "reparameterised gradient"),
        (JointEntropy, testing.check_summaries, "entropy"),
        (EqualWeightMean, testing.check_summaries, "mean"),
        (SymmetricComponents, testing.check_symmetry, "outputs 2 and 3 have equal gradients"),
        (SymmetricComponents.with_fixed_spread(), testing.check_spread, "realised spread"),
        (UnboundedExtraScale, testing.check_extremes, "not finite"),
    ],
)
def test_faulty_family_is_rejected_with_its_parameters(faulty_family, check, message):
    outputs = r"at from_policy\(location=\S+, log_scale=\S+, extra_outputs=\[.*\]\)"
    pattern = f"{message}.*{outputs}, which is {faulty_family.__name__}\\(lo"
    with pytest.raises(AssertionError, match=pattern):
        check(faulty_family)


def test_a_failure_reports_the_case_that_failed():
    class WrongAtOneCase(TanhGaussian):
        @property
        def mean(self):
            return super().mean + 0.1 * ((self.loc == 0.4) & (self.scale == 1))

    expected = (
        "mean has an error of 0.1, at from_policy(location=0.4, log_scale=0), "
        "which is WrongAtOneCase(loc=0.4, scale=1)"
    )
    with pytest.raises(AssertionError, match=re.escape(expected)):
        testing.check_summaries(WrongAtOneCase)


class OnOff(BoundedDistribution):
    """A discrete family that shares no code with `Discretized`."""

    arg_constraints = {"logit": constraints.real}  # noqa: RUF012
    is_discrete = True
    closed = True
    has_rsample = False

    @classmethod
    def get_bin_width(cls):
        return 2.0

    @classmethod
    def from_policy(cls, location, log_scale):
        return cls.unchecked(location - log_scale / 4)

    def enumerate_support(self, expand=True):
        actions = self.logit.new_tensor([-1, 1]).reshape(2, *[1] * self.logit.dim())
        return actions.expand(2, *self.batch_shape) if expand else actions

    def to_action(self, latent):
        return latent

    to_latent = to_action

    def score(self, latent):
        return torch.nn.functional.logsigmoid(self.logit.where(latent > 0, -self.logit))

    def log_tails(self, latent):
        ones = torch.ones_like(latent)
        return self.score(-ones), self.score(ones)

    @property
    def atoms(self):
        return (-self.logit).sigmoid(), self.logit.sigmoid()

    def quantile(self, level):
        return torch.where(level > self.atoms[0], 1, -1) + 0 * self.logit.detach()

    @property
    def mode(self):
        return self.median


def test_a_discrete_family_needs_only_the_abstract_members_and_its_support():
    testing.check_family(OnOff)
    assert OnOff.no_sde_reason == OnOff.no_rsample_reason == "it has no reparameterised sample"
