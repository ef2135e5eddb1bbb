"""The `ActorCritic` and `RolloutActor` that run `kernels.ppo`: on a CPU, in float32."""

import math

import numpy as np
import torch
from torch import Tensor

from .fused import KernelLayout
from .kernels import mlp, ppo
from .kernels.compiler import FloatArray
from .kernels.tiles import LANE_COUNT
from .ppo_parameters import PPOParameters
from .weights import StackedWeights


class FusedActorCritic:
    """Implements `ActorCritic`. The runs share the scratch space for the critic and gradients."""

    def __init__(self, parameters: PPOParameters, batch_size: int) -> None:
        self._parameters = parameters
        actor = parameters.actor
        critic = parameters.critic
        n_runs = len(actor.flat)
        self._actor_layout = KernelLayout(actor, batch_size)
        self._critic_layout = KernelLayout(critic, batch_size)
        layout = self._actor_layout

        self._inputs = layout.allocate_inputs(n_runs)
        self._actor_activations = layout.allocate_activations(n_runs)
        self._critic_activations = self._critic_layout.allocate_activations(1)
        self._actor_outputs = layout.allocate_zeros(n_runs, actor.widths[-1])
        self._values = layout.allocate_zeros(n_runs, 1)
        self._grad_output = layout.allocate_zeros(n_runs, actor.widths[-1])
        self._input_tensor = layout.view_as_tensor(self._inputs[:, :-1])
        self._actor_output_tensor = layout.view_as_tensor(self._actor_outputs)
        self._value_tensor = layout.view_as_tensor(self._values)
        self._grad_output_tensor = layout.view_as_tensor(self._grad_output)
        self._value_errors = torch.empty(n_runs, 1, batch_size)
        self._constant_arguments = (
            (layout.table, self._critic_layout.table),
            self._inputs,
            self._actor_activations,
            self._critic_activations[0],
            self._values[0],
            tuple(torch.empty_like(weights.flat[:1]).numpy() for weights in (actor, critic)),
            layout.padded_batch_size,
            parameters.use_tanh,
            (2 * parameters.vf_coef / batch_size).numpy(),
            parameters.clip_range_vf.numpy(),
            self._value_errors.numpy(),
            self._grad_output,
        )

    def forward_actor(self, observations: Tensor) -> Tensor:
        self._input_tensor.copy_(observations)
        actor = self._parameters.actor
        self._forward(actor, self._actor_layout, self._actor_activations, self._actor_outputs)
        return self._actor_output_tensor

    def forward_critic(self) -> Tensor:
        critic = self._parameters.critic
        self._forward(critic, self._critic_layout, self._critic_activations, self._values)
        return self._value_tensor

    def _forward(
        self,
        weights: StackedWeights,
        layout: KernelLayout,
        activations: FloatArray,
        outputs: FloatArray,
    ) -> None:
        mlp.forward_stack(
            weights.flat.numpy(),
            layout.table,
            self._inputs,
            activations,
            outputs,
            layout.padded_batch_size,
            self._parameters.use_tanh,
        )

    def apply_gradients(
        self,
        grad_output: Tensor,
        grad_log_std: Tensor,
        old_values: Tensor,
        returns: Tensor,
        active: Tensor | None,
    ) -> Tensor:
        parameters = self._parameters
        self._grad_output_tensor.copy_(grad_output)
        # Contiguous arrays have one type in Numba, so the kernel is compiled once.
        ppo.apply_gradients(
            *self._constant_arguments,
            grad_log_std.contiguous().numpy(),
            old_values.contiguous().numpy(),
            returns.contiguous().numpy(),
            *parameters.optimizer.get_kernel_arguments(active, parameters.max_grad_norm),
        )
        return self._value_errors


class RowActor:
    """Implements `RolloutActor` on a transposed copy of the weights, with a row for each sample."""

    def __init__(self, actor: StackedWeights, n_envs: int, use_tanh: bool) -> None:
        self._actor = actor
        self._use_tanh = use_tanh
        n_runs = len(actor.flat)
        shapes = [
            (column_count, math.ceil(row_count / LANE_COUNT) * LANE_COUNT)
            for row_count, column_count in actor.shapes
        ]
        sizes = [height * width for height, width in shapes]
        self._layer_table = np.column_stack([np.cumsum([0, *sizes[:-1]]), shapes])
        flat = torch.zeros(n_runs, sum(sizes))
        self._flat = flat.numpy()
        self._transposed_layers = [
            torch.unflatten(segment, 1, shape)
            for segment, shape in zip(torch.split(flat, sizes, dim=1), shapes, strict=True)
        ]
        column_count = (int(np.max(shapes)) // LANE_COUNT + 1) * LANE_COUNT
        self._scratch = torch.zeros(2, n_envs, column_count).numpy()
        self._output_tensor = torch.zeros(n_runs, n_envs, actor.widths[-1])
        self._outputs = self._output_tensor.numpy()

    def load_weights(self) -> None:
        for transposed, layer in zip(self._transposed_layers, self._actor.layers, strict=True):
            transposed[:, :, : layer.shape[1]] = layer.mT

    def forward(self, observations: Tensor) -> Tensor:
        inputs = np.ascontiguousarray(observations.numpy(), np.float32)
        ppo.forward_rows(
            self._flat, self._layer_table, inputs, self._scratch, self._outputs, self._use_tanh
        )
        return self._output_tensor
