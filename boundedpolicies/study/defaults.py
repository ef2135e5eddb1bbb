"""Gives a study the defaults that its ledger was created with, so that its cells are found."""

import dataclasses
import inspect
import json
import pkgutil
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from stable_baselines3.common.preprocessing import is_image_space

from ..engines import Run, Setup
from ..engines.algorithms import get_hyperparameter_specs, is_on_policy
from ..environments import Task
from ..execution.ledger import Ledger
from ..heads import STOCK_SPREAD
from .config import Study
from .plan import plan_runs

_FORMAT_2_DEFAULTS = {"metric": "return", "seeds": [0, 1, 2, 3, 4]}

#: For each argument, the values that mean the same as leaving it out.
Defaults = dict[str, list[Any]]


def apply_stored_defaults(study: Study, runs: list[Run], ledger: Ledger) -> tuple[Study, list[Run]]:
    """Return `study` and its planned `runs` with the defaults of `ledger`. Nothing is written."""
    is_before_format_3 = ledger.first_format < 3
    if is_before_format_3:
        unset = _FORMAT_2_DEFAULTS.keys() - study.model_fields_set
        study = study.model_copy(update={key: _FORMAT_2_DEFAULTS[key] for key in unset})
    if ledger.began_in_format_1:
        spreads = [spread or STOCK_SPREAD for spread in study.spreads]
        runs = plan_runs(study.model_copy(update={"spreads": spreads}))
    setups = {run.setup.task.name: run.setup for run in runs}
    for name, setup in setups.items():
        if name in ledger.settings:
            setup = _match_stored_arguments(setup, ledger.settings[name])
        if is_before_format_3:
            setup = dataclasses.replace(setup, curve_statistic="deterministic")
        setups[name] = setup
    return study, [dataclasses.replace(run, setup=setups[run.setup.task.name]) for run in runs]


def _match_stored_arguments(setup: Setup, stored: Mapping[str, Any]) -> Setup:
    """Spell out just the defaults that `stored` does, because keys hash arguments as given."""
    hyperparameters = _match_spelling(setup.hyperparameters, stored, _get_sb3_defaults(setup))
    task = setup.task
    if json.dumps(stored["kwargs"]) != json.dumps(setup.description["kwargs"]):
        kwargs = _match_spelling(task.kwargs, stored["kwargs"], _get_env_defaults(task))
        task = dataclasses.replace(task, kwargs=kwargs)
    return dataclasses.replace(setup, task=task, hyperparameters=hyperparameters)


def _match_spelling(
    arguments: Mapping[str, Any], stored: Mapping[str, Any], defaults: Defaults
) -> dict[str, Any]:
    """Return `arguments`, with each one as `stored` has it wherever both mean the same."""
    result = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, int | float) and stored.get(name) == value:
            result[name] = stored[name]  # 10 and 10.0 hash differently.
    for name, values in defaults.items():
        spellings = [source[name] for source in (arguments, stored) if name in source]
        if all(_is_plain_data(spelling) and spelling in values for spelling in spellings):
            if name in stored:
                result[name] = stored[name]
            else:
                result.pop(name, None)
    return result


def _is_plain_data(value: Any) -> bool:
    """Comparing other objects, such as arrays, need not give a bool."""
    if isinstance(value, dict | list):
        return all(map(_is_plain_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)


def _get_sb3_defaults(setup: Setup) -> Defaults:
    defaults = _list_defaults(get_hyperparameter_specs(setup.algorithm))
    # Giving `log_std_init` selects another rule for the initial spread, whatever its value.
    defaults.pop("log_std_init", None)
    # The policies choose these two where they are None.
    if is_on_policy(setup.algorithm):
        defaults["activation_fn"].append("tanh")
        if not is_image_space(setup.task.spaces[0]):
            defaults["net_arch"] += [[64, 64], {"pi": [64, 64], "vf": [64, 64]}]
    else:
        defaults["activation_fn"].append("relu")
        if setup.algorithm != "crossq":
            defaults["net_arch"] += [[256, 256], {"pi": [256, 256], "qf": [256, 256]}]
    return defaults


def _get_env_defaults(task: Task) -> Defaults:
    constructor: Any = task.source
    registered: dict[str, Any] = {}
    if isinstance(constructor, str):
        spec = gym.registry.get(constructor.rpartition(":")[2])
        if spec is None:
            return {}
        registered = spec.kwargs | {"max_episode_steps": spec.max_episode_steps}
        constructor = spec.entry_point
        if isinstance(constructor, str):
            constructor = pkgutil.resolve_name(constructor)
    try:
        defaults = _list_defaults(inspect.signature(constructor).parameters)
    except ValueError:  # A compiled class may have no signature.
        defaults = {}
    return defaults | {name: [x] for name, x in registered.items() if _is_plain_data(x)}


def _list_defaults(signature: Mapping[str, inspect.Parameter]) -> Defaults:
    return {name: [x.default] for name, x in signature.items() if _is_plain_data(x.default)}
