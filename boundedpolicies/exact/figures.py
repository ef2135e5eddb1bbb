"""The exact map's figures."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm

from ..analysis import style
from ..distributions import NaiveTanhGaussian
from .bias import BIAS_TOLERANCE, TOLERANCES, BiasMap

_VARIANCE_RATIO_TOLERANCE = 2.0
#: A heat map's colours span this factor on each side of the tolerance.
_COLOUR_RANGE_FACTOR = 30


def draw_map(exact: BiasMap, output_directory: Path) -> None:
    """Write effects.png, bias.png and variance.png to `output_directory`."""
    sizes = exact.sizes()
    _draw_heat_maps(sizes, TOLERANCES, output_directory / "effects.png", "size")

    bias_tolerances = {
        str(name): BIAS_TOLERANCE
        for name in sizes
        if name not in TOLERANCES and sizes[name].max() > BIAS_TOLERANCE
    }
    _draw_heat_maps(sizes, bias_tolerances, output_directory / "bias.png", "bias")

    estimators = exact.estimators.query("objective == 'reward' and estimator != 'deterministic'")
    variances = estimators.pivot_table(
        "variance", ["distribution", "spread", "loc"], "estimator", aggfunc="sum", sort=False
    )
    variances += 1e-9  # Avoid 0 / 0: every variance is zero for a location far outside the bounds.
    score_variances = variances.pop("score")
    ratios = variances.div(score_variances, axis=0)
    ratio_tolerances = dict.fromkeys(map(str, ratios), _VARIANCE_RATIO_TOLERANCE)
    _draw_heat_maps(
        ratios, ratio_tolerances, output_directory / "variance.png", "variance ÷ score's"
    )


def _draw_heat_maps(
    magnitudes: pd.DataFrame, tolerances: Mapping[str, float], path: Path, colour_bar_label: str
) -> None:
    """Draw a row of heat maps for each key of `tolerances`, with a column for each family."""
    if not tolerances:
        return
    family_names = magnitudes.index.unique("distribution")
    with style.create_figure(
        path, len(tolerances), len(family_names), 1.9, 1.75, sharex=True, sharey=True
    ) as grid:
        # One call suffices, because it applies to every shared axis.
        style.set_log_axis(grid[0, 0], (0.01, 0.1, 1))
        for row, (quantity, tolerance) in zip(grid, tolerances.items(), strict=True):
            norm = LogNorm(
                tolerance / _COLOUR_RANGE_FACTOR, tolerance * _COLOUR_RANGE_FACTOR, clip=True
            )
            for axes, name in zip(row, family_names, strict=True):
                table = magnitudes[quantity].xs(name).unstack("spread")
                mesh = _draw_heat_map(axes, table, norm, tolerance)
                axes.set(xlabel="spread", ylabel=f"{quantity.replace('_', ' ')}\nloc")
                axes.label_outer()
            ticks = [tolerance / 10, tolerance, tolerance * 10]
            colour_bar = row[0].figure.colorbar(
                mesh, ax=row, label=colour_bar_label, ticks=ticks, format="{x:g}", pad=0.01
            )
            colour_bar.ax.axhline(tolerance, color="black")
            colour_bar.minorticks_off()
        for axes, name in zip(grid[0], family_names, strict=True):
            axes.set_title(name)


def _draw_heat_map(axes: Axes, table: pd.DataFrame, norm: LogNorm, tolerance: float) -> QuadMesh:
    """Draw `table`, with shape (locations, spreads), and the contour at `tolerance`."""
    spreads = table.columns
    locations = table.index
    values = np.maximum(table.to_numpy(), norm.vmin or 0)
    mesh = axes.pcolormesh(spreads, locations, values, norm=norm, cmap="RdBu_r", shading="gouraud")
    if np.isnan(values).all():
        axes.text(0.5, 0.5, "does not apply", ha="center", color="0.5", transform=axes.transAxes)
    elif values.min() < tolerance < values.max():
        axes.contour(
            spreads, locations, np.log(values), [np.log(tolerance)], colors="black", linestyles="-"
        )
    return mesh


def draw_tanh_densities(path: Path) -> None:
    """Write a figure of the tanh-Gaussian's density, with and without its Jacobian, to `path`."""
    actions = torch.linspace(-4, 4, 801, dtype=torch.float64).tanh()
    with style.create_figure(path, 1, 3, sharey=True) as (row,):
        for axes, scale in zip(row, (0.5, 1, 2), strict=True):
            naive = NaiveTanhGaussian(actions.new_zeros(()), scale)
            axes.plot(actions, naive.corrected().log_prob(actions).exp(), "-", label="corrected")
            axes.plot(actions, naive.log_prob(actions).exp(), "--", label="naive")
            axes.set(title=f"σ = {scale}", xlabel="action", ylabel="density", ylim=(0, 2))
            axes.label_outer()


def draw_best_values(values: pd.DataFrame, path: Path) -> None:
    """Write a figure of `values`, the table that `write_map` returns, to `path`."""
    tasks = values.groupby("optimum")
    with style.create_figure(path, 1, len(tasks), 4.2, 3.0) as (row,):
        for axes, (optimum, table) in zip(row, tasks, strict=True):
            palette = style.assign_colours(table.dropna()["distribution"])
            for name, rows in table.groupby("distribution", sort=False):
                if name in palette:
                    colour = palette[str(name)]
                    axes.plot(rows["spread"], rows["soft_value"], "o-", c=colour, ms=3, label=name)
                else:  # The unrestricted optimum has no spread.
                    axes.axhline(rows["soft_value"].item(), color="0.4", linestyle=":", label=name)
            style.set_log_axis(axes, table["spread"].dropna().unique().tolist())
            axes.set(title=f"optimum {optimum:g}", xlabel="fixed spread", ylabel="best soft value")
