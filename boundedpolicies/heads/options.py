"""A policy's options, and the distribution classes that they select."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor

from ..distributions import ACTION_RESOLUTION, GLOBAL_NOISE, BoundedDistribution, Noise, Statistic
from ..distributions.indexing import select_dimensions
from ..distributions.mixed import Mixed
from ..distributions.treatments import Naive, with_bounded_location, with_straight_through
from ..errors import InputError, format_unknown_name
from .box import ActionBox
from .clamp import clamp_with_inward_gradient
from .inward_gradient import with_inward_gradient
from .registry import Family, configure_families, family, get_family_name

EntropyGradient = Literal["total", "path"]

#: Stock SAC's initial spread, which is also the largest default of any policy.
STOCK_SPREAD = 0.5

_PER_DIMENSION_OPTIONS = ("distribution", "spread")


class _Treatment(NamedTuple):
    """An option that modifies each family whose attribute `required_flag` is True."""

    derive_class: Callable[[type[BoundedDistribution]], type[BoundedDistribution]]
    required_flag: str
    requirement: str


_TREATMENTS = {
    "bounded_location": _Treatment(
        with_bounded_location, "free_location", "whose location can leave the box"
    ),
    "straight_through": _Treatment(with_straight_through, "clips", "that clips"),
    "inward_gradient": _Treatment(with_inward_gradient, "clips", "that clips"),
}


@dataclass(frozen=True)
class Head:
    """The options of a bounded policy, which go in its `policy_kwargs`.

    Attributes:
        distribution: The family, or a list with one for each action dimension.
        spread: σ ÷ action range, or a list; the initial value if it is learned. By default a
            policy starts as its algorithm's stock policy does.
        learn_spread: Whether training may change the spread.
        deterministic: The statistic that `predict(deterministic=True)` takes; by default, the
            family's own choice.
        action_resolution: The width on [−1, 1] that the entropy counts an atom as.
        entropy_gradient: In SAC's actor loss, the "total" derivative of the log-probability, or
            only the "path" through the action.
        bounded_location: Whether the location passes through tanh, where it could leave the box.
        straight_through: Whether SAC's gradient passes a clip.
        inward_gradient: Whether SAC's gradient passes a clip where descent leads into the box.
        bounds_penalty: The weight, in the actor's loss, of the location's squared excess over 1.1
            half-ranges from the centre, summed over dimensions and averaged over the batch.
        distribution_kwargs: The family's own options, such as `n_bins`. In a list of families,
            each takes those that it knows. Only values that differ from the defaults are kept.
    """

    distribution: Any
    spread: Any = None
    learn_spread: bool = True
    deterministic: Statistic | None = None
    action_resolution: float = ACTION_RESOLUTION
    entropy_gradient: EntropyGradient = "total"
    bounded_location: bool = False
    straight_through: bool = False
    inward_gradient: bool = False
    bounds_penalty: float = 0.0
    distribution_kwargs: dict[str, Any] | None = dataclasses.field(default=None, hash=False)

    is_stock: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._normalize_per_dimension_options()
        for name in ("learn_spread", *_TREATMENTS):
            value = getattr(self, name)
            if value not in (True, False):
                raise InputError(f"{name} must be True or False, but is {value!r}.")
        self._normalize_distribution_kwargs()
        for name, treatment in _TREATMENTS.items():
            is_applicable = any(getattr(cls, treatment.required_flag) for cls in self.families)
            if getattr(self, name) and not is_applicable:
                raise InputError(
                    f"{name}=True needs a family {treatment.requirement}, "
                    f"but distribution is {self.name!r}."
                )
        if self.straight_through and self.inward_gradient:
            raise InputError(
                "straight_through=True and inward_gradient=True both set the gradient of the "
                "clip. Give only one."
            )
        self._normalize_bounds_penalty()
        if not (_is_number(self.action_resolution) and 0 < self.action_resolution <= 2):
            raise InputError(
                f"action_resolution must be in (0, 2], but is {self.action_resolution!r}."
            )
        if self.deterministic not in (None, *get_args(Statistic)):
            raise InputError(
                format_unknown_name("deterministic", self.deterministic, get_args(Statistic))
            )
        if self.entropy_gradient not in get_args(EntropyGradient):
            raise InputError(
                format_unknown_name(
                    "entropy_gradient", self.entropy_gradient, get_args(EntropyGradient)
                )
            )

    def _normalize_distribution_kwargs(self) -> None:
        """Check `distribution_kwargs`, and omit default values, so that a policy has one key."""
        changed_options = {}
        for base_class, cls in zip(self.base_families, self.families, strict=True):
            defaults = base_class.get_options()
            for name, value in cls.get_options().items():
                if value != defaults[name]:
                    changed_options[name] = value
        normalized = dict(sorted(changed_options.items())) or None
        vars(self).update(distribution_kwargs=normalized)  # The dataclass is frozen.

    def _normalize_bounds_penalty(self) -> None:
        """Check `bounds_penalty`, and store it as a float, so that 1 and 1.0 have one key."""
        weight = self.bounds_penalty
        if not (_is_number(weight) and 0 <= weight < math.inf):
            raise InputError(
                f"bounds_penalty must be a finite weight of at least 0, such as 1e-4, "
                f"but is {weight!r}."
            )
        if weight and not any(cls.free_location for cls in self.families):
            raise InputError(
                f"bounds_penalty={weight!r} needs a family whose location can leave the box, "
                f"but distribution is {self.name!r}."
            )
        if weight and self.bounded_location:
            raise InputError(
                f"bounds_penalty={weight!r} has no effect with bounded_location=True, which keeps "
                "the location in the box. Give only one."
            )
        vars(self).update(bounds_penalty=float(weight))  # The dataclass is frozen.

    def _normalize_per_dimension_options(self) -> None:
        """Check `distribution` and `spread`, and store any list as a tuple of built-in values."""
        distribution = _flatten_option(self.distribution)
        spread = _flatten_option(self.spread)
        lengths = {len(value) for value in (distribution, spread) if isinstance(value, tuple)}
        if len(lengths) > 1 or 0 in lengths:
            raise InputError(
                "distribution and spread need one entry for each action dimension, but have "
                f"{' and '.join(map(str, sorted(lengths)))}."
            )
        entries = []
        for index in range(max(lengths, default=1)):
            entry = distribution[index] if isinstance(distribution, tuple) else distribution
            try:
                entries.append(_normalize_family(entry))
                if spread is not None:
                    _check_spread(entry, spread[index] if isinstance(spread, tuple) else spread)
            except InputError as error:
                message = f"Action dimension {index}: {error}" if lengths else str(error)
                raise type(error)(message) from None
        normalized = tuple(entries) if isinstance(distribution, tuple) else entries[0]
        vars(self).update(distribution=normalized, spread=spread)  # The dataclass is frozen.

    def select_variable_dimensions(self, box: ActionBox) -> Self:
        """Return these options without the entries of the box's constant dimensions."""
        selected: dict[str, Any] = {}
        for name in _PER_DIMENSION_OPTIONS:
            values = getattr(self, name)
            if not isinstance(values, tuple):
                continue
            if len(values) != box.size:
                raise InputError(
                    f"{name} has {len(values)} entries, but there are {box.size} action dimensions."
                )
            selected[name] = [values[index] for index in box.variable_dimensions]
        if not box.constant_dimension_count:
            return self
        if self.distribution_kwargs and "distribution" in selected:
            classes = [family(entry) for entry in selected["distribution"]]
            selected["distribution_kwargs"] = {
                name: value
                for name, value in self.distribution_kwargs.items()
                if any(name in cls.option_names for cls in classes)
            }
        return dataclasses.replace(self, **selected)

    @property
    def _family_entries(self) -> tuple[Family, ...]:
        return self.distribution if isinstance(self.distribution, tuple) else (self.distribution,)

    @property
    def names(self) -> list[str]:
        """The family's name in each dimension, or one name if all are the same."""
        names = list(map(get_family_name, self._family_entries))
        return names if len(set(names)) > 1 else names[:1]

    @property
    def name(self) -> str:
        return "+".join(self.names)

    @functools.cached_property
    def dimensions_by_class(self) -> dict[type[BoundedDistribution], list[int]]:
        """Each distribution class, with its treatments applied, and the dimensions it covers."""
        treatments = [treatment for name, treatment in _TREATMENTS.items() if getattr(self, name)]
        dimensions: dict[type[BoundedDistribution], list[int]] = {}
        for index, cls in enumerate(self.families):
            for treatment in treatments:
                if getattr(cls, treatment.required_flag):
                    cls = treatment.derive_class(cls)
            dimensions.setdefault(cls, []).append(index)
        return dimensions

    def __getstate__(self) -> dict[str, Any]:
        # The cache holds classes created at run time, which cannot be pickled by name.
        return {name: value for name, value in vars(self).items() if name != "dimensions_by_class"}

    @property
    def base_families(self) -> list[type[BoundedDistribution]]:
        """Each entry's class, with its default options."""
        return list(map(family, self._family_entries))

    @property
    def families(self) -> list[type[BoundedDistribution]]:
        """Each entry's class with its options applied. Such a class may not be picklable."""
        return configure_families(self._family_entries, self.distribution_kwargs, self.learn_spread)

    @property
    def families_by_name(self) -> dict[str, type[BoundedDistribution]]:
        return dict(zip(map(get_family_name, self._family_entries), self.families, strict=True))

    @property
    def output_count(self) -> int:
        """The largest number of network outputs that any dimension's family takes."""
        return max(cls.output_count for cls in self.families)

    @property
    def clips(self) -> bool:
        return any(cls.clips for cls in self.dimensions_by_class)

    @property
    def is_naive(self) -> bool:
        """Whether any dimension's log-prob ignores the bounds."""
        return any(issubclass(cls, Naive) for cls in self.dimensions_by_class)

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults, with the family by name."""
        changed = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        }
        return changed | {"distribution": self.name}

    @property
    def policy_kwargs(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def log_scale(self) -> Tensor:
        """log σ on [−1, 1], whose range is 2, as one value or one for each dimension."""
        return (2 * torch.tensor(self.spread or STOCK_SPREAD, dtype=torch.float64)).log()

    def create_distribution(
        self, location: Tensor, log_scale: Tensor, extra_outputs: Tensor | None = None
    ) -> BoundedDistribution:
        """Create the distribution on [−1, 1]. Policies call this through an `ActionHead`.

        Args:
            location: In half-ranges, with shape (..., dimension_count).
            log_scale: log σ in half-ranges, which is broadcast to that shape.
            extra_outputs: Shape (..., dimension_count, output_count − 2), if that is not empty.
        """
        if len(self.dimensions_by_class) == 1:
            cls = next(iter(self.dimensions_by_class))
            return _create_distribution(cls, location, log_scale, extra_outputs)
        parts = []
        for cls, indices in self.dimensions_by_class.items():
            part_location = select_dimensions(location, indices)
            part_log_scale = select_dimensions(log_scale, indices)
            part_extra_outputs = None
            if extra_outputs is not None and cls.output_count > 2:
                part_extra_outputs = select_dimensions(extra_outputs.transpose(-1, -2), indices)
                part_extra_outputs = part_extra_outputs.transpose(-1, -2)
            parts.append(
                _create_distribution(cls, part_location, part_log_scale, part_extra_outputs)
            )
        return Mixed(parts, list(self.dimensions_by_class.values()))  # type: ignore[return-value]

    def get_deterministic_action(self, distribution: BoundedDistribution) -> Tensor:
        """Return the statistic that the `deterministic` option selects, on [−1, 1]."""
        return getattr(distribution, self.deterministic or "deterministic")  # type: ignore[no-any-return]

    def soft_sample(
        self, distribution: BoundedDistribution, noise: Noise = GLOBAL_NOISE
    ) -> tuple[Tensor, Tensor]:
        """Return an action, and the term that SAC multiplies by its temperature, elementwise."""
        path_only = self.entropy_gradient == "path"
        return distribution.soft_sample(noise, self.action_resolution, path_only)


@dataclass(frozen=True)
class StockHead(Head):
    """SB3's own policy, named by the family that it is equivalent to. It takes no options."""

    is_stock: ClassVar[bool] = True

    @classmethod
    def from_algorithm_type(cls, on_policy: bool) -> Self:
        return cls("clipped-naive" if on_policy else "tanh")

    @property
    def policy_kwargs(self) -> dict[str, Any]:
        return {}


