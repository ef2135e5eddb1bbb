"""The sources of random numbers that families draw from."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .indexing import select_dimensions
from .numerics import LARGEST_BELOW_ONE, normal_tail

# On a CPU, `normal_` fills a contiguous tensor in blocks of this size, if it has at least one.
# It fills any other tensor one number at a time, which consumes the generator differently.
_NORMAL_BLOCK_SIZE = 16
_MAX_PREFETCHED_DRAW_COUNT = 256
_MAX_PREFETCHED_ELEMENT_COUNT = 4096  # For each generator.


class Noise:
    """Random numbers from one generator. Families use no other, so the caller selects the stream.

    Args:
        generator: The generator to draw from; by default, torch's global one.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self.generator = generator

    def _get_factory_kwargs(self, like: Tensor) -> dict[str, Any]:
        kwargs: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        if self.generator is not None:
            kwargs["generator"] = self.generator
        return kwargs

    def draw_latent(self, distribution: Any) -> Tensor:
        """Draw one latent for each element of `distribution`, a `BoundedDistribution`."""
        return distribution.draw(self)  # type: ignore[no-any-return]

    def select_dimensions(self, dimensions: Sequence[int]) -> Self:
        """Return the noise for the indices `dimensions` of the last axis."""
        return self

    def normal(self, like: Tensor) -> Tensor:
        """Draw standard normal numbers with the shape, dtype and device of `like`."""
        return torch.randn(like.shape, **self._get_factory_kwargs(like))

    def uniform(self, like: Tensor) -> Tensor:
        """Draw uniform numbers in (0, 1) with the shape, dtype and device of `like`."""
        return _exclude_zero(torch.rand(like.shape, **self._get_factory_kwargs(like)))

    def gamma(self, concentration: Tensor) -> Tensor:
        """Draw Gamma(concentration, 1) numbers that are differentiable in `concentration`."""
        # torch.distributions.Gamma makes this same call, but takes no generator.
        sample = torch._standard_gamma(concentration, self.generator)
        # That call maps NaN to a finite number, which would hide a diverged policy. Adding
        # 0 × concentration propagates the NaN.
        return sample.add(concentration.detach(), alpha=0)


class StackedNoise(Noise):
    """Noise for a batch of runs, each of which gets the numbers that it would draw alone.

    Args:
        generators: One generator for each index of the first axis.
    """

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators = generators

    def _draw_rows(self, like: Tensor, fill_row: Callable[..., Tensor]) -> Tensor:
        numbers = like.new_empty(like.shape)
        for row, generator in zip(numbers.unbind(), self._generators, strict=True):
            fill_row(row, generator=generator)
        return numbers

    def normal(self, like: Tensor) -> Tensor:
        return self._draw_rows(like, Tensor.normal_)

    def uniform(self, like: Tensor) -> Tensor:
        return _exclude_zero(self._draw_rows(like, Tensor.uniform_))

    def gamma(self, concentration: Tensor) -> Tensor:
        detached = concentration.detach()
        rows = map(torch._standard_gamma, detached.unbind(), self._generators, strict=True)
        sample = torch.stack(list(rows))
        # This term is 0, or NaN for a NaN concentration. It attaches the implicit
        # reparameterisation gradient to all rows in one operation.
        gradient_term = concentration - detached
        if gradient_term.requires_grad:
            gradient_term = gradient_term * torch._standard_gamma_grad(detached, sample)
        return sample + gradient_term


