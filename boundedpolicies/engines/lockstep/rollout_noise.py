"""`PrefetchedNoise` that also serves a rollout's Gamma draws, in one call for all runs."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...distributions.noise import PrefetchedNoise

# Outside these limits, prefetching costs more than one call for each generator and draw.
_MIN_DRAW_COUNT = 32
_MAX_ROW_SIZE = 24
_MAX_UNIFORM_COUNT = 2048
_UNIFORMS_PER_SAMPLE = 2.2  # A little above the mean, for concentrations from 1.


class RolloutNoise(PrefetchedNoise):
    """Gives the numbers of `StackedNoise` to within rounding, and the same generator states."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        super().__init__(generators)
        self._sampler: _GammaSampler | None = None
        self._follows_gamma = False

    def stop_prefetching(self) -> None:
        self._release_sampler()
        super().stop_prefetching()

    def _release_sampler(self) -> None:
        if self._sampler:
            self._sampler.update_generators()
            self._sampler = None

    def _draw_rows(self, like: Tensor, fill_row: Callable[..., Tensor]) -> Tensor:
        self._follows_gamma = False
        if self._sampler:
            self.stop_prefetching()
        return super()._draw_rows(like, fill_row)

    def gamma(self, concentration: Tensor) -> Tensor:
        follows_gamma = self._follows_gamma
        self._follows_gamma = True
        row_size = math.prod(concentration.shape[1:])
        is_supported = concentration.is_cpu and not concentration.requires_grad
        if follows_gamma and is_supported and row_size <= _MAX_ROW_SIZE:
            if not self._sampler and self._expected_draw_count >= _MIN_DRAW_COUNT:
                count = math.ceil(_UNIFORMS_PER_SAMPLE * row_size * self._expected_draw_count)
                self._sampler = _GammaSampler(self._generators, min(count, _MAX_UNIFORM_COUNT))
            self._expected_draw_count -= 1
            sample = self._sampler.draw_samples(concentration) if self._sampler else None
            if sample is not None:
                return sample
        self._release_sampler()
        return super().gamma(concentration)


class _GammaSampler:
    """Prefetches `uniform_count` numbers from each CPU generator, for `kernels.gamma`.

    The generators are invalid until `update_generators`, which ends this object's use.
    """

    def __init__(self, generators: Sequence[torch.Generator], uniform_count: int) -> None:
        from .kernels.gamma import fill_gammas  # Imports Numba.

        self._fill_gammas = fill_gammas
        self._generators = generators
        self._saved_states = [generator.get_state() for generator in generators]
        self._uniforms = np.empty((len(generators), uniform_count))
        self._cursors = np.tile(np.array([0, -1], np.intp), (len(generators), 1))
        self._spare_normals = np.full((len(generators), 1), np.nan)
        self._had_spare_normal = []
        for run_index, generator in enumerate(generators):
            torch.from_numpy(self._uniforms[run_index]).uniform_(generator=generator)
            # A generator with a spare normal number returns it, and consumes no uniform one.
            generator.set_state(self._saved_states[run_index])
            normal = _draw_normal(generator)
            had_spare = _draw_uniforms(generator, 1).item() == self._uniforms[run_index, 0]
            self._had_spare_normal.append(had_spare)
            if had_spare:
                self._spare_normals[run_index] = normal

    def draw_samples(self, concentration: Tensor) -> Tensor | None:
        """Return Gamma(concentration, 1) numbers, or None if too few uniform ones are left."""
        rows = np.ascontiguousarray(concentration.numpy()).reshape(len(self._generators), -1)
        samples = np.empty_like(rows)
        if self._fill_gammas(rows, self._uniforms, self._cursors, self._spare_normals, samples):
            return torch.from_numpy(samples.reshape(concentration.shape))
        return None

    def update_generators(self) -> None:
        """Give each generator the state that torch's own sampler would have left."""
        for run_index, generator in enumerate(self._generators):
            used_count, pair_index = self._cursors[run_index].tolist()
            has_spare = not math.isnan(self._spare_normals[run_index, 0])
            has_new_spare = has_spare and pair_index >= 0
            generator.set_state(self._saved_states[run_index])
            if self._had_spare_normal[run_index] and (has_new_spare or not has_spare):
                _draw_normal(generator)
            if has_new_spare:
                _draw_uniforms(generator, pair_index)
                _draw_normal(generator)
                used_count -= pair_index + 2
            _draw_uniforms(generator, used_count)


def _draw_normal(generator: torch.Generator) -> float:
    return torch.randn((), generator=generator, dtype=torch.float64, device="cpu").item()


def _draw_uniforms(generator: torch.Generator, count: int) -> Tensor:
    return torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")
