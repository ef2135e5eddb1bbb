"""The clipped Gaussian."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from .base import in_float64
from .constants import ACTION_RESOLUTION
from .gaussian import BoundedGaussian
from .noise import GLOBAL_NOISE, Noise
from .numerics import is_known_below, log_normal_tail, normal_pdf, normal_tail
from .truncated import TruncatedGaussian


class ClippedGaussian(BoundedGaussian):
    """A = clamp(U, −1, 1), with U ~ Normal(loc, scale).

    It has the Gaussian density inside the bounds, and each tail's probability as an atom on its
    bound, where `log_prob` is the log of that probability (Fujita and Maeda 2018). `entropy` counts
    an atom as a bin of width 0.01. The clamped `loc` is the median and the deterministic action.
    """

    clips = True
    closed = True
    free_location = True
    scores_atoms = True

    def to_action(self, latent: Tensor) -> Tensor:
        return latent.clamp(-1, 1)

    def to_latent(self, action: Tensor) -> Tensor:
        return action

    def score(self, latent: Tensor) -> Tensor:
        if is_known_below(latent.abs(), 1):
            return self.gaussian_score(latent)
        # ±1 on or beyond a bound, and 0 inside. Unlike `trunc`, this division exports to ONNX.
        bound = latent.detach().clamp(-1, 1).div(1, rounding_mode="trunc")
        is_on_bound = bound.bool()
        z = self.standardise(torch.where(is_on_bound, bound, latent))
        log_mass = log_normal_tail((z * bound).double()).to(z.dtype)
        return torch.where(is_on_bound, log_mass, self._gaussian_log_prob(z))

    def rsample_and_log_prob(
        self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        """Draw actions with their log-probabilities. For SAC's loss, use `soft_sample` instead.

        The log-probability is discontinuous at a bound, so its gradient is a biased estimate of the
        negative entropy's.
        """
        distribution = self._expand_samples(sample_shape)
        z = noise.normal(distribution.loc)
        latent = distribution._unstandardise(z)
        log_prob = torch.where(
            latent.abs() >= 1, distribution.score(latent), distribution._gaussian_log_prob(z)
        )
        return self.to_action(latent), log_prob

    def _compute_bound_distances(self) -> Tensor:
        """Compute the distances from `loc` to the lower and upper bound, in units of `scale`.

        The shape is (2, *batch_shape). A distance is negative if `loc` is beyond that bound.
        """
        return (1 + torch.stack([self.loc, -self.loc])) / self.scale

    def entropy_at(self, resolution: float = ACTION_RESOLUTION) -> Tensor:
        z = self._compute_bound_distances().clamp(-10, 10)  # Beyond 10, a tail is below 1e-23.
        atoms = normal_tail(z)
        gaussian_entropy = self.gaussian_entropy()
        atom_terms = atoms * (atoms.log() + (gaussian_entropy - math.log(resolution)))
        return gaussian_entropy - torch.addcmul(atom_terms, z, normal_pdf(z), value=0.5).sum(0)

    @property
    def atoms(self) -> tuple[Tensor, Tensor]:
        lower_atom, upper_atom = normal_tail(self._compute_bound_distances())
        return lower_atom, upper_atom

    def _compute_interior(self) -> tuple[TruncatedGaussian, Tensor]:
        """Compute the distribution conditional on −1 < A < 1, and that event's log-probability."""
        interior = TruncatedGaussian.unchecked(self.loc, self.scale)
        interior_mode = self.median.detach()
        return interior, self.gaussian_score(interior_mode) - interior.score(interior_mode)

    @property
    @in_float64
    def mean(self) -> Tensor:
        lower_atom, upper_atom = self.atoms
        interior, log_mass = self._compute_interior()
        return (upper_atom - lower_atom + log_mass.exp() * interior.mean).clamp(-1, 1)

    @property
    @in_float64
    def variance(self) -> Tensor:
        # The interior's variance, plus a term for each pair among the interior and the two atoms.
        # No term is negative, so there is no cancellation.
        lower_atom, upper_atom = self.atoms
        interior, log_mass = self._compute_interior()
        interior_mean = interior.mean
        lower_term = lower_atom * (1 + interior_mean).square()
        upper_term = upper_atom * (1 - interior_mean).square()
        atom_terms = lower_term + upper_term
        interior_mass = log_mass.clamp_max(0).exp()
        return interior_mass * (interior.variance + atom_terms) + 4 * lower_atom * upper_atom

    @property
    def mode(self) -> Tensor:
        """The action of highest `log_prob`.

        It is the clamped `loc`, or the nearer bound if its atom exceeds the peak density.
        """
        bound = torch.where(self.loc < 0, -1.0, 1.0).to(self.dtype)
        return torch.where(self.log_prob(bound) > self.log_prob(self.median), bound, self.median)

    def kl(self, other: Self) -> Tensor:
        log_atoms = log_normal_tail(self._compute_bound_distances())
        other_log_atoms = log_normal_tail(other._compute_bound_distances())
        interior, log_mass = self._compute_interior()
        other_interior, other_log_mass = other._compute_interior()
        atom_term = (log_atoms.exp() * (log_atoms - other_log_atoms)).sum(0)
        interior_term = log_mass.exp() * (log_mass - other_log_mass + interior.kl(other_interior))
        return atom_term + interior_term
