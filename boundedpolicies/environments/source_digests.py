"""Digests of the user's own modules, each taken whole. It needs only the standard library.

A module is the user's own unless it belongs to Python, to this package, or lies in a
`site-packages` directory. Imports are read from the source and never executed, so that an import
inside a function and a `lazy import` count like any other.
"""

import ast
import contextlib
import hashlib
import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

#: Code that uses one of these names may load modules that no import statement names.
LOADER_NAMES = frozenset(
    {"import_module", "__import__", "spec_from_file_location", "run_path", "run_module", "exec"}
)
#: The prefix of digests whose files the code may not use, so that their presence is no change.
CANDIDATE_PREFIX = "file "

_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):\w")
_INSTALL_DIRECTORIES = frozenset({"site-packages", "dist-packages"})
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@dataclass
class Imports:
    """What some code may import.

    Attributes:
        module_names: Absolute names. Those that are not modules of the user's are ignored.
        loader_directories: The directories of code that uses one of `LOADER_NAMES`.
    """

    module_names: set[str] = field(default_factory=set)
    loader_directories: set[Path] = field(default_factory=set)

    def add_statement(self, name: str, members: Iterable[str], package: str | None) -> None:
        """Add `from name import members`, where a relative `name` is within `package`."""
        with contextlib.suppress(ImportError):  # The statement itself would fail.
            absolute_name = importlib.util.resolve_name(name, package)
            self.module_names.add(absolute_name)
            self.module_names.update(f"{absolute_name}.{member}" for member in members)

    def add_string(self, text: str) -> None:
        """Add the module in a string such as "module:Class" or "module:EnvId"."""
        if match := _ENTRY_POINT.match(text):
            self.module_names.add(match[1])


def compute_source_digests(imports: Imports) -> dict[str, str]:
    """Return a digest for each of the user's modules that `imports` reach, directly or not.

    Comments, docstrings, formatting and the code that starts a study do not count.
    """
    reached = Imports(set(imports.module_names), set(imports.loader_directories))
    visited_names = {"__main__"}
    digests: dict[str, str] = {}

    def visit_modules(prefix: str) -> None:
        while pending_names := reached.module_names - visited_names:
            visited_names.update(pending_names)
            for name in pending_names:
                if parent_name := name.rpartition(".")[0]:
                    reached.module_names.add(parent_name)
                if path := _find_user_file(name):
                    digests[f"{prefix}{name}"] = _digest_file(path, name, reached)

    visit_modules("module ")
    if reached.loader_directories:
        for directory in sorted(reached.loader_directories):
            for path in sorted(directory.glob("*.py")):
                if b"run_study" not in path.read_bytes():  # Extending a study edits its script.
                    key = f"{CANDIDATE_PREFIX}{directory.name}/{path.name}"
                    digests[key] = _digest_file(path, path.stem, reached)
        reached.module_names.update(sys.modules)
        visit_modules(f"{CANDIDATE_PREFIX}of module ")
    return digests


def _find_user_file(name: str) -> Path | None:
    """Return the file of module `name` if it is the user's own, without importing anything."""
    if name.partition(".")[0] == "boundedpolicies":
        return None
    spec = _find_spec(name)
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    path = Path(spec.origin)
    return path if is_user_path(path) and path.is_file() else None


def is_user_path(path: Path) -> bool:
    """Return whether `path` lies outside the standard library and every installed package."""
    is_installed = not _INSTALL_DIRECTORIES.isdisjoint(path.parts)
    return not (is_installed or path.is_relative_to(_STANDARD_LIBRARY))


def _find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    parent_name, _, child_name = name.rpartition(".")
    if name in sys.modules or not parent_name:
        try:
            return importlib.util.find_spec(name)
        except ImportError, ValueError:
            return None
    # For a submodule, `importlib.util.find_spec` would import the parent package.
    parent = _find_spec(parent_name)
    if parent is None or not parent.submodule_search_locations:
        return None
    directories = list(parent.submodule_search_locations)
    return importlib.machinery.PathFinder.find_spec(child_name, directories)


def _digest_file(path: Path, name: str, imports: Imports) -> str:
    """Return the digest of module `name` at `path`, and add what it imports to `imports`."""
    content = path.read_bytes()
    # An extension module, or a file that does not parse, counts byte for byte.
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse(content)
        _remove_inert_statements(tree)
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        _collect_imports(tree, package, path.parent, imports)
        content = ast.unparse(tree).encode(errors="backslashreplace")
    return hashlib.sha256(content).hexdigest()[:16]


def _remove_inert_statements(tree: ast.Module) -> None:
    """Remove docstrings, `pass`, and the code that starts a study, which no worker runs."""
    tree.body = [kept for statement in tree.body for kept in _drop_main_block(statement)]
    used_names = set(_iterate_identifiers(tree))
    tree.body = [node for node in tree.body if not _is_study_launcher(node, used_names)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [statement for statement in node.body if not _is_inert(statement)]


def _drop_main_block(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
        return statement.orelse
    return [statement]


def _is_study_launcher(statement: ast.stmt, used_names: set[str]) -> bool:
    """Return whether `statement` defines an otherwise unused function that calls `run_study`."""
    return (
        isinstance(statement, ast.FunctionDef)
        and statement.name not in used_names
        and "run_study" in _iterate_identifiers(statement)
    )


def _is_inert(statement: ast.stmt) -> bool:
    is_literal = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_literal or isinstance(statement, ast.Pass)


def _collect_imports(tree: ast.Module, package: str, directory: Path, imports: Imports) -> None:
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                imports.module_names.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                name = "." * node.level + (node.module or "")
                imports.add_statement(name, [alias.name for alias in node.names], package)
            case ast.Constant(value=str(text)):
                imports.add_string(text)
            case ast.Assign(
                targets=[ast.Name("__all__")], value=ast.List(items) | ast.Tuple(items)
            ):
                # A star import loads the submodules that `__all__` names.
                members = [str(item.value) for item in items if isinstance(item, ast.Constant)]
                imports.add_statement(".", members, package)
    if not LOADER_NAMES.isdisjoint(_iterate_identifiers(tree)):
        imports.loader_directories.add(directory)
        for node in ast.walk(tree):
            match node:
                case ast.Call(args=[ast.Constant(value=str(name)), *_]):
                    imports.add_statement(name, [], package)


def _iterate_identifiers(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
                yield name
