"""Prints values as Python expressions that evaluate to exactly the same values."""

import base64
import functools
import keyword
import math
import pkgutil
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import noise, utils

from ..errors import InputError
from .lambdas import format_lambda

#: For each class, the attribute that holds each argument of its constructor.
_CONSTRUCTOR_ATTRIBUTES: dict[type, dict[str, str]] = {
    utils.FloatSchedule: {"value_schedule": "value_schedule"},
    utils.ConstantSchedule: {"val": "val"},
    utils.LinearSchedule: {"start": "start", "end": "end", "end_fraction": "end_fraction"},
    noise.NormalActionNoise: {"mean": "_mu", "sigma": "_sigma", "dtype": "_dtype"},
    noise.OrnsteinUhlenbeckActionNoise: {
        "mean": "_mu",
        "sigma": "_sigma",
        "theta": "_theta",
        "dt": "_dt",
        "initial_noise": "initial_noise",
        "dtype": "_dtype",
    },
    noise.VectorizedActionNoise: {"base_noise": "base_noise", "n_envs": "n_envs"},
    spaces.Box: {"low": "low", "high": "high", "dtype": "dtype"},
}


class Expression(str):
    """Source code, which is printed as it is, and not as a string literal."""


def get_import_path(value: Any) -> str | None:
    """Return "module:name" for a class or a function that can be imported, and otherwise None."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    if module.startswith("torch.nn.modules."):
        module = "torch.nn"
    try:
        is_importable = pkgutil.resolve_name(f"{module}:{name}") is value
    except ImportError, AttributeError, ValueError:
        return None
    return f"{module}:{name}" if is_importable else None


class CodePrinter:
    """Prints expressions, and collects the import statements that they need.

    Args:
        reserved_names: The program's variables, which no import may shadow.
    """

    def __init__(self, reserved_names: Iterable[str] = ()) -> None:
        self._imports: set[str] = set()
        self._paths_by_name = dict.fromkeys(reserved_names, "")

    @property
    def imports(self) -> list[str]:
        """The import statements for everything printed so far."""
        return sorted(self._imports)

    def import_name(self, path: str) -> Expression:
        """Import "module:name" or "module.name", and return the expression that refers to it."""
        module, _, qualified_name = path.rpartition(":" if ":" in path else ".")
        if module == "builtins":
            return Expression(qualified_name)
        name, dot, attributes = qualified_name.partition(".")
        alias = self._bind_name(name, f"{module}:{name}")
        statement = f"from {module} import {name}"
        self._imports.add(statement if alias == name else f"{statement} as {alias}")
        return Expression(f"{alias}{dot}{attributes}")

    def format_call(self, function: Any, /, *args: Any, **kwargs: Any) -> Expression:
        """Return a call of `function`, which is a callable, an import path or an `Expression`."""
        is_path = isinstance(function, str) and not isinstance(function, Expression)
        callee = self.import_name(function) if is_path else self.format_value(function)
        if callee.startswith("lambda"):
            callee = Expression(f"({callee})")
        arguments: list[str] = [self.format_value(value) for value in args]
        if _has_identifier_keys(kwargs):
            arguments += [f"{name}={self.format_value(value)}" for name, value in kwargs.items()]
        else:
            arguments.append(f"**{self.format_value(kwargs)}")
        return Expression(f"{callee}({', '.join(arguments)})")

    def format_value(self, value: Any) -> Expression:
        """Return an expression for `value`. An object that has no source form is pickled.

        Raises:
            InputError: If it cannot be pickled either.
        """
        source = self._format_builtin(value) or self._format_object(value)
        return Expression(source or self._format_pickled(value))

    def _bind_name(self, name: str, path: str) -> str:
        while self._paths_by_name.setdefault(name, path) != path:
            name += "_"
        return name

    def _format_builtin(self, value: Any) -> str | None:
        # Exact types, since a subclass, such as an enum or a named tuple, has another repr.
        value_type = type(value)
        if value_type is Expression:
            return str(value)
        if value_type is float and not math.isfinite(value):
            return f"float('{value}')"
        if value_type in (types.NoneType, bool, int, float, str, bytes):
            return repr(value)
        if value_type in (list, tuple):
            items = ", ".join(map(self.format_value, value))
            if value_type is list:
                return f"[{items}]"
            return f"({items},)" if len(value) == 1 else f"({items})"
        if value_type is dict:
            if _has_identifier_keys(value):
                return self.format_call(dict, **value)
            entries = [
                f"{self.format_value(key)}: {self.format_value(value[key])}" for key in value
            ]
            return f"{{{', '.join(entries)}}}"
        return None

    def _format_object(self, value: Any) -> str | None:
        if path := get_import_path(value):
            return self.import_name(path)
        if attributes := _CONSTRUCTOR_ATTRIBUTES.get(type(value)):
            arguments = {name: getattr(value, attribute) for name, attribute in attributes.items()}
            return self.format_call(type(value), **arguments)
        match value:
            case np.ndarray() if value.dtype.kind in "biuf" and value.size:
                return self.format_call("numpy:array", value.tolist(), dtype=value.dtype.name)
            case np.generic() if value.dtype.kind in "biuf":
                return self.format_call(f"numpy:{value.dtype.name}", value.item())
            case np.dtype() if value.kind in "biuf":
                return self.format_call("numpy:dtype", value.name)
            case Path():
                return self.format_call("pathlib:Path", str(value))
            case functools.partial():
                return self.format_call(
                    "functools:partial", value.func, *value.args, **value.keywords
                )
            case types.ModuleType():
                return self._import_module(value.__name__)
            case types.FunctionType():
                return format_lambda(value, self.format_value)
        return None

    def _import_module(self, module: str) -> str:
        alias = self._bind_name(module.rpartition(".")[2], module)
        self._imports.add(f"import {module}" if alias == module else f"import {module} as {alias}")
        return alias

    def _format_pickled(self, value: Any) -> str:
        try:
            pickled = cloudpickle.dumps(value)
        except Exception as error:
            raise InputError(
                f"{value!r} can be neither imported nor pickled: {error}. "
                "Define it at the top level of a module."
            ) from error
        encoded = base64.b64encode(pickled).decode()
        return self.format_call("pickle:loads", self.format_call("base64:b64decode", encoded))


def _has_identifier_keys(mapping: Mapping[Any, Any]) -> bool:
    return all(
        isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key)
        for key in mapping
    )
