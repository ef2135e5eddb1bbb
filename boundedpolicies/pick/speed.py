"""Predicts how long runs take, from batches that are timed in the workers."""

import dataclasses
import math
from collections.abc import Sequence

from ..engines import Run
from ..execution.batches import Batch
from ..execution.coordinator import Coordinator
from ..execution.cost_model import simulate_schedule, time_batches
from ..execution.machine import get_usable_core_count
from ..execution.timing import BatchTiming

#: About the size of a stage, which its batches divide among the cores.
_TYPICAL_RUN_COUNT = 16
_MIN_MARGINAL_FRACTION = 0.25


class SpeedModel:
    """The speed of one setup. A batch's time is taken to be linear in its size.

    Each engine is timed when it is first needed, so the coordinator's workers must be idle.

    Attributes:
        slowdown: The last observed time over its prediction from the timings. It covers changes
            in load, in the families of a batch and in the length of episodes.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self.slowdown = 1.0
        self._coordinator = coordinator
        self._timings_by_engine: dict[str, dict[int, BatchTiming]] = {}

    def estimate_seconds(self, batches: Sequence[tuple[Batch, int]]) -> float:
        """Return the time of batches, each with its first step, or raise `DeadlineError`."""
        pool = self._coordinator.pool
        jobs = [(self._estimate_batch(*entry), entry[0].memory_bytes) for entry in batches]
        return self.slowdown * simulate_schedule(jobs, pool.size, pool.memory)[0]

    def _estimate_batch(self, batch: Batch, first_step: int) -> float:
        if batch.engine.name not in self._timings_by_engine:
            self._timings_by_engine[batch.engine.name] = self._time_engine(batch)
        timings = self._timings_by_engine[batch.engine.name]
        run = batch.runs[0]
        size = len(batch.runs)
        timed_size = max(timings)
        timed_seconds = timed_size * _predict_training_seconds(timings[timed_size], run, first_step)
        single_seconds = _predict_training_seconds(timings[1], run, first_step)
        marginal_seconds = (timed_seconds - single_seconds) / max(1, timed_size - 1)
        # Timings are noisy, but a further run is neither free nor above the mean cost.
        max_marginal_seconds = timed_seconds / timed_size
        marginal_seconds = min(
            max(marginal_seconds, _MIN_MARGINAL_FRACTION * max_marginal_seconds),
            max_marginal_seconds,
        )
        evaluation_seconds = min(map(_predict_evaluation_seconds, timings.values()))
        return timed_seconds + (size - timed_size) * marginal_seconds + size * evaluation_seconds

    def _time_engine(self, batch: Batch) -> dict[int, BatchTiming]:
        """Return the timings of one run and of a typical batch, by size."""
        run = batch.runs[0]
        max_size = batch.engine.get_stack_size(run.setup, "cpu")
        typical_size = math.ceil(_TYPICAL_RUN_COUNT / get_usable_core_count())
        sizes = sorted({1, min(max_size, max(2, typical_size))})
        samples = [
            Batch([dataclasses.replace(run, seed=seed) for seed in range(size)], batch.engine)
            for size in sizes
        ]
        groups = [samples] if self._coordinator.pool.size > 1 else [[entry] for entry in samples]
        timings = [timing for group in groups for timing in time_batches(self._coordinator, group)]
        return dict(zip(sizes, timings, strict=True))


def _predict_training_seconds(timing: BatchTiming, run: Run, first_step: int) -> float:
    phases = timing.predict_phases(run, first_step)
    return phases["warm-up"] + phases["collection"] + phases["updates"]


def _predict_evaluation_seconds(timing: BatchTiming) -> float:
    """Return the time of one run's setup and evaluation, which a batch does not share."""
    # A trained agent's episodes are between a random policy's and the time limit in length.
    growth = math.sqrt(timing.episodes.max_growth)
    return timing.fixed_seconds + (growth - 1) * timing.final_evaluation.episodes
