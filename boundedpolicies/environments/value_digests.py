"""Digests of what a worker is sent by value: arguments, and code from a script or a notebook.

cloudpickle sends such a function with every variable that it uses, and nothing else of its script.
So a digest of that pickle covers all that can affect a worker, and ignores the rest of the script.
"""

import bisect
import dis
import functools
import hashlib
import inspect
import random
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces

from .source_digests import LOADER_NAMES, Imports, is_user_path

#: Present if there is bytecode among the values, as it cannot be compared across versions.
PYTHON_KEY = "the Python version that compiles the script"
#: Starts a digest that is a number in plain text, so that an error can show how it changed.
NUMBER_PREFIX = "="

# Documentation, line numbers, and caches that Python fills on first use.
_IGNORED_ATTRIBUTES = frozenset(
    {
        *("__doc__", "__firstlineno__", "__dict__", "__weakref__", "__slotnames__", "_abc_impl"),
        *("__annotate_func__", "__annotations_cache__", "__classdictcell__"),
    }
)
_GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
# NumPy draws 128 bits for an unseeded generator.
_MAX_USER_SEED = 2**64
_CACHED_FUNCTION = type(functools.cache(int))


@dataclass
class ValueDigests:
    """Digests by the name of an argument or a variable, and the modules that the values use."""

    digests: dict[str, str] = field(default_factory=dict)
    imports: Imports = field(default_factory=Imports)


def compute_value_digests(values: Mapping[str, Any]) -> ValueDigests:
    """Return a digest of each value, and of each global variable that their code uses.

    A function or a class that can be imported counts by its name, and its module is listed.
    """
    result = ValueDigests()
    pending = list(values.items())
    visited_variables: set[tuple[int, str]] = set()
    while pending:
        name, value = pending.pop(0)
        pickler = _DigestPickler(result)
        digest = pickler.compute_digest(value)
        result.digests[name] = result.digests.get(name, "") + digest
        for namespace, variable in pickler.global_variables:
            if (id(namespace), variable) not in visited_variables:
                visited_variables.add((id(namespace), variable))
                label = f"variable {namespace.get('__name__')}.{variable}"
                pending.append((label, namespace[variable]))
    return result


