"""Resolves the hyperparameters that are classes, which a study file gives by name."""

import pkgutil
from collections.abc import Iterable
from typing import Any

import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers, torch_layers
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

from ..errors import InputError, format_unknown_name

#: For each such hyperparameter: its base class, and the objects whose own names may be used.
_CLASSES: dict[str, tuple[type, Iterable[Any]]] = {
    "activation_fn": (nn.Module, vars(nn.modules.activation).values()),
    "optimizer_class": (torch.optim.Optimizer, [*vars(torch.optim).values(), RMSpropTFLike]),
    "features_extractor_class": (torch_layers.BaseFeaturesExtractor, vars(torch_layers).values()),
    "replay_buffer_class": (buffers.ReplayBuffer, [*vars(buffers).values(), HerReplayBuffer]),
}
CLASS_HYPERPARAMETERS = frozenset(_CLASSES)


def resolve_class(name: str, value: Any) -> type:
    """Return the class that a hyperparameter's value denotes.

    Args:
        name: One of `CLASS_HYPERPARAMETERS`.
        value: A class, "module:Class", or the name in any case of a class of torch or SB3.

    Raises:
        InputError: If `value` denotes no subclass of the hyperparameter's base class.
    """
    base_class, candidates = _CLASSES[name]
    resolved = value
    if isinstance(value, str) and (":" in value or "." in value):
        try:
            resolved = pkgutil.resolve_name(value.strip())
        except Exception as error:  # The user's module may raise anything.
            raise InputError(
                f'{name} = {value!r} cannot be imported as "module:Class": {error!r}'
            ) from None
    elif isinstance(value, str):
        classes = [
            cls for cls in candidates if _is_subclass(cls, base_class) and cls is not base_class
        ]
        if name == "replay_buffer_class":  # The only base class that can be instantiated.
            classes.append(base_class)
        resolved = {cls.__name__.lower(): cls for cls in classes}.get(value.strip().lower())
        if resolved is None:
            message = format_unknown_name(name, value, [cls.__name__ for cls in classes])
            raise InputError(f'{message} Give any other class as "module:Class".')
    if not _is_subclass(resolved, base_class):
        raise InputError(f"{name} must be a subclass of {base_class.__name__}, but is {value!r}.")
    return resolved  # type: ignore[no-any-return]


def _is_subclass(value: Any, base_class: type) -> bool:
    return isinstance(value, type) and issubclass(value, base_class)