class PrefetchedNoise(StackedNoise):
    """`StackedNoise` that serves many consecutive, equal draws from one call to each generator.

    On a CPU, it gives the same numbers as `StackedNoise`, for any sequence of draws. It prefetches
    only between `start_prefetching` and `stop_prefetching`. In that interval, no other code may
    use the generators or their states.
    """

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        super().__init__(generators)
        self._expected_draw_count = 0
        self._last_request: tuple[Callable[..., Tensor], torch.Size, torch.dtype] | None = None
        self._unused_draws: list[Tensor] = []  # In reverse order.
        self._prefetched_draw_count = 0
        self._saved_states: list[Tensor] = []

    def start_prefetching(self, draw_count: int) -> None:
        """Allow prefetching for the next `draw_count` draws. A wrong count costs only time."""
        self._expected_draw_count = draw_count

    def stop_prefetching(self) -> None:
        """Leave each generator in the state that follows the draws that were actually used."""
        self._expected_draw_count = 0
        if self._unused_draws and self._last_request:
            for generator, state in zip(self._generators, self._saved_states, strict=True):
                generator.set_state(state)
            used_count = self._prefetched_draw_count - len(self._unused_draws)
            self._draw_repeatedly(self._unused_draws[0], self._last_request[0], used_count)
        self._unused_draws = []
        self._saved_states = []

    def _draw_rows(self, like: Tensor, fill_row: Callable[..., Tensor]) -> Tensor:
        request = (fill_row, like.shape, like.dtype)
        if request != self._last_request:
            self._discard_prefetched_draws()
            self._last_request = request
        elif not self._unused_draws and self._expected_draw_count > 1:
            self._prefetch_draws(like, fill_row)
        self._expected_draw_count -= 1
        if self._unused_draws:
            return self._unused_draws.pop()
        return super()._draw_rows(like, fill_row)

    def gamma(self, concentration: Tensor) -> Tensor:
        self._discard_prefetched_draws()
        self._last_request = None
        return super().gamma(concentration)

    def _discard_prefetched_draws(self) -> None:
        """After a wrong prediction, prefetch no more, as the same sequence is likely to repeat."""
        if self._unused_draws:
            self.stop_prefetching()

    def _prefetch_draws(self, like: Tensor, fill_row: Callable[..., Tensor]) -> None:
        row_size = math.prod(like.shape[1:])
        has_partial_block = row_size > _NORMAL_BLOCK_SIZE and row_size % _NORMAL_BLOCK_SIZE > 0
        if fill_row is Tensor.normal_ and has_partial_block:
            return  # Such a call discards some of its random numbers, which a longer one would use.
        draw_count = min(
            self._expected_draw_count,
            _MAX_PREFETCHED_DRAW_COUNT,
            _MAX_PREFETCHED_ELEMENT_COUNT // max(1, row_size),
        )
        if draw_count > 1:
            self._saved_states = [generator.get_state() for generator in self._generators]
            self._prefetched_draw_count = draw_count
            draws = self._draw_repeatedly(like, fill_row, draw_count)
            self._unused_draws = list(reversed(draws.unbind()))

    def _draw_repeatedly(
        self, like: Tensor, fill_row: Callable[..., Tensor], draw_count: int
    ) -> Tensor:
        """Return the numbers of `draw_count` consecutive draws, as (draw_count, *like.shape)."""
        row_size = math.prod(like.shape[1:])
        # Padding makes a generator's rows non-contiguous, so they are filled as a short row is.
        padded_size = row_size + 1 if row_size < _NORMAL_BLOCK_SIZE else row_size
        numbers = like.new_empty(len(like), draw_count, padded_size)[..., :row_size]
        for rows, generator in zip(numbers.unbind(), self._generators, strict=True):
            fill_row(rows, generator=generator)
        return numbers.transpose(0, 1).contiguous().view(draw_count, *like.shape)


def _exclude_zero(uniform: Tensor) -> Tensor:
    return uniform.clamp_min(torch.finfo(uniform.dtype).eps / 4)


class GivenNoise(Noise):
    """Noise that the caller has already drawn, such as gSDE's.

    A family maps z to its quantile at Φ(z), so the sample has exactly that family's distribution.

    Args:
        z: Standard normal numbers, with the distribution's batch shape.
    """

    def __init__(self, z: Tensor) -> None:
        self.z = z

    def draw_latent(self, distribution: Any) -> Tensor:
        return distribution._draw_monotonic(self)  # type: ignore[no-any-return]

    def select_dimensions(self, dimensions: Sequence[int]) -> Self:
        return type(self)(select_dimensions(self.z, dimensions))

    def normal(self, like: Tensor) -> Tensor:
        return self.z.to(like)

    def uniform(self, like: Tensor) -> Tensor:
        return normal_tail(-self.z.to(like)).clamp(2**-53, LARGEST_BELOW_ONE)


class _GlobalNoise(Noise, enum.Enum):
    """An enum member is one of the few default arguments that `torch.compile` can trace."""

    NOISE = None


GLOBAL_NOISE: Noise = _GlobalNoise.NOISE
