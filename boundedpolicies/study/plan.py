"""Expands a study into its runs, and validates them before any training."""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.wrappers import RecordVideo

from ..analysis.results import STOCK
from ..analysis.values import normalize_label
from ..engines import Run, Setup
from ..engines.algorithms import get_algorithm_classes, is_on_policy
from ..engines.checks import apply_hyperparameters, validate_run
from ..environments import Task, require_new_instances
from ..errors import InputError, format_unknown_name
from ..execution.memory import check_memory, estimate_run_bytes
from ..heads import STOCK_SPREAD, Head, StockHead
from ..heads.registry import UnknownFamilyError, families, normalize_family_name
from ..zoo import get_zoo_source, load_zoo_entry
from .config import Override, Range, Study

_EVALUATIONS_FOR_AREA = 10


@contextlib.contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any `InputError` with `name`, which is a key of the study."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def plan_runs(study: Study) -> list[Run]:
    """Return a run with seed 0 for each task, distribution and spread of `study`."""
    with prefix_errors("algorithm"):
        get_algorithm_classes(study.algorithm)
    tasks = [Task.from_env(env) for env in study.envs]
    names = [task.name for task in tasks]
    if len(set(map(normalize_label, names))) < len(names):
        raise InputError(f"envs: two environments have one name, among {names}.")
    for name in study.overrides:
        if name not in names:
            raise InputError(f"overrides: {format_unknown_name('environment', name, names)}")
    runs = []
    for setup in _iterate_setups(study, tasks):
        task = setup.task
        with prefix_errors(task.name):
            default_spread = _get_default_spread(study, setup)
        check_memory(setup)  # Before `validate_run` allocates the networks.
        _check_search_memory(study, setup)
        spreads = [spread or default_spread for spread in study.spreads]
        labelled_heads = dict.fromkeys(
            _create_labelled_head(study, entry, spread)
            for entry in study.distributions
            for spread in spreads
        )
        distinct_heads = {(normalize_label(label), head) for label, head in labelled_heads}
        if len(distinct_heads) < len(labelled_heads):
            labels = list(dict.fromkeys(label for label, _ in labelled_heads))
            raise InputError(
                "distributions: two names for one policy differ only by case or a dot, "
                f"among {labels}."
            )
        task_runs = [Run(setup, head, seed=0, label=label) for label, head in labelled_heads]
        with prefix_errors(task.name):
            # Runs that differ only in a scalar spread are equally valid, so one is checked.
            sample_runs = {(run.label, type(run.head.spread)): run for run in task_runs}
            for run in sample_runs.values():
                validate_run(run)
        with prefix_errors("envs"):
            require_new_instances(task)
        runs += task_runs
    return runs


