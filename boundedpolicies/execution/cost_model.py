"""Predicts the time of batches from a few that are timed in the workers."""

import collections
import dataclasses
import functools
import heapq
import itertools
import json
import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import DeadlineError, InputError
from .batches import Batch
from .coordinator import Coordinator
from .messages import Job, JobEnded, JobResult, Notice
from .timing import BatchTiming, time_batch

#: Once every task has been timed, no further batch is started after this much timing.
_TIMING_SECONDS = 4.0
#: A longer time is that of compiling the kernels, which the study will find in their cache.
_MAX_LOADING_SECONDS = {"lockstep": 1.0}

_job_ids = itertools.count(-1, -1)  # The coordinator's own are not negative.


def time_batches(coordinator: Coordinator, batches: Sequence[Batch]) -> list[BatchTiming]:
    """Time `batches` concurrently, one in each idle worker. Nothing is stored.

    Raises:
        InputError: If a batch fails.
        DeadlineError: If the coordinator's deadline passes.
    """
    with tempfile.TemporaryDirectory() as directory:
        options = dataclasses.replace(coordinator.options, output_directory=Path(directory))
        batches_by_job = {next(_job_ids): batch for batch in batches}
        for job_id, batch in batches_by_job.items():
            work = functools.partial(time_batch, batch.engine, options)
            coordinator.pool.submit(job_id, Job(work, batch.runs, options))
        timings = {}
        running_count = len(batches)
        while running_count:
            if time.monotonic() > coordinator.deadline:
                raise DeadlineError
            match coordinator.pool.receive():
                case _, Notice(text):
                    coordinator.log(text, once=True)
                case job_id, JobResult(_, timing):
                    timings[job_id] = timing
                case job_id, JobEnded(error) if error:
                    task_name = batches_by_job[job_id].runs[0].setup.task.name
                    raise InputError(f"{task_name}: a run fails in its first steps. {error}")
                case _, JobEnded():
                    running_count -= 1
    return [timings[job_id] for job_id in batches_by_job]


class _Signature(NamedTuple):
    """What the time of one step of a batch depends on."""

    task_name: str
    engine_name: str
    batch_key: str
    labels: frozenset[str]
    size: int

    @classmethod
    def from_batch(cls, batch: Batch) -> _Signature:
        run = batch.runs[0]
        batch_key = json.dumps(batch.engine.get_batch_key(run), sort_keys=True)
        labels = frozenset(run.label for run in batch.runs)
        return cls(run.setup.task.name, batch.engine.name, batch_key, labels, len(batch.runs))

    def compute_distance(self, other: _Signature) -> tuple[bool, int, int]:
        """Networks matter most, then the size to within a factor of 1.4, then the families."""
        size_distance = round(abs(math.log2(self.size / other.size)))
        return self.batch_key != other.batch_key, size_distance, len(self.labels ^ other.labels)


class CostModel:
    """Times a batch of each task and engine, then other kinds of batch in order of their steps.

    Args:
        coordinator: Its workers must be idle.
        batches: Every batch whose time will be asked for.
        concurrency: The number of batches to time at once. They compete for caches and memory
            bandwidth, as they will in the study.

    Attributes:
        timings: Every measurement.
    """

    def __init__(
        self, coordinator: Coordinator, batches: Sequence[Batch], concurrency: int
    ) -> None:
        steps: collections.Counter[_Signature] = collections.Counter()
        samples = {}
        for batch in batches:
            signature = _Signature.from_batch(batch)
            steps[signature] += batch.steps
            samples[signature] = batch
        signatures = [signature for signature, _ in steps.most_common()]
        required = {signature[:2]: signature for signature in reversed(signatures)}
        signatures = list(dict.fromkeys([*required.values(), *signatures]))

        self.timings: list[BatchTiming] = []
        self._timings_by_task = collections.defaultdict(list)
        concurrency = min(concurrency, len(batches))
        queue = itertools.cycle(signatures)  # Repeats keep every worker busy.
        deadline = time.monotonic() + _TIMING_SECONDS
        while len(self.timings) < len(required) or (
            len(self.timings) < len(signatures) and time.monotonic() < deadline
        ):
            selected = list(itertools.islice(queue, concurrency))
            timings = time_batches(coordinator, [samples[signature] for signature in selected])
            for signature, timing in zip(selected, timings, strict=True):
                self._timings_by_task[signature[:2]].append((signature, timing))
            self.timings += timings

    @property
    def loading_seconds(self) -> float:
        """The time that a new worker takes to load the code of the engines that were timed."""
        return max(
            min(timing.loading_seconds, _MAX_LOADING_SECONDS.get(timing.outcome.engine, math.inf))
            for timing in self.timings
        )

    def get_timings(self, batch: Batch) -> list[BatchTiming]:
        """Return the measurements of the batches that are most similar to `batch`."""
        signature = _Signature.from_batch(batch)
        candidates = [
            (signature.compute_distance(other), timing)
            for other, timing in self._timings_by_task[signature[:2]]
        ]
        min_distance = min(distance for distance, _ in candidates)
        return [timing for distance, timing in candidates if distance == min_distance]


def simulate_schedule(
    jobs: Sequence[tuple[float, int]], worker_count: int, memory_bytes: int
) -> tuple[float, int]:
    """Return the seconds and the peak bytes of a queue that is submitted as a coordinator does.

    Args:
        jobs: The seconds and the bytes of each job, in the order of submission.
        worker_count: The number of jobs that can run at once.
        memory_bytes: The memory that they share. A job that exceeds it runs alone.
    """
    running: list[tuple[float, int]] = []  # A heap of each job's end time and bytes.
    now = 0.0
    used_bytes = 0
    peak_bytes = 0
    for seconds, job_bytes in jobs:
        while running and (len(running) == worker_count or used_bytes + job_bytes > memory_bytes):
            now, released_bytes = heapq.heappop(running)
            used_bytes -= released_bytes
        heapq.heappush(running, (now + seconds, job_bytes))
        used_bytes += job_bytes
        peak_bytes = max(peak_bytes, used_bytes)
    return max((end_time for end_time, _ in running), default=0.0), peak_bytes
