"""One figure of a study's verdicts: a panel for each policy, of task by spread."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from . import style
from .arms import Arm, group_by_distribution
from .findings import Findings
from .fonts import escape_missing_glyphs
from .statistics import format_number
from .wording import DEPENDENCE_MARK

_VERDICT_COLOURS = {
    "worse": "#E8926B",
    "lower, size undecided": "#F8DCCE",
    "undecided": "#FFFFFF",
    "higher, size undecided": "#D5EFE7",
    "not worse": "#CFE6F5",
    "equivalent": "#8CC4E8",
    "better": "#66C5AB",
    "unlearned": "#BBBBBB",
    "pending": "#EEEEEE",
}
_MAX_COLUMN_COUNT = 3
_MAX_ANNOTATED_CELL_COUNT = 400
_MAX_TICK_COUNT = 8
OVERVIEW_CAPTION = (
    "Each policy against the reference. A cell has the difference and, below it, the largest cost "
    "that the data allow, both in percent of the gap from a random policy to the task's best mean."
)


def draw_overview(tasks: Sequence[Findings], path: Path) -> bool:
    """Draw the verdicts of `tasks` to `path` and as PDF. Return False if there are none."""
    arms = [arm for task in tasks for arm in task.compared_arms]
    if not arms:
        return False
    labels = list(group_by_distribution(arms))
    task_labels = _build_task_labels(tasks)
    row_count = math.ceil(len(labels) / _MAX_COLUMN_COUNT)
    column_count = math.ceil(len(labels) / row_count)
    width = 3.3 + 0.07 * max(map(len, task_labels)) / column_count
    height = 1.3 + 0.36 * min(len(tasks), 40)
    is_annotated = len(arms) <= _MAX_ANNOTATED_CELL_COUNT
    title = "Verdicts by " + " or ".join(dict.fromkeys(task.metric_name for task in tasks))
    references = {task.reference for task in tasks if task.compared_arms}
    if len(references) == 1:
        title += f", against {escape_missing_glyphs(*references)}"
    if any(task.pending_count for task in tasks):
        title += " (partial)"
    if is_annotated:
        title += "\ndifference and largest cost, in % of the best mean's gain over a random policy"
    if is_annotated and any(arm.depends_on_evaluation_action for arm in arms):
        title += f"\n{DEPENDENCE_MARK} depends on the evaluation action"

    with style.create_figure(
        path, row_count, column_count, width, height, pdf=True, sharey=True
    ) as grid:
        first_axes = grid[0, 0]
        first_axes.figure.suptitle(title, fontsize=9)
        first_axes.set_yticks(range(len(tasks)), task_labels)
        first_axes.set_ylabel("task")
        first_axes.set_ylim(len(tasks) - 0.5, -0.5)
        for axes, label in zip(grid.flat, labels, strict=False):
            _draw_panel(axes, tasks, label, is_annotated)
        for axes in grid.flat[len(labels) :]:
            axes.set_axis_off()
        for verdict, colour in _VERDICT_COLOURS.items():
            if any(_get_legend_label(arm) == verdict for arm in arms):
                first_axes.plot([], [], "s", color=colour, mec="0.5", markersize=9, label=verdict)
    return True


def _get_legend_label(arm: Arm) -> str:
    if arm.comparison and arm.verdict == "undecided" and arm.comparison.direction:
        return f"{arm.comparison.direction}, size undecided"
    return str(arm.verdict)


def _build_task_labels(tasks: Sequence[Findings]) -> list[str]:
    """Label each task by its environment, and by each other setting that differs among `tasks`."""
    optional_columns = [
        [task.algorithm for task in tasks],
        ["learned spread" if task.learn_spread else "fixed spread" for task in tasks],
        [task.metric_name for task in tasks],
    ]
    columns = [[task.env for task in tasks]]
    columns += [column for column in optional_columns if len(set(column)) > 1]
    return [escape_missing_glyphs(", ".join(parts)) for parts in zip(*columns, strict=True)]


def _draw_panel(axes: Axes, tasks: Sequence[Findings], label: str, is_annotated: bool) -> None:
    """Draw the verdicts of the distribution `label`: a row for each task, a column each spread."""
    cells = [
        (row, task, arm)
        for row, task in enumerate(tasks)
        for arm in task.compared_arms
        if arm.distribution == label
    ]
    spreads = sorted(arm.spread for _, _, arm in cells)
    spread_labels = list(dict.fromkeys(map(format_number, spreads)))
    for row, task, arm in cells:
        column = spread_labels.index(format_number(arm.spread))
        colour = _VERDICT_COLOURS[_get_legend_label(arm)]
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fc=colour, ec="0.7"))
        if is_annotated and arm.difference and task.equivalence_margin.gain:
            percent = round(100 * arm.difference.mean / task.equivalence_margin.gain, 0)
            text = format_number(percent, "+") if percent else "0"
            if arm.depends_on_evaluation_action:
                text += DEPENDENCE_MARK
            axes.text(column, row, text, ha="center", va="bottom", fontsize=8)
            if arm.comparison and math.isfinite(arm.comparison.max_cost):
                max_cost = math.ceil(100 * arm.comparison.max_cost / task.equivalence_margin.gain)
                bound = f"cost ≤ {max_cost}" if len(spread_labels) < 5 else f"≤ {max_cost}"
                axes.text(column, row + 0.08, bound, ha="center", va="top", fontsize=6.5)
    tick_step = math.ceil(len(spread_labels) / _MAX_TICK_COUNT)
    tick_labels = [text.replace(format_number(math.nan), "its own") for text in spread_labels]
    axes.set_xticks(range(0, len(spread_labels), tick_step), tick_labels[::tick_step])
    axes.set_xlim(-0.5, len(spread_labels) - 0.5)
    axes.set_xlabel(" or ".join(dict.fromkeys(task.spread_name for _, task, _ in cells)))
    axes.set_title(textwrap.fill(escape_missing_glyphs(label), 36))
