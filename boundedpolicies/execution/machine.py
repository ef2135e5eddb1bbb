"""The cores, memory and GPUs that this process may use, including a container's limits."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def get_usable_core_count() -> int:
    """The number of cores in the CPU affinity mask, or the cgroup's CPU quota if that is lower."""
    core_count = os.process_cpu_count() or 1
    quotas = [
        *_read_cgroup_limits("cpu.max"),
        *_read_cgroup_limits("cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([core_count, *(math.ceil(quota / period) for quota, period in quotas)])


def get_usable_memory() -> int:
    """The bytes of physical memory, or the cgroup's limit if that is lower."""
    limits = [*_read_cgroup_limits("memory.max"), *_read_cgroup_limits("memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def get_gpu_memory(device: str) -> dict[str, int]:
    """Return the total bytes of each GPU of this machine that `device` selects, by its torch name.

    "cuda" selects every visible GPU, "cuda:<index>" one, and "cpu" none.
    """
    if device == "cpu":
        return {}
    import torch  # Dask's processes import this module, and never call this function.

    return {
        f"cuda:{index}": torch.cuda.get_device_properties(index).total_memory
        for index in range(torch.cuda.device_count())
        if device in ("cuda", f"cuda:{index}")
    }


def get_parallel_job_count(device: str) -> int:
    """Return how many jobs occupy `device`: one for each core, or one for each GPU."""
    if device == "cpu":
        return get_usable_core_count()
    return max(1, len(get_gpu_memory(device)))  # A cluster's coordinator may have no GPU.


def _read_cgroup_limits(*file_names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each enclosing cgroup that sets a limit in them."""
    if not _MEMBERSHIP_FILE.exists():
        return
    for line in _MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own_group = Path(path.lstrip("/"))
        for group in (own_group, *own_group.parents):
            directory = _CGROUP_ROOT / controllers / group
            # Without a limit, the file is missing, or holds "max" or −1.
            with contextlib.suppress(OSError, ValueError):
                text = " ".join((directory / name).read_text() for name in file_names)
                numbers = [int(field) for field in text.split()]
                if numbers[0] > 0:
                    yield numbers