def _flatten_option(value: Any) -> Any:
    """Convert a list or an array of any shape to a flat tuple, and a NumPy scalar to Python's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return value
    flattened: list[Any] = []
    for item in map(_flatten_option, value):
        flattened.extend(item if isinstance(item, tuple) else [item])
    return tuple(flattened)


def _normalize_family(entry: Family) -> Family:
    """Check a family, and return its name, or the class itself if it is a user's."""
    output_count = family(entry).output_count
    name = get_family_name(entry)
    if not (isinstance(output_count, int) and output_count >= 2):
        raise InputError(
            f"A family's first two outputs are its location and log σ, but {name!r} has "
            f"{output_count=}."
        )
    return entry if isinstance(entry, type) and ":" in name else name


def _check_spread(entry: Family, spread: Any) -> None:
    low, high = (math.exp(limit) / 2 for limit in family(entry).log_scale_range)
    if not (_is_number(spread) and low < spread < high):
        raise InputError(
            f"spread must be a number between {low:.2g} and {high:.3g} for "
            f"{get_family_name(entry)!r}, "
            f"but is {spread!r}."
        )


def _create_distribution(
    cls: type[BoundedDistribution],
    location: Tensor,
    log_scale: Tensor,
    extra_outputs: Tensor | None,
) -> BoundedDistribution:
    log_scale = clamp_with_inward_gradient(log_scale, *cls.log_scale_range)
    # Comparing shapes of unequal ranks would constrain an exported graph's batch size.
    if log_scale.dim() < location.dim() or log_scale.shape != location.shape:
        log_scale = log_scale.expand_as(location)
    extra_count = cls.output_count - 2
    if extra_outputs is None or not extra_count:
        return cls.from_policy(location, log_scale)
    if extra_count < extra_outputs.shape[-1]:  # Another dimension's family takes more.
        extra_outputs = extra_outputs[..., :extra_count]
    return cls.from_policy(location, log_scale, extra_outputs)  # type: ignore[call-arg]


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
