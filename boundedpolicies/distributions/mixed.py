"""A distribution whose action dimensions belong to different families."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence, register_kl

from .base import MIN_BOUNDARY_EPSILON, BoundedDistribution
from .constants import ACTION_RESOLUTION, BOUNDARY_MARGIN
from .indexing import select_dimensions
from .noise import GLOBAL_NOISE, Noise


class Mixed(Distribution):
    """The members of `BoundedDistribution` that policies use, with a family for each dimension.

    Args:
        parts: One distribution for each family, with batch shape (..., its dimension count).
        dimensions: For each part, the indices of the last axis that it covers.
    """

    def __init__(
        self, parts: Sequence[BoundedDistribution], dimensions: Sequence[list[int]]
    ) -> None:
        self.parts = parts
        self.dimensions = dimensions
        self.has_rsample = all(part.has_rsample for part in parts)
        concatenated = [index for indices in dimensions for index in indices]
        self._inverse_permutation = sorted(range(len(concatenated)), key=concatenated.__getitem__)
        batch_shape = torch.Size([*parts[0].batch_shape[:-1], len(concatenated)])
        super().__init__(batch_shape, validate_args=False)

    def _iterate_parts(self) -> Iterator[tuple[BoundedDistribution, list[int]]]:
        return zip(self.parts, self.dimensions, strict=True)

    def _merge(self, tensors: Iterable[Tensor]) -> Tensor:
        """Concatenate one tensor for each part, in the order of the action dimensions."""
        return select_dimensions(torch.cat(list(tensors), -1), self._inverse_permutation)

    def rsample(self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE) -> Tensor:
        return self._merge(
            part.rsample(sample_shape, noise.select_dimensions(indices))
            for part, indices in self._iterate_parts()
        )

    def soft_sample(
        self,
        noise: Noise = GLOBAL_NOISE,
        resolution: float = ACTION_RESOLUTION,
        path_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        samples = [
            part.soft_sample(noise.select_dimensions(indices), resolution, path_only)
            for part, indices in self._iterate_parts()
        ]
        actions, log_probs = zip(*samples, strict=True)
        return self._merge(actions), self._merge(log_probs)

    def sample_to_store(self, noise: Noise = GLOBAL_NOISE) -> Tensor:
        return self._merge(
            part.sample_to_store(noise.select_dimensions(indices))
            for part, indices in self._iterate_parts()
        )

    def log_likelihood(self, action: Tensor, edge: float = MIN_BOUNDARY_EPSILON) -> Tensor:
        return self._merge(
            part.log_likelihood(select_dimensions(action, indices), edge)
            for part, indices in self._iterate_parts()
        )

    def entropy(self) -> Tensor:
        return self.entropy_at()

    def entropy_at(self, resolution: float = ACTION_RESOLUTION) -> Tensor:
        return self._merge(part.entropy_at(resolution) for part in self.parts)

    def boundary_mass(self, margin: float = BOUNDARY_MARGIN) -> Tensor:
        return self._merge(part.boundary_mass(margin) for part in self.parts)

    @property
    def mean(self) -> Tensor:
        return self._merge(part.mean for part in self.parts)

    @property
    def median(self) -> Tensor:
        return self._merge(part.median for part in self.parts)

    @property
    def mode(self) -> Tensor:
        return self._merge(part.mode for part in self.parts)

    @property
    def variance(self) -> Tensor:
        return self._merge(part.variance for part in self.parts)

    @property
    def deterministic(self) -> Tensor:
        return self._merge(part.deterministic for part in self.parts)

    @property
    def location(self) -> Tensor:
        return self._merge(part.location for part in self.parts)

    @property
    def overshoot(self) -> Tensor:
        return self._merge(part.overshoot for part in self.parts)

    def map(self, transform: Callable[[Tensor], Tensor]) -> Self:
        return type(self)([part.map(transform) for part in self.parts], self.dimensions)

    def corrected(self) -> Self:
        return type(self)([part.corrected() for part in self.parts], self.dimensions)

    def concatenate(self, others: Sequence[Self]) -> Self:
        parts = [
            part.concatenate([other.parts[index] for other in others])
            for index, part in enumerate(self.parts)
        ]
        return type(self)(parts, self.dimensions)


def _compute_kl(p: Mixed, q: Mixed) -> Tensor:
    return p._merge(
        kl_divergence(part, q.parts[q.dimensions.index(indices)])
        for part, indices in p._iterate_parts()
    )


register_kl(Mixed, Mixed)(_compute_kl)
