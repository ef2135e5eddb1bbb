"""The digests in a format 2 ledger, which 0.2.0 wrote. They are checked when it is migrated.

Every output of this module is a stored format: the keys, and each byte that is hashed.
"""

import ast
import collections
import functools
import hashlib
import importlib.util
import numbers
import pkgutil
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..evaluation.wrappers import iterate_wrappers
from .task import Env, Task

#: Only a format 2 fingerprint has this key. Its digests hold for that version of Python alone.
FORMAT_2_PYTHON_KEY = "python"

_CHECK_WRAPPERS = ("PassiveEnvChecker", "OrderEnforcing")
_BY_VALUE = numbers.Number | str | bytes | Path | None
_CODE = (types.ModuleType, types.FunctionType, type, functools.partial, staticmethod, classmethod)


def compute_task_digests(
    task: Task, hyperparameters: Mapping[str, Any], env: Env
) -> dict[str, str]:
    """Return the digests that 0.2.0 would store for `task`, of which `env` is an instance."""
    wrappers = [
        wrapper
        for wrapper in iterate_wrappers(env)
        if type(wrapper).__name__ not in _CHECK_WRAPPERS
    ]
    values = {"its source": task.source, **hyperparameters, "its wrappers": task.wrappers}
    values |= {f"env_kwargs.{name}": value for name, value in task.kwargs.items()}
    values["its classes"] = [type(env.unwrapped), *map(type, wrappers)]
    if spec := env.unwrapped.spec:
        entry_point = spec.entry_point
        if isinstance(entry_point, str):
            entry_point = pkgutil.resolve_name(entry_point)
        values["its entry point"] = entry_point
        values["its registered arguments"] = spec.kwargs
    values["its time limit"] = [vars(wrapper).get("_max_episode_steps") for wrapper in wrappers]
    return compute_digests(values)


def compute_digests(values: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each value, and of each definition in the user's modules that they use."""
    serializer = _Serializer()
    digests = {name: _digest_text(serializer.serialize(value)) for name, value in values.items()}
    digests[FORMAT_2_PYTHON_KEY] = "{}.{}".format(*sys.version_info)
    return digests | _digest_definitions(serializer.modules, serializer.names)


def _digest_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class _Serializer:
    """Serialises values as text, and lists the modules and names of those that are importable."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.names: set[str] = set()
        self._ancestor_ids: list[int] = []

    def serialize(self, value: Any) -> str:
        if isinstance(value, _BY_VALUE):
            return repr(value)
        if id(value) in self._ancestor_ids:
            return "itself"
        self._ancestor_ids.append(id(value))
        text = ",".join(map(self.serialize, self._get_parts(value)))
        self._ancestor_ids.pop()
        return f"({text})"

    def _get_parts(self, value: Any) -> list[Any]:
        match value:
            case list() | tuple():
                return list(value)
            case set() | frozenset():
                return sorted(map(self.serialize, value))
            case Mapping():
                return sorted(map(self.serialize, value.items()))
            case _ if hasattr(value, "detach") and hasattr(value, "numpy") and not callable(value):
                return [value.detach().cpu().double().numpy()]
            case np.ndarray() if value.dtype != object:
                return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).digest()]
            case types.ModuleType():
                self.modules.add(value.__name__)
                return [value.__name__]
            case types.CodeType():
                self.names.update(value.co_names)
                return [value.co_code, value.co_names, value.co_consts]
            case type() | types.FunctionType() if _is_importable(value):
                self.modules.add(value.__module__)
                self.names.add(value.__qualname__.partition(".")[0])
                return [value.__qualname__]
            case type():
                return [value.__bases__, _select_variables(vars(value))]
            case types.FunctionType():
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                scope = {n: value.__globals__.get(n) for n in _iterate_names(value.__code__)}
                scope |= dict(zip(value.__code__.co_freevars, cells, strict=True))
                return [
                    value.__code__,
                    value.__defaults__,
                    value.__kwdefaults__,
                    _select_variables(scope),
                ]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
        try:
            return [type(value), value.__reduce_ex__(4)[:3]]
        except Exception:  # It cannot be pickled, so only its type counts.
            return [type(value)]


def _select_variables(scope: Mapping[str, Any]) -> dict[str, Any]:
    """Select the variables of the types that format 2 digests."""
    kinds = (_BY_VALUE, tuple, np.ndarray, property, *_CODE)
    return {name: x for name, x in scope.items() if isinstance(x, kinds) and name != "__doc__"}


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)


def _is_importable(value: Any) -> bool:
    if value.__module__ == "builtins":
        return True
    try:
        return pkgutil.resolve_name(f"{value.__module__}:{value.__qualname__}") is value
    except ImportError, AttributeError, ValueError:
        return False


def _digest_definitions(modules: set[str], names: set[str]) -> dict[str, str]:
    """Digest the statements that define `names`, and transitively the names that those use."""
    defining = collections.defaultdict(list)
    for module, tree in _parse_user_modules(modules):
        for statement in tree.body:
            for name in _iterate_defined_names(statement):
                defining[name].append((module, statement))
    digests: dict[str, str] = collections.defaultdict(str)
    pending = list(names)
    while pending:
        name = pending.pop()
        for module, statement in defining.pop(name, ()):
            digests[f"{module}.{name}"] += _digest_statement(statement)
            for node in ast.walk(statement):
                pending += [getattr(node, field, "") for field in ("id", "attr", "name")]
    return dict(digests)


def _digest_statement(statement: ast.stmt) -> str:
    """Return an assigned number as plain text, and a digest of any other statement."""
    value = getattr(statement, "value", None)
    if isinstance(value, ast.Constant) and isinstance(value.value, numbers.Real):
        return f"={value.value}"
    return _digest_text(ast.unparse(statement))


def _iterate_defined_names(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            yield node.name
        case ast.ImportFrom():
            yield from (alias.asname for alias in node.names if alias.asname)
        case ast.Name(ctx=ast.Store()):
            yield node.id
        case ast.Subscript(ast.Name(name), ctx=ast.Store()) | ast.Attribute(
            ast.Name(name), ctx=ast.Store()
        ):
            yield name
        case ast.If(test=ast.Compare(ast.Name("__name__"))) | ast.comprehension():
            return
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _iterate_defined_names(child)


def _parse_user_modules(names: set[str]) -> Iterator[tuple[str, ast.Module]]:
    """Yield the user's modules among `names` and their imports, parsed, without docstrings."""
    pending = sorted(names)
    visited = {"__main__"}
    while pending:
        name = pending.pop()
        if name in visited:
            continue
        visited.add(name)
        module = sys.modules.get(name)
        path = Path(getattr(module, "__file__", None) or "")
        is_installed = {"site-packages", "dist-packages"} & set(path.parts)
        is_library = name.partition(".")[0] in {*sys.stdlib_module_names, "boundedpolicies"}
        if module is None or path.suffix != ".py" or is_installed or is_library:
            continue
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                pending += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, module.__package__)
                pending += [base, *(f"{base}.{alias.name}" for alias in node.names)]
            elif isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                del node.body[0]
        yield name, tree
