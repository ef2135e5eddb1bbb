"""From the stacked actors' outputs to actions, through the same heads as the SB3 plugin."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...distributions import BoundedDistribution
from ...heads import ActionHead
from ...sb3.agent import Agent
from .rollout_noise import RolloutNoise
from .stack import Stack


class _Group(NamedTuple):
    """Adjacent runs whose action heads have the same batch key."""

    head: ActionHead
    noise: RolloutNoise
    run_count: int


class StackedHeads:
    """The action heads of a stack. Adjacent runs that differ only in spread or range share a call.

    Locations and actions have the shape (run, sample, dimension), with any constant dimensions,
    and log σ broadcasts to it. Any extra outputs are (run, sample, dimension, output_count − 2). A
    value for each sample has the shape (run, 1, sample), as a critic's output does.

    Attributes:
        output_count: The number of outputs for each action dimension, which the runs share.
        learns_spread: A column with 1 for each run whose log σ is trained, and otherwise 0.
        trains_in_task_units: For each run, whether its actions are in the task's units.
    """

    def __init__(self, stack: Stack) -> None:
        heads = [Agent(model.policy).action_head for model in stack.models]
        self.output_count = heads[0].output_count
        self.learns_spread = stack.to_column(head.options.learn_spread for head in heads)
        self.trains_in_task_units = [head.trains_in_task_units for head in heads]
        self._groups = []
        for _, group in itertools.groupby(range(len(heads)), lambda i: heads[i].get_batch_key()):
            indices = list(group)
            head = ActionHead.stack([heads[index] for index in indices]).to(stack.device)
            noise = RolloutNoise([stack.run_states[index].generator for index in indices])
            self._groups.append(_Group(head, noise, len(indices)))

    def start_prefetching(self, step_count: int) -> None:
        """Prepare for `step_count` calls of `sample`, which `stop_prefetching` must follow."""
        for group in self._groups:
            group.noise.start_prefetching(step_count)

    def stop_prefetching(self) -> None:
        """Make the runs' generator states valid again, as a checkpoint needs them."""
        for group in self._groups:
            group.noise.stop_prefetching()

    def _map_groups(
        self,
        function: Callable[..., Sequence[Tensor]],
        outputs: Sequence[Tensor],
        *inputs: Tensor,
    ) -> Sequence[Tensor]:
        """Concatenate each group's `function(group, distribution, *inputs)` along the runs."""

        def call_function(group: _Group, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            distribution = group.head.get_training_distribution(tensors[: len(outputs)])
            return function(group, distribution, *tensors[len(outputs) :])

        tensors = [*outputs, *inputs]
        if len(self._groups) == 1:
            return call_function(self._groups[0], tensors)
        run_counts = [group.run_count for group in self._groups]
        group_tensors = zip(*(tensor.split(run_counts) for tensor in tensors), strict=True)
        results = map(call_function, self._groups, group_tensors, strict=True)
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def sample(self, *outputs: Tensor, to_store: bool = False) -> Tensor:
        """Return sampled actions. With `to_store`, in the form that `evaluate_actions` takes."""

        def sample_group(group: _Group, distribution: BoundedDistribution) -> list[Tensor]:
            draw_sample = distribution.sample_to_store if to_store else distribution.rsample
            return [group.head.box.insert_constant_dimensions(draw_sample(noise=group.noise))]

        return self._map_groups(sample_group, outputs)[0]

    def soft_sample(self, *outputs: Tensor) -> Sequence[Tensor]:
        """Return actions and SAC's log-probs. Each constant dimension meets the target entropy."""

        def sample_group(group: _Group, distribution: BoundedDistribution) -> list[Tensor]:
            box = group.head.box
            actions, log_probs = group.head.options.soft_sample(distribution, group.noise)
            log_prob = _sum_dimensions(log_probs)
            if box.constant_dimension_count:
                log_prob = log_prob + box.constant_dimension_count
            return [box.insert_constant_dimensions(actions), log_prob]

        return self._map_groups(sample_group, outputs)

    def evaluate_actions(
        self, outputs: Sequence[Tensor], actions: Tensor, with_entropy: bool = False
    ) -> Sequence[Tensor]:
        """Return the log-probs of stored actions, followed by the entropies if `with_entropy`."""

        def evaluate_group(
            group: _Group, distribution: BoundedDistribution, actions: Tensor
        ) -> list[Tensor]:
            head = group.head
            actions = head.box.select_variable_dimensions(actions)
            results = [distribution.log_likelihood(actions, head.boundary_epsilon)]
            if with_entropy:
                results.append(distribution.entropy_at(head.options.action_resolution))
            return [_sum_dimensions(result) for result in results]

        return self._map_groups(evaluate_group, outputs, actions)


def compute_gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]
) -> list[Tensor]:
    """Return what `torch.autograd.grad` does, with zeros for an input that no output uses.

    That function makes this same call, after shape checks that are slow and import SymPy.
    """
    gradients = torch.autograd.Variable._execution_engine.run_backward(
        tuple(outputs),
        tuple(grad_outputs),
        keep_graph=False,
        create_graph=False,
        inputs=tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=False,
    )
    return [
        torch.zeros_like(tensor) if gradient is None else gradient
        for tensor, gradient in zip(inputs, gradients, strict=True)
    ]


def _sum_dimensions(values: Tensor) -> Tensor:
    """Reduce (run, sample, dimension) to (run, 1, sample)."""
    if values.shape[2] == 1:
        return values.mT
    return values.mT.sum(dim=1, keepdim=True)
