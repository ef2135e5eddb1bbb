"""Expectations computed from `log_prob` alone, as a reference for a family's other members."""

import math

import torch
from torch import Tensor

from ..distributions import BoundedDistribution


class Grid:
    """A float64 distribution of shape (case_count,), as probabilities of finitely many actions.

    Those are a discrete family's own actions. For any other family they cluster at the bounds, and
    the first and the last are the bounds, with any atoms.

    Attributes:
        actions: Shape (points, 1), in increasing order.
        log_probs: `log_prob` at each action, with shape (points, case_count).
        masses: The probability assigned to each action, with the same shape.
    """

    def __init__(self, distribution: BoundedDistribution) -> None:
        self.is_discrete = distribution.is_discrete
        if self.is_discrete:
            self.actions = distribution.enumerate_support(expand=False)
            widths = torch.ones_like(self.actions)
        else:
            u = torch.linspace(-14, 14, 7001, dtype=torch.float64).unsqueeze(1)
            bound = u.new_ones(1, 1)
            atom_width = bound if distribution.scores_atoms else torch.zeros_like(bound)
            widths = torch.cat([atom_width, (u[1] - u[0]) / u.cosh().square(), atom_width])
            self.actions = torch.cat([-bound, u.tanh(), bound])
        self.log_probs = distribution.log_prob(self.actions)
        self.masses = self.log_probs.exp() * widths

    def compute_expectation(self, values: Tensor | float) -> Tensor:
        return (self.masses * values).sum(0)

    def compute_cdf(self) -> tuple[Tensor, Tensor]:
        """Return actions with shape (points, 1), and the cumulative probability at each."""
        cumulative = self.masses.cumsum(0)
        if not self.is_discrete:
            return self.actions[1:-1:10], (cumulative - self.masses / 2)[1:-1:10]
        midpoints = (self.actions[:-1] + self.actions[1:]) / 2
        return torch.cat([self.actions, midpoints]), torch.cat([cumulative, cumulative[:-1]])

    def compute_entropy(self, resolution: float) -> Tensor:
        """Compute a discrete family's Shannon entropy, or else `entropy_at(resolution)`."""
        entropy = -self.compute_expectation(self.log_probs)
        if self.is_discrete:
            return entropy
        return entropy + (self.masses[0] + self.masses[-1]) * math.log(resolution)
