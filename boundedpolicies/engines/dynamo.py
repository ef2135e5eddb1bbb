"""Keeps `torch.optim` from importing torch's compiler, which takes as long as torch itself."""

import contextlib
import inspect
from collections.abc import Iterator

from torch.optim import Optimizer

# Their decorator imports torch._dynamo, only to exclude them from compilation.
_DECORATED_METHODS = ("add_param_group", "state_dict", "load_state_dict")


@contextlib.contextmanager
def skip_dynamo_import() -> Iterator[None]:
    """Within this context, optimisers are built, saved and loaded by the undecorated methods.

    `Optimizer.step` still imports the compiler, but the lockstep engine never calls it.
    """
    methods = {name: getattr(Optimizer, name) for name in _DECORATED_METHODS}
    for name, method in methods.items():
        setattr(Optimizer, name, inspect.unwrap(method))
    try:
        yield
    finally:
        for name, method in methods.items():
            setattr(Optimizer, name, method)
