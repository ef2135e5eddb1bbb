"""The decorator that compiles a kernel."""

import hashlib
from collections.abc import Callable
from importlib import resources
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]


def _compute_source_digest() -> str:
    """Return a digest of every module in this package."""
    files = [file for file in resources.files().iterdir() if file.name.endswith(".py")]
    source = b"".join(sorted(file.read_bytes() for file in files))
    return hashlib.sha256(source).hexdigest()[:8]


_SOURCE_DIGEST = _compute_source_digest()


def compile_kernel(function: Callable[..., Any], reassociate: bool = False) -> Any:
    """Compile on the first call, and cache the machine code on disk if that is possible.

    Args:
        function: A function in Numba's subset of Python.
        reassociate: Whether sums may be reordered, which a vectorised reduction requires.
    """
    # A kernel's machine code includes its callees', but Numba invalidates its cache only when the
    # kernel's own file changes. The cache file is named after `__qualname__`.
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    fastmath = {"contract", "reassoc"} if reassociate else {"contract"}
    options = {"error_model": "numpy", "fastmath": fastmath, "no_cfunc_wrapper": True}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Numba has found no writable cache directory.
        return numba.njit(function, **options)
