"""Which engine trains each run, and which runs are trained together."""

import collections
import dataclasses
import json
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from ..engines import ENGINES, Engine, Run
from ..errors import InputError, format_unknown_name
from .checkpoints import Checkpoints
from .keys import compute_ledger_key
from .machine import get_parallel_job_count
from .memory import WORKER_BYTES, estimate_run_bytes
from .messages import Options

_USABLE_MEMORY_FRACTION = 0.8


@dataclass(frozen=True)
class Batch:
    """Runs that one job trains together.

    Attributes:
        failure_count: The number of earlier attempts at these runs that failed.
        was_lost: Whether a worker has already disappeared while training them.
    """

    runs: list[Run]
    engine: Engine
    failure_count: int = 0
    was_lost: bool = False

    @property
    def memory_bytes(self) -> int:
        """The estimated memory of the worker that trains this batch."""
        run = self.runs[0]
        return WORKER_BYTES + len(self.runs) * estimate_run_bytes(run.setup, run.head.output_count)

    @property
    def steps(self) -> int:
        """The environment steps, summed over the runs."""
        return len(self.runs) * self.runs[0].last_step

    def split(self, max_size: int, options: Options) -> list[Batch]:
        """Split into batches of at most `max_size` runs whose checkpoints are at the same step."""
        checkpoints = Checkpoints(options.output_directory, self.engine.name)
        runs_by_step = collections.defaultdict(list)
        for run in self.runs:
            runs_by_step[checkpoints.get_latest_step(run)].append(run)
        return [
            dataclasses.replace(self, runs=runs[start : start + max_size])
            for runs in runs_by_step.values()
            for start in range(0, len(runs), max_size)
        ]


def choose_engine(run: Run, engine_name: str | None) -> tuple[Engine, list[str]]:
    """The first engine that supports `run`, and the reasons why those before it do not.

    Args:
        run: The run to train.
        engine_name: The engine that the user requires, if any. A stock policy falls back to a
            later engine regardless, and gives no reasons, so that a control can always be trained.
    """
    if engine_name not in (None, *ENGINES):
        raise InputError(format_unknown_name("engine", engine_name, ENGINES))
    reasons: list[str] = []
    for name, engine in ENGINES.items():
        is_stock_fallback = run.head.is_stock and bool(reasons)
        if engine_name not in (None, name) and not is_stock_fallback:
            continue
        unsupported_feature = engine.get_unsupported_reason(run)
        if unsupported_feature is None:
            return engine, [] if run.head.is_stock else reasons
        reasons.append(
            f"{run.setup.task.name}: the {name} engine does not support {unsupported_feature}."
        )
    raise InputError(" ".join(reasons))


def create_batches(
    runs: Iterable[Run], finished_keys: Container[str], options: Options, max_bytes: int
) -> list[Batch]:
    """The runs whose ledger keys are not in `finished_keys`, in batches, largest first.

    A batch's composition changes how its runs' numbers are rounded, which training amplifies. So
    the batch size depends on the machine and on all of `runs`, and neither on the number of
    workers nor on which runs have finished.

    Args:
        runs: Every run of the round, finished or not.
        finished_keys: The ledger keys of the runs that have a result.
        options: The engine, the device and any fixed batch size.
        max_bytes: The memory that the worker of one batch may use.
    """
    groups = collections.defaultdict(list)
    for run in runs:
        engine, _ = choose_engine(run, options.engine)
        batch_key = json.dumps(engine.get_batch_key(run), sort_keys=True)
        groups[engine, batch_key, run.last_step].append(run)
    all_batches = []
    for (engine, _, _), group in groups.items():
        size = _compute_batch_size(engine, group[0], len(group), options, max_bytes)
        unfinished_runs = [run for run in group if compute_ledger_key(run) not in finished_keys]
        all_batches += Batch(unfinished_runs, engine).split(size, options)
    return sorted(all_batches, key=lambda batch: -len(batch.runs))


def _compute_batch_size(
    engine: Engine, run: Run, run_count: int, options: Options, max_bytes: int
) -> int:
    """The size that fits in `max_bytes` and gives each core or GPU an equal number of batches."""
    available_bytes = int(_USABLE_MEMORY_FRACTION * max_bytes - WORKER_BYTES)
    max_size = max(1, available_bytes // estimate_run_bytes(run.setup, run.head.output_count))
    preferred_size = engine.get_stack_size(run.setup, options.device)
    if options.stack_size and preferred_size > 1:
        return min(options.stack_size, max_size)
    job_count = get_parallel_job_count(options.device)
    round_count = math.ceil(run_count / (min(preferred_size, max_size) * job_count))
    return math.ceil(run_count / (job_count * round_count))
