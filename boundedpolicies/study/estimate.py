"""`estimate_study`: checks a study, times a few of its steps, and predicts its cost."""

import collections
import contextlib
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ..analysis.power import estimate_seed_requirements
from ..engines import Run
from ..engines.algorithms import is_on_policy
from ..execution import workspace
from ..execution.batches import Batch
from ..execution.cost_model import CostModel, simulate_schedule
from ..execution.keys import compute_run_hash
from ..execution.ledger_copy import LedgerCopy
from ..execution.machine import get_usable_core_count
from ..execution.memory import estimate_buffer_bytes
from ..execution.messages import Options
from ..execution.pool import Pool
from ..execution.timing import BatchTiming
from .config import Study
from .cost import Cost, CostEstimate, format_duration
from .overhead import Overhead, measure_overhead
from .plan import get_reference_label
from .runner import create_options, match_stored_results, plan_study
from .workload import PlanningCoordinator, Stage, plan_stages

# Approximate figures for a run's TensorBoard log.
_MAX_RECORD_COUNT = 100
_MIN_STEPS_PER_RECORD = 500
_RECORD_BYTES = 350
_RECORD_BYTES_PER_DIMENSION = 170
#: A note is given if longer episodes could add this fraction to the time.
_MIN_NOTED_FRACTION = 0.05


def estimate_study(
    study: Study | Mapping[str, Any] | str | Path,
    out: str | Path | None = None,
    *,
    workers: int | None = None,
    engine: str | None = None,
    storage: str | None = None,
    scheduler: str | None = None,
    device: str = "cpu",
    accept_changes: bool = False,
    quiet: bool = False,
    started: float | None = None,
) -> CostEstimate:
    """Check a study as `run_study` does, and estimate what that call would cost.

    A few steps of its batches are timed in the workers. Neither `out` nor `storage` is changed.

    Args:
        study: A study file's path, or its keys.
        out: The output directory, if any. Its results and checkpoints are subtracted from the cost.
        workers, engine, storage, scheduler, device, accept_changes: As for `run_study`.
        quiet: Print no notices. The estimate itself is never printed.
        started: The `time.monotonic` value from which start-up counts; by default that of the call.

    Raises:
        InputError: If a setting is invalid or conflicts with the stored results, or if a run fails
            in its first steps.
    """
    start_time = time.monotonic() if started is None else started
    study, cells = plan_study(study)
    reference = get_reference_label(study, cells)
    with contextlib.ExitStack() as stack:
        if out is None:
            out = stack.enter_context(tempfile.TemporaryDirectory())
        directory = Path(out).resolve()
        options = create_options(study, directory, device, engine)
        workspace.check_execution(cells, options, workers, scheduler)
        workspace.check_directory(directory)
        url_and_name = (storage, study.name or directory.name) if storage else None
        ledger = LedgerCopy(*workspace.get_storage(directory, url_and_name))
        is_new = ledger.is_new
        pool = stack.enter_context(
            contextlib.closing(workspace.open_pool(workers, scheduler, device))
        )
        console = workspace.create_log_console(quiet)
        coordinator = PlanningCoordinator(ledger, pool, options, console)
        study, cells = match_stored_results(study, cells, coordinator, accept_changes)
        results = plan_stages(study, cells, reference, coordinator)
        startup_seconds = time.monotonic() - start_time

        stages = coordinator.stages
        batches = [batch for stage in stages for batch, _ in stage.batches]
        core_count = pool.size if scheduler else get_usable_core_count()
        model = CostModel(coordinator, batches, min(pool.size, core_count))
        if batches:
            sample_outcome = model.timings[0].outcome
            startup_seconds += model.loading_seconds
        else:
            sample_outcome = next(iter(ledger.read_outcomes().values()))
        overhead = measure_overhead(study, cells, sample_outcome)
        if is_new:
            startup_seconds += overhead.ledger_seconds
        calculator = _CostCalculator(model, overhead, options, pool, core_count, startup_seconds)
        minimum = calculator.compute_cost([stage for stage in stages if stage.kind != "optional"])
        maximum = calculator.compute_cost(stages)
        trials = [run for stage in stages if stage.kind == "tuning" for run in stage.runs]
        return CostEstimate(
            minimum,
            maximum,
            worker_count=pool.size,
            finished_run_count=int(results["status"].ne("pending").sum()),
            trial_count=len(set(map(compute_run_hash, trials))),
            seed_requirements=estimate_seed_requirements(results, study.rounds),
            notes=_compose_notes(stages, model, minimum, maximum, study.tensorboard),
        )


def _predict_phases(
    batch: Batch, first_steps: list[int], timings: list[BatchTiming]
) -> dict[str, float]:
    """Return the seconds of each phase of `batch`, as a mean over `timings`."""
    phases: dict[str, float] = collections.defaultdict(float)
    for first_step, run_count in collections.Counter(first_steps).items():
        for timing in timings:
            for name, seconds in timing.predict_phases(batch.runs[0], first_step).items():
                phases[name] += seconds * run_count / len(timings)
    return phases


