"""PPO's rollout buffer for a stack: the steps, their advantages and their minibatches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .buffer import TransitionBuffer
from .stack import Stack

# Consecutive minibatches share their calls in chunks of at most this many numbers for each run.
_MAX_CHUNK_ELEMENT_COUNT = 4096


class RolloutBatch(NamedTuple):
    """Steps of a rollout, each field of shape (n_runs, field_size, sample_count)."""

    observations: Tensor
    actions: Tensor  # In the units of the run's distribution.
    old_log_probs: Tensor
    old_values: Tensor
    advantages: Tensor


class StackedRolloutBuffer:
    """One rollout of every run. As in SB3, step t of environment e has the index e × length + t.

    Args:
        stack: The runs.
        length: The number of steps in each environment.
        output_size: The number of actor outputs for one sample.

    Attributes:
        size: The number of samples for each run, n_envs × length.
        samples: Views of all samples, on the stack's device.
        observations, actions: Views of the same memory, (length, n_runs, n_envs, field_size).
        rewards, dones: (length, n_runs, n_envs, 1), on the host, where environments produce them.
    """

    def __init__(self, stack: Stack, length: int, output_size: int) -> None:
        n_envs = stack.first_model.n_envs
        self.length = length
        self.size = n_envs * length
        field_sizes = [stack.observation_size, stack.action_size, 1, 1, 1]
        self._buffer = TransitionBuffer(len(stack), self.size, field_sizes, stack.device)
        self.samples = RolloutBatch(*torch.split(self._buffer.rows.mT, field_sizes, dim=1))
        self.observations = self._view_by_step(self.samples.observations)
        self.actions = self._view_by_step(self.samples.actions)
        self.rewards = np.zeros((length, len(stack), n_envs, 1), np.float32)
        self.dones = np.zeros(self.rewards.shape, bool)

        batch_size = stack.first_model.batch_size
        minibatch_element_count = batch_size * (sum(field_sizes) + output_size)
        chunk_size = batch_size * max(1, _MAX_CHUNK_ELEMENT_COUNT // minibatch_element_count)
        last_batch_size = self.size % batch_size
        chunk_count, last_chunk_size = divmod(self.size - last_batch_size, chunk_size)
        chunk_sizes = [chunk_size] * chunk_count + [last_chunk_size, last_batch_size]
        self._chunk_sizes = [size for size in chunk_sizes if size]
        self.minibatch_count = math.ceil(self.size / batch_size)

    def _view_by_step(self, field: Tensor) -> Tensor:
        """View (n_runs, field_size, n_envs × length) as (length, n_runs, n_envs, field_size)."""
        return torch.unflatten(field, 2, (-1, self.length)).permute(3, 0, 2, 1)

    def get_chunks(self) -> Iterator[RolloutBatch]:
        """Yield views of consecutive samples: whole minibatches, or a smaller last one."""
        fields = [torch.split(field, self._chunk_sizes, dim=2) for field in self.samples]
        return map(RolloutBatch, *fields, strict=True)

    def gather_chunks(self, permutations: Tensor) -> Iterator[RolloutBatch]:
        """Yield the chunks of `get_chunks` in shuffled order. Each may overwrite the one before.

        Args:
            permutations: Each run's sample indices, (n_runs, size), on the stack's device.
        """
        for indices in torch.split(permutations, self._chunk_sizes, dim=1):
            yield RolloutBatch(*self._buffer.gather(indices.contiguous()))

    def compute_advantages(self, gamma: Tensor, gae_lambda: Tensor) -> None:
        """Fill in the generalised advantage estimates, from the rewards and `old_values`.

        Every episode must end with the rollout, with any bootstrapped value in its last reward.

        Args:
            gamma, gae_lambda: (n_runs, 1, 1).
        """
        values = self._view_by_step(self.samples.old_values)
        discounts = gamma * torch.from_numpy(~self.dones).to(values.device)
        # δₜ = rₜ + γ V(sₜ₊₁) − V(sₜ). The last step's next value wraps around, with discount 0.
        advantages = discounts * values.roll(-1, dims=0)
        advantages += torch.from_numpy(self.rewards).to(values.device)
        advantages -= values

        # Solve Aₜ = δₜ + γ λ Aₜ₊₁ by a parallel scan. Before each pass, `advantages[t]` has the
        # terms of `horizon` steps, and `decays[t]` is the coefficient of A at t + horizon.
        decays = discounts.mul_(gae_lambda)
        horizon = 1
        while horizon < self.length:
            advantages[:-horizon] += decays[:-horizon] * advantages[horizon:]
            decays[:-horizon] = decays[:-horizon] * decays[horizon:]
            horizon *= 2
        self._view_by_step(self.samples.advantages).copy_(advantages)
