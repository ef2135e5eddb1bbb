"""The style that every figure shares."""

import contextlib
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from .fonts import apply_fallback_fonts, escape_missing_glyphs

# Okabe and Ito's palette, which stays distinct under colour blindness.
_FAMILY_COLOURS = {
    "tanh": "#0072B2",
    "clipped": "#E69F00",
    "clipped-naive": "#D55E00",
    "beta": "#009E73",
    "beta-wide": "#332288",
    "clipped-misscored": "#661100",
    "truncated": "#CC79A7",
    "tanh-naive": "#56B4E9",
    "stock": "#000000",
}
_OTHER_COLOURS = ("#882255", "#999933", "#44AA99", "#777777", "#AA4499", "#117733", "#DDCC77")

_MAX_LEGEND_LINE_LENGTH = 70
_MAX_TICK_COUNT = 8
_DPI = 120
#: Of Matplotlib's own labels. A user's label may start with an underscore too.
_UNLABELLED_PREFIXES = ("_child", "_nolegend_")

_RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals refuse Type 3 fonts.
    # The PDF backend sizes its font subsets by this key. With 3, a "−" costs a second subset.
    "ps.fonttype": 42,
    "text.parse_math": False,  # Labels are users' text.
}


def assign_colours(names: Iterable[str]) -> dict[str, str]:
    """Map each distribution label to a colour. A built-in family always has the same one."""
    other_colours = itertools.cycle(_OTHER_COLOURS)
    return {name: _FAMILY_COLOURS.get(name) or next(other_colours) for name in dict.fromkeys(names)}


@contextlib.contextmanager
def create_figure(
    path: Path,
    rows: int,
    columns: int,
    width: float = 3.3,
    height: float = 2.7,
    pdf: bool = False,
    **options: Any,
) -> Iterator[Any]:
    """Yield axes of shape (rows, columns), and save them with one legend of all labelled lines.

    Args:
        path: The image file.
        width: The width of one column, in inches.
        height: The height of one row, in inches.
        pdf: Also save a PDF beside `path`.
        options: Keyword arguments of `Figure.subplots`.
    """
    with mpl.rc_context(_RC_PARAMS):
        size = (max(6.5, width * columns), height * rows + 0.4)
        layout_engine = ConstrainedLayoutEngine()
        fig = Figure(size, dpi=_DPI, layout=layout_engine)
        # One canvas for the layout and the PNG, since text metrics are cached for each renderer.
        FigureCanvasAgg(fig)
        grid = fig.subplots(rows, columns, squeeze=False, **options)
        yield grid
        _add_legend(fig, grid.flat)
        apply_fallback_fonts(fig)
        # With a layout engine, each savefig would repeat the layout and draw the figure twice.
        layout_engine.execute(fig)
        fig.set_layout_engine(None)
        path.parent.mkdir(parents=True, exist_ok=True)
        fig.savefig(path, dpi=_DPI)
        if pdf:
            fig.savefig(path.with_suffix(".pdf"))


def _add_legend(fig: Figure, all_axes: Iterable[Axes]) -> None:
    lines_by_label = {
        str(line.get_label()): line
        for axes in all_axes
        for line in axes.get_lines()
        if not str(line.get_label()).startswith(_UNLABELLED_PREFIXES)
    }
    if not lines_by_label:
        return
    labels = [
        textwrap.fill(escape_missing_glyphs(label), _MAX_LEGEND_LINE_LENGTH)
        for label in lines_by_label
    ]
    line_length = min(_MAX_LEGEND_LINE_LENGTH, max(map(len, labels)))
    column_inches = max(1.4, 0.6 + 0.06 * line_length)
    column_count = min(int(fig.get_figwidth() / column_inches), len(labels))
    row_count = math.ceil(len(labels) / column_count)
    fig.set_figheight(fig.get_figheight() + 0.2 * (row_count - 1))
    fig.legend(lines_by_label.values(), labels, loc="outside lower center", ncols=column_count)


def set_log_axis(axes: Axes, ticks: Sequence[float] = (), which: str = "x") -> None:
    """Make the "x" or "y" axis logarithmic, with decimal labels at `ticks` if they are few."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    if 0 < len(ticks) <= _MAX_TICK_COUNT:
        axis.set_ticks(ticks)
    else:
        axis.set_major_locator(mpl.ticker.LogLocator(subs=(1, 3)))
    axis.set_major_formatter("{x:.3g}")
    axis.set_minor_locator(mpl.ticker.NullLocator())
