"""The replay indices that SB3's `ReplayBuffer` would draw, for every run of a stack."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray


class ReplaySampler:
    """Draws minibatch indices on the host, and stages them in one tensor on the device.

    Attributes:
        rngs: Per run, a copy of the global NumPy generator that SB3 samples with. Use `set_state`
            to restore one, as this class holds the address of its state.
        indices: (n_runs, batch_size), the last draw. Step t of environment e is t × n_envs + e.
    """

    def __init__(
        self, seeds: Sequence[int], n_envs: int, batch_size: int, device: torch.device
    ) -> None:
        bit_generators = [np.random.MT19937() for _ in seeds]
        self.rngs = tuple(map(np.random.RandomState, bit_generators))
        for rng, seed in zip(self.rngs, seeds, strict=True):
            rng.seed(seed)
        self._addresses = np.array(list(map(_get_addresses, bit_generators)), np.uintp)
        self._n_envs = n_envs
        self.indices = torch.zeros(len(seeds), batch_size, dtype=torch.int64, device=device)

    def stage_indices(self, steps_per_env: int) -> None:
        """Draw as SB3 does: the time steps first, and then the environments."""
        indices = self._draw_indices(steps_per_env)
        if self._n_envs > 1:
            indices = indices * self._n_envs + self._draw_indices(self._n_envs)
        self.indices.copy_(torch.from_numpy(indices))

    def _draw_indices(self, stop: int) -> NDArray[np.int64]:
        from .kernels.indices import draw_indices  # Imports Numba.

        if not 1 <= stop <= 2**32:
            raise ValueError(f"Expected 1 to 2**32 stored steps to sample from, but got {stop}.")
        indices = np.empty(self.indices.shape, np.int64)
        draw_indices(self._addresses, stop, indices)
        return indices


def _get_addresses(bit_generator: np.random.BitGenerator) -> tuple[int | None, int]:
    """Return the addresses of the generator's `next_uint32` function and of its state."""
    interface = bit_generator.ctypes
    return ctypes.cast(interface.next_uint32, ctypes.c_void_p).value, interface.state_address
