"""A bounded distribution in the form of SB3's `Distribution`."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from stable_baselines3.common.distributions import Distribution
from torch import Tensor

from ..distributions import GLOBAL_NOISE
from ..distributions.base import MIN_BOUNDARY_EPSILON
from ..heads import ActionBox, OutputLayer
from ..heads.box import check_not_nan


class _SkipZeroGradient(torch.autograd.Function):
    """PPO differentiates the entropy even with ent_coef=0. This stops a gradient of zeros."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor | None:
        return gradient if gradient.requires_grad or gradient.any() else None


@dataclass(eq=False, repr=False)
class BoxDistribution(Distribution):
    """One batch's immutable action distribution, for actions in the units of `box`.

    `distribution` is elementwise on [−1, 1], so TRPO averages KL over dimensions as it does for
    a stock policy.
    """

    layer: OutputLayer
    box: ActionBox
    boundary_epsilon: float = MIN_BOUNDARY_EPSILON
    distribution: Any = None
    features: Tensor | None = None  # gSDE's noise depends on them.

    def proba_distribution(
        self, mean_actions: Tensor, log_std: Tensor, extra_outputs: Tensor | None = None
    ) -> Self:
        """Return a new distribution for these network outputs, in `ActionHead`'s shapes."""
        outputs = [mean_actions, log_std]
        if extra_outputs is not None:
            outputs.append(extra_outputs)
        return replace(self, distribution=self.layer.action_head.get_distribution(outputs))

    def log_prob(self, actions: Tensor) -> Any:
        """Return log-probs on [−1, 1], with shape (batch_size,), for actions in the box's units."""
        box = self.box
        actions = actions.float()
        unit_actions = actions.reshape(-1, box.size) if box.is_unit else box.to_unit(actions)
        return self.distribution.log_likelihood(unit_actions, self.boundary_epsilon).sum(1).float()

    def entropy(self) -> Any:
        entropies = self.distribution.entropy_at(self.layer.head.action_resolution)
        total = entropies.sum(1, dtype=torch.float32)
        return total if torch.compiler.is_compiling() else _SkipZeroGradient.apply(total)

    def sample(self) -> Tensor:
        noise = GLOBAL_NOISE if self.features is None else self.layer.get_noise(self.features)
        return self._scale_to_box(self.distribution.sample_to_store(noise))

    def mode(self) -> Tensor:
        """SB3's name for the deterministic action."""
        return self._scale_to_box(self.layer.head.get_deterministic_action(self.distribution))

    def _scale_to_box(self, action: Tensor) -> Tensor:
        action = check_not_nan(action).float()
        return action if self.box.is_unit else self.box.from_unit(action)

    def actions_from_params(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A bounded policy's distribution offers `proba_distribution(mean, log_std)`, and then "
            "`log_prob`, `entropy`, `sample` and `mode`. To train an actor, use `action_log_prob`."
        )

    proba_distribution_net = log_prob_from_params = actions_from_params
