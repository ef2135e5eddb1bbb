"""The keys of runs in the ledger and on disk. They are a stored format."""

import dataclasses
import hashlib
import json

from ..engines import Run

# Every key has these options. An option from a later release is included only if it is set.
_FORMAT_1_OPTIONS = (
    "spread",
    "learn_spread",
    "deterministic",
    "action_resolution",
    "entropy_gradient",
)


def compute_run_hash(run: Run) -> str:
    """Return a hash of everything that determines the result, except `pause_at`."""
    head = {name: getattr(run.head, name) for name in _FORMAT_1_OPTIONS} | run.head.options
    parts = [run.setup.description, None if run.head.is_stock else head, run.seed, *run.revisions]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def compute_ledger_key(run: Run) -> str:
    return f"{compute_run_hash(run)} {run.last_step} {run.label}"


def replace_steps(run: Run, steps: int) -> Run:
    """Return the run that differs from `run` only in its setup's `steps`."""
    return dataclasses.replace(run, setup=dataclasses.replace(run.setup, steps=steps))


def get_subjects(run: Run) -> list[str]:
    """Return the stored names of the run's task, first, and its families. Each has revisions."""
    names = [] if run.head.is_stock else dict.fromkeys(run.head.names)
    return [f"task {run.setup.task.name}", *(f"family {name}" for name in names)]