def _check_search_memory(study: Study, setup: Setup) -> None:
    """Refuse a search whose largest combination of values would not fit this machine."""
    if study.tune is None:
        return
    for name, dimension in study.tune.space.items():
        if name != "spread":
            values = [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension
            with prefix_errors(f"tune.space.{name}"):
                setup = max(
                    (apply_study_hyperparameters(study, setup, {name: value}) for value in values),
                    key=estimate_run_bytes,
                )
    with prefix_errors("tune.space"):
        check_memory(setup)


def _iterate_setups(study: Study, tasks: list[Task]) -> Iterator[Setup]:
    """Yield a setup for each task and each entry of `ranges`."""
    for task in tasks:
        setup = _create_setup(study, task, study.overrides.get(task.name, Override()))
        for fraction in study.ranges:
            with prefix_errors(task.name):
                narrowed_task = (
                    setup.task if fraction == 1 else _narrow_action_range(setup.task, fraction)
                )
            yield dataclasses.replace(setup, task=narrowed_task)


def _narrow_action_range(task: Task, fraction: float) -> Task:
    margin = task.box.range * (1 - fraction) / 2
    low = tuple((task.box.low + margin).tolist())
    high = tuple((task.box.high - margin).tolist())
    return dataclasses.replace(
        task, name=f"{task.name}, range {fraction:g}", action_range=(low, high)
    )


def _get_default_spread(study: Study, setup: Setup) -> float | None:
    """Return the stock policy's initial spread, or None if it is not a single number."""
    hyperparameter_names = {*setup.hyperparameters, *(study.tune.space if study.tune else ())}
    in_task_units = setup.task.box.has_wide_dimension or "log_std_init" in hyperparameter_names
    is_variable = setup.settings["use_sde"] or (in_task_units and is_on_policy(setup.algorithm))
    return None if is_variable else STOCK_SPREAD


def get_reference_label(study: Study, runs: list[Run]) -> str | None:
    """Return the label among `runs` that `study.reference` names, or None if it is not set."""
    labels = {normalize_family_name(run.label): run.label for run in runs}
    if study.reference and normalize_family_name(study.reference) not in labels:
        raise InputError(
            f"reference: {format_unknown_name('distribution', study.reference, labels.values())}"
        )
    return study.reference and labels[normalize_family_name(study.reference)]


def expand_first_round(study: Study, runs: list[Run]) -> list[Run]:
    """Repeat `runs` with each seed of the first round. Shared seeds allow paired differences."""
    return [dataclasses.replace(run, seed=seed) for run in runs for seed in study.rounds[0]]


def _create_labelled_head(study: Study, entry: Any, spread: Any) -> tuple[str, Head]:
    """Return the label and the head of an entry of `distributions`."""
    # A variant matches by its normalised name, unless `distributions` has its exact name.
    variants = {
        normalize_family_name(variant): variant
        for variant in study.variants
        if variant not in study.distributions
    }
    name = normalize_family_name(entry) if isinstance(entry, str) else ""
    label = entry if entry in study.variants else variants.get(name)
    if name == STOCK and not label:
        return STOCK, StockHead.from_algorithm_type(is_on_policy(study.algorithm))
    options = (
        study.variants[label].model_dump(exclude_none=True) if label else {"distribution": entry}
    )
    with prefix_errors(f"variants.{label}" if label else "distributions"):
        try:
            head = Head(**{"spread": spread, "learn_spread": study.learn_spread} | options)
        except UnknownFamilyError:
            if label or not name:
                raise
            raise InputError(
                format_unknown_name("distribution", name, [*families(), STOCK, *study.variants])
            ) from None
    # The `spread` column holds only scalars, so the label distinguishes per-dimension spreads.
    list_count = sum(not isinstance(entry, float) for entry in study.spreads)
    label = label or head.name
    if list_count > 1 and head.spread == spread and not isinstance(spread, float):
        label = f"{label} {spread}"
    return label, head


def _create_setup(study: Study, task: Task, override: Override) -> Setup:
    """Take each setting from the first of `override`, `study` and RL Zoo that has it."""

    def get_setting(key: str) -> Any:
        if getattr(override, key) is not None:
            return getattr(override, key)
        return getattr(study, key) if key in study.model_fields_set else None

    source = override.id or task.source
    zoo = study.zoo if override.zoo is None else override.zoo
    with prefix_errors(task.name):
        entry = load_zoo_entry(study.algorithm, override.id or task.name, zoo)
    wrappers = get_setting("wrappers")
    entry = entry.replace_settings(
        steps=get_setting("steps"),
        wrappers=None if wrappers is None else tuple((x.name, x.kwargs) for x in wrappers),
        normalize_observations=get_setting("normalize_observations"),
        normalize_rewards=get_setting("normalize_rewards"),
        frame_stack=get_setting("frame_stack"),
    )
    if entry.steps is None:
        raise InputError(f"steps: is required for {task.name}, which has zoo = false.")
    for wrapper_name, _ in entry.wrappers:
        _refuse_video_wrapper(wrapper_name)
    task = Task(
        task.name,
        get_zoo_source(study.algorithm, source) if zoo else source,
        {**entry.env_kwargs, **study.env_kwargs, **override.env_kwargs},
        entry.wrappers,
        entry.normalize_observations,
        entry.normalize_rewards,
        frame_stack=entry.frame_stack,
    )
    with prefix_errors("envs"):
        task = task.inspect_vectorization()
    evaluations = study.evaluations or (_EVALUATIONS_FOR_AREA if study.metric == "area" else 1)
    setup = Setup(
        task,
        entry.steps,
        study.algorithm,
        eval_episodes=study.eval_episodes,
        precision=study.precision,
        evaluations=evaluations,
    )
    with prefix_errors("hyperparameters"):
        hyperparameters = entry.merge_hyperparameters(
            study.hyperparameters | override.hyperparameters,
            has_spread=_has_spread(study),
            learn_spread=study.learn_spread,
        )
        return apply_study_hyperparameters(study, setup, hyperparameters)


def _refuse_video_wrapper(name: str) -> None:
    try:
        wrapper = pkgutil.resolve_name(name)
    except Exception:  # `Task.spaces` reports it, with the task's name.
        return
    if isinstance(wrapper, type) and issubclass(wrapper, RecordVideo):
        raise InputError(
            f"wrappers: {name!r} cannot be used, as RecordVideo would write every run's videos to "
            "the same files. Set save_models = true, and record a trained model afterwards."
        )


def _has_spread(study: Study) -> bool:
    """Return whether the study sets the initial spread of any policy."""
    is_tuned = study.tune is not None and "spread" in study.tune.space
    variant_spreads = [variant.spread for variant in study.variants.values()]
    return is_tuned or any([*study.spreads, *variant_spreads])


def apply_study_hyperparameters(
    study: Study, setup: Setup, hyperparameters: Mapping[str, Any]
) -> Setup:
    """Return `setup` with validated `hyperparameters`, none of which may be a top-level key."""
    for name in hyperparameters:
        if name in Study.model_fields:
            raise InputError(f"{name!r} belongs above the first [table] of the file.")
    return apply_hyperparameters(setup, hyperparameters, study.learn_spread)
