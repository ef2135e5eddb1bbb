"""The coordinator's time and memory against the number of cells, with no training.

The plan, batching, ledger, results and report are the real ones. Only the pool is a stub.
"""

import collections
import functools
import multiprocessing
import resource
import tempfile
import time
from unittest import mock

import numpy as np
from common import record

from boundedpolicies.engines import Outcome, Supervisor
from boundedpolicies.execution.messages import JobEnded, JobResult
from boundedpolicies.study import runner, write_report

MEASURES = (
    "return",
    "mean_action_return",
    "random_return",
    "realised_spread",
    "boundary_mass",
    "overshoot",
)


class StubPool:
    size = 2
    memory = 2**40
    memory_per_job = 2**39

    def __init__(self, _size, _device):
        self.messages = collections.deque()
        self.rng = np.random.default_rng(0)

    def warm_up(self, job_count):
        pass

    def submit(self, job_id, job):
        # A job with no runs computes fingerprints.
        values = [self.create_outcome() for _ in job.runs] or job.work([], Supervisor())
        results = [JobResult(index, value) for index, value in enumerate(values)]
        self.messages.extend((job_id, message) for message in (*results, JobEnded()))

    def receive(self):
        return self.messages.popleft()

    def create_outcome(self):
        measures = self.rng.random(len(MEASURES)).round(4).tolist()
        curve = self.rng.random(20).round(4).tolist()
        histogram = self.rng.random(40).round(4).tolist()
        return Outcome(
            "ok", "none", dict(zip(MEASURES, measures, strict=True)), curve, histogram, ""
        )

    def close(self):
        pass


def measure_study(cell_count):
    study = {
        "envs": ["Pendulum-v1", "MountainCarContinuous-v0"],
        "distributions": ["tanh", "clipped", "clipped-naive", "truncated", "beta"],
        "spreads": np.geomspace(0.02, 1, cell_count // 100).tolist(),
        "seeds": 10,
        "steps": 1,
    }
    initial_peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = []
    with (
        tempfile.TemporaryDirectory() as output_directory,
        mock.patch("boundedpolicies.execution.workspace.LocalPool", StubPool),
        mock.patch.object(runner, "write_report"),
    ):
        run = functools.partial(runner.run_study, study, output_directory, quiet=True)
        report = functools.partial(write_report, output_directory, quiet=True)
        for stage in (run, run, report):
            start_time = time.perf_counter()
            stage()
            seconds.append(f"{time.perf_counter() - start_time:.1f} s")
    growth_mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak_kib) / 1024
    return f"{cell_count:,}", *seconds, f"{growth_mib:.0f} MiB"


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure_study, [1_000, 3_000, 10_000], chunksize=1)
    record(
        "coordinator",
        ["cells", "first run", "run again", "report", "peak memory, above imports"],
        rows,
    )
