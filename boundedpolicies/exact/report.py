"""The exact map as files, and as text for a terminal."""

import math
from pathlib import Path

import pandas as pd

from .bias import TOLERANCES, BiasMap
from .figures import draw_best_values, draw_map, draw_tanh_densities
from .planning import best_values

_DRIFT_OPTIMA = (0.5, 1.0)


def write_map(exact: BiasMap, folder: str | Path) -> pd.DataFrame:
    """Write the map's thresholds and figures, and each family's optimal values on the Drift task.

    Args:
        exact: The result of `bias_map`.
        folder: The output directory, for thresholds.csv, best-values.csv and figures/.

    Returns:
        The tables of `best_values` for the optima 0.5 and 1, concatenated, with an optimum column.
    """
    output_directory = Path(folder)
    output_directory.mkdir(parents=True, exist_ok=True)
    family_names = exact.effects["distribution"].unique().tolist()
    values = pd.concat(
        best_values(
            optimum, distributions=family_names, distribution_kwargs=exact.distribution_kwargs
        ).assign(optimum=optimum)
        for optimum in _DRIFT_OPTIMA
    )
    values.to_csv(output_directory / "best-values.csv", index=False, float_format="%.4g")
    exact.thresholds().to_csv(output_directory / "thresholds.csv", index=False, float_format="%.2g")
    figure_directory = output_directory / "figures"
    draw_map(exact, figure_directory)
    draw_tanh_densities(figure_directory / "tanh-densities.png")
    draw_best_values(values, figure_directory / "best-values.png")
    return values


def format_reward_csv(exact: BiasMap, one_point: bool) -> str:
    """Format the reward's estimators as CSV, without spread and loc if `one_point` is true."""
    rows = exact.estimators.query("objective == 'reward'").drop(columns="objective")
    if one_point:
        rows = rows.drop(columns=["spread", "loc"])
    return _round_numbers(rows).to_csv(index=False, float_format="%.8g", lineterminator="\n")


def _round_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Round away the quadrature's error. Adding 0.0 converts a negative zero to zero."""
    numbers = table.select_dtypes("number")
    return table.assign(**{str(column): numbers[column].round(9) + 0.0 for column in numbers})


def format_point(exact: BiasMap) -> str:
    """Format the effects and the estimators of a map with one location and one spread."""
    effects = exact.effects.set_index("distribution")[list(TOLERANCES)]
    index_columns = ["distribution", "objective", "estimator", "parameter"]
    estimators = exact.estimators.set_index(index_columns)[["gradient", "bias", "variance"]]
    return "\n\n".join(
        _round_numbers(table.round(4)).to_string() for table in (effects, estimators)
    )


def _format_threshold(spread: float) -> str:
    if spread == 0:
        return "always"
    if spread == math.inf:
        return "never"
    return f"{spread:.2g}"


def format_map(exact: BiasMap, values: pd.DataFrame) -> str:
    """Format the map's thresholds, its unbiased estimators, and `values` from `write_map`."""
    thresholds = exact.thresholds()
    exceeds_tolerance = thresholds.groupby("effect")["spread"].transform("min") < math.inf
    threshold_table = (
        thresholds[exceeds_tolerance]
        .assign(spread=thresholds["spread"].map(_format_threshold))
        .pivot_table("spread", ["effect", "tolerance", "loc"], "distribution", "first", sort=False)
    )
    unbiased_lines = [
        f"  {estimator}: {', '.join(family_names) or 'none'}"
        for estimator, family_names in exact.unbiased().items()
    ]
    value_table = values.dropna().pivot_table(
        "soft_value", ["optimum", "spread"], "distribution", sort=False
    )
    unrestricted_values = values[values["spread"].isna()].set_index("optimum")["soft_value"]
    value_table["unrestricted"] = unrestricted_values.reindex(value_table.index, level="optimum")
    return "\n".join(
        [
            "The spread at which each effect, or estimator's bias, first exceeds its tolerance:\n",
            threshold_table.fillna("–").to_string(),
            "\nFamilies in which each estimator is unbiased over the whole map:\n",
            *unbiased_lines,
            "\nThe best soft value on the Drift task (temperature 0.1, discount 0.9):\n",
            value_table.round(2).to_string(),
        ]
    )
