"""The base class of every family."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from .configurable import Configurable
from .constants import ACTION_RESOLUTION, BOUNDARY_MARGIN
from .noise import GLOBAL_NOISE, Noise
from .numerics import LARGEST_BELOW_ONE, can_read_values, is_known_below, is_traced
from .parameters import broadcast_parameters, check_parameter
from .quadrature import integrate_unit_interval
from .rescaled import Rescaled

#: A stored action within this distance of ±1 may have been rounded onto the bound.
MIN_BOUNDARY_EPSILON = 1e-6

Statistic = Literal["median", "mean", "mode", "location"]


def in_float64[D: BoundedDistribution](method: Callable[[D], Tensor]) -> Callable[[D], Tensor]:
    """Decorate a method without arguments so that it computes in float64.

    The result is converted back to the distribution's dtype.
    """

    @functools.wraps(method)
    def call_in_float64(self: D) -> Tensor:
        return method(self.double()).to(self.dtype)

    return call_in_float64


class BoundedDistribution(Configurable, Distribution, ABC):
    """An immutable, elementwise distribution on [−1, 1], and the base class of every family.

    It is a `torch.distributions.Distribution`, with `mean`, `variance`, `cdf`, `icdf`, `entropy`
    and `kl_divergence` as in torch. Results have the parameters' dtype, and the shape
    `batch_shape` broadcast with that of any tensor argument. Log-probabilities and entropies are
    in nats.

    A family is defined through a *latent* variable: an increasing reparameterisation of the action
    that keeps its precision where the action rounds onto a bound. The methods that take or return
    a latent are called in float64. Every other member is derived from them, by quadrature where
    necessary, and may be overridden with a closed form.
    """

    has_rsample = True
    support = constraints.interval(-1.0, 1.0)
    _event_shape = torch.Size()

    #: Parameter names, in the constructor's order, with their valid ranges. If the constraints are
    #: on vectors, such as `constraints.real_vector`, every parameter has one more, last axis.
    arg_constraints: dict[str, constraints.Constraint]
    #: The parameter tensors in that order, each of shape `batch_shape`, or that and the last axis.
    parameters: tuple[Tensor, ...]

    #: The statistic that `deterministic` returns.
    deterministic_statistic: ClassVar[Statistic] = "median"
    #: The statistic that depends only on a policy's location, if it is not `deterministic`.
    location_statistic: ClassVar[Statistic | None] = None
    #: The range that a policy clamps log σ to.
    log_scale_range: ClassVar[tuple[float, float]] = (-20.0, 2.0)
    #: Whether a policy's location is in action units, and so can lie outside [−1, 1].
    free_location: ClassVar[bool] = False
    #: Whether an action equals a bound with positive probability.
    clips: ClassVar[bool] = False
    #: Whether `log_prob` is finite on the bounds.
    closed: ClassVar[bool] = False
    #: Whether `log_prob` on a bound is the log of a probability mass, and not of a density.
    scores_atoms: ClassVar[bool] = False
    #: Whether `score` is accurate enough for training in float32.
    is_float32_accurate: ClassVar[bool] = False
    #: Whether the actions are those of `enumerate_support`, so that `log_prob` is a log-mass.
    is_discrete: ClassVar[bool] = False
    #: Why `has_rsample` is False, as a clause that follows "because" in SAC's error.
    no_rsample_reason: ClassVar[str | None] = None
    #: Why gSDE does not apply, likewise, or None if it does.
    no_sde_reason: ClassVar[str | None] = None

    _has_vector_parameters: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(arg_constraints := vars(cls).get("arg_constraints"), dict):
            is_vector = [
                isinstance(constraint, constraints.independent)
                for constraint in arg_constraints.values()
            ]
            if any(is_vector) and not all(is_vector):
                raise TypeError(
                    f"{cls.__name__}.arg_constraints must be all on scalars or all on vectors, "
                    f"but is {arg_constraints}."
                )
            cls._has_vector_parameters = any(is_vector)
        if not cls.has_rsample and cls.no_rsample_reason is None:
            cls.no_rsample_reason = "it has no reparameterised sample"
        if not cls.has_rsample and cls.no_sde_reason is None:
            cls.no_sde_reason = cls.no_rsample_reason

    @classmethod
    def get_bin_width(cls) -> float:
        """Return the distance between adjacent actions on [−1, 1]: 0, unless `is_discrete`."""
        return 0.0

    # Abstract members

    @classmethod
    @abstractmethod
    def from_policy(cls, location: Tensor, log_scale: Tensor) -> Self:
        """Build the distribution from a network's outputs.

        At location 0, its standard deviation tends to σ as σ tends to 0. If `output_count` exceeds
        2, a third argument has the extra outputs, with shape `(*batch_shape, output_count − 2)`.

        Args:
            location: Any real values. Their shape becomes `batch_shape`.
            log_scale: log σ within `log_scale_range`, with the shape and dtype of `location`.
        """

    @abstractmethod
    def to_action(self, latent: Tensor) -> Tensor:
        """Map `latent` to an action in [−1, 1]."""

    @abstractmethod
    def to_latent(self, action: Tensor) -> Tensor:
        """Map `action` in [−1, 1] to its latent: the inverse of `to_action`."""

    @abstractmethod
    def score(self, latent: Tensor) -> Tensor:
        """Compute the log-probability of the *action* `to_action(latent)`."""

    @abstractmethod
    def log_tails(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the log-probabilities that a sample is below `latent`, and above it."""

    @abstractmethod
    def quantile(self, level: Tensor) -> Tensor:
        """Compute the latent whose cumulative probability is `level`, for 0 < level < 1."""

    @property
    @abstractmethod
    def mode(self) -> Tensor:
        """The most probable action. It is never NaN, and a family documents how it breaks ties."""

    # Construction

    def __init__(self, *parameters: Tensor | float, validate_args: bool | None = None) -> None:
        self._set_parameters(broadcast_parameters(parameters), validate_args)
        if self._has_vector_parameters and self.parameters[0].dim() == 0:
            raise ValueError(
                f"{type(self).__name__} needs parameters with a last axis, but got {parameters}."
            )
        if self._validate_args:
            for name, constraint in self.arg_constraints.items():
                constraint = getattr(constraint, "base_constraint", constraint)
                check_parameter(type(self).__name__, name, getattr(self, name), constraint)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Cannot set {name!r}: {type(self).__name__} is immutable.")

    def _set_parameters(self, parameters: Sequence[Tensor], validate_args: bool | None) -> None:
        attributes = self.__dict__
        for name, parameter in zip(self.arg_constraints, parameters, strict=True):
            attributes[name] = parameter
        attributes["parameters"] = tuple(parameters)
        shape = parameters[0].shape
        attributes["_batch_shape"] = shape[:-1] if self._has_vector_parameters else shape
        if validate_args is None:
            validate_args = self._validate_args
        attributes["_validate_args"] = validate_args

    @classmethod
    def unchecked(cls, *parameters: Tensor) -> Self:
        """Build the distribution without broadcasting or validation, for use in training.

        Args:
            parameters: Tensors of one shape and dtype, in the order of `arg_constraints`.
        """
        distribution = object.__new__(cls)
        distribution._set_parameters(parameters, validate_args=False)
        return distribution

    def map(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Build a distribution of this family from `transform` of each parameter tensor.

        `transform` must index from the first axis, because a parameter may have an extra last one.
        """
        distribution = object.__new__(type(self))
        parameters = [transform(parameter) for parameter in self.parameters]
        distribution._set_parameters(parameters, self._validate_args)
        return distribution

    def concatenate(self, others: Sequence[Self]) -> Self:
        """Concatenate this distribution and `others` along the first batch dimension."""
        parameter_groups = zip(
            self.parameters, *(other.parameters for other in others), strict=True
        )
        return self.unchecked(*map(torch.cat, parameter_groups))

    def double(self) -> Self:
        return self if self.dtype == torch.float64 else self.map(Tensor.double)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        shape = (*batch_shape, -1) if self._has_vector_parameters else batch_shape
        return self.map(lambda parameter: parameter.expand(shape))

    def _expand_samples(self, sample_shape: Sequence[int]) -> Self:
        """Prepend `sample_shape` to the batch shape."""
        return self.expand((*sample_shape, *self.batch_shape)) if sample_shape else self

    def corrected(self) -> BoundedDistribution:
        """Return the true distribution of the executed action: `self`, except in a treatment."""
        return self

    def rescaled(self, low: Tensor | float, high: Tensor | float) -> Rescaled:
        """Map the distribution affinely onto [low, high].

        Args:
            low: The finite lower bound, in the environment's units. It is broadcast with the batch.
            high: The upper bound, likewise. It must exceed `low`.
        """
        return Rescaled(self, low, high)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the parameters and of every result."""
        return self.parameters[0].dtype

    def _get_batch_template(self) -> Tensor:
        """Return a tensor with the shape `batch_shape`, and the parameters' dtype and device."""
        parameter = self.parameters[0]
        return parameter[..., 0] if self._has_vector_parameters else parameter

    def _to_float64(self, value: Tensor | float) -> Tensor:
        return torch.as_tensor(value, dtype=torch.float64, device=self.parameters[0].device)

    # Sampling

    def draw(self, noise: Noise) -> Tensor:
        """Draw one reparameterised latent for each element, with random numbers from `noise`."""
        return self.quantile(noise.uniform(self._get_batch_template()))

    def _draw_monotonic(self, noise: Noise) -> Tensor:
        """Like `draw`, but as an increasing function of one random number for each element."""
        return self.quantile(noise.uniform(self._get_batch_template()))

    def rsample(self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE) -> Tensor:
        """Draw actions that are differentiable in the parameters.

        Args:
            sample_shape: The result has the shape `sample_shape + batch_shape`.
            noise: The source of random numbers; by default, torch's global generator.
        """
        distribution = self.double()._expand_samples(sample_shape)
        return distribution.to_action(noise.draw_latent(distribution)).to(self.dtype)

    def rsample_and_log_prob(
        self, sample_shape: Sequence[int] = (), noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        """Draw actions as `rsample` does, and return them with their log-probabilities.

        A log-probability is computed from the latent, so it is exact even where the action rounds
        onto a bound.
        """
        distribution = self.double()._expand_samples(sample_shape)
        latent = noise.draw_latent(distribution)
        action = distribution.to_action(latent).to(self.dtype)
        return action, distribution.score(latent).to(self.dtype)

    def soft_sample(
        self,
        noise: Noise = GLOBAL_NOISE,
        resolution: float = ACTION_RESOLUTION,
        path_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Draw an action, and the term that SAC multiplies by its temperature.

        That term estimates `-entropy_at(resolution)`, and its gradient is unbiased.

        Args:
            noise: The source of random numbers; by default, torch's global generator.
            resolution: The bin width of an atom, on [−1, 1].
            path_only: Whether to omit the gradient's score-function term, whose mean is zero.
        """
        if self.scores_atoms:
            # A sampled log-probability is discontinuous at an atom, which biases its gradient.
            return self.rsample(noise=noise), -self.entropy_at(resolution)
        if not path_only:
            return self.rsample_and_log_prob(noise=noise)
        distribution = self.double()
        latent = noise.draw_latent(distribution)
        log_prob = distribution.map(Tensor.detach).score(latent)
        return distribution.to_action(latent).to(self.dtype), log_prob.to(self.dtype)

    def sample_to_store(self, noise: Noise = GLOBAL_NOISE) -> Tensor:
        """Draw a sample to store in a rollout buffer and later pass to `log_likelihood`."""
        return self.rsample(noise=noise)

    # Probabilities

    def log_prob(self, value: Tensor | float) -> Tensor:
        """Compute the log-probability of the actions `value`, in [−1, 1].

        If the log-density is not finite on a bound, it is evaluated at the nearest interior float,
        so a sample that rounded onto the bound has a finite log-probability.
        """
        action = self._to_float64(value)
        is_outside = action.abs() > 1
        if self._validate_args and not is_traced(action) and not (action.abs() <= 1).all():
            raise ValueError(
                f"{type(self).__name__}.log_prob expected value in [-1, 1], but got values from "
                f"{action.min().item():g} to {action.max().item():g}."
            )
        distribution = self.double()
        if self.closed:
            max_action = 1.0
        elif isinstance(value, Tensor) and value.is_floating_point():
            max_action = 1 - torch.finfo(value.dtype).eps / 2
        else:
            max_action = LARGEST_BELOW_ONE
        latent = distribution.to_latent(action.clamp(-max_action, max_action))
        return distribution.score(latent).masked_fill(is_outside, -math.inf).to(self.dtype)

    def log_likelihood(self, action: Tensor, edge: float = MIN_BOUNDARY_EPSILON) -> Tensor:
        """Compute the log-likelihood of a stored action, with an unbiased gradient.

        Args:
            action: Samples from `sample_to_store`.
            edge: A distance on [−1, 1]. An action this near a bound may have been rounded, so its
                likelihood is the probability of the whole interval within `edge` of that bound.
        """
        distribution = self if self.is_float32_accurate else self.double()
        action = action.to(distribution.dtype)
        if self.closed or is_known_below(action.abs(), 1 - edge):
            return distribution.score(distribution.to_latent(action)).to(self.dtype)

        action, _ = torch.broadcast_tensors(action.double(), self._get_batch_template())
        distribution = self.double().expand(action.shape)
        is_censored = action.abs() > 1 - edge
        latent = distribution.to_latent(action.clamp(edge - 1, 1 - edge))
        if not can_read_values(latent):
            log_lower_tail, log_upper_tail = distribution.log_tails(latent)
            log_tail = log_upper_tail.where(action > 0, log_lower_tail)
            if self.is_float32_accurate:
                log_prob = self.score(latent.to(self.dtype))
            else:
                log_prob = distribution.score(latent).to(self.dtype)
            return log_tail.to(self.dtype).where(is_censored, log_prob)

        # A tail can cost far more than a density, so compute it for the censored elements only.
        censored = distribution.map(lambda parameter: parameter[is_censored])
        log_lower_tail, log_upper_tail = censored.log_tails(latent[is_censored])
        log_tail = torch.where(action[is_censored] > 0, log_upper_tail, log_lower_tail)
        return distribution.score(latent).masked_scatter(is_censored, log_tail).to(self.dtype)

    @property
    def atoms(self) -> tuple[Tensor, Tensor]:
        """The probabilities that the action is exactly −1, and exactly 1."""
        zero = torch.zeros_like(self._get_batch_template())
        return zero, zero

    def _compute_tails(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Compute P(A ≤ action) for action < 1, and P(A ≥ action) for action > −1, in float64."""
        distribution = self.double()
        is_on_bound = action.abs() >= 1
        latent = distribution.to_latent(action.masked_fill(is_on_bound, 0))
        log_lower_tail, log_upper_tail = distribution.log_tails(latent)
        lower_atom, upper_atom = distribution.atoms
        lower_tail = torch.where(is_on_bound, lower_atom, log_lower_tail.exp())
        upper_tail = torch.where(is_on_bound, upper_atom, log_upper_tail.exp())
        return lower_tail, upper_tail

    def cdf(self, value: Tensor | float) -> Tensor:
        action = self._to_float64(value)
        lower_tail, _ = self._compute_tails(action)
        return lower_tail.masked_fill(action < -1, 0).masked_fill(action >= 1, 1).to(self.dtype)

    def icdf(self, value: Tensor | float) -> Tensor:
        probability = self._to_float64(value)
        if self._validate_args and not is_traced(probability):
            _check_probabilities(probability)
        distribution = self.double()
        is_endpoint = (probability == 0) | (probability == 1)
        latent = distribution.quantile(probability.masked_fill(is_endpoint, 0.5))
        action = distribution.to_action(latent)
        return torch.where(is_endpoint, 2 * probability - 1, action).to(self.dtype)

    def boundary_mass(self, margin: float = BOUNDARY_MARGIN) -> Tensor:
        """Compute the probability that the action is near either bound.

        Args:
            margin: The distance from a bound, as a fraction of the action range, in [0, 0.5).
        """
        if not 0 <= margin < 0.5:
            raise ValueError(f"Expected a fraction of the range in [0, 0.5), but got {margin=}.")
        threshold = self._to_float64(1 - 2 * margin)
        lower_tail, _ = self._compute_tails(-threshold)
        _, upper_tail = self._compute_tails(threshold)
        return (lower_tail + upper_tail).clamp_max(1).to(self.dtype)

    # Entropy and statistics

    def _compute_expectation(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Compute E[function(latent)] numerically. The distribution must be in float64."""
        if self.is_discrete:
            latent = self.to_latent(self.enumerate_support())
            return (self.score(latent).exp() * function(latent)).sum(-latent.dim())
        with torch.no_grad():
            # A wide distribution crosses the interior of [−1, 1] within a narrow range of
            # cumulative probability. Splitting the integral there concentrates nodes on it.
            split = self.cdf(0.0)
        return integrate_unit_interval(
            lambda probability: function(self.quantile(probability)), split
        )

    def entropy(self) -> Tensor:
        """Compute the entropy. It equals `entropy_at()`, so it is safe to use as an entropy bonus.

        Unless `scores_atoms`, it is −E[`log_prob`]: the differential entropy, or Shannon's for a
        discrete family.
        """
        if self.scores_atoms:
            return self.entropy_at()
        distribution = self.double()
        return (-distribution._compute_expectation(distribution.score)).to(self.dtype)

    def entropy_at(self, resolution: float = ACTION_RESOLUTION) -> Tensor:
        """Compute the entropy with each atom counted as a uniform bin.

        Args:
            resolution: The bin width, on [−1, 1]. A width of 1 gives −E[`log_prob`], whose gradient
                moves probability onto the atoms. It has no effect in a family without atoms.
        """
        if not self.scores_atoms:
            return self.entropy()
        return _integrate_entropy_with_atoms(self.double(), resolution).to(self.dtype)

    @property
    @in_float64
    def mean(self) -> Tensor:
        return self._compute_expectation(self.to_action).clamp(-1, 1)

    @property
    @in_float64
    def variance(self) -> Tensor:
        # The median is within one standard deviation of the mean, which limits cancellation.
        median = self.median.detach()

        def compute_powers(latent: Tensor) -> Tensor:
            offset = self.to_action(latent) - median
            return torch.stack([offset, offset.square()])

        first_moment, second_moment = self._compute_expectation(compute_powers).unbind()
        return (second_moment - first_moment.square()).clamp_min(0)

    @property
    def median(self) -> Tensor:
        """The action whose cumulative probability is 1/2."""
        return self.icdf(0.5)

    @property
    def deterministic(self) -> Tensor:
        """The action to take without noise, which is the family's median, mean or mode."""
        return getattr(self, self.deterministic_statistic)  # type: ignore[no-any-return]

    @property
    def deterministic_sample(self) -> Tensor:
        """`deterministic`, under the name that TorchRL reads."""
        return self.deterministic

    @property
    def location(self) -> Tensor:
        """The action that a policy's location output determines, independently of the spread."""
        return getattr(self, self.location_statistic or "deterministic")  # type: ignore[no-any-return]

    @property
    def overshoot(self) -> Tensor:
        """The distance of the location outside [−1, 1], as a fraction of the action range."""
        return torch.zeros_like(self._get_batch_template())

    def kl(self, other: Self) -> Tensor:
        """Compute KL(self ‖ other) for torch's `kl_divergence`, which is what users call.

        Args:
            other: A distribution of the same family and batch shape. Both are in float64.
        """
        return self._compute_expectation(lambda latent: self.score(latent) - other.score(latent))


def _check_probabilities(value: Tensor) -> None:
    if not ((value >= 0) & (value <= 1)).all():
        raise ValueError(
            "icdf expected value to hold probabilities in [0, 1], but got values from "
            f"{value.min().item():g} to {value.max().item():g}."
        )


def _integrate_entropy_with_atoms(distribution: BoundedDistribution, resolution: float) -> Tensor:
    """Compute `entropy_at` by quadrature, for a float64 distribution with atoms.

    The integral covers only the cumulative probabilities between the atoms. Its limits are
    differentiable, so the gradient includes the mass that moves onto a bound.
    """
    lower_atom, upper_atom = distribution.atoms
    interior_mass = (1 - lower_atom - upper_atom).clamp_min(0)
    max_action = distribution._to_float64(LARGEST_BELOW_ONE)
    min_latent = distribution.to_latent(-max_action)
    max_latent = distribution.to_latent(max_action)

    def compute_log_density(fraction: Tensor) -> Tensor:
        probability = (lower_atom + interior_mass * fraction).clamp(2**-53, LARGEST_BELOW_ONE)
        # A quantile that rounds onto a bound would give the atom's log-mass, and not a density.
        return distribution.score(distribution.quantile(probability).clamp(min_latent, max_latent))

    split = torch.full_like(interior_mass, 0.5)
    entropy = -interior_mass * integrate_unit_interval(compute_log_density, split)
    for atom in (lower_atom, upper_atom):
        entropy = entropy - atom * (atom.clamp_min(1e-300) / resolution).log()
    return entropy


def _compute_kl(p: BoundedDistribution, q: BoundedDistribution) -> Tensor:
    if type(p) is not type(q):
        raise NotImplementedError(
            f"KL is defined within one family, not from {type(p).__name__} to {type(q).__name__}."
        )
    shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
    kl = p.double().expand(shape).kl(q.double().expand(shape))
    # Remove negative rounding errors. clamp_min would zero the Hessian at p = q, which TRPO needs.
    return (kl - kl.detach().clamp_max(0)).to(torch.promote_types(p.dtype, q.dtype))


register_kl(BoundedDistribution, BoundedDistribution)(_compute_kl)
