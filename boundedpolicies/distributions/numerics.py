"""Special functions whose values and gradients stay accurate in the tails, and safe branching."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

LOG_2 = math.log(2)
LOG_SQRT_2PI = math.log(2 * math.pi) / 2
SQRT_HALF = math.sqrt(0.5)

#: The largest float64 below 1.
LARGEST_BELOW_ONE = 1 - 2**-53
#: Beyond this many standard deviations, a Gaussian tail is computed from its asymptotic series.
FAR_TAIL_THRESHOLD = 25.0

_PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_traced(values: Tensor) -> bool:
    """Return whether torch's `compile`, `export`, `jit.trace` or `vmap` is tracing `values`.

    If so, Python code must not branch on the tensor's values.
    """
    return (
        torch.compiler.is_compiling()
        or _is_jit_tracing()
        or torch.func.debug_unwrap(values) is not values
    )


def can_read_values(values: Tensor) -> bool:
    """Return whether Python code can branch on `values` at no cost: in eager mode on the CPU.

    On an accelerator a read waits for every queued kernel, and prevents the capture of a CUDA
    graph. Traced tensors have no values, and neither do subclasses such as fake tensors.
    """
    return values.is_cpu and not is_traced(values) and type(values) in _PLAIN_TENSOR_TYPES


def is_known_below(values: Tensor, limit: float) -> bool:
    """Return whether all `values` are below `limit`. It is False unless `can_read_values`."""
    if not can_read_values(values):
        return False
    return values.numel() == 0 or values.max().item() < limit


def is_known_above(values: Tensor, limit: float) -> bool:
    """Return whether all `values` are above `limit`. It is False unless `can_read_values`."""
    if not can_read_values(values):
        return False
    return values.numel() == 0 or values.min().item() > limit


class ConstantTable:
    """A constant tensor that is copied to each device and dtype once.

    A copy from the host in every call would synchronise an accelerator, as a read does.

    Args:
        values: A CPU tensor. Results must not be modified in place.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def get_like(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return the table on the device of `like`, in `dtype` or by default that of `like`."""
        dtype = dtype or like.dtype
        if is_traced(like) or type(like) not in _PLAIN_TENSOR_TYPES:
            return self.values.to(like.device, dtype)
        key = (like.device, dtype)
        if key not in self._copies:
            with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
                self._copies[key] = self.values.to(*key)
        return self._copies[key]

    def get_along_new_axis(self, like: Tensor) -> Tensor:
        """Return a vector table as `get_like` does, shaped to broadcast a new first axis."""
        return self.get_like(like).view(-1, *[1] * like.dim())


def evaluate_piecewise(
    condition: Tensor,
    if_true: Callable[..., Tensor],
    if_false: Callable[..., Tensor],
    *inputs: Tensor,
) -> Tensor:
    """Compute `torch.where(condition, if_true(*inputs), if_false(*inputs))` safely.

    Each branch is called only on the elements that select it, so the other branch adds neither
    time nor a NaN gradient. A branch is elementwise, and may return extra leading dimensions.
    """
    if not can_read_values(condition):
        # Both branches run on every element, with the elements that do not select them detached.
        true_values = if_true(*(tensor.where(condition, tensor.detach()) for tensor in inputs))
        false_values = if_false(*(tensor.detach().where(condition, tensor) for tensor in inputs))
        return true_values.where(condition, false_values)
    if not condition.any():
        return if_false(*inputs)
    condition, *tensors = torch.broadcast_tensors(condition, *inputs)
    complement = ~condition
    true_values = if_true(*(tensor[condition] for tensor in tensors))
    false_values = if_false(*(tensor[complement] for tensor in tensors))
    result = true_values.new_empty(true_values.shape[:-1] + condition.shape)
    return result.masked_scatter(condition, true_values).masked_scatter(complement, false_values)


def atanh(x: Tensor) -> Tensor:
    """Compute atanh x, for which torch's TorchScript-based ONNX exporter has no translation."""
    if _is_jit_tracing():
        return (x.log1p() - (-x).log1p()) / 2
    return x.atanh()


def normal_pdf(z: Tensor) -> Tensor:
    """Compute the standard normal density at `z`."""
    return torch.addcmul(z.new_full((), -LOG_SQRT_2PI), z, z, value=-0.5).exp()


def normal_tail(z: Tensor) -> Tensor:
    """Compute P(Z > z). `torch.special.ndtr` rounds this to zero from z = 6 in float32."""
    if _is_jit_tracing() and torch.onnx.is_in_onnx_export():
        # ONNX has no erfc, and its runtime has erf in float32 only. The absolute error is 1e-7.
        tail = 0.5 - 0.5 * torch.erf(z.float() * SQRT_HALF)
        return tail.clamp_min(2**-25).to(z.dtype)
    return torch.erfc(z * SQRT_HALF) * 0.5


def log_mills_ratio(z: Tensor) -> Tensor:
    """Compute log(P(Z > z) / pdf(z)) to 1e-13, for z ≥ `FAR_TAIL_THRESHOLD`."""
    w = z.pow(-2)
    return torch.log1p(-w * (1 - 3 * w * (1 - 5 * w * (1 - 7 * w * (1 - 9 * w))))) - z.log()


def log_normal_tail(z: Tensor) -> Tensor:
    """Compute log P(Z > z) in float64. `torch.special.log_ndtr` loses its gradient at large z."""
    return evaluate_piecewise(
        z > FAR_TAIL_THRESHOLD,
        lambda z: log_mills_ratio(z) - 0.5 * z * z - LOG_SQRT_2PI,
        lambda z: normal_tail(z).log(),
        z,
    )


def log1mexp(x: Tensor) -> Tensor:
    """Compute log(1 − exp(x)) for x < 0."""
    near_zero = torch.log(-torch.expm1(x.clamp_min(-LOG_2)))
    return torch.where(x > -LOG_2, near_zero, torch.log1p(-x.clamp_max(-LOG_2).exp()))


def log_two_cosh(u: Tensor) -> Tensor:
    """Compute log(2 cosh u) without overflow."""
    return 2 * softplus(u, beta=2, threshold=36) - u
