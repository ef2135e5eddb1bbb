"""`run_study`: trains the runs of a study, and writes its results and its report."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis.results import COLUMNS, RESULTS_FILE_NAME, STOCK, read_results, write_results
from ..analysis.rounds import train_in_rounds
from ..engines import Failure, Outcome, Run
from ..engines.algorithms import is_on_policy
from ..errors import InputError
from ..execution.coordinator import Coordinator
from ..execution.extension import describe_limits, find_extensible_envs
from ..execution.ledger import Ledger
from ..execution.messages import Options
from ..execution.rows import build_result_row
from ..execution.workspace import open_coordinator
from ..heads.registry import families
from . import tuning
from .config import Study, load_study, parse_study
from .defaults import apply_stored_defaults
from .journal import Journal, write_report
from .plan import expand_first_round, get_reference_label, plan_runs


def run_study(
    study: Study | Mapping[str, Any] | str | Path,
    out: str | Path,
    *,
    workers: int | None = None,
    engine: str | None = None,
    storage: str | None = None,
    scheduler: str | None = None,
    device: str = "cpu",
    accept_changes: bool = False,
    quiet: bool = False,
) -> pd.DataFrame:
    """Run, resume or extend a study. Writes ``results.csv`` and ``report.html`` under `out`.

    Args:
        study: A study file's path, or its keys. From Python, `envs` may hold factories.
        out: The output directory. It is created if it does not exist.
        workers: The number of local processes; by default one for each core, or for each GPU.
        engine: "lockstep" or "sb3". By default lockstep, wherever it supports the settings.
        storage: An Optuna storage URL; by default SQLite under `out`.
        scheduler: The address of a Dask scheduler, to use in place of local processes.
        device: "cpu", "cuda" or "cuda:<index>".
        accept_changes: Keep the results of a task or family whose code or behaviour has changed.
        quiet: Print neither progress nor the summary.

    Returns:
        A row for each cell. Its `status` is "ok", "diverged" or "failed".

    Raises:
        InputError: If a setting is invalid, or conflicts with the stored results.
    """
    study, runs = plan_study(study)
    reference = get_reference_label(study, runs)
    output_directory = Path(out).resolve()
    options = create_options(study, output_directory, device, engine)
    url_and_name = (storage, study.name or output_directory.name) if storage else None
    with open_coordinator(runs, options, workers, scheduler, url_and_name, quiet) as coordinator:
        study, runs = match_stored_results(study, runs, coordinator, accept_changes)
        journal = Journal(output_directory)
        runs = tuning.tune_runs(study, runs, coordinator) if study.tune else runs
        results = train_rounds(study, runs, reference, coordinator, journal)
        backup_path = write_results(results, output_directory / RESULTS_FILE_NAME)
        journal.delete_file()
        if backup_path:
            coordinator.log(f"Your edits to {RESULTS_FILE_NAME} are kept in {backup_path}.")
        write_report(out, quiet=quiet)
        return read_results(output_directory / RESULTS_FILE_NAME)


def plan_study(study: Study | Mapping[str, Any] | str | Path) -> tuple[Study, list[Run]]:
    """Return the validated study, and a run with seed 0 for each of its cells."""
    if not isinstance(study, Study):
        study = parse_study(dict(study)) if isinstance(study, Mapping) else load_study(study)
    runs = plan_runs(study)
    if study.tune:
        tuning.check_space(study, runs)
    return study, runs


def create_options(
    study: Study, output_directory: Path, device: str, engine: str | None
) -> Options:
    """Return the execution settings of `study`."""
    return Options(
        output_directory,
        device=device,
        engine=engine,
        stack_size=study.stack_size,
        save_models=study.save_models,
        keep_checkpoints=study.keep_checkpoints,
        tensorboard=study.tensorboard,
        checkpoint_seconds=study.checkpoint_seconds,
        timeout_seconds=study.timeout_seconds,
    )


def match_stored_results(
    study: Study, runs: list[Run], coordinator: Coordinator, accept_changes: bool
) -> tuple[Study, list[Run]]:
    """Return `study` and `runs` with the ledger's defaults, or raise if they conflict with it."""
    study, runs = apply_stored_defaults(study, runs, coordinator.ledger)
    _check_ledger(study, runs, coordinator.ledger, coordinator.options)
    for notice in describe_limits(runs, coordinator.options, is_tuned=bool(study.tune)):
        coordinator.log(notice)
    coordinator.check_fingerprints(expand_first_round(study, runs), accept_changes)
    return study, runs


