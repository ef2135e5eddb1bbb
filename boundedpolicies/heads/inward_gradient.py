"""The `inward_gradient` option: a clip whose gradient can return a sample to the box."""

import functools
from typing import Any

from torch import Tensor

from ..distributions import BoundedDistribution
from .clamp import clamp_with_inward_gradient


@functools.cache  # Equal options get one class, which `kl_divergence` requires.
def with_inward_gradient(family: type[BoundedDistribution]) -> type[BoundedDistribution]:
    """Derive the subclass of `family` whose clip passes a gradient if its descent leads inward.

    Args:
        family: A family whose `to_action` clamps a latent in action units to [−1, 1].
    """

    class InwardGradient(family):  # type: ignore[valid-type, misc]
        def to_action(self, latent: Tensor) -> Any:
            return clamp_with_inward_gradient(latent, -1.0, 1.0)

    InwardGradient.__name__ = family.__name__
    return InwardGradient
