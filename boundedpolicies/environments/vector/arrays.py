"""Operations on batched observations and infos, whose first axis is the sub-environment."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import TaskError

#: An array of shape (num_envs, ...), or a dictionary of such arrays.
Observations = Any
#: One boolean for each sub-environment.
Mask = NDArray[np.bool_]


def map_observations(function: Callable[..., Any], *batches: Observations) -> Observations:
    """Apply `function` to corresponding arrays of `batches`."""
    if isinstance(batches[0], Mapping):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


def copy_observations(observations: Observations) -> Observations:
    """Return NumPy copies, since a simulator may overwrite its arrays."""
    return map_observations(lambda values: np.asarray(values).copy(), observations)


def select_rows(observations: Observations, index: Any) -> Observations:
    """Return the observations of the sub-environments at `index`."""
    return map_observations(lambda values: values[index], observations)


def assign_rows(observations: Observations, index: Any, rows: Observations) -> None:
    """Overwrite the observations of the sub-environments at `index` with `rows`."""
    map_observations(lambda values, new: values.__setitem__(index, new), observations, rows)


def merge_rows(observations: Observations, mask: Mask, source: Observations) -> Observations:
    """Return a copy of `observations` that has the rows of `source` where `mask` is True."""
    merged = copy_observations(observations)
    assign_rows(merged, mask, select_rows(source, mask))
    return merged


def check_finite(
    name: str, observations: Observations, rewards: NDArray[Any] | None = None
) -> None:
    """Raise a `TaskError` if the task `name` gave an observation or a reward that is not finite."""
    if rewards is not None and not np.isfinite(rewards).all():
        raise TaskError(f"{name} gave the reward {rewards[~np.isfinite(rewards)][0]}.")
    for values in observations.values() if isinstance(observations, Mapping) else [observations]:
        if not np.isfinite(values).all():
            raise TaskError(f"{name} gave an observation that is not finite.")


def select_info(infos: Any, index: int) -> dict[str, Any]:
    """Return the info of one sub-environment's step, as a single environment would give it.

    Args:
        infos: A list of dictionaries, or Gymnasium's dictionary of arrays, in which the mask
            ``_key`` marks the sub-environments that have ``key``.
        index: The sub-environment's index.
    """
    if not isinstance(infos, Mapping):
        info = infos[index]
        return dict(info.get("final_info", info))
    info = {}
    for key, values in infos.items():
        is_mask = key.startswith("_") and key[1:] in infos
        if is_mask or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            info[key] = select_info(values, index)
        elif isinstance(values, np.ndarray) and values.ndim > 0 and index < len(values):
            info[key] = values[index]
    return dict(info.get("final_info", info))