def train_rounds(
    study: Study,
    cells: list[Run],
    reference: str | None,
    coordinator: Coordinator,
    journal: Journal | None = None,
) -> pd.DataFrame:
    """Return the rows of every round of seeds that the comparisons need.

    With a `journal`, missing runs are trained. Without one, they get the status "pending", and
    the first round that has any is the last.
    """
    round_numbers = {seed: number for number, seeds in enumerate(study.rounds, 1) for seed in seeds}
    common_values = {"margin": study.margin, "reference": reference, "metric": study.metric}

    def create_row(run: Run, result: Outcome | Failure | None) -> dict[str, Any]:
        row = build_result_row(run, result, coordinator.options.output_directory)
        return row | common_values | {"round": round_numbers[run.seed], "rounds": len(study.rounds)}

    def train_round(due_runs: list[tuple[int, int]]) -> pd.DataFrame:
        runs = [dataclasses.replace(cells[cell], seed=seed) for cell, seed in due_runs]
        _refuse_unequal_lengths([*expand_first_round(study, cells), *runs], coordinator)
        rows = [
            create_row(coordinator.ledger.attach_revisions(run), coordinator.get_result(run))
            for run in runs
        ]
        if journal:
            title = "Training" if round_numbers[runs[0].seed] == 1 else "Extending with"
            journal.add_round(rows)
            coordinator.complete_runs(
                runs, title, lambda run, result: journal.update_row(create_row(run, result))
            )
            rows = journal.get_current_rows(rows)
        return pd.DataFrame(rows, columns=COLUMNS).astype({"spread": float})

    def has_result(cell: int, seed: int) -> bool:
        return coordinator.get_result(dataclasses.replace(cells[cell], seed=seed)) is not None

    return train_in_rounds(len(cells), study.rounds, train_round, has_result)


def _check_ledger(study: Study, runs: list[Run], ledger: Ledger, options: Options) -> None:
    """Check that the stored results belong to this study, and record its settings."""
    output_directory = options.output_directory
    if ledger.is_new and (output_directory / RESULTS_FILE_NAME).exists():
        raise InputError(
            f"{output_directory} has a {RESULTS_FILE_NAME} that is not from this storage, and that "
            "would be overwritten. Give the --storage that it came from, or another --out."
        )
    # Only this measure is absent from runs whose settings match, as earlier formats lacked it.
    if study.metric == "mean_action_return" and ledger.first_format < 3:
        envs = ledger.find_envs_without(study.metric) & {run.setup.task.name for run in runs}
        if envs:
            raise InputError(
                f'metric = "{study.metric}", but this study\'s runs on {", ".join(sorted(envs))} '
                'predate that measure. Remove `metric` to keep comparing by "return", or start a '
                "new study with another --out."
            )
    search_space = study.tune.model_dump(mode="json")["space"] if study.tune else None
    common_settings = {"learn_spread": study.learn_spread, "tune.space": search_space}
    settings = {run.setup.task.name: run.setup.description | common_settings for run in runs}
    first_round = expand_first_round(study, runs)
    extensible_envs = find_extensible_envs(first_round, ledger, options, is_tuned=bool(study.tune))
    labels = dict.fromkeys([*families(), STOCK, *study.variants])
    ledger.check_settings(settings, labels, extensible_envs)
    ledger.set_trial_metric(study.metric)


def _refuse_unequal_lengths(runs: list[Run], coordinator: Coordinator) -> None:
    """Outcomes without `steps` are from 0.1.0, whose on-policy runs finished their last rollout."""
    results = [(run.setup, coordinator.get_result(run)) for run in runs]
    incomplete_tasks = {setup.task.name for setup, result in results if result is None}
    for setup, result in results:
        is_format_1 = isinstance(result, Outcome) and "steps" not in result.measures
        if is_format_1 and setup.task.name in incomplete_tasks and is_on_policy(setup.algorithm):
            extra_steps = -setup.steps % (setup.settings["n_steps"] * setup.settings["n_envs"])
            if extra_steps:
                stored_steps = setup.steps + extra_steps
                raise InputError(
                    f"This study's runs on {setup.task.name} trained for {stored_steps:,} "
                    f"steps, and new ones would for {setup.steps:,}. Start again in another --out."
                )
