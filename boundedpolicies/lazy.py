"""Public names that are imported on first use, as importing torch takes seconds."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def create_getattr(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Create the `__getattr__` of `package`. `modules` maps each name to its submodule."""

    def get_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return get_attribute
