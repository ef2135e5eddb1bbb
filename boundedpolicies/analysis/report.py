"""The report, made from the table of results alone."""

import base64
import collections
import math
import re
from dataclasses import dataclass
from pathlib import Path

import jinja2
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..console import create_console
from .aggregates import Aggregate, compute_aggregates
from .answer import format_answer, format_pooled_answer
from .arms import Arm, FailureRate
from .figures import draw_task_figures
from .findings import Findings, compute_findings
from .latex import write_latex
from .overview import OVERVIEW_CAPTION, draw_overview
from .pooling import compute_pooled_comparisons
from .results import METRICS, RESULTS_FILE_NAME, read_results
from .statistics import format_interval, format_number
from .summary import write_summary
from .validation import validate_results
from .verdicts import MIN_SEED_COUNT
from .wording import (
    build_pooled_row,
    build_range_rows,
    compose_notes,
    format_arm,
    format_known_cells,
    format_partial_notice,
    format_verdict,
)

REPORT = "report.html"
_HTML_ONLY_COLUMNS = ("at equal realised spread", "fell short", "left the box", "direction")
_FIGURE_FILE_NAME = re.compile(r"(\d+-.*-(return|curve|histogram)|verdicts)\.(png|pdf)")
_REDIRECTED_OUTPUT_WIDTH = 160
#: More pooled comparisons than this are shown only as a table.
_MAX_POOLED_ANSWER_COUNT = 6


@dataclass(frozen=True)
class _Section:
    """One task's part of the report.

    Attributes:
        figures: Each figure as a base64 PNG, with its caption.
        rows: The table's cells by heading, for each arm.
        range_rows: The same for the comparisons with the widest action range.
        run_errors: The status and a description of each run that diverged or failed.
        labels_by_hyperparameters: The `distribution` labels that have each JSON text.
    """

    task: Findings
    answer: str
    figures: list[tuple[str, str]]
    rows: list[dict[str, str]]
    range_rows: list[dict[str, str]]
    notes: list[str]
    run_errors: list[tuple[str, str]]
    labels_by_hyperparameters: dict[str, str]


def write_report(
    folder: str | Path, quiet: bool = False, results: pd.DataFrame | None = None
) -> Path:
    """Write the report, its summaries and its figures beside `results.csv`.

    Args:
        folder: The directory that holds `results.csv`, or that file.
        quiet: Do not print the answers and tables.
        results: A table to use instead of `results.csv`, as `compare` takes it. In either, a row
            with the status "pending" is a planned run, and marks the report as partial.

    Returns:
        The path of `report.html`.
    """
    directory = Path(folder)
    if directory.name == RESULTS_FILE_NAME:
        directory = directory.parent
    if results is None:
        results = read_results(directory / RESULTS_FILE_NAME)
    else:
        results = validate_results(results)
        directory.mkdir(parents=True, exist_ok=True)
    tasks = compute_findings(results)
    pooled = compute_pooled_comparisons(tasks)
    pooled_rows = list(map(build_pooled_row, pooled))
    has_few_pooled = len(pooled) <= _MAX_POOLED_ANSWER_COUNT
    pooled_answers = list(map(format_pooled_answer, pooled)) if has_few_pooled else []
    partial_notice = format_partial_notice(tasks)
    write_summary(tasks, pooled, directory)
    write_latex(tasks, pooled, directory / "summary.tex")

    for path in directory.glob("figures/*"):
        if _FIGURE_FILE_NAME.fullmatch(path.name):
            path.unlink()
    sections = [_build_section(task, number, directory) for number, task in enumerate(tasks, 1)]
    overview_path = directory / "figures/verdicts.png"
    overview = None
    if draw_overview(tasks, overview_path):
        overview = (_read_base64(overview_path), OVERVIEW_CAPTION)

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template(REPORT).render(
        sections=sections,
        overview=overview,
        partial_notice=partial_notice,
        pooled_answers=pooled_answers,
        pooled_rows=pooled_rows,
        aggregates=[_build_aggregate_row(aggregate) for aggregate in compute_aggregates(tasks)],
        status_counts=results["status"].value_counts().to_dict(),
        versions=sorted(set(results["versions"]) - {""}),
        metric_names=METRICS,
        min_seed_count=MIN_SEED_COUNT,
        format_interval=format_interval,
    )
    report_path = directory / REPORT
    report_path.write_text(page, encoding="utf-8")

    if not quiet:
        console = create_console(highlight=False, markup=False, emoji=False)
        if not console.is_terminal:
            console.width = _REDIRECTED_OUTPUT_WIDTH
        for section in sections:
            _print_section(section, console)
        if not has_few_pooled:
            console.print(Text("\nThe mean over tasks, in percent of each task's gap:\n", "bold"))
            console.print(_build_table(pooled_rows))
        for line in filter(None, [*pooled_answers, partial_notice]):
            console.print(Text(f"\n{line}", "bold"), soft_wrap=True)
        console.print(f"Report: {report_path}", soft_wrap=True)
    return report_path


