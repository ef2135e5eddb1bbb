"""Copies one run's weights and optimiser state between a stack and an ordinary SB3 model."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .adam import StackedAdam
from .weights import StackedWeights

#: Pairs of a model's tensor and the equally shaped view of the stack that holds its value.
ParameterViews = Iterator[tuple[Tensor, Tensor]]


@torch.no_grad()
def load_from_model(views: ParameterViews) -> None:
    for model_tensor, stack_view in views:
        stack_view.copy_(model_tensor)


@torch.no_grad()
def copy_to_model(views: ParameterViews) -> None:
    for model_tensor, stack_view in views:
        model_tensor.copy_(stack_view)


def get_layer_views(
    modules: Sequence[nn.Linear], layout: StackedWeights, network_index: int, flat: Tensor
) -> ParameterViews:
    """Pair each module's weight and bias with its view of `flat[network_index]`.

    Args:
        modules: One per hidden layer, and then the output modules. Several output modules, such
            as SAC's `mu` and `log_std`, have consecutive rows of the last matrix.
        layout: The weights whose layer shapes `flat` has.
        network_index: The network's row in `flat`.
        flat: `layout.flat`, or one of its Adam moments.
    """
    *hidden_matrices, output_matrix = (layer[network_index] for layer in layout.split_layers(flat))
    row_counts = [module.out_features for module in modules[len(hidden_matrices) :]]
    matrices = [*hidden_matrices, *torch.split(output_matrix, row_counts)]
    for module, matrix in zip(modules, matrices, strict=True):
        yield module.weight, matrix[:, :-1]
        yield module.bias, matrix[:, -1]


def get_views_with_adam_state(
    get_views: Callable[..., ParameterViews],
    optimizer: torch.optim.Optimizer,
    stacked_adam: StackedAdam,
    run_index: int,
) -> ParameterViews:
    """Pair a model's parameters, and their moments and step counts, with the stack's.

    Args:
        get_views: Pairs the model's parameters with views of its arguments, which are shaped like
            `stacked_adam.parameters`.
        optimizer: The model's Adam. Any state that it lacks is initialised with zeros.
        stacked_adam: The stack's optimiser for the same parameters.
        run_index: The run's index in the stack.
    """
    yield from get_views(*stacked_adam.parameters)
    step_count = torch.as_tensor(stacked_adam.step_counts)[run_index]
    for moment_name, moments in stacked_adam.moments.items():
        for parameter, moment_view in get_views(*moments):
            if not parameter.requires_grad:
                continue
            state = optimizer.state[parameter]
            if not state:
                state["step"] = parameter.new_zeros(())
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
            yield state[moment_name], moment_view
            yield state["step"], step_count
