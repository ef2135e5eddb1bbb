"""A task's figures: returns, learning curves and action histograms."""

import math
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from . import style
from .arms import Arm, group_by_distribution
from .findings import Findings
from .fonts import escape_missing_glyphs
from .statistics import Interval, compute_bootstrap_interval

_MAX_PANEL_COUNT = 5
_MAX_DIMENSION_COUNT = 8
_BIN_COUNT = 40
_MAX_TICK_LABEL_LENGTH = 24
_MAX_AXIS_LABEL_LENGTH = 28


def draw_task_figures(task: Findings, path_prefix: Path) -> Iterator[tuple[Path, str]]:
    """Draw each figure that `task` has data for, as PNG and PDF. Yield its PNG and its caption."""
    if not any(len(arm.returns) for arm in task.arms):
        return
    path = Path(f"{path_prefix}-return.png")
    yield path, _draw_returns(task, path)
    if any(task.runs["evaluations"]) or any(task.runs["curve"]):
        path = Path(f"{path_prefix}-curve.png")
        yield path, _draw_learning_curves(task, path)
    if any(task.runs["histograms"]) or any(task.runs["histogram"]):
        path = Path(f"{path_prefix}-histogram.png")
        yield path, _draw_histograms(task, path)


def _get_colours(task: Findings) -> dict[str, str]:
    return style.assign_colours(arm.distribution for arm in task.arms)


def _is_spread_sweep(task: Findings) -> bool:
    return any(len(arms) > 1 for arms in group_by_distribution(task.arms).values())


def _get_spreads(task: Findings) -> list[float]:
    return sorted(task.runs["spread"].dropna().unique())


def _select_panels(task: Findings) -> dict[str, list[Arm]]:
    """Return the arms by panel title, for at most _MAX_PANEL_COUNT evenly spaced spreads."""
    if not _is_spread_sweep(task):
        return {"": task.arms}
    spreads = _get_spreads(task)
    panel_count = min(len(spreads), _MAX_PANEL_COUNT)
    panels = {}
    for index in np.linspace(0, len(spreads) - 1, panel_count).round().astype(int):
        arms = [arm for arm in task.arms if arm.spread == spreads[index] or math.isnan(arm.spread)]
        panels[f"{task.spread_name} {spreads[index]:g}"] = arms
    return panels


def _draw_returns(task: Findings, path: Path) -> str:
    metric_label = textwrap.fill(task.metric_name, _MAX_AXIS_LABEL_LENGTH)
    with style.create_figure(path, 1, 3, pdf=True) as grid:
        spread_axes, realised_spread_axes, boundary_mass_axes = grid[0]

        _plot_against_spread(spread_axes, task, {arm: arm.mean_return for arm in task.arms})
        if task.runs["random_return"].notna().any():
            baseline = task.equivalence_margin.baseline
            spread_axes.axhline(baseline, color="0.6", linestyle=":", label="random policy")
        spread_axes.set_ylabel(metric_label)

        colours = _get_colours(task)
        for label, arms in group_by_distribution(task.arms).items():
            spreads = [arm.compute_mean("realised_spread") for arm in arms]
            returns = [arm.mean_return for arm in arms]
            _plot_intervals(realised_spread_axes, spreads, returns, label, colours[label])
        realised_spread_axes.set(xlabel="realised spread", ylabel=metric_label)
        realised_spread_axes.set_xlim(0, 1.05 * max(realised_spread_axes.get_xlim()))
        realised_spread_axes.locator_params(axis="x", nbins=4)  # Labels such as 0.0005 are wide.

        masses = {arm: compute_bootstrap_interval(arm.table["boundary_mass"]) for arm in task.arms}
        _plot_against_spread(boundary_mass_axes, task, masses)
        boundary_mass_axes.set(ylabel="boundary mass", ylim=(-0.03, 1.03))
    return "Means over seeds, with 95% bootstrap intervals."


def _plot_intervals(
    axes: Axes, positions: list[float], intervals: list[Interval], label: str, colour: str
) -> None:
    means, lows, highs = np.array(intervals).T
    axes.plot(positions, means, "o-", color=colour, label=label, markersize=4, linewidth=1.3)
    axes.vlines(positions, lows, highs, color=colour, linewidth=1.3, alpha=0.6)


