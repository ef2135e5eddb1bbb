"""`summary.tex`: each task's arms and onsets as LaTeX tables, which need only `booktabs`."""

import re
from collections.abc import Sequence
from pathlib import Path

from .arms import Arm
from .findings import Findings
from .onsets import format_onsets
from .pooling import PooledComparison
from .statistics import format_interval, format_number
from .wording import (
    DEPENDENCE_MARK,
    build_pooled_row,
    build_range_rows,
    compose_notes,
    format_known_cells,
    format_partial_notice,
    format_verdict,
)

_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        # LaTeX's default font encoding has other glyphs at these code points.
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
        # The report's own symbols, so that a file of ASCII labels is ASCII.
        "−": "$-$",
        "–": r"\textendash{}",
        "×": r"$\times$",
        "“": "``",
        "”": "''",
        DEPENDENCE_MARK: r"$\ddagger$",
    }
)
_SHORT_HEADINGS = {"largest cost": "Max cost", "algorithm": "Alg.", "difference, %": "Difference"}
_WHITESPACE_OR_CONTROL = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_LIGATURE_START = re.compile(r"([-,])(?=\1)")


def write_latex(tasks: Sequence[Findings], pooled: Sequence[PooledComparison], path: Path) -> None:
    parts = list(map(_format_task, tasks))
    if pooled:
        rows = [_convert_row(build_pooled_row(entry)) for entry in pooled]
        parts.append(_format_table("Mean over tasks, in percent of the gap", rows, "lllrrlr"))
    if notice := format_partial_notice(tasks):
        parts.insert(0, _format_note(notice))
    path.write_text("\n".join(parts), encoding="utf-8")


def _convert_row(row: dict[str, str]) -> dict[str, str]:
    """Capitalise the headings. To fit a page, omit the direction, which the interval shows."""
    return {
        _SHORT_HEADINGS.get(heading, heading[0].upper() + heading[1:]): cell
        for heading, cell in row.items()
        if heading != "direction"
    }


def _format_note(note: str) -> str:
    return f"{{\\footnotesize\\noindent {escape_latex(note)}\\par}}\n"


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally on one line, also at the start of a table row."""
    escaped = _WHITESPACE_OR_CONTROL.sub(" ", text).strip().translate(_ESCAPES)
    escaped = _LIGATURE_START.sub(r"\1\\kern0pt", escaped)
    # The preceding \\ or \midrule would parse a leading [ or * as its own argument.
    return "{}" + escaped if escaped.startswith(("[", "*")) else escaped


def _format_task(task: Findings) -> str:
    title = f"{task.env}, {task.algorithm.upper()}: {task.metric_name}"
    arm_rows = [_build_row(task, arm) for arm in task.arms]
    text = _format_table(title, arm_rows, "lrrrrlr")
    text += "".join(map(_format_note, compose_notes(task)))
    if range_rows := build_range_rows(task):
        text += _format_table(title, list(map(_convert_row, range_rows)), "lrlr")
    onset_rows = [
        {"Policy": label, f"Its cost, by {task.spread_name}": format_onsets([onset])}
        for label, onsets in task.onsets.items()
        for onset in onsets
    ]
    if onset_rows:
        text += _format_table(title, onset_rows, "ll")
    return text


def _build_row(task: Findings, arm: Arm) -> dict[str, str]:
    return {
        "Policy": arm.distribution,
        task.spread_name.capitalize(): format_number(arm.spread),
        "Runs": str(len(arm.returns)),
        "Mean": format_number(arm.mean_return.mean),
        f"Against {task.reference}": format_interval(arm.difference, "+"),
        "Verdict": format_verdict(arm),
        **_convert_row(format_known_cells(arm.comparison)),
    }


def _format_table(title: str, rows: list[dict[str, str]], alignment: str) -> str:
    """Format `rows`, whose keys are the headings. `alignment` has a letter for each column."""
    lines = [
        r"\begin{center}\footnotesize\setlength{\tabcolsep}{2pt}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        rf"\multicolumn{{{len(alignment)}}}{{l}}{{{escape_latex(title)}}} \\",
        " & ".join(map(escape_latex, rows[0])) + r" \\",
        r"\midrule",
        *(" & ".join(map(escape_latex, row.values())) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{center}",
    ]
    return "\n".join(lines) + "\n"