class _DigestPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles into a hash, with a reproducible substitute for each object that needs one."""

    def __init__(self, result: ValueDigests) -> None:
        self._hash = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self._hash.update), protocol=5)
        self._result = result
        # Each entry holds its object, so that no id is reused.
        self._visited: dict[int, tuple[int, Any]] = {}
        self.global_variables: list[tuple[dict[str, Any], str]] = []

    def compute_digest(self, value: Any) -> str:
        if type(value) in (bool, int, float):
            return f"{NUMBER_PREFIX}{value}"
        self.dump(value)
        return self._hash.hexdigest()[:16]

    def persistent_id(self, value: Any) -> Any:
        """Return what to pickle in place of `value`, or None to pickle it as usual."""
        if type(value) is str:
            self._result.imports.add_string(value)
            return sys.intern(value)  # Pickle would otherwise tell equal strings apart.
        if type(value) in (int, float, tuple, list, dict):
            return None
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        substitute = self._get_substitute(value)
        if substitute is not None:
            self._visited[id(value)] = (len(self._visited), value)
        return substitute

    def _get_substitute(self, value: Any) -> Any:
        if callable(value) and not isinstance(value, type | types.FunctionType):
            # A compiled function is pickled by name, without a visit to its module.
            self._result.imports.module_names.add(str(getattr(value, "__module__", "")))
        match value:
            case types.ModuleType() if not self._is_registered_by_value(value.__name__):
                self._result.imports.module_names.add(value.__name__)
                return ("module", value.__name__)
            case type() | types.FunctionType() if self._is_pickled_by_name(value):
                return self._describe_reference(value)
            case type():
                return (type(value), value.__name__, value.__bases__, _get_attributes(value))
            case types.FunctionType():
                return self._describe_function(value)
            case property():
                return (value.fget, value.fset, value.fdel)
            case functools.cached_property():
                return ("cached_property", value.func)
            case _CACHED_FUNCTION():
                return ("cache", value.__wrapped__)
            case set() | frozenset():
                return (type(value), sorted(value, key=repr))
            case torch.Tensor():
                return (str(value.dtype), value.detach().cpu().to_dense().double().numpy())
            case np.ndarray() if type(value) is np.ndarray and not value.dtype.hasobject:
                return (value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).digest())
            case spaces.Space():
                return (type(value), vars(value) | {"_np_random": None})
            case np.random.Generator() if value.bit_generator.seed_seq is not None:
                # The seed counts, and not the state, which advances whenever the task is made.
                seeds: Any = value.bit_generator.seed_seq
                is_unseeded = isinstance(seeds.entropy, int) and seeds.entropy >= _MAX_USER_SEED
                return ("generator", None if is_unseeded else seeds.entropy, seeds.spawn_key)
            case random.Random() | np.random.RandomState() if value in _GLOBAL_GENERATORS:
                return "global generator"
        if type(value).__module__.startswith("numba.") and hasattr(value, "py_func"):
            return ("numba", value.py_func)  # The pickle of a dispatcher has a random UUID.
        return None

    def _is_pickled_by_name(self, value: Any) -> bool:
        return value.__module__ == "builtins" or self.reducer_override(value) is NotImplemented

    @staticmethod
    def _is_registered_by_value(module_name: str) -> bool:
        return module_name in cloudpickle.list_registry_pickle_by_value()

    def _describe_reference(self, value: Any) -> str:
        module_name = str(value.__module__)
        self._result.imports.module_names.add(module_name)
        path = getattr(sys.modules.get(module_name), "__file__", None)
        if path and (module_name.startswith("boundedpolicies.") or not is_user_path(Path(path))):
            module_name = module_name.partition(".")[0]  # An upgrade may move it in its package.
        return f"{module_name}:{value.__qualname__}"

    def _describe_function(self, function: types.FunctionType) -> tuple[Any, ...]:
        self._result.digests[PYTHON_KEY] = "{}{}.{}".format(NUMBER_PREFIX, *sys.version_info)
        code = function.__code__
        namespace = function.__globals__
        instructions = list(_iterate_instructions(code))
        names = {name for opname, name in instructions if opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        variables = sorted((names & namespace.keys()) - {"__name__"})
        self.global_variables += [(namespace, variable) for variable in variables]
        self._collect_imports(function, instructions)
        return (
            instructions,
            variables,
            function.__defaults__,
            function.__kwdefaults__,
            function.__closure__,
            vars(function),
        )

    def _collect_imports(
        self, function: types.FunctionType, instructions: list[tuple[str, Any]]
    ) -> None:
        imports = self._result.imports
        package = function.__globals__.get("__package__")
        strings = [argument for _, argument in instructions if isinstance(argument, str)]
        for index, (opname, argument) in enumerate(instructions):
            if opname == "IMPORT_NAME":
                (_, level), (_, members) = instructions[index - 2 : index]
                imports.add_statement("." * level + argument, members or (), package)
        if not LOADER_NAMES.isdisjoint(strings):
            directory = Path(function.__globals__.get("__file__", "notebook")).resolve().parent
            if is_user_path(directory):
                imports.loader_directories.add(directory)
                imports.module_names.update(
                    argument
                    for opname, argument in instructions
                    if opname == "LOAD_CONST" and isinstance(argument, str)
                )


def _get_attributes(cls: type) -> dict[str, Any]:
    return {name: value for name, value in vars(cls).items() if name not in _IGNORED_ATTRIBUTES}


def _iterate_instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Yield the operations and resolved arguments of `code`, and of the code nested in it.

    Jumps are given as instruction indices, so that nothing depends on lines or docstrings.
    """
    bytecode = dis.Bytecode(code)
    operations: list[tuple[dis.Instruction, str, Any]] = []
    for instruction in bytecode:
        opname = instruction.opname.replace("_BORROW", "")
        if opname == "STORE_NAME" and instruction.argval in _IGNORED_ATTRIBUTES:
            operations.pop()  # A class body has just loaded its line number or its docstring.
        elif opname.count("_FAST") == 2:  # Two operations are fused if they share a line.
            first, _, second = opname.partition("_FAST_")
            operations.append((instruction, f"{first}_FAST", instruction.argval[0]))
            operations.append((instruction, second, instruction.argval[1]))
        elif opname not in ("NOP", "EXTENDED_ARG"):
            operations.append((instruction, opname, instruction.argval))
    offsets = [instruction.offset for instruction, _, _ in operations]
    get_index = functools.partial(bisect.bisect_left, offsets)

    flags = code.co_flags & ~inspect.CO_HAS_DOCSTRING
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    yield "signature", (flags, counts, code.co_varnames, code.co_freevars)
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        yield "handler", [get_index(offset) for offset in (entry.start, entry.end, entry.target)]
    for instruction, opname, argument in operations:
        if instruction.jump_target is not None:
            yield opname, get_index(instruction.jump_target)
        elif isinstance(argument, types.CodeType):
            yield from _iterate_instructions(argument)
            yield "end", None
        else:
            yield opname, argument
