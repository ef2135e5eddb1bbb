"""`CostEstimate`: the result of a dry run, and its text."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from ..analysis.statistics import format_number

_MAX_COMPARISON_COUNT = 20


class Cost(NamedTuple):
    """The cost of the work that a study has left.

    Attributes:
        run_count: The runs to train, without tuning trials.
        wall_seconds: The elapsed time, from the start of the command to the end of the report.
        core_seconds: The busy time of all workers and of the coordinator.
        memory_bytes: The peak memory of all processes. Pages that workers share count for each.
        disk_bytes: What the output directory has grown by at the end.
        peak_disk_bytes: The same with the checkpoints of unfinished runs, at their largest.
        phase_seconds: `core_seconds` by phase.
    """

    run_count: int
    wall_seconds: float
    core_seconds: float
    memory_bytes: int
    disk_bytes: int
    peak_disk_bytes: int
    phase_seconds: dict[str, float]


@dataclass(frozen=True)
class CostEstimate:
    """What `estimate_study` returns. Printing it gives the output of ``--dry-run``.

    Attributes:
        minimum: The cost if no comparison needs a further round of seeds.
        maximum: The cost if every comparison needs every round. With fixed seeds, it is `minimum`.
        worker_count: The number of workers that the wall time is for.
        finished_run_count: The runs that already have a result.
        trial_count: The tuning trials to train. Both costs include them.
        seed_requirements: For each comparison that has results from two seeds or more, the
            `required_seeds` for its `margin`, and the `resolvable_margin` of its `planned_seeds`.
        notes: What the estimate cannot know about this study.
    """

    minimum: Cost
    maximum: Cost
    worker_count: int
    finished_run_count: int
    trial_count: int
    seed_requirements: pd.DataFrame = field(repr=False)
    notes: list[str]

    def __str__(self) -> str:
        low = self.minimum
        high = self.maximum
        runs = _format_range(f"{low.run_count:,}", f"{high.run_count:,}")
        if self.trial_count:
            runs += f", after about {self.trial_count:,} tuning trials"
        if self.finished_run_count:
            runs += f" ({self.finished_run_count:,} more have finished)"
        wall_time = _format_range(*(format_duration(cost.wall_seconds) for cost in (low, high)))
        core_hours = _format_range(*(_format_hours(cost.core_seconds) for cost in (low, high)))
        disk = _format_range(_format_bytes(low.disk_bytes), _format_bytes(high.disk_bytes))
        workers = "1 worker" if self.worker_count == 1 else f"{self.worker_count} workers"
        phases = [
            f"{name} {seconds / high.core_seconds:.0%}"
            for name, seconds in sorted(high.phase_seconds.items(), key=lambda item: -item[1])
            if seconds >= 0.005 * high.core_seconds
        ]
        fields = {
            "Runs": runs,
            "Wall time": f"{wall_time} with {workers}",
            "Core-hours": core_hours,
            "Spent on": ", ".join(phases),
            "Memory": f"up to {_format_bytes(high.memory_bytes)}",
            "Disk": f"{disk}, and up to {_format_bytes(high.peak_disk_bytes)} while it runs",
        }
        blocks = [
            [f"{name:<12}{value}" for name, value in fields.items()],
            _format_seed_requirements(self.seed_requirements),
            self.notes,
        ]
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _format_range(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def format_duration(seconds: float) -> str:
    """Return `seconds` in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 3600:
        return f"{seconds / 60:.2g} min"
    return f"{seconds / 3600:,.1f} h"


def _format_hours(seconds: float) -> str:
    hours = seconds / 3600
    return f"{hours:.2g}" if hours < 10 else f"{hours:,.0f}"


def _format_bytes(byte_count: int) -> str:
    if byte_count < 2**30:
        return f"{math.ceil(byte_count / 2**20):,} MiB"
    return f"{byte_count / 2**30:,.1f} GiB"


def _format_seed_requirements(table: pd.DataFrame) -> list[str]:
    if table.empty:
        return []
    lines = ["From the results so far, to rule out a cost with 80% power where there is none:"]
    largest_rows = table.nlargest(_MAX_COMPARISON_COUNT, "required_seeds").sort_index()
    lines += map(_format_seed_requirement, largest_rows.itertuples())
    if len(table) > _MAX_COMPARISON_COUNT:
        lines.append(f"  The other {len(table) - _MAX_COMPARISON_COUNT:,} need at most as many.")
    return lines


def _format_seed_requirement(row: Any) -> str:
    spread = "" if math.isnan(row.spread) else f" at spread {format_number(row.spread)}"
    return (
        f"  {row.env}, {row.distribution}{spread} against {row.reference} ({row.seeds} seeds): "
        f"a margin of {100 * row.margin:g}% needs {row.required_seeds:,} seeds; "
        f"{row.planned_seeds:,} resolve {row.resolvable_margin:.1%}."
    )
