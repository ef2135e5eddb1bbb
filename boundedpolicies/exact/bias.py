"""The exact map of boundary bias, as tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import InputError
from ..heads import Head
from ..heads.registry import configure_families, get_exact_families
from .estimators import PARAMETERS, EstimatorStatistics, Quadrature, Reward

LOCATIONS = tuple(np.linspace(0, 2, 21).round(1))
SPREADS = tuple(np.geomspace(0.01, 1, 21))

#: For each effect, the magnitude above which the map reports it.
TOLERANCES = {
    "boundary_mass": 0.05,
    "mean_shift": 0.02,
    "zero_pathwise_share": 0.05,
    "naive_entropy_error": 0.1,
}
#: The same for an estimator's bias, measured by its Euclidean norm over both parameters.
BIAS_TOLERANCE = 0.05

#: A smaller bias cannot be distinguished from the quadrature's error.
_QUADRATURE_TOLERANCE = 1e-4
_MAX_ABS_LOCATION = 8
_POINT_COLUMNS = ["distribution", "spread", "loc"]
_ESTIMATOR_COLUMNS = ["objective", "estimator", "parameter", "gradient", "bias", "variance"]


@dataclass(frozen=True)
class BiasMap:
    """Exact values at each point of a grid.

    Attributes:
        effects: One row for each distribution, spread and loc, with a column for each effect.
        estimators: One row for each of those points, objective, estimator and parameter, with the
            true `gradient` and the estimator's `bias` and `variance`.
        distribution_kwargs: The options that the families were configured with.
    """

    effects: pd.DataFrame
    estimators: pd.DataFrame
    distribution_kwargs: Mapping[str, Any] | None = None

    def sizes(self) -> pd.DataFrame:
        """Compute the magnitude of each effect and the norm of each estimator's bias.

        Returns:
            A table indexed by distribution, spread and loc, with one column for each of them.
        """
        table = self.estimators
        estimator_names = table["objective"] + ": " + table["estimator"]
        group_keys = [*(table[column] for column in _POINT_COLUMNS), estimator_names]
        squared_norms = table["bias"].pow(2).groupby(group_keys, sort=False).sum()
        bias_norms = squared_norms.pow(0.5).unstack(sort=False)
        return self.effects.set_index(_POINT_COLUMNS).abs().join(bias_norms)

    def thresholds(self, locations: Sequence[float] = (0.0, 0.5, 0.9)) -> pd.DataFrame:
        """Compute the smallest spread at which each effect exceeds its tolerance.

        Args:
            locations: The values of loc to report, among those that were mapped.

        Returns:
            A table with the columns distribution, effect, tolerance, loc and spread. The spread is
            0 if the smallest one mapped already exceeds the tolerance, and infinite if none does.
        """
        rows = []
        for (distribution, loc), sizes in self.sizes().groupby(["distribution", "loc"], sort=False):
            if loc not in locations:
                continue
            for effect in sizes.dropna(axis=1):
                tolerance = TOLERANCES.get(str(effect), BIAS_TOLERANCE)
                magnitudes = sizes[effect].droplevel(["distribution", "loc"])
                spread = _interpolate_threshold(magnitudes, tolerance)
                rows.append((distribution, effect, tolerance, loc, spread))
        return pd.DataFrame(rows, columns=["distribution", "effect", "tolerance", "loc", "spread"])

    def unbiased(self) -> dict[str, list[str]]:
        """List, for each estimator, the families in which it is unbiased at every point."""
        bias_norms = self.sizes().drop(columns=list(TOLERANCES))
        max_norms = bias_norms.groupby("distribution", sort=False).max()
        return {
            str(estimator): list(max_norms.index[max_norms[estimator] < _QUADRATURE_TOLERANCE])
            for estimator in max_norms
        }


def _interpolate_threshold(magnitudes: pd.Series[float], tolerance: float) -> float:
    """Find the spread at which `magnitudes`, indexed by spread, first exceeds `tolerance`.

    The interpolation is linear on log-log axes.
    """
    exceeding_indices = np.flatnonzero(magnitudes > tolerance)
    if len(exceeding_indices) == 0:
        return math.inf
    first_index = exceeding_indices[0]
    if first_index == 0:
        return 0.0
    bracket = magnitudes.iloc[first_index - 1 : first_index + 1]
    log_magnitudes = np.log(np.maximum(bracket.to_numpy(), 1e-12))
    return float(np.exp(np.interp(math.log(tolerance), log_magnitudes, np.log(bracket.index))))


def bias_map(
    locations: Sequence[float] = LOCATIONS,
    spreads: Sequence[float] = SPREADS,
    *,
    optimum: float = 0.5,
    reward: Reward | None = None,
    distributions: Sequence[str] | None = None,
    distribution_kwargs: Mapping[str, Any] | None = None,
) -> BiasMap:
    """Compute every effect and estimator at each location and spread, for actions in [−1, 1].

    Args:
        locations: Values of the policy's location output, before any bounding, in [−8, 8].
        spreads: Values of σ ÷ action range.
        optimum: The action that maximises the default reward.
        reward: An elementwise function of a float64 tensor of actions; by default −(a − optimum)².
        distributions: Family names; by default, every family that supports all of `spreads`.
        distribution_kwargs: Options such as `n_bins`, for the families that take them.
    """
    for loc in locations:
        if not abs(loc) <= _MAX_ABS_LOCATION:
            raise InputError(
                f"loc must lie in [-{_MAX_ABS_LOCATION}, {_MAX_ABS_LOCATION}], but is {loc}."
            )
    if not math.isfinite(optimum):
        raise InputError(f"optimum must be finite, but is {optimum}.")
    reward = reward or (lambda action: -((action - optimum) ** 2))

    effect_tables = []
    estimator_rows: list[tuple[Any, ...]] = []
    names = _select_families(distributions, spreads)
    for name, family in zip(names, configure_families(names, distribution_kwargs), strict=True):
        for spread in sorted(spreads):
            head = Head(name, spread)
            with torch.enable_grad():
                location_tensor = torch.tensor(locations, dtype=torch.float64)
                quadrature = Quadrature(family, location_tensor, spread)
                effects = quadrature.compute_effects()
                estimators = [
                    *quadrature.evaluate_reward_estimators(reward),
                    *quadrature.evaluate_entropy_estimators(),
                ]
            point_columns = {"distribution": head.name, "spread": spread, "loc": list(locations)}
            effect_columns = {effect: values.numpy() for effect, values in effects.items()}
            effect_tables.append(pd.DataFrame(point_columns | effect_columns))
            for statistics in estimators:
                rows = _iterate_rows(statistics, locations)
                estimator_rows.extend((head.name, spread, *row) for row in rows)
    return BiasMap(
        effects=pd.concat(effect_tables, ignore_index=True),
        estimators=pd.DataFrame(estimator_rows, columns=_POINT_COLUMNS + _ESTIMATOR_COLUMNS),
        distribution_kwargs=distribution_kwargs,
    )


def _iterate_rows(
    statistics: EstimatorStatistics, locations: Sequence[float]
) -> Iterator[tuple[Any, ...]]:
    """Yield loc and the values of `_ESTIMATOR_COLUMNS`, for each parameter and location."""
    values = torch.stack([statistics.gradient, statistics.bias, statistics.variance], 2).tolist()
    for parameter, parameter_values in zip(PARAMETERS, values, strict=True):
        for loc, point_values in zip(locations, parameter_values, strict=True):
            yield loc, statistics.objective, statistics.estimator, parameter, *point_values


def _select_families(names: Sequence[str] | None, spreads: Sequence[float]) -> list[str]:
    """Validate `names`, or else select the families that support all of `spreads`."""
    if names:
        for name in names:
            if Head(name).is_naive:
                raise InputError(
                    f"The distribution {name!r} is a treatment, which the map covers as an "
                    "estimator: see score-latent, score-clipped and naive."
                )
        return list(names)
    families = get_exact_families()
    supported_names = [
        name
        for name, family in families.items()
        if all(math.exp(family.log_scale_range[0]) < 2 * spread for spread in spreads)
    ]
    # If no family supports the spreads, `Head` raises the error that names the valid range.
    return supported_names or list(families)