def _read_base64(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def _build_aggregate_row(aggregate: Aggregate) -> dict[str, str]:
    spread = format_number(aggregate.spread)
    if aggregate.learn_spread and not math.isnan(aggregate.spread):
        spread = f"learned, starting at {spread}"
    return {
        "distribution": aggregate.distribution,
        "algorithm": aggregate.algorithm,
        "spread": spread,
        "metric": METRICS[aggregate.metric],
        "tasks": str(aggregate.task_count),
        "interquartile mean": format_interval(aggregate.score),
        "probability of improvement": format_interval(aggregate.improvement),
    }


def _build_section(task: Findings, number: int, directory: Path) -> _Section:
    slug = "-".join(re.findall(r"[a-z0-9]+", task.env.lower()))[:40]
    figures = draw_task_figures(task, directory / "figures" / f"{number}-{slug}")
    run_errors = [
        (status, f"{format_arm(task, arm)}, seed {seed}. {error}".strip())
        for arm in task.arms
        for status, seed, error in zip(
            arm.table["status"], arm.table["seed"], arm.table["error"], strict=True
        )
        if status in ("diverged", "failed")
    ]
    label_groups = task.runs.groupby("hyperparameters")["distribution"].unique()
    return _Section(
        task=task,
        answer=format_answer(task),
        figures=[(_read_base64(path), caption) for path, caption in figures],
        rows=[_build_arm_row(task, arm) for arm in task.arms],
        range_rows=build_range_rows(task),
        notes=compose_notes(task),
        run_errors=run_errors,
        labels_by_hyperparameters={
            str(text): ", ".join(labels) for text, labels in label_groups.items() if text
        },
    )


def _build_arm_row(task: Findings, arm: Arm) -> dict[str, str]:
    status_counts = collections.Counter(arm.table["status"])
    run_counts = [str(status_counts.total())]
    for status in ("diverged", "failed", "pending"):
        if status in status_counts:
            run_counts.append(f"{status_counts[status]} {status}")
    boundary_mass = arm.compute_mean("boundary_mass")
    return {
        "distribution": arm.distribution,
        task.spread_name: format_number(arm.spread),
        "runs": ", ".join(run_counts),
        task.metric_name: format_interval(arm.mean_return),
        f"against {task.reference}": format_interval(arm.difference, "+"),
        "verdict": format_verdict(arm),
        **format_known_cells(arm.comparison),
        "at equal realised spread": arm.matched_verdict or "",
        **{name: _format_failure_rate(failures) for name, failures in arm.failure_rates.items()},
        "realised spread": format_number(round(arm.compute_mean("realised_spread"), 3)),
        "boundary mass": "–" if math.isnan(boundary_mass) else f"{boundary_mass:.1%}",
        "overshoot": format_number(round(arm.compute_mean("overshoot"), 3)),
    }


def _format_failure_rate(failures: FailureRate) -> str:
    if math.isnan(failures.rate):
        return "–"
    return f"{failures.rate:.0%} *" if failures.is_significant else f"{failures.rate:.0%}"


def _build_table(rows: list[dict[str, str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False)
    columns = [column for column in rows[0] if column not in _HTML_ONLY_COLUMNS]
    for index, column in enumerate(columns):
        table.add_column(Text(column), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(row[column]) for column in columns))
    return table


def _print_section(section: _Section, console: Console) -> None:
    console.print(Text(f"\n{section.answer}\n", "bold"), soft_wrap=True)
    console.print(_build_table(section.rows))
    if section.range_rows:
        console.line()
        console.print(_build_table(section.range_rows))
    for note in section.notes:
        console.print(note, soft_wrap=True)
    for status, description in section.run_errors:
        if status == "failed":
            console.print(f"Failed: {description}", soft_wrap=True)
