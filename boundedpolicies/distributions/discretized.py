"""A categorical distribution over evenly spaced actions."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from torch.distributions import constraints

from .base import MIN_BOUNDARY_EPSILON, BoundedDistribution
from .configurable import check_integer_option
from .constants import ACTION_RESOLUTION
from .noise import GLOBAL_NOISE, Noise
from .numerics import is_traced

MAX_BIN_COUNT = 4096
#: `cdf` counts a bin within this distance of its argument, which may have been rounded.
_ROUNDING_TOLERANCE = 1e-6
#: The precision at which the two asymptotes in `_compute_precision` have equal derivatives.
_PRECISION_KNEE = math.log(4)


class Discretized(BoundedDistribution):
    """A categorical distribution over evenly spaced actions, from −1 to 1 inclusive.

    `log_prob` is the log-probability of the nearest bin, and `entropy` is Shannon's. The mode is
    the deterministic action, and is the lowest of the most probable bins.

    A policy's logits are those of a Gaussian on the bins, with its location and σ, plus one extra
    output for each bin. So it starts with the requested spread, and can learn any categorical. With
    a fixed spread there are no extra outputs, and only the Gaussian's location is learned.

    Args:
        logits: Finite, unnormalised log-probabilities with shape `(*batch_shape, bin_count)`. The
            attribute of this name is normalised, as `unchecked` expects it.
        validate_args: Whether to validate parameters and arguments; by default, torch's setting.
    """

    arg_constraints = {"logits": constraints.real_vector}  # noqa: RUF012
    logits: Tensor

    option_names = ("n_bins",)
    #: The number of bins that `from_policy` creates.
    n_bins: ClassVar[int] = 41
    constrains_fixed_spread = True

    is_discrete = True
    closed = True
    is_float32_accurate = True
    deterministic_statistic = "mode"
    has_enumerate_support = True
    has_rsample = False
    no_rsample_reason = "a discrete action has no reparameterised gradient"
    no_sde_reason = "gSDE adds continuous Gaussian noise to the action, which a categorical lacks"

    def __init__(self, logits: Tensor, validate_args: bool | None = None) -> None:
        super().__init__(logits, validate_args=validate_args)
        if self.logits.shape[-1] < 2:
            raise ValueError(f"Expected logits for at least 2 bins, but got {logits.shape=}.")
        self._set_parameters([self.logits.log_softmax(-1)], validate_args)

    @classmethod
    def check_options(cls) -> None:
        check_integer_option("n_bins", cls.n_bins, 2, MAX_BIN_COUNT)

    @classmethod
    def count_outputs(cls) -> int:
        return 2 if cls.has_fixed_spread else 2 + cls.n_bins

    @classmethod
    def get_bin_width(cls) -> float:
        return 2 / (cls.n_bins - 1)

    @classmethod
    def from_policy(
        cls, location: Tensor, log_scale: Tensor, extra_outputs: Tensor | None = None
    ) -> Self:
        bin_width = cls.get_bin_width()
        distances = location.unsqueeze(-1) - _get_bins_like(cls.n_bins, location).actions
        precision = _compute_precision(log_scale, bin_width).unsqueeze(-1)
        if extra_outputs is None:
            extra_outputs = location.new_zeros(())
        logits = torch.addcmul(
            extra_outputs, distances * precision, distances, value=-(bin_width**-2)
        )
        return cls.unchecked(logits.log_softmax(-1))

    # Bins

    def _get_bins(self) -> _Bins:
        return _get_bins_like(self.logits.shape[-1], self.logits)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        actions = self._get_bins().actions.clone().reshape(-1, *[1] * len(self.batch_shape))
        return actions.expand(-1, *self.batch_shape) if expand else actions

    @property
    def probs(self) -> Tensor:
        """The bins' probabilities, with shape `(*batch_shape, bin_count)`."""
        return self.logits.exp()

    @property
    def atoms(self) -> tuple[Tensor, Tensor]:
        return self.logits[..., 0].exp(), self.logits[..., -1].exp()

    # The latent is the action itself.

    def to_action(self, latent: Tensor) -> Tensor:
        return latent

    def to_latent(self, action: Tensor) -> Tensor:
        return action

    def score(self, latent: Tensor) -> Tensor:
        logits = self.logits
        if latent.shape != self.batch_shape:
            latent = latent.expand(torch.broadcast_shapes(latent.shape, self.batch_shape))
            logits = logits.expand(*latent.shape, -1)
        indices = torch.bucketize(latent.unsqueeze(-1).contiguous(), self._get_bins().edges)
        return _propagate_nan(logits.gather(-1, indices).squeeze(-1), latent)

    def log_likelihood(self, action: Tensor, edge: float = MIN_BOUNDARY_EPSILON) -> Tensor:
        """Compute the log-probability of the bin nearest to each action. `edge` has no effect."""
        return self.score(action if action.dtype == self.dtype else action.to(self.dtype))

    def log_tails(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the log-probabilities of the bins up to `latent`, and from `latent` on."""
        offsets = self._get_bins().actions - latent.unsqueeze(-1)
        # Unlike −inf, this value keeps an empty tail's gradient finite.
        lowest = torch.finfo(self.dtype).min
        lower_logits = self.logits.where(offsets <= _ROUNDING_TOLERANCE, lowest)
        upper_logits = self.logits.where(offsets >= -_ROUNDING_TOLERANCE, lowest)
        return lower_logits.logsumexp(-1), upper_logits.logsumexp(-1)

    def quantile(self, level: Tensor) -> Tensor:
        cumulative = self.probs.cumsum(-1)
        # Scaling by the rounded total prevents the selection of a last bin with no probability.
        total = cumulative[..., -1]
        indices = (cumulative < (level * total).unsqueeze(-1)).sum(-1)
        return _propagate_nan(self._get_bins().actions[indices], total.detach())

    # Sampling

    def sample_to_store(self, noise: Noise = GLOBAL_NOISE) -> Tensor:
        # This equals `draw`, in fewer operations, for the call in each step of a rollout.
        cumulative = self.probs.cumsum(-1)
        total = cumulative[..., -1:]
        indices = torch.searchsorted(cumulative, noise.uniform(total) * total)
        return self._get_bins().actions_and_nan.take(indices).squeeze(-1)

    def rsample(self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE) -> Tensor:
        """Draw actions from `noise`. It raises `NotImplementedError` if a gradient is required."""
        if torch.is_grad_enabled() and self.logits.requires_grad:
            self._reject_reparameterisation("rsample")
        template = self._get_batch_template().expand((*sample_shape, *self.batch_shape))
        return self.quantile(noise.uniform(template))

    def rsample_and_log_prob(
        self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        action = self.rsample(sample_shape, noise)
        return action, self.score(action)

    def soft_sample(
        self,
        noise: Noise = GLOBAL_NOISE,
        resolution: float = ACTION_RESOLUTION,
        path_only: bool = False,
    ) -> NoReturn:
        self._reject_reparameterisation("soft_sample")

    def _reject_reparameterisation(self, method_name: str) -> NoReturn:
        raise NotImplementedError(
            f"{type(self).__name__}.{method_name} is not differentiable, because "
            f"{self.no_rsample_reason}. Use sample and log_prob, in an on-policy algorithm."
        )

    # Statistics

    def entropy(self) -> Tensor:
        """Compute the Shannon entropy, which is at most log(bin_count)."""
        return -(self.probs * self.logits).sum(-1)

    @property
    def mean(self) -> Tensor:
        return (self.probs * self._get_bins().actions).sum(-1).clamp(-1, 1)

    @property
    def variance(self) -> Tensor:
        offsets = self._get_bins().actions - self.mean.unsqueeze(-1)
        return (self.probs * offsets.square()).sum(-1)

    @property
    def mode(self) -> Tensor:
        max_logits, indices = self.logits.detach().max(-1)
        return _propagate_nan(self._get_bins().actions[indices], max_logits)

    def kl(self, other: Self) -> Tensor:
        # Logits that were normalised in float32 are off by 1e-7, which can exceed a small KL.
        logits = self.logits.log_softmax(-1)
        return (logits.exp() * (logits - other.logits.log_softmax(-1))).sum(-1)


class _Bins(NamedTuple):
    """Shared tensors, which must not be modified in place.

    Attributes:
        actions: Shape (bin_count,), in increasing order.
        actions_and_nan: The same, followed by NaN. `searchsorted` gives that index for NaN.
        edges: The midpoints between adjacent actions.
    """

    actions: Tensor
    actions_and_nan: Tensor
    edges: Tensor


def _make_bins(bin_count: int, dtype: torch.dtype, device: torch.device) -> _Bins:
    # A quotient of integers is exact at −1, 0 and 1, which `linspace` is not at 0.
    numerators = torch.arange(1 - bin_count, bin_count, 2, dtype=dtype, device=device)
    actions = numerators / (bin_count - 1)
    edges = (numerators[1:] - 1) / (bin_count - 1)
    return _Bins(actions, torch.cat([actions, actions.new_full((1,), math.nan)]), edges)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)  # Autograd cannot save an inference tensor.
def _make_cached_bins(bin_count: int, dtype: torch.dtype, device: torch.device) -> _Bins:
    return _make_bins(bin_count, dtype, device)


def _get_bins_like(bin_count: int, like: Tensor) -> _Bins:
    """Return the bins with the dtype and device of `like`. A traced tensor must not be cached."""
    if is_traced(like) or type(like) is not Tensor:
        return _make_bins(bin_count, like.dtype, like.device)
    return _make_cached_bins(bin_count, like.dtype, like.device)


def _compute_precision(log_scale: Tensor, bin_width: float) -> Tensor:
    """Compute λ such that weights exp(−λ k²) on the bins k × `bin_width` have the variance σ².

    For σ above the bin width, λ is the Gaussian's bin_width² / 2σ². Far below it, only the two
    adjacent bins contribute to the variance, and λ is the logarithm of that value, up to a
    constant. Joining the two smoothly gives σ to within 2%, and keeps the logits moderate.
    """
    gaussian_precision = torch.rsub(log_scale, math.log(bin_width**2 / 2), alpha=2).exp()
    linear_part = gaussian_precision.clamp_max(_PRECISION_KNEE)
    return linear_part + (gaussian_precision - linear_part).log1p()


def _propagate_nan(values: Tensor, source: Tensor) -> Tensor:
    """Return `values`, with NaN where `source` is NaN. An index would hide a diverged policy."""
    return values.add(source, alpha=0)
