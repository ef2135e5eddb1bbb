"""Boundary effects and gradient estimators in one dimension, by quadrature."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..distributions import BoundedDistribution, BoundedGaussian
from ..distributions.numerics import LARGEST_BELOW_ONE, LOG_SQRT_2PI
from ..distributions.quadrature import make_tanh_sinh_rule
from ..errors import InputError

#: A function from a float64 tensor of actions to their rewards. It need not be differentiable.
Reward = Callable[[Tensor], Any]

PARAMETERS = ("loc", "log_scale")

#: The σ of the `importance` estimator's behaviour policy, divided by the target policy's σ.
_BEHAVIOUR_SCALE_RATIO = 2.0
_PANEL_COUNT = 8
_FINITE_DIFFERENCE_STEP = 1e-6


def make_distribution(
    family: type[BoundedDistribution], location: Tensor, log_scale: Tensor
) -> BoundedDistribution:
    """Build a member of `family`, with any further network outputs at their initial value, zero."""
    extra_count = family.output_count - 2
    extra_outputs = [location.new_zeros(*location.shape, extra_count)] if extra_count else []
    return family.from_policy(location, log_scale, *extra_outputs)


@dataclass(frozen=True)
class EstimatorStatistics:
    """The statistics of a one-sample gradient estimator with no baseline.

    Attributes:
        objective: "reward" or "entropy".
        estimator: The estimator's name.
        gradient: The objective's true gradient, with shape (parameters, locations).
        bias: The estimator's mean minus `gradient`, with the same shape.
        variance: The estimator's variance, with the same shape.
    """

    objective: str
    estimator: str
    gradient: Tensor
    bias: Tensor
    variance: Tensor


class Quadrature:
    """Expectations under a family's distributions, with quadrature nodes in place of samples.

    Every node has its own copy of the network outputs, so one backward pass gives the gradient at
    each node. Values at the nodes have shape (nodes, locations), and their gradients have shape
    (parameters, nodes, locations). A discrete family's nodes are its actions.

    Args:
        family: The family's class.
        locations: A float64 vector of the policy's location outputs.
        spread: σ ÷ action range.
    """

    def __init__(self, family: type[BoundedDistribution], locations: Tensor, spread: float) -> None:
        self.family = family
        log_scales = torch.full_like(locations, math.log(2 * spread))
        self.outputs = torch.stack([locations, log_scales]).requires_grad_()
        self.distribution = make_distribution(family, *self.outputs)
        detached = self.distribution.map(Tensor.detach)
        if family.is_discrete:
            latent = detached.to_latent(detached.enumerate_support())
            self.weights = detached.score(latent).exp()
        else:
            probabilities, self.weights = _make_rule(detached)

        node_outputs = self.outputs.detach().unsqueeze(1).repeat(1, len(self.weights), 1)
        self.node_outputs = node_outputs.requires_grad_()
        self.node_distribution = make_distribution(family, *self.node_outputs)
        if not family.is_discrete:
            latent = self.node_distribution.quantile(probabilities)
        self.latent = latent.detach()
        self.action = self.node_distribution.to_action(self.latent)
        if family.has_rsample:
            self.latent_gradient = _compute_gradient(latent, self.node_outputs)

    def _compute_score_function(self, log_probs: Tensor) -> Tensor:
        """Compute the gradient of each node's log-probability, with its latent held constant."""
        return _compute_gradient(log_probs, self.node_outputs)

    def _compute_pathwise_gradient(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Compute the gradient of `function(latent)` that flows through the latent only."""
        latent = self.latent.clone().requires_grad_()
        return _compute_gradient(function(latent), latent) * self.latent_gradient

    def _compute_expectation(self, values: Tensor) -> Tensor:
        return (self.weights * values).sum(-2)

    def _summarise_estimator(
        self,
        objective: str,
        name: str,
        true_gradient: Tensor,
        estimates: Tensor,
        importance_weights: Tensor | float = 1,
    ) -> EstimatorStatistics:
        mean = self._compute_expectation(estimates)
        second_moment = self._compute_expectation(importance_weights * estimates.square())
        variance = (second_moment - mean.square()).clamp_min(0)
        return EstimatorStatistics(objective, name, true_gradient, mean - true_gradient, variance)

    def evaluate_reward_estimators(self, reward: Reward) -> Iterator[EstimatorStatistics]:
        """Yield the statistics of each estimator of the expected reward's gradient."""
        distribution = self.node_distribution
        rewards = _evaluate_reward(reward, self.action)
        log_probs = distribution.score(self.latent)
        score_estimates = rewards * self._compute_score_function(log_probs)
        true_gradient = self._compute_expectation(score_estimates)
        yield self._summarise_estimator("reward", "score", true_gradient, score_estimates)
        if isinstance(distribution, BoundedGaussian):
            for name, value in (("score-latent", self.latent), ("score-clipped", self.action)):
                estimates = rewards * self._compute_score_function(
                    distribution.gaussian_score(value)
                )
                yield self._summarise_estimator("reward", name, true_gradient, estimates)

        if self.family.has_rsample:
            yield from self._evaluate_pathwise_estimators(reward, true_gradient)

        location, log_scale = self.node_outputs.detach()
        behaviour = make_distribution(
            self.family, location, log_scale + math.log(_BEHAVIOUR_SCALE_RATIO)
        )
        importance_weights = (log_probs - behaviour.score(self.latent)).detach().exp()
        yield self._summarise_estimator(
            "reward", "importance", true_gradient, score_estimates, importance_weights
        )

        if self.family.is_discrete:
            return
        action = self.distribution.deterministic
        action_gradient = _compute_gradient(action, self.outputs)
        estimate = _differentiate_reward(reward, action.detach()) * action_gradient
        yield _summarise_constant_estimator("reward", "deterministic", true_gradient, estimate)

    def _evaluate_pathwise_estimators(
        self, reward: Reward, true_gradient: Tensor
    ) -> Iterator[EstimatorStatistics]:
        distribution = self.node_distribution
        reward_derivative = _differentiate_reward(reward, self.action)
        estimates = reward_derivative * self._compute_pathwise_gradient(distribution.to_action)
        yield self._summarise_estimator("reward", "pathwise", true_gradient, estimates)
        if not distribution.scores_atoms:
            return
        estimates = reward_derivative * self.latent_gradient
        yield self._summarise_estimator("reward", "straight-through", true_gradient, estimates)
        # Gradient ascent would move these latents further beyond the bound.
        is_outward = reward_derivative * (self.latent - self.action) > 0
        estimates = estimates.masked_fill(is_outward, 0)
        yield self._summarise_estimator("reward", "inward", true_gradient, estimates)

    def evaluate_entropy_estimators(self) -> Iterator[EstimatorStatistics]:
        """Yield the statistics of each estimator of the gradient of −E[log_prob]."""
        true_gradient = _compute_gradient(self.distribution.entropy_at(1), self.outputs)
        if self.family.has_rsample:
            path_estimates = -self._compute_pathwise_gradient(self.node_distribution.score)
            log_probs = self.node_distribution.score(self.latent)
            total_estimates = path_estimates - self._compute_score_function(log_probs)
            for name, estimates in (
                ("pathwise-total", total_estimates),
                ("pathwise-path", path_estimates),
            ):
                yield self._summarise_estimator("entropy", name, true_gradient, estimates)
        gaussian_gradient = true_gradient.new_tensor([[0.0], [1.0]])
        yield _summarise_constant_estimator("entropy", "naive", true_gradient, gaussian_gradient)

    def compute_effects(self) -> dict[str, Tensor]:
        """Compute each effect of the bounds on the distribution, with shape (locations,)."""
        location, log_scale = self.outputs.detach()
        distribution = self.distribution.map(Tensor.detach)
        min_log_scale = torch.full_like(location, self.family.log_scale_range[0])
        noiseless_action = make_distribution(self.family, location, min_log_scale).median
        zero_pathwise_share = torch.full_like(location, math.nan)
        if self.family.has_rsample:
            location_gradient, _ = self._compute_pathwise_gradient(self.node_distribution.to_action)
            zero_pathwise_share = self._compute_expectation((location_gradient == 0).double())
        gaussian_entropy = log_scale + LOG_SQRT_2PI + 0.5
        entropy = distribution.entropy_at(1)
        if self.family.is_discrete:  # Compare the Gaussian with the histogram's density.
            entropy = entropy + math.log(self.family.get_bin_width())
        return {
            "boundary_mass": distribution.boundary_mass(),
            "mean_shift": distribution.mean - noiseless_action,
            "zero_pathwise_share": zero_pathwise_share,
            "naive_entropy_error": gaussian_entropy - entropy,
        }


def _summarise_constant_estimator(
    objective: str, name: str, true_gradient: Tensor, estimate: Tensor
) -> EstimatorStatistics:
    bias = estimate - true_gradient
    return EstimatorStatistics(objective, name, true_gradient, bias, torch.zeros_like(bias))


def _compute_gradient(values: Tensor, inputs: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(values.sum(), inputs, retain_graph=True)
    return gradient


def _make_rule(distribution: BoundedDistribution) -> tuple[Tensor, Tensor]:
    """Build cumulative probabilities and quadrature weights, each of shape (nodes, locations).

    The rule is composite. Panels end at the bounds, where a log-probability can be discontinuous.
    """
    max_action = 1.0 if distribution.closed else 1 - 1e-9
    actions = torch.linspace(-max_action, max_action, _PANEL_COUNT + 1, dtype=torch.float64)
    log_lower_tail, _ = distribution.log_tails(distribution.to_latent(actions.unsqueeze(1)))
    inner_edges = log_lower_tail.exp().clamp_max(1)
    first_row = inner_edges[:1]
    panel_edges = torch.cat([torch.zeros_like(first_row), inner_edges, torch.ones_like(first_row)])
    nodes, weights = make_tanh_sinh_rule(panel_edges, step=1 / 5)
    panel_widths = panel_edges.diff(dim=0)
    probabilities = (panel_edges[:-1] + panel_widths * nodes).clamp(1e-17, LARGEST_BELOW_ONE)
    return probabilities.flatten(0, 1), (panel_widths * weights).flatten(0, 1)


def _evaluate_reward(reward: Reward, actions: Tensor) -> Tensor:
    rewards = torch.as_tensor(reward(actions.clone()), dtype=torch.float64)
    requirement = "reward must return one finite number for each action in [-1, 1]"
    if rewards.shape != actions.shape:
        raise InputError(
            f"{requirement}, but returned shape {tuple(rewards.shape)} for actions of shape "
            f"{tuple(actions.shape)}."
        )
    is_invalid = ~rewards.isfinite()
    if is_invalid.any():
        raise InputError(
            f"{requirement}, but returned {rewards[is_invalid][0].item()} for the action "
            f"{actions[is_invalid][0].item():g}."
        )
    return rewards


def _differentiate_reward(reward: Reward, actions: Tensor) -> Tensor:
    """Differentiate `reward` by finite differences, which are one-sided on a bound."""
    lower_actions = (actions - _FINITE_DIFFERENCE_STEP).clamp_min(-1)
    upper_actions = (actions + _FINITE_DIFFERENCE_STEP).clamp_max(1)
    difference = _evaluate_reward(reward, upper_actions) - _evaluate_reward(reward, lower_actions)
    return difference / (upper_actions - lower_actions)
