"""Quadrature rules, and their evaluation in bounded memory."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .numerics import LARGEST_BELOW_ONE

_ELEMENTS_PER_CHUNK = 2**11
_EVALUATIONS_PER_CHUNK = 2**16  # Small enough to stay in the CPU cache.
_MAX_SAVED_EVALUATIONS = 2**21


def _add_checkpointing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `function` so that the backward pass recomputes its intermediate results."""
    return functools.partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


def apply_in_chunks(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Apply an elementwise `function` of vectors, with the working memory of one chunk.

    The result has the broadcast shape of `inputs`.
    """
    inputs = torch.broadcast_tensors(*inputs)
    vectors = [tensor.flatten() for tensor in inputs]
    if torch.compiler.is_compiling():
        # A chunk count would specialise the graph to one batch size.
        return function(*vectors).view(inputs[0].shape)
    chunks = list(zip(*(vector.split(_ELEMENTS_PER_CHUNK) for vector in vectors), strict=True))
    if len(chunks) > 2 and torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        function = _add_checkpointing(function)
    return torch.cat([function(*chunk) for chunk in chunks]).view(inputs[0].shape)


def make_tanh_sinh_rule(like: Tensor, step: float = 1 / 8) -> tuple[Tensor, Tensor]:
    """Build the nodes and weights of the tanh-sinh rule on (0, 1). Nodes cluster at both ends.

    Args:
        like: Both results have its dtype and device, and broadcast against it with one extra
            leading dimension for the nodes.
        step: The spacing of the nodes before the tanh-sinh substitution.
    """
    half_count = round(3.125 / step)
    t = torch.arange(-half_count, half_count + 1, dtype=like.dtype, device=like.device) * step
    t = t.reshape(-1, *[1] * like.dim())
    logit = math.pi * t.sinh()
    nodes = logit.sigmoid()
    weights = step * math.pi * t.cosh() * nodes * (-logit).sigmoid()
    return nodes, weights


def integrate_unit_interval(integrand: Callable[[Tensor], Tensor], split: Tensor) -> Tensor:
    """Compute ∫₀¹ integrand(p) dp for each element, by the tanh-sinh rule on each side of `split`.

    Nodes cluster at 0, 1 and `split`, so the integrand may be singular or steep there.

    Args:
        integrand: It receives p with shape (nodes, *split.shape), and may return extra leading
            dimensions.
        split: A float64 tensor of values in [0, 1].
    """
    nodes, weights = make_tanh_sinh_rule(split)
    split = split.detach().clamp(1e-6, 1 - 1e-6)

    def integrate_chunk(
        start: Tensor | int, width: Tensor, nodes: Tensor, weights: Tensor
    ) -> Tensor:
        points = (start + width * nodes).clamp_max(LARGEST_BELOW_ONE)
        return width * (weights * integrand(points)).sum(-points.dim())

    if torch.compiler.is_compiling():
        # A chunk count would specialise the graph to one batch size.
        chunk_size = len(nodes)
        is_large = False
    else:
        chunk_size = max(1, _EVALUATIONS_PER_CHUNK // max(1, split.numel()))
        is_large = len(nodes) * split.numel() > _MAX_SAVED_EVALUATIONS

    total = torch.zeros_like(split)
    for start, width in ((0, split), (split, 1 - split)):
        chunks = zip(nodes.split(chunk_size), weights.split(chunk_size), strict=True)
        for chunk_nodes, chunk_weights in chunks:
            integrate: Callable[..., Tensor] = integrate_chunk
            if is_large and total.requires_grad:
                integrate = _add_checkpointing(integrate_chunk)
            total = total + integrate(start, width, chunk_nodes, chunk_weights)
    return total


def make_gauss_legendre_rule(node_count: int) -> Tensor:
    """Build nodes on (0, 1) and their weights, with shape (2, node_count), by Golub–Welsch."""
    k = torch.arange(1, node_count, dtype=torch.float64, device="cpu")
    nodes, eigenvectors = torch.linalg.eigh(torch.diag(k / (4 * k * k - 1).sqrt(), -1))
    return torch.stack([(nodes + 1) / 2, eigenvectors[0].square()])


def make_gauss_laguerre_rule(node_count: int) -> Tensor:
    """Build nodes on (0, ∞) and their weights, with shape (2, node_count), by Golub–Welsch.

    The weights apply to the whole integrand, which should decay approximately as exp(−x).
    """
    k = torch.arange(node_count, dtype=torch.float64, device="cpu")
    nodes, eigenvectors = torch.linalg.eigh(torch.diag(2 * k + 1) + torch.diag(k[1:], -1))
    return torch.stack([nodes, eigenvectors[0].square() * nodes.exp()])