@dataclass(frozen=True)
class _CostCalculator:
    """Adds up stages. Workers beyond `core_count` share the cores."""

    model: CostModel
    overhead: Overhead
    options: Options
    pool: Pool
    core_count: int
    startup_seconds: float

    def compute_cost(self, stages: list[Stage]) -> Cost:
        overhead = self.overhead
        phase_seconds: dict[str, float] = collections.defaultdict(float)
        phase_seconds["start-up"] = self.startup_seconds
        phase_seconds["report"] = overhead.report_seconds
        wall_seconds = sum(phase_seconds.values())
        worker_bytes = 0
        disk_bytes = overhead.ledger_bytes + overhead.report_bytes
        peak_disk_bytes = disk_bytes
        for stage in stages:
            jobs = []
            checkpoint_sizes = []
            for batch, first_steps in stage.batches:
                timings = self.model.get_timings(batch)
                phases = _predict_phases(batch, first_steps, timings)
                for name, seconds in phases.items():
                    phase_seconds[name] += seconds
                jobs.append((sum(phases.values()), batch.memory_bytes))
                kept_bytes, temporary_bytes = self._estimate_disk(
                    batch.runs[0], stage, timings[0], sum(phases.values())
                )
                disk_bytes += len(batch.runs) * kept_bytes
                checkpoint_sizes.append(len(batch.runs) * temporary_bytes)
            storing_seconds = len(stage.runs) * overhead.run_seconds
            phase_seconds["storing results"] += storing_seconds
            makespan, stage_bytes = simulate_schedule(jobs, self.pool.size, self.pool.memory)
            busy_seconds = storing_seconds + sum(seconds for seconds, _ in jobs)
            wall_seconds += max(makespan, storing_seconds, busy_seconds / self.core_count)
            worker_bytes = max(worker_bytes, stage_bytes)
            # A paused trial keeps its checkpoint while the other batches train.
            live_count = len(jobs) if stage.kind == "tuning" else self.pool.size
            checkpoint_bytes = sum(sorted(checkpoint_sizes, reverse=True)[:live_count])
            peak_disk_bytes = max(peak_disk_bytes, disk_bytes + checkpoint_bytes)
        return Cost(
            run_count=sum(len(stage.runs) for stage in stages if stage.kind != "tuning"),
            wall_seconds=wall_seconds,
            core_seconds=sum(phase_seconds.values()),
            memory_bytes=worker_bytes + psutil.Process().memory_info().rss,
            disk_bytes=disk_bytes,
            peak_disk_bytes=peak_disk_bytes,
            phase_seconds=dict(phase_seconds),
        )

    def _estimate_disk(
        self, run: Run, stage: Stage, timing: BatchTiming, batch_seconds: float
    ) -> tuple[int, int]:
        """Return the bytes that `run` leaves, and those that it needs only until it has ended."""
        options = self.options
        setup = run.setup
        kept_bytes = self.overhead.run_bytes + (0 if run.pauses else timing.model_bytes)
        if options.tensorboard:
            record_count = min(_MAX_RECORD_COUNT, 1 + run.last_step // _MIN_STEPS_PER_RECORD)
            record_bytes = _RECORD_BYTES + _RECORD_BYTES_PER_DIMENSION * setup.task.box.size
            kept_bytes += record_count * record_bytes
        is_kept = options.keep_checkpoints and stage.kind != "tuning"
        stores_buffer = is_kept or run.pauses or batch_seconds > options.checkpoint_seconds
        checkpoint_bytes = timing.checkpoint_bytes
        if is_on_policy(setup.algorithm):
            if is_kept:
                checkpoint_bytes *= 2  # It also keeps its state from before the last rollout.
        elif stores_buffer:
            checkpoint_bytes += estimate_buffer_bytes(setup)
        if is_kept:
            return kept_bytes + checkpoint_bytes, 0
        return kept_bytes, checkpoint_bytes


def _compose_notes(
    stages: list[Stage], model: CostModel, minimum: Cost, maximum: Cost, logs_scalars: bool
) -> list[str]:
    if not stages:
        return ["Every run has a result, so running the study only writes its report again."]
    notes = []
    if maximum.run_count > minimum.run_count:
        notes.append("The lower figures hold if no comparison needs a further round of seeds.")
    notes += _describe_episode_lengths(stages, model, maximum)
    if any(stage.kind == "tuning" for stage in stages):
        notes.append(
            "The search was simulated with random scores. If tune.space changes the cost of a "
            "step, the trials and the runs after them may cost more or less."
        )
    all_settings = [batch.runs[0].setup.settings for stage in stages for batch, _ in stage.batches]
    if any(settings.get("target_kl") and "n_epochs" in settings for settings in all_settings):
        notes.append("target_kl ends updates early, and may do so more or less often later on.")
    if logs_scalars:
        notes.append("The time that tensorboard = true adds is not included.")
    notes.append("The times assume the present load on the workers' machines.")
    return notes


def _describe_episode_lengths(stages: list[Stage], model: CostModel, maximum: Cost) -> list[str]:
    """Return a note for each task whose evaluation episodes may not be as long as assumed."""
    extra_seconds: dict[str, float] = collections.defaultdict(float)
    samples = {}
    for stage in stages:
        for batch, first_steps in stage.batches:
            timings = model.get_timings(batch)
            name = batch.runs[0].setup.task.name
            samples[name] = timings[0].episodes
            seconds = _predict_phases(batch, first_steps, timings)["evaluation"]
            extra_seconds[name] += seconds * (samples[name].max_growth - 1)
    notes = []
    for name, sample in samples.items():
        length = f"{sample.mean_length:,.0f} steps"
        if not sample.is_complete:
            notes.append(
                f"{name}: no episode ended while timed, so each is taken to last {length}."
            )
        elif sample.max_steps is None and len(set(sample.lengths)) > 1:
            notes.append(
                f"{name}: a random policy's episodes last {length}, and no time limit is known. "
                "If they lengthen as the agent learns, evaluation takes longer."
            )
        elif extra_seconds[name] > _MIN_NOTED_FRACTION * maximum.core_seconds / len(samples):
            extra_fraction = extra_seconds[name] / maximum.core_seconds
            extra_time = format_duration(extra_fraction * maximum.wall_seconds)
            notes.append(
                f"{name}: a random policy's episodes last {length}. If a trained agent's reach "
                f"the limit of {sample.max_steps:,}, add up to {extra_time}."
            )
    return notes
