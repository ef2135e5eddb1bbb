"""Which GPU gets a job, and how many runs the job has. The GPUs and the workers are mocks."""

import contextlib
import queue

import pytest

from boundedpolicies.engines import Run, Setup
from boundedpolicies.environments import Task
from boundedpolicies.errors import InputError
from boundedpolicies.execution import memory, pool
from boundedpolicies.execution.batches import create_batches
from boundedpolicies.execution.messages import Job, JobEnded, Options
from boundedpolicies.execution.workspace import open_pool
from boundedpolicies.heads import Head
from tests.devices import mock_gpus
from tests.envs import TargetEnv

GIB = 2**30


class MockWorker:
    """Records the device of each job, which ends when the test puts a message in `responses`."""

    def __init__(self, device):
        self.device = device
        self.job_devices = queue.SimpleQueue()
        self.responses = queue.SimpleQueue()

    def is_alive(self):
        return True

    def run_job(self, job):
        self.job_devices.put(job.options.device)
        yield self.responses.get()

    def stop(self):
        self.responses.put(JobEnded())


@pytest.mark.parametrize(
    ("device", "workers", "expected_devices"),
    [
        ("cuda", None, ["cuda:0", "cuda:1", "cuda:2"]),
        ("cuda", 4, ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]),
        ("cuda:1", None, ["cuda:1"]),
        ("cuda:1", 2, ["cuda:1", "cuda:1"]),
        ("cpu", 2, ["cpu", "cpu"]),
    ],
)
def test_each_job_gets_the_least_used_gpu(device, workers, expected_devices, monkeypatch, tmp_path):
    mock_gpus(monkeypatch, [16, 16, 16])
    started_workers = []

    def start_worker(device):
        started_workers.append(MockWorker(device))
        return started_workers[-1]

    monkeypatch.setattr(pool, "Worker", start_worker)
    job = Job(zip, [], Options(tmp_path, device))
    with contextlib.closing(open_pool(workers, None, device)) as local_pool:
        local_pool.warm_up(2)
        for job_id in range(local_pool.size):
            local_pool.submit(job_id, job)
        assert [worker.job_devices.get(timeout=5) for worker in started_workers] == expected_devices

        # The next job goes to the worker that has become idle, on its own GPU.
        idle_worker = started_workers[len(started_workers) // 2]
        idle_worker.responses.put(JobEnded())
        while local_pool.receive() is None:
            pass
        local_pool.submit(99, job)
        assert idle_worker.job_devices.get(timeout=5) == idle_worker.device
        assert [worker.device for worker in started_workers] == expected_devices


@pytest.mark.parametrize(
    ("sizes_in_gib", "host_gib", "device", "expected_sizes"),
    [
        ([80], 512, "cuda", [24]),
        ([80, 80, 80], 512, "cuda", [8, 8, 8]),
        ([16], 512, "cuda", [12, 12]),
        ([80, 8], 512, "cuda", [6, 6, 6, 6]),
        ([80, 8], 512, "cuda:0", [24]),
        ([80], 16, "cuda", [12, 12]),
    ],
)
def test_stacks_fit_the_gpu(sizes_in_gib, host_gib, device, expected_sizes, monkeypatch, tmp_path):
    mock_gpus(monkeypatch, sizes_in_gib)
    monkeypatch.setattr(pool, "get_usable_memory", lambda: host_gib * GIB)
    transition_count = int(0.9 * GIB) // 24  # A transition has 6 float32 values.
    setup = Setup(Task.from_env(TargetEnv), 10**9, "sac", {"buffer_size": transition_count})
    runs = [Run(setup, Head("tanh"), seed) for seed in range(24)]
    with contextlib.closing(open_pool(None, None, device)) as local_pool:
        batches = create_batches(runs, [], Options(tmp_path, device), local_pool.memory_per_job)
        assert local_pool.memory <= sum(sizes_in_gib) * GIB
    assert [len(batch.runs) for batch in batches] == expected_sizes


def test_extra_outputs_count_towards_memory(monkeypatch):
    monkeypatch.setattr(memory, "get_usable_memory", lambda: 4 * GIB)
    setup = Setup(Task.from_env(TargetEnv), 1000, "sac", {})
    memory.check_memory(setup, output_count=11)
    # The last layer's weights, gradient and two moments alone take 4.1 GB.
    with pytest.raises(InputError, match="1,000,000 outputs per action dimension"):
        memory.check_memory(setup, output_count=10**6)
