"""Exposes a family's deterministic action through `torch.distributions.Independent`.

TorchRL reads `deterministic_sample` from the outermost distribution, and otherwise executes its
`mode`. `Independent` does not forward that attribute, and TorchRL has no public registry for it.
"""

from torch import Tensor
from torch.distributions import Independent

from .base import BoundedDistribution
from .rescaled import Rescaled


class _DeterministicSample:
    """An attribute of `Independent` that exists only if it wraps a distribution of this package.

    It is a non-data descriptor: unlike a property, it lets a subclass assign the attribute.
    """

    def __get__(self, instance: Independent | None, owner: type | None = None) -> Tensor:  # type: ignore[type-arg]
        base_distribution = getattr(instance, "base_dist", None)
        if isinstance(base_distribution, (BoundedDistribution, Rescaled)):
            return base_distribution.deterministic
        raise AttributeError("'Independent' object has no attribute 'deterministic_sample'")


def register_deterministic_sample() -> None:
    """Add `deterministic_sample` to `Independent`, unless another library has defined it."""
    if "deterministic_sample" not in vars(Independent):
        Independent.deterministic_sample = _DeterministicSample()  # type: ignore[attr-defined]
