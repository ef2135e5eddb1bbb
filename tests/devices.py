"""Shows without a GPU that code neither waits for one nor copies data to it.

Tensors on torch's meta device have shapes and no values, and are not `is_cpu`. So code takes the
branches that it takes on a GPU, and `item`, `bool`, `cpu`, `numpy` and boolean indexing raise.
"""

import contextlib
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")

_COPY_OPERATORS = (torch.ops.aten._to_copy, torch.ops.aten.copy_)

# These elementwise operators have CUDA kernels, but no meta kernels.
for _name in ("aten::_standard_gamma_grad", "aten::_dirichlet_grad"):
    torch.library.impl(_name, "Meta", lambda first, *_: torch.empty_like(first))


def mock_gpus(monkeypatch, sizes_in_gib):
    """Make torch report GPUs of these memory sizes. No tensor can be created on them."""
    properties = [SimpleNamespace(total_memory=size * 2**30) for size in sizes_in_gib]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(properties))
    monkeypatch.setattr(torch.cuda, "device_count", properties.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)


@contextlib.contextmanager
def forbid_host_transfers():
    """Raise on a copy from the CPU to the meta device, which a CUDA graph could not capture."""
    with _ForbidPythonData(), _ForbidCPUOperands():
        yield


class _ForbidCPUOperands(TorchDispatchMode):
    """Checks each operator, in backward passes too. A CPU scalar is only a kernel's argument."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if torch.is_tensor(leaf)]
        if any(tensor.is_meta for tensor in tensors):
            is_copy = operator.overloadpacket in _COPY_OPERATORS
            cpu_shapes = [x.shape for x in tensors if x.is_cpu and (x.dim() > 0 or is_copy)]
            assert not cpu_shapes, f"{operator} transfers CPU tensors of shapes {cpu_shapes}."
        return result


class _ForbidPythonData(TorchFunctionMode):
    """Checks the calls that convert Python data to a tensor before any operator is dispatched."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            data = args[1] if function is Tensor.new_tensor else args[0]
            is_transfer = result.is_meta and not torch.is_tensor(data)
            assert not is_transfer, f"{function.__name__} transfers {data!r} from the CPU."
        elif function in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            is_transfer = any(isinstance(index, list | tuple) for index in indices)
            assert not is_transfer, f"The index {args[1]!r} is transferred from the CPU."
        return result
