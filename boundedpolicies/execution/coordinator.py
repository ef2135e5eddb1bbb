"""Submits batches to workers, retries failed runs, and records each result once."""

import collections
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence

from rich.console import Console

from ..engines import Failure, Outcome, Run
from ..environments.fingerprint import FingerprintResult
from ..errors import DeadlineError, InputError
from .batches import Batch, choose_engine, create_batches
from .checkpoints import delete_checkpoints
from .extension import iterate_shorter_runs, link_shorter_checkpoint
from .fingerprint_job import compute_fingerprints, create_request
from .keys import compute_ledger_key, get_subjects
from .ledger import Ledger
from .memory import WORKER_BYTES
from .messages import Job, JobEnded, JobResult, LogRecord, LogStarted, Notice, Options, Progress
from .pool import Pool
from .progress import show_progress
from .tensorboard import EventFiles

MAX_ATTEMPT_COUNT = 3

ResultCallback = Callable[[Run, Outcome | Failure], None]


class Coordinator:
    """Completes runs in `pool`, and keeps their results in `ledger`."""

    deadline = math.inf  # On the clock of `time.monotonic`.

    def __init__(self, ledger: Ledger, pool: Pool, options: Options, console: Console) -> None:
        self.ledger = ledger
        self.pool = pool
        self.options = options
        self.console = console
        self._results: dict[str, Outcome | Failure] = dict(ledger.read_outcomes())
        self._queue: collections.deque[Batch] = collections.deque()
        self._job_ids = itertools.count()
        self._logged_messages: set[str] = set()
        self._event_files = EventFiles(options.output_directory)
        self._on_result: ResultCallback | None = None

    def log(self, message: str, once: bool = False) -> None:
        """Print `message`, unless `once` is set and it has been printed before."""
        if not (once and message in self._logged_messages):
            self._logged_messages.add(message)
            self.console.print(message, markup=False)

    def get_result(self, run: Run) -> Outcome | Failure | None:
        return self._results.get(compute_ledger_key(self.ledger.attach_revisions(run)))

    def check_fingerprints(self, runs: Sequence[Run], accept_changes: bool) -> None:
        """Check that the tasks and the families are still those that the results came from.

        A worker computes the fingerprints, since its modules may differ from this process's.
        """
        missing_count = sum(self.get_result(run) is None for run in runs)
        self.pool.warm_up(min(missing_count, self.pool.memory // WORKER_BYTES))
        runs_by_subject = {subject: run for run in runs for subject in get_subjects(run)}
        requests = [
            create_request(subject, run, self.ledger.get_history(subject).fingerprints)
            for subject, run in runs_by_subject.items()
        ]
        # If a rollout hangs or crashes the worker, the digests are still checked.
        for with_rollout in (True, False):
            work = functools.partial(compute_fingerprints, requests, with_rollout)
            self.pool.submit(next(self._job_ids), Job(work, [], self.options))
            results, end = self._receive_results()
            if not end.error:
                by_subject = dict(zip(runs_by_subject, results, strict=True))
                for notice in self.ledger.check_fingerprints(by_subject, accept_changes):
                    self.log(notice)
                return
        raise InputError(f"The workers cannot make this study's tasks. {end.error}")

    def _receive_results(self) -> tuple[list[FingerprintResult], JobEnded]:
        """Wait until the only running job ends."""
        results = []
        while True:
            if time.monotonic() > self.deadline:
                raise DeadlineError
            match self.pool.receive():
                case _, JobResult(_, result):
                    results.append(result)
                case _, JobEnded() as end:
                    return results, end

    def complete_runs(
        self, runs: Sequence[Run], title: str = "Training", on_result: ResultCallback | None = None
    ) -> list[Outcome | Failure]:
        """Return each run's result, training only those that have none.

        Args:
            runs: The runs, finished or not.
            title: The verb that the progress bar starts with.
            on_result: Called with each run that this call trains, once its result is recorded.
        """
        self._on_result = on_result
        runs = [self.ledger.attach_revisions(run) for run in runs]
        self._link_shorter_checkpoints(runs)
        self._queue += create_batches(runs, self._results, self.options, self.pool.memory_per_job)
        for batch in self._queue:
            for reason in choose_engine(batch.runs[0], self.options.engine)[1]:
                self.log(f"{reason} Training with the {batch.engine.name} engine.", once=True)
        run_count = sum(len(batch.runs) for batch in self._queue)
        if run_count:
            noun = "run" if run_count == 1 else "runs"
            self._drain_queue(f"{title} {run_count:,} {noun}")
        return [self._results[compute_ledger_key(run)] for run in runs]

    def _link_shorter_checkpoints(self, runs: Sequence[Run]) -> None:
        """Let each unfinished run continue from its version with fewer steps, if it has one."""
        start_steps = []
        for run in runs:
            shorter_runs = list(iterate_shorter_runs(run, self.ledger))
            if shorter_runs and compute_ledger_key(run) not in self._results:
                start_step = link_shorter_checkpoint(run, self.ledger, self.options)
                if any(map(self.get_result, shorter_runs)):
                    start_steps.append(start_step)
        if start_steps:
            restart_count = start_steps.count(0)
            self.log(
                f"Of the runs that finished with fewer steps, {len(start_steps) - restart_count:,} "
                f"continue from a checkpoint, and {restart_count:,} start again."
            )

    def _drain_queue(self, title: str) -> None:
        total_steps = sum(batch.steps for batch in self._queue)
        ended_steps = 0
        running: dict[int, Batch] = {}
        pending_by_job: dict[int, dict[int, Run]] = {}
        job_steps: dict[int, int] = {}
        with show_progress(self.console, title, total_steps) as update_progress:
            while self._queue or running:
                self._submit_batches(running)
                if time.monotonic() > self.deadline:
                    raise DeadlineError
                received = self.pool.receive()
                if received is None:
                    continue
                job_id, message = received
                pending_runs = pending_by_job.setdefault(
                    job_id, dict(enumerate(running[job_id].runs))
                )
                match message:
                    case Progress(steps):
                        job_steps[job_id] = steps
                    case Notice(text):
                        self.log(text, once=True)
                    case LogStarted() | LogRecord():
                        self._event_files.write_message(message)
                    case JobResult(index, result):
                        self._handle_result(running[job_id], pending_runs.pop(index), result)
                    case JobEnded():
                        self._requeue_runs(running.pop(job_id), pending_by_job.pop(job_id), message)
                        job_steps.pop(job_id, None)
                        remaining = (*self._queue, *running.values())
                        ended_steps = total_steps - sum(batch.steps for batch in remaining)
                update_progress(ended_steps + sum(job_steps.values()))

    def _submit_batches(self, running: dict[int, Batch]) -> None:
        while self._queue and len(running) < self.pool.size:
            required_bytes = sum(
                batch.memory_bytes for batch in (self._queue[0], *running.values())
            )
            if running and required_bytes > self.pool.memory:
                return
            job_id = next(self._job_ids)
            batch = self._queue.popleft()
            running[job_id] = batch
            self.pool.submit(job_id, Job(batch.engine.train, batch.runs, self.options))

    def _handle_result(self, batch: Batch, run: Run, result: Outcome | Failure) -> None:
        """Record a run's result, or queue a failed run to be retried alone."""
        if isinstance(result, Failure):
            self.log(f"{run} failed. {result.error}")
            if batch.failure_count + 1 < MAX_ATTEMPT_COUNT:
                self._queue.append(Batch([run], batch.engine, batch.failure_count + 1))
                return
        self.ledger.record(run, result)
        self._results[compute_ledger_key(run)] = result
        if self._on_result:
            self._on_result(run, result)
        if isinstance(result, Outcome) and not run.pauses:
            if not self.options.keep_checkpoints:
                self.discard_checkpoint(run)
            for shorter_run in iterate_shorter_runs(run, self.ledger):
                self.discard_checkpoint(shorter_run)

    def _requeue_runs(self, batch: Batch, runs: dict[int, Run], end: JobEnded) -> None:
        """Requeue the `runs`, by index in `batch`, for which a job has returned no result."""
        if end.is_disk_full:
            raise OSError(f"A worker cannot write: {end.error}")
        batch_size = len(runs)
        is_first_loss = end.is_worker_lost and not batch.was_lost
        if batch_size == 1 or (end.active_run_index in runs and not is_first_loss):
            failed_index = end.active_run_index if batch_size > 1 else min(runs)
            self._handle_result(batch, runs.pop(failed_index), Failure(end.error))
        elif runs:
            self.log(f"A batch of {batch_size} runs failed. {end.error}")
            if not is_first_loss:
                batch_size = math.ceil(batch_size / 2)  # Bisection isolates the failing run.
        remainder = dataclasses.replace(
            batch, runs=[*runs.values()], was_lost=end.is_worker_lost or batch.was_lost
        )
        self._queue.extendleft(remainder.split(batch_size, self.options))

    def discard_checkpoint(self, run: Run) -> None:
        delete_checkpoints(self.options.output_directory, self.ledger.attach_revisions(run))
