"""Treatments: variants of a family that reproduce common ways of bounding actions."""

import functools
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from .base import BoundedDistribution
from .clipped import ClippedGaussian
from .constants import ACTION_RESOLUTION
from .gaussian import BoundedGaussian
from .noise import GLOBAL_NOISE, Noise
from .tanh import TanhGaussian


class Naive(BoundedGaussian):
    """Replaces a family's log-probability, entropy and KL by the Gaussian's before bounding.

    Samples, moments and the cdf remain those of the executed action.
    """

    scores_atoms = False

    def score(self, latent: Tensor) -> Tensor:
        return self.gaussian_score(latent)

    def rsample_and_log_prob(
        self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        distribution = self._expand_samples(sample_shape)
        z = noise.normal(distribution.loc)
        action = distribution.to_action(distribution._unstandardise(z))
        return action, distribution._gaussian_log_prob(z)

    def sample_to_store(self, noise: Noise = GLOBAL_NOISE) -> Tensor:
        # Clipping is not invertible, so store the sample before clipping, as stock PPO does.
        return self.draw(noise) if self.closed else self.rsample(noise=noise)

    def entropy(self) -> Tensor:
        return self.gaussian_entropy()

    def entropy_at(self, resolution: float = ACTION_RESOLUTION) -> Tensor:
        return self.gaussian_entropy()

    @property
    def mode(self) -> Tensor:
        return self.corrected().mode

    def kl(self, other: Self) -> Tensor:
        return self.gaussian_kl(other)


class NaiveClippedGaussian(Naive, ClippedGaussian):
    """Clips the action, and uses the unclipped sample's Gaussian log-density.

    Stock PPO does this, as does SAC with a clamp in place of tanh.
    """

    def corrected(self) -> ClippedGaussian:
        return ClippedGaussian.unchecked(*self.parameters)


class NaiveTanhGaussian(Naive, TanhGaussian):
    """The tanh-Gaussian without the Jacobian term in its log-probability."""

    def corrected(self) -> TanhGaussian:
        return TanhGaussian.unchecked(*self.parameters)


class MisscoredClippedGaussian(NaiveClippedGaussian):
    """Evaluates the Gaussian log-density at the clipped action: the textbook boundary bias."""

    def score(self, latent: Tensor) -> Tensor:
        return self.gaussian_score(latent.clamp(-1, 1))

    def rsample_and_log_prob(
        self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        latent = self._expand_samples(sample_shape).draw(noise)
        return self.to_action(latent), self.score(latent)

    def sample_to_store(self, noise: Noise = GLOBAL_NOISE) -> Tensor:
        return self.rsample(noise=noise)


# These two options apply to any family, including a plugin's, so each derives a subclass. The cache
# gives equal options one class, which `kl_divergence` requires.


@functools.cache
def with_bounded_location(family: type[BoundedDistribution]) -> type[BoundedDistribution]:
    """Derive the subclass of `family` whose `from_policy` applies tanh to the location first."""

    class BoundedLocation(family):  # type: ignore[valid-type, misc]
        @classmethod
        def from_policy(cls, location: Tensor, *remaining_outputs: Tensor) -> Any:
            return super().from_policy(location.tanh(), *remaining_outputs)

    BoundedLocation.__name__ = family.__name__
    return BoundedLocation


@functools.cache
def with_straight_through(family: type[BoundedDistribution]) -> type[BoundedDistribution]:
    """Derive the subclass of `family` whose `to_action` has the gradient of the identity."""

    class StraightThrough(family):  # type: ignore[valid-type, misc]
        def to_action(self, latent: Tensor) -> Any:
            return super().to_action(latent).detach() + (latent - latent.detach())

    StraightThrough.__name__ = family.__name__
    return StraightThrough
