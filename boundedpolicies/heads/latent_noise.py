"""gSDE for any family (Raffin et al. 2021)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..distributions import GivenNoise
from .box import ActionBox


@dataclass
class LatentNoise:
    """gSDE's noise is the actor's features times random weights, which are kept between resets.

    Given the state it is Gaussian, so it factors into a scale and a standard normal sample.

    Attributes:
        stock: SB3's `StateDependentNoiseDistribution`, which samples and keeps the weights.
    """

    stock: Any

    def compute_scale(self, features: Tensor, log_std: Tensor) -> Tensor:
        """Return σ with shape (batch_size, action_size).

        Args:
            features: Shape (batch_size, feature_count).
            log_std: The network's gSDE parameter, with shape (feature_count, action_size or 1).
        """
        if not self.stock.learn_features:
            features = features.detach()
        weight_std: Tensor = self.stock.get_std(log_std)
        variance: Tensor = features.square() @ weight_std.square() + self.stock.epsilon
        return variance.sqrt()

    def get_noise(
        self, features: Tensor, log_std: Tensor, box: ActionBox, weights: Tensor | None = None
    ) -> GivenNoise:
        """Return standard normal noise with shape (batch_size, len(box.variable_dimensions)).

        Args:
            features: As in `compute_scale`.
            log_std: As in `compute_scale`.
            box: The action space.
            weights: Standard normal samples of shape (batch_size, feature_count, action_size), to
                use instead of the weights that `stock` sampled last.
        """
        if weights is None:
            noise = self.stock.get_noise(features)
        else:
            noise = (features.unsqueeze(1) @ (weights * self.stock.get_std(log_std))).squeeze(1)
        return GivenNoise(
            box.select_variable_dimensions(noise / self.compute_scale(features, log_std))
        )
