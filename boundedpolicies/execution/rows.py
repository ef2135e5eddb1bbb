"""A run and its result as a row of `results.csv`."""

import json
from pathlib import Path
from typing import Any

from ..engines import Failure, Outcome, Run
from .supervisor import get_model_path

_OPTIONS_WITH_COLUMNS = ("distribution", "spread", "learn_spread")


def build_result_row(
    run: Run, result: Outcome | Failure | None, output_directory: Path
) -> dict[str, Any]:
    """Return the row's values by column. A run with no `result` has the status "pending".

    `model` is set if the run's model is in `output_directory`.
    """
    setup = run.setup
    head = run.head
    options = {
        name: value for name, value in head.options.items() if name not in _OPTIONS_WITH_COLUMNS
    }
    has_scalar_spread = isinstance(head.spread, int | float)
    if not (has_scalar_spread or head.is_stock):
        options["spread"] = head.spread
    hyperparameters = {name: setup.description[name] for name in setup.hyperparameters}
    row = {
        "env": setup.task.name,
        "algorithm": setup.algorithm,
        "distribution": run.label,
        "family": head.name,
        "options": json.dumps(options) if options else None,
        "clips": head.clips,
        "spread": head.spread if has_scalar_spread else None,
        "learn_spread": head.learn_spread,
        "seed": run.seed,
        "steps": setup.steps,
        "precision": run.precision,
        "hyperparameters": json.dumps(hyperparameters),
    }
    if result is None:
        return row | {"status": "pending"}
    if isinstance(result, Failure):
        return row | {"status": "failed", "error": result.error}
    model = get_model_path(run) if (output_directory / get_model_path(run)).exists() else None
    return row | vars(result) | result.measures | {"model": model}
