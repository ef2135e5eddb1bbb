"""Each family's optimal policy on the Drift task, by soft policy iteration."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import special

from ..distributions import ACTION_RESOLUTION
from ..errors import InputError
from ..heads import Head
from ..heads.registry import configure_families, get_exact_families
from ..tasks import EPISODE_STEPS, Drift
from .estimators import make_distribution

Array = NDArray[np.float64]

SPREADS = (0.02, 0.05, 0.15, 0.4, 1.0)

_STATES = np.linspace(-1, 1, 41)
# The bin width is the default action resolution, so an atom has the entropy that it has in SAC.
_BIN_EDGES = np.linspace(-1, 1, round(2 / ACTION_RESOLUTION) + 1)
_ACTIONS = (_BIN_EDGES[1:] + _BIN_EDGES[:-1]) / 2
# A wide truncated Gaussian concentrates near a bound only if its location is far outside.
_LOCATIONS = np.sinh(np.linspace(-6, 6, 601))
_CONVERGENCE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Solution:
    """A policy with its soft value.

    Attributes:
        policy: Probabilities, with shape (states, action bins).
        values: The policy's soft value, with shape (states,).
    """

    policy: Array
    values: Array


class SoftPlanner:
    """Soft policy iteration for Drift, on a grid of states and action bins.

    A policy has shape (states, action bins), and values have shape (states,). `candidates` has
    shape (candidates, action bins): the distributions that a policy may choose from in each state.
    If it is None, the policy is unrestricted.

    Args:
        optimum: Drift's parameter.
        temperature: The entropy coefficient α, which is positive.
        gamma: The discount factor, in [0, 1).
    """

    def __init__(self, optimum: float = 0.5, temperature: float = 0.1, gamma: float = 0.9) -> None:
        if not (0 < temperature < math.inf and 0 <= gamma < 1):
            raise InputError(
                "Expected a finite temperature > 0 and 0 <= gamma < 1, "
                f"but got {temperature=} and {gamma=}."
            )
        self.temperature = temperature
        self.gamma = gamma
        next_states, rewards = Drift(optimum).compute_transition(_STATES[:, None], _ACTIONS)
        self.rewards: Array = rewards
        # Interpolate each next state linearly between its two neighbours on the grid.
        grid_distances = np.abs(next_states[..., None] - _STATES) / (_STATES[1] - _STATES[0])
        self.transitions: Array = np.maximum(1 - grid_distances, 0)

    def compute_q_values(self, values: Array) -> Array:
        """Compute Q from the next states' `values`, with shape (states, action bins)."""
        return self.rewards + self.gamma * (self.transitions @ values)

    def _compute_markov_chain(self, policy: Array) -> tuple[Array, Array]:
        """Compute the state transition matrix under `policy`, and each state's expected reward."""
        transition_matrix = np.einsum("sa,sat->st", policy, self.transitions)
        expected_rewards = (policy * self.rewards).sum(axis=1)
        return transition_matrix, expected_rewards

    def evaluate_policy(self, policy: Array) -> Array:
        """Compute the soft values of `policy`, by solving its soft Bellman equation."""
        transition_matrix, rewards = self._compute_markov_chain(policy)
        soft_rewards = rewards + self.temperature * _compute_entropy(policy)
        coefficients = np.eye(len(_STATES)) - self.gamma * transition_matrix
        return np.linalg.solve(coefficients, soft_rewards).astype(float)

    def improve_policy(self, values: Array, candidates: Array | None) -> Array:
        """Select in each state the candidate with the smallest KL divergence to softmax(Q/α)."""
        logits = self.compute_q_values(values) / self.temperature
        if candidates is None:
            return np.asarray(special.softmax(logits, axis=1))
        objective = logits @ candidates.T + _compute_entropy(candidates)
        best_indices: NDArray[np.intp] = np.argmax(objective, axis=1)
        return candidates[best_indices]

    def iterate_policies(self, candidates: Array | None) -> Iterator[Solution]:
        """Yield each iterate until the values converge, starting from a policy centred on 0."""
        if candidates is None:
            initial_distribution = np.full(len(_ACTIONS), 1 / len(_ACTIONS))
        else:
            initial_distribution = candidates[len(candidates) // 2]
        policy = np.tile(initial_distribution, (len(_STATES), 1))
        values = self.evaluate_policy(policy)
        max_change = math.inf
        while max_change > _CONVERGENCE_TOLERANCE:
            yield Solution(policy, values)
            previous_values = values
            policy = self.improve_policy(values, candidates)
            values = self.evaluate_policy(policy)
            max_change = np.abs(values - previous_values).max()

    def find_optimal_policy(self, candidates: Array | None = None) -> Solution:
        """Return the last iterate of `iterate_policies`."""
        *_, solution = self.iterate_policies(candidates)
        return solution

    def summarise_solution(self, solution: Solution) -> dict[str, float]:
        """Average the soft value and the undiscounted return over a uniform initial state."""
        transition_matrix, rewards = self._compute_markov_chain(solution.policy)
        returns = np.zeros(len(_STATES))
        for _ in range(EPISODE_STEPS):
            returns = rewards + transition_matrix @ returns
        return {
            "soft_value": float(np.trapezoid(solution.values, _STATES) / 2),
            "stochastic_return": float(np.trapezoid(returns, _STATES) / 2),
        }


def _compute_entropy(bin_masses: Array) -> Array:
    """Compute the differential entropy of each row of `bin_masses`, as a histogram density."""
    discrete_entropy: Array = special.entr(bin_masses).sum(axis=1)
    return discrete_entropy + math.log(ACTION_RESOLUTION)


# Candidates do not depend on the optimum, and take longer to compute than the policy iteration.
@functools.lru_cache(maxsize=64)
def compute_candidates(distribution: str, spread: float, **distribution_kwargs: Any) -> Array:
    """Discretise a family's distributions at one spread, for each location on a grid.

    Args:
        distribution: The family's name.
        spread: σ ÷ action range.
        distribution_kwargs: The family's options.

    Returns:
        Read-only probabilities, with shape (locations, action bins).
    """
    family = Head(distribution, spread).families[0].configure(**distribution_kwargs)
    locations = torch.tensor(_LOCATIONS).unsqueeze(1)
    log_scales = torch.full_like(locations, 2 * spread).log()
    candidates = make_distribution(family, locations, log_scales)
    cdf = candidates.cdf(torch.tensor(_BIN_EDGES[1:])).numpy()
    bin_masses: Array = np.maximum(np.diff(cdf, prepend=0), 0)
    bin_masses.flags.writeable = False
    return bin_masses


def best_values(
    optimum: float = 0.5,
    spreads: Sequence[float] = SPREADS,
    distributions: Sequence[str] | None = None,
    temperature: float = 0.1,
    gamma: float = 0.9,
    distribution_kwargs: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Compute the value of each family's optimal policy on the Drift task, at each fixed spread.

    Args:
        optimum: Drift's parameter: the optimal action at the origin.
        spreads: Values of σ ÷ action range.
        distributions: Family names; by default, every family that is not a treatment.
        temperature: The entropy coefficient α, which is positive.
        gamma: The discount factor, in [0, 1).
        distribution_kwargs: Options such as `n_bins`, for the families that take them.

    Returns:
        A table with the columns distribution, spread, soft_value and stochastic_return. Its first
        row is the "unrestricted" optimum, whose spread is NaN.
    """
    planner = SoftPlanner(optimum, temperature, gamma)
    summary = planner.summarise_solution(planner.find_optimal_policy())
    rows = [{"distribution": "unrestricted", "spread": math.nan, **summary}]
    names = list(distributions or get_exact_families())
    for name, family in zip(names, configure_families(names, distribution_kwargs), strict=True):
        for spread in spreads:
            candidates = compute_candidates(name, spread, **family.get_options())
            solution = planner.find_optimal_policy(candidates)
            summary = planner.summarise_solution(solution)
            rows.append({"distribution": name, "spread": spread, **summary})
    return pd.DataFrame(rows)