def _plot_against_spread(axes: Axes, task: Findings, estimates: dict[Arm, Interval]) -> None:
    """Plot `estimates` by spread or, if each distribution has one arm, by distribution."""
    families = group_by_distribution(task.arms)
    colours = _get_colours(task)
    is_sweep = _is_spread_sweep(task)
    for index, (label, arms) in enumerate(families.items()):
        intervals = [estimates[arm] for arm in arms]
        if not is_sweep:
            _plot_intervals(axes, [index], intervals, label, colours[label])
        elif math.isnan(arms[0].spread):
            axes.axhline(intervals[0].mean, color=colours[label], linewidth=1, label=label)
        else:
            # Shift each distribution along the log axis, so that intervals do not overlap.
            shift_factor = 1.035 ** (index - (len(families) - 1) / 2)
            positions = [arm.spread * shift_factor for arm in arms]
            _plot_intervals(axes, positions, intervals, label, colours[label])
    if is_sweep:
        style.set_log_axis(axes, _get_spreads(task))
        axes.set_xlabel(f"{task.spread_name} (σ ÷ range)")
    else:
        tick_labels = [escape_missing_glyphs(label) for label in families]
        axes.set(xlabel="policy", xlim=(-0.5, len(families) - 0.5))
        if max(map(len, tick_labels)) > _MAX_TICK_LABEL_LENGTH:
            tick_labels = [""] * len(tick_labels)
            axes.set_xlabel("policy, in the legend's order")
        if sum(map(len, tick_labels)) > _MAX_TICK_LABEL_LENGTH:
            axes.set_xticks(range(len(families)), tick_labels, rotation=40, ha="right")
        else:
            axes.set_xticks(range(len(families)), tick_labels)


def _draw_learning_curves(task: Findings, path: Path) -> str:
    if any(task.runs["evaluations"]):
        column = "evaluations"
        return_name = "evaluation return"
    else:
        column = "curve"
        return_name = "training return"
    panels = _select_panels(task)
    colours = _get_colours(task)
    width = 10 / max(3, len(panels))
    with style.create_figure(path, 1, len(panels), width, pdf=True, sharey=True) as grid:
        for axes, (title, arms) in zip(grid[0], panels.items(), strict=True):
            for arm in arms:
                curves = pd.DataFrame([curve for curve in arm.table[column] if curve])
                if not curves.empty:
                    _plot_curve(axes, arm, curves, colours[arm.distribution])
            axes.set(title=title, xlabel="training steps, in thousands")
            axes.set_ylabel(f"{return_name}\n(band: quartiles)")
            axes.label_outer()
    return f"Learning curves: the {return_name}, over seeds."


def _plot_curve(axes: Axes, arm: Arm, curves: pd.DataFrame, colour: str) -> None:
    """Plot the mean and quartiles of `curves`, of shape (n_seeds, n_spans)."""
    span_count = curves.shape[1]
    has_episode = curves.notna().any().to_numpy()
    span_ends = np.arange(1, span_count + 1) / span_count * arm.compute_mean("steps")
    thousand_steps = span_ends[has_episode] / 1000
    # A span in which a seed finished no episode takes that seed's next return, or else its last.
    returns = curves.bfill(axis=1).ffill(axis=1).dropna().to_numpy()[:, has_episode]
    if returns.size:
        low, high = np.quantile(returns, [0.25, 0.75], axis=0)
        axes.plot(thousand_steps, returns.mean(axis=0), color=colour, label=arm.distribution)
        axes.fill_between(thousand_steps, low, high, color=colour, alpha=0.12, linewidth=0)


def _draw_histograms(task: Findings, path: Path) -> str:
    dimension_count = max(map(len, task.runs["histograms"])) // _BIN_COUNT
    column = "histograms" if dimension_count else "histogram"
    row_count = min(max(dimension_count, 1), _MAX_DIMENSION_COUNT)
    panels = _select_panels(task)
    colours = _get_colours(task)
    width = 10 / max(3, len(panels))
    height = 2.7 if row_count == 1 else 1.6
    with style.create_figure(
        path, row_count, len(panels), width, height, pdf=True, sharey=True
    ) as grid:
        # The y axis is shared, and each call would visit every axes again.
        style.set_log_axis(grid[0, 0], (0.001, 0.01, 0.1, 1), "y")
        grid[0, 0].set_ylim(5e-4, 1)
        for dimension, row in enumerate(grid):
            bins = slice(dimension * _BIN_COUNT, (dimension + 1) * _BIN_COUNT)
            for axes, (title, arms) in zip(row, panels.items(), strict=True):
                for arm in arms:
                    histograms = pd.DataFrame(
                        [values[bins] for values in arm.table[column] if values]
                    )
                    if not histograms.empty:
                        _plot_histogram(axes, arm, histograms, colours[arm.distribution])
                axes.set(title="" if dimension else title, xlabel="action, scaled to [−1, 1]")
                if row_count == 1:
                    axes.set_ylabel("fraction of actions")
                else:
                    axes.set_ylabel(f"fraction in\ndimension {dimension}")
                axes.label_outer()
    caption = "Executed actions of the trained stochastic policies."
    if dimension_count > row_count:
        caption += f" The first {row_count} of {dimension_count:,} dimensions."
    return caption


def _plot_histogram(axes: Axes, arm: Arm, histograms: pd.DataFrame, colour: str) -> None:
    """Plot the mean of `histograms`, of shape (n_seeds, n_bins), as steps over [−1, 1]."""
    edges = np.linspace(-1, 1, histograms.shape[1] + 1)
    heights = np.repeat(histograms.mean().clip(lower=1e-4).to_numpy(), 2)
    axes.plot(np.repeat(edges, 2)[1:-1], heights, color=colour, label=arm.distribution)
