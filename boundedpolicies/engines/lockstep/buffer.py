"""The storage under SAC's replay buffer and PPO's rollout buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor


class TransitionBuffer:
    """Every run's transitions in one float32 tensor, so that one call gathers a minibatch.

    Attributes:
        rows: (n_runs, capacity, sum(field_sizes)). A row concatenates one transition's fields.
    """

    def __init__(
        self, n_runs: int, capacity: int, field_sizes: Sequence[int], device: torch.device
    ) -> None:
        self.rows = torch.empty(n_runs, capacity, sum(field_sizes), device=device)
        self._field_sizes = list(field_sizes)
        self._outputs_by_batch_size: dict[int, tuple[Tensor, tuple[Tensor, ...]]] = {}

    def gather(self, indices: Tensor) -> tuple[Tensor, ...]:
        """Return the rows at `indices`, split into fields.

        Args:
            indices: (n_runs, batch_size), in int64 on the buffer's device, and in [0, capacity).

        Returns:
            A tensor (n_runs, field_size, batch_size) per field. The next call overwrites them.
        """
        n_runs, batch_size = indices.shape
        if batch_size not in self._outputs_by_batch_size:
            columns = self.rows.new_empty(n_runs, self.rows.shape[2], batch_size)
            fields = torch.split(columns, self._field_sizes, dim=1)
            self._outputs_by_batch_size[batch_size] = (columns, fields)
        columns, fields = self._outputs_by_batch_size[batch_size]
        if columns.is_cpu:
            _gather_with_kernel(self.rows, indices, columns)
        else:
            _gather_with_torch(self.rows, indices, columns)
        return fields


def _gather_with_kernel(rows: Tensor, indices: Tensor, columns: Tensor) -> None:
    from .kernels.gather import gather_columns  # Imports Numba.

    gather_columns(rows.numpy(), indices.numpy(), columns.numpy())


def _gather_with_torch(rows: Tensor, indices: Tensor, columns: Tensor) -> None:
    torch.gather(rows.mT, 2, indices.unsqueeze(1).expand_as(columns), out=columns)
