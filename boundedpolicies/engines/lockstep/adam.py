"""Adam for a stack, with a learning rate and a step count per run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class StackedAdam:
    """`torch.optim.Adam` for stacked parameters. All of its state is on their device.

    Args:
        n_runs: The number of runs.
        parameters: Contiguous tensors whose first axis splits into `n_runs` equal parts.
        defaults: The `defaults` of the optimiser that SB3 built, for its `betas` and `eps`.

    Attributes:
        moments: Tensors shaped like `parameters`, under torch's names for Adam's two moments.
        step_counts: (n_runs,), the updates that each run has had.
    """

    def __init__(self, n_runs: int, parameters: Sequence[Tensor], defaults: dict[str, Any]) -> None:
        self.parameters = parameters
        self.moments = {
            name: [torch.zeros_like(parameter) for parameter in parameters]
            for name in ("exp_avg", "exp_avg_sq")
        }
        self.step_counts = parameters[0].new_zeros(n_runs)
        self._n_runs = n_runs
        self._beta1, self._beta2 = map(float, defaults["betas"])
        self._epsilon = float(defaults["eps"])
        self._learning_rates = [0.0] * n_runs
        self._learning_rate_tensor = torch.zeros_like(self.step_counts)
        self._all_active = torch.ones_like(self.step_counts, dtype=torch.bool)
        if self.step_counts.is_cpu:  # The kernel's views, as creating one takes a microsecond.
            self._parameter_arrays = self._view_as_arrays(parameters)
            self._state_arrays = (
                *map(self._view_as_arrays, self.moments.values()),
                self.step_counts.numpy(),
                self._learning_rate_tensor.numpy(),
            )
            self._infinite_norms = torch.full_like(self.step_counts, torch.inf)

    @property
    def learning_rates(self) -> list[float]:
        """One per run. Setting them copies them to the device, so that `step` copies nothing."""
        return self._learning_rates

    @learning_rates.setter
    def learning_rates(self, learning_rates: Sequence[float]) -> None:
        if learning_rates != self._learning_rates:
            self._learning_rates = list(learning_rates)
            self._learning_rate_tensor.copy_(torch.tensor(learning_rates))

    def step(
        self,
        gradients: Sequence[Tensor],
        active: Tensor | None = None,
        max_grad_norm: Tensor | None = None,
    ) -> None:
        """Update the parameters in place.

        Args:
            gradients: Tensors shaped like `parameters`.
            active: (n_runs,), true for the runs to update. By default, all are. The other runs'
                state is unchanged, even if their gradients are NaN.
            max_grad_norm: (n_runs,), the limit of `nn.utils.clip_grad_norm_` for each run's
                gradients together. By default they are not clipped.
        """
        if active is None:
            active = self._all_active
        if self.step_counts.is_cpu:
            self._step_with_kernel(gradients, active, max_grad_norm)
        else:
            self._step_with_torch(gradients, active, max_grad_norm)

    def _view_as_arrays(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """Return arrays (n_runs, size). A tensor that is not contiguous is copied."""
        return tuple(tensor.contiguous().numpy().reshape(self._n_runs, -1) for tensor in tensors)

    def _step_with_kernel(
        self, gradients: Sequence[Tensor], active: Tensor, max_grad_norm: Tensor | None
    ) -> None:
        from .kernels.adam import apply_adam  # Imports Numba.

        parameters, *state = self.get_kernel_arguments(active, max_grad_norm)
        apply_adam(parameters, self._view_as_arrays(gradients), *state)

    def get_kernel_arguments(
        self, active: Tensor | None, max_grad_norm: Tensor | None
    ) -> tuple[Any, ...]:
        """Return the arguments of `apply_adam` but `gradients`, given those of `step`, on a CPU."""
        return (
            self._parameter_arrays,
            *self._state_arrays,
            (self._all_active if active is None else active).numpy(),
            (self._infinite_norms if max_grad_norm is None else max_grad_norm).numpy(),
            self._beta1,
            self._beta2,
            self._epsilon,
        )

    def _step_with_torch(
        self, gradients: Sequence[Tensor], active: Tensor, max_grad_norm: Tensor | None
    ) -> None:
        """Use elementwise operations, as torch's fused Adam takes one learning rate per call."""
        active = active.unsqueeze(1)
        gradients = [gradient.reshape(self._n_runs, -1).where(active, 0) for gradient in gradients]
        if max_grad_norm is not None:
            norms = torch.stack([gradient.norm(dim=1) for gradient in gradients]).norm(dim=0)
            clip_coefficients = (max_grad_norm / (norms + 1e-6)).clamp_max(1).unsqueeze(1)
            for gradient in gradients:
                gradient.mul_(clip_coefficients)

        # These columns hold one coefficient per run. An inactive run's weights and step size are 0.
        self.step_counts += active.squeeze(1)
        step_counts = self.step_counts.double().clamp_min(1).unsqueeze(1)
        learning_rates = self._learning_rate_tensor.unsqueeze(1) * active
        step_sizes = (learning_rates / (1 - self._beta1**step_counts)).float()
        std_corrections = (1 - self._beta2**step_counts).sqrt().float()
        weights1 = (1 - self._beta1) * active
        weights2 = (1 - self._beta2) * active

        for gradient, *state in zip(
            gradients, self.parameters, *self.moments.values(), strict=True
        ):
            parameter, exp_avg, exp_avg_sq = (tensor.view_as(gradient) for tensor in state)
            exp_avg.lerp_(gradient, weights1)
            exp_avg_sq.lerp_(gradient.square_(), weights2)
            denominator = exp_avg_sq.sqrt().div_(std_corrections).add_(self._epsilon)
            parameter.addcdiv_(exp_avg * step_sizes, denominator, value=-1)
