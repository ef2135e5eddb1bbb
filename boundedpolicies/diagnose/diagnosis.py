"""The result of `diagnose`, with its text and figure output."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table
from rich.text import Text

from ..errors import InputError, format_unknown_name
from .verdicts import Problem

_SPARKLINE_BARS = " ▁▂▃▄▅▆▇█"
_IMAGE_SUFFIXES = (".png", ".pdf", ".svg")
_COLUMN_FORMATS = {
    "boundary_mass": ("boundary\nmass", ".1%"),
    "overshoot": ("over-\nshoot", ".3f"),
    "realised_spread": ("realised\nspread", ".3f"),
    "box_in_use": ("box\nin use", ".1%"),
    "naive_log_density": ("log p,\nnaive", ".2f"),
    "log_density": ("log p,\ntrue", ".2f"),
}


@dataclass(frozen=True)
class Diagnosis:
    """One agent's measures and problems. `rich.print` shows them.

    Attributes:
        algorithm: The name of the model's class.
        distribution: The name of the policy's family, or of the one that it is equivalent to.
        episodes: The number of episodes in each mean return.
        normalised: Whether observation statistics were applied.
        dimensions: One row of measures for each action dimension with low < high, indexed by
            its position in the flattened action.
        returns: The mean returns of the "deterministic", "stochastic" and "random" policies.
        problems: The detected problems. If there is none, `healthy` is true.
    """

    algorithm: str
    distribution: str
    episodes: int
    normalised: bool
    dimensions: pd.DataFrame
    returns: dict[str, float]
    problems: list[Problem]

    @property
    def healthy(self) -> bool:
        """Whether no problem was detected."""
        return not self.problems

    def __rich_console__(
        self, console: Console, options: ConsoleOptions
    ) -> Iterator[RenderableType]:
        preposition = "with" if self.normalised else "without"
        yield Text(
            f"{self.algorithm}, acting as {self.distribution}, over {self.episodes} episodes, "
            f"{preposition} observation statistics.\n"
        )
        table = Table(
            "dim", "actions,\nlow to high", box=box.SIMPLE_HEAD, show_edge=False, padding=0
        )
        columns = {
            name: column for name, column in _COLUMN_FORMATS.items() if name in self.dimensions
        }
        for title, _ in columns.values():
            table.add_column(title, justify="right")
        for index, row in self.dimensions.iterrows():
            cells = [format(row[name], spec) for name, (_, spec) in columns.items()]
            table.add_row(str(index), f"|{_format_sparkline(row['histogram'])}|", *cells)
        yield table
        returns = ", ".join(f"{value:,.4g} {policy}" for policy, value in self.returns.items())
        yield Text(f"\nReturn: {returns}.\n")
        if self.healthy:
            yield Text("Verdict: healthy. No problem with the action bounds was detected.", "bold")
        for problem in self.problems:
            yield Text(f"Verdict: {problem.finding}", "bold")
            yield Text(f"Try: {problem.advice}")
            if problem.call:
                yield from _format_call(problem.call, options.max_width)

    def draw(self, path: str | Path) -> None:
        """Save a histogram of each dimension's executed actions.

        Args:
            path: The output file. Its suffix selects the format: .png, .pdf or .svg.
        """
        from ..analysis import style  # Deferred, because Matplotlib is slow to import.

        if Path(path).suffix.lower() not in _IMAGE_SUFFIXES:
            raise InputError(
                format_unknown_name("image format", Path(path).suffix, _IMAGE_SUFFIXES)
            )
        dimension_count = len(self.dimensions)
        column_count = min(4, dimension_count)
        row_count = math.ceil(dimension_count / column_count)
        with style.create_figure(Path(path), row_count, column_count, 2.6, 2) as grid:
            for axes, (index, row) in zip(grid.flat, self.dimensions.iterrows(), strict=False):
                bin_edges = np.linspace(row["low"], row["high"], len(row["histogram"]) + 1)
                axes.stairs(row["histogram"], bin_edges, fill=True)
                axes.set(title=f"dimension {index}", xlabel="action")
            for axes in grid[:, 0]:
                axes.set_ylabel("fraction of actions")
            for axes in grid.flat[dimension_count:]:
                axes.set_axis_off()


def _format_call(call: str, width: int) -> Iterator[Text]:
    """Keep a trailing comment valid Python when the lines wrap."""
    code, _, comment = call.partition("  # ")
    yield Text(f"Next: {code}")
    for line in textwrap.wrap(comment, width, initial_indent="# ", subsequent_indent="# "):
        yield Text(line)


def _format_sparkline(fractions: np.ndarray) -> str:
    heights = fractions.reshape(20, -1).sum(axis=1)
    bar_indices = np.ceil(8 * heights / heights.max()).astype(int)
    return "".join(_SPARKLINE_BARS[index] for index in bar_indices)
