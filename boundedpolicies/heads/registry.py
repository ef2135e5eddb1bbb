"""Families by name: the built-in ones, and those that installed packages add."""

import functools
import importlib.metadata
import pkgutil
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .. import distributions
from ..distributions import BoundedDistribution
from ..distributions.treatments import Naive
from ..errors import InputError, format_unknown_name

#: A name, `module:Class`, or the class itself.
Family = str | type[BoundedDistribution]

ENTRY_POINT_GROUP = "boundedpolicies.families"

_BUILT_IN_FAMILIES: dict[str, type[BoundedDistribution]] = {
    "tanh": distributions.TanhGaussian,
    "clipped": distributions.ClippedGaussian,
    "truncated": distributions.TruncatedGaussian,
    "beta": distributions.Beta,
    "beta-wide": distributions.WideBeta,
    "discretized": distributions.Discretized,
    "mixture": distributions.TanhMixture,
    "clipped-misscored": distributions.MisscoredClippedGaussian,
    "clipped-naive": distributions.NaiveClippedGaussian,
    "tanh-naive": distributions.NaiveTanhGaussian,
}


class UnknownFamilyError(InputError):
    """No installed family has this name."""


def normalize_family_name(name: str) -> str:
    """Return `name` in the registry's form: "Clipped_Naive" is "clipped-naive"."""
    return name.strip() if ":" in name else name.strip().lower().replace("_", "-")


def get_family_name(entry: Family) -> str:
    """Return a family's name, which for a class that is not built in is `module:Class`."""
    if isinstance(entry, str):
        return normalize_family_name(entry)
    names = (name for name, built_in in _BUILT_IN_FAMILIES.items() if built_in is entry)
    return next(names, f"{entry.__module__}:{entry.__qualname__}")


@functools.cache
def _discover_plugins() -> dict[str, list[importlib.metadata.EntryPoint]]:
    entry_points: dict[str, list[importlib.metadata.EntryPoint]] = {}
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        name = normalize_family_name(entry.name)
        if name in _BUILT_IN_FAMILIES:
            warnings.warn(f"{entry.value} is ignored: {name!r} is a built-in family.", stacklevel=2)
        else:
            entry_points.setdefault(name, []).append(entry)
    return entry_points


def get_plugin_package(name: str) -> str | None:
    """Return the package that provides a plugin family, or None for a built-in one."""
    entries = _discover_plugins().get(normalize_family_name(name), [])
    return next((entry.dist.name for entry in entries if entry.dist), None)


def family(name: Family) -> type[BoundedDistribution]:
    """Return the class of a family. Only that family's plugin or module is imported.

    Args:
        name: A registered name such as "beta", an import path "module:Class", or the class itself.
    """
    if not isinstance(name, str):
        return _check_family_class(name, repr(name))
    key = normalize_family_name(name)
    if ":" in key:
        try:
            candidate = pkgutil.resolve_name(key)
        except Exception as error:
            raise InputError(f"Cannot import the distribution {key!r}: {error!r}") from error
        return _check_family_class(candidate, repr(key))
    if key in _BUILT_IN_FAMILIES:
        return _BUILT_IN_FAMILIES[key]
    if key not in _discover_plugins():
        message = format_unknown_name(
            "distribution", name, [*_BUILT_IN_FAMILIES, *_discover_plugins()]
        )
        raise UnknownFamilyError(f"{message} If it is a plugin's, install that package.")
    return _load_plugin(key, *_discover_plugins()[key])


@functools.cache
def _load_plugin(
    name: str, entry: importlib.metadata.EntryPoint, *duplicates: importlib.metadata.EntryPoint
) -> type[BoundedDistribution]:
    if duplicates:
        raise InputError(
            f"Both {entry.value} and {duplicates[0].value} register {name!r}. Uninstall one."
        )
    try:
        loaded = entry.load()
    except Exception as error:
        raise InputError(f"The plugin {entry.value} for {name!r} is broken: {error!r}") from error
    return _check_family_class(loaded, f"The plugin {entry.value}")


def _check_family_class(candidate: object, subject: str) -> type[BoundedDistribution]:
    if not (isinstance(candidate, type) and issubclass(candidate, BoundedDistribution)):
        raise InputError(f"{subject} is not a complete BoundedDistribution class.")
    if missing_members := ", ".join(sorted(candidate.__abstractmethods__)):
        raise InputError(
            f"{subject} is not a complete BoundedDistribution: it lacks {missing_members}."
        )
    if candidate.get_unconfigured() is not candidate:
        raise InputError(
            f"{subject} is a configured class, which a saved model cannot import. Pass the "
            f"class itself, with distribution_kwargs={candidate.get_options()}."
        )
    return candidate


def configure_families(
    entries: Sequence[Family],
    distribution_kwargs: Mapping[str, Any] | None = None,
    learn_spread: bool = True,
) -> list[type[BoundedDistribution]]:
    """Return the class that a policy uses for each entry.

    Args:
        entries: The families, as `family` takes them.
        distribution_kwargs: Each family takes the options that are in its `option_names`.
        learn_spread: The policy's option of this name.
    """
    classes = [family(entry) for entry in entries]
    if distribution_kwargs is not None:
        _check_option_names(distribution_kwargs, entries)
        classes = [_configure_family(cls, distribution_kwargs) for cls in classes]
    return classes if learn_spread else [cls.with_fixed_spread() for cls in classes]


def _check_option_names(distribution_kwargs: object, entries: Sequence[Family]) -> None:
    if not isinstance(distribution_kwargs, Mapping):
        raise InputError(
            "distribution_kwargs must be a dict such as dict(n_bins=41), "
            f"but is {distribution_kwargs!r}."
        )
    valid_names = {name for entry in entries for name in family(entry).option_names}
    for name, value in distribution_kwargs.items():
        if name in valid_names:
            continue
        label = "+".join(dict.fromkeys(map(get_family_name, entries)))
        message = f"distribution_kwargs has {name}={value!r}, which {label!r} does not take."
        if valid_names:
            raise InputError(f"{message} {format_unknown_name('option', name, valid_names)}")
        raise InputError(f"{message} It has no options.")


def _configure_family(
    cls: type[BoundedDistribution], distribution_kwargs: Mapping[str, Any]
) -> type[BoundedDistribution]:
    options = {
        name: value for name, value in distribution_kwargs.items() if name in cls.option_names
    }
    try:
        return cls.configure(**options)
    except ValueError as error:
        raise InputError(f"distribution_kwargs of {get_family_name(cls)!r}: {error}") from None


def families() -> dict[str, type[BoundedDistribution]]:
    """Return every usable family's class by name. A broken plugin is omitted, with a warning."""
    usable_families = dict(_BUILT_IN_FAMILIES)
    for name in sorted(_discover_plugins()):
        try:
            usable_families[name] = family(name)
        except InputError as error:
            warnings.warn(str(error), stacklevel=2)
    return usable_families


def get_exact_families() -> dict[str, type[BoundedDistribution]]:
    """Return `families()` without the treatments, whose log-probs are deliberately incorrect."""
    return {name: cls for name, cls in families().items() if not issubclass(cls, Naive)}
