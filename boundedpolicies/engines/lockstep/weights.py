"""The weights of many MLPs with equal layer widths, in one tensor."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class StackedWeights:
    """Each layer is one matrix [W | b], with the bias as its last column.

    Attributes:
        widths: The input size, the hidden widths and the output size.
        dtype: The dtype of the matrix products.
        shapes: Each layer's (out_features, in_features + 1).
        sizes: Each layer's parameter count.
        flat: (n_networks, sum(sizes)) in float32. The optimiser updates this tensor.
        layers: Views of `flat`, each (n_networks, out_features, in_features + 1).
        compute_weights: `layers` in `dtype`: the same tensors for float32, and otherwise copies.
    """

    def __init__(
        self,
        n_networks: int,
        widths: Sequence[int],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.widths = widths
        self.dtype = dtype
        self.shapes = [
            (out_features, in_features + 1)
            for in_features, out_features in itertools.pairwise(widths)
        ]
        self.sizes = [height * width for height, width in self.shapes]
        self.flat = torch.zeros(n_networks, sum(self.sizes), device=device)
        self.layers = self.split_layers(self.flat)
        self.compute_weights = [layer.to(dtype) for layer in self.layers]

    def split_layers(self, flat: Tensor) -> list[Tensor]:
        """Return per-layer views of any tensor shaped like `self.flat`, such as a gradient."""
        segments = zip(flat.split(self.sizes, dim=1), self.shapes, strict=True)
        return [segment.unflatten(1, shape) for segment, shape in segments]

    def sync_compute_weights(self) -> None:
        """Copy `flat` into `compute_weights`. Call this after every change to `flat`."""
        if self.dtype != torch.float32:
            for compute_layer, layer in zip(self.compute_weights, self.layers, strict=True):
                compute_layer.copy_(layer)


def get_linear_layers(*networks: nn.Module) -> list[nn.Linear]:
    """Return the `nn.Linear` modules of consecutive networks, from input to output."""
    modules = (module for network in networks for module in network.modules())
    return [module for module in modules if isinstance(module, nn.Linear)]


def get_extra_output_layers(actor: nn.Module) -> list[nn.Linear]:
    """Return the layer for the outputs after the location and log σ, or [] if there is none.

    Args:
        actor: SAC's `model.actor` or PPO's `model.policy`, stock or bounded.
    """
    layer = getattr(actor, "extra_output_layer", None)
    return [] if layer is None else [layer]


def get_layer_widths(*networks: nn.Module) -> list[int]:
    """Return the input size of consecutive networks, and then each layer's output size."""
    layers = get_linear_layers(*networks)
    return [layers[0].in_features, *(layer.out_features for layer in layers)]
