"""The cores, memory and GPUs that a study may use."""

import re

import pytest

from boundedpolicies.errors import InputError
from boundedpolicies.execution import machine
from boundedpolicies.execution.messages import Options
from boundedpolicies.execution.workspace import open_coordinator
from tests.devices import mock_gpus


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000", "memory.max": "4096"},
        ),
        (
            "2:cpu,cpuacct:/host\n1:memory:/host",
            {"cpu,cpuacct/cpu.cfs_quota_us": "100", "cpu,cpuacct/cpu.cfs_period_us": "100"}
            | {"memory/memory.limit_in_bytes": "4096"},
        ),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_apply(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP_FILE", tmp_path / "membership")
    assert (machine.get_usable_core_count(), machine.get_usable_memory()) == (1, 4096)


@pytest.fixture
def _mock_one_gpu(monkeypatch):
    mock_gpus(monkeypatch, [16])


def open_and_close(directory, device, scheduler=None):
    with open_coordinator([], Options(directory, device), scheduler=scheduler) as coordinator:
        return coordinator.options.device


@pytest.mark.usefixtures("_mock_one_gpu")
@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_an_existing_gpu_is_accepted(device, tmp_path):
    assert open_and_close(tmp_path, device) == device


@pytest.mark.usefixtures("_mock_one_gpu")
@pytest.mark.parametrize("device", ["cuda:1", "cuda:7"])
def test_a_missing_gpu_is_refused(device, tmp_path):
    with pytest.raises(InputError, match=f"'{device}' is not available.*: cpu, cuda:0.$"):
        open_and_close(tmp_path / "out", device)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("_mock_one_gpu")
@pytest.mark.parametrize("scheduler", [None, "never contacted"])
@pytest.mark.parametrize("device", ["cudax", "cuda:", "cuda:-1", "cuda:00", "cuda:0,1", "gpu", ""])
def test_a_malformed_device_is_refused(device, scheduler, tmp_path):
    with pytest.raises(InputError, match=f"device must be .* but is {re.escape(repr(device))}"):
        open_and_close(tmp_path, device, scheduler)
