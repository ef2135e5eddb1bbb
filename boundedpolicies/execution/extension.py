"""Raising a study's `steps`: each run continues from the checkpoint of its shorter version."""

import collections
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..engines import Outcome, Run
from ..engines.evaluation import get_package_versions
from ..engines.extension import find_length_dependence, get_unextensible_reason, is_regular_step
from ..errors import InputError
from .batches import choose_engine
from .checkpoints import Checkpoints, get_checkpoint_directory, replace_directory_contents
from .keys import compute_ledger_key, replace_steps
from .ledger import Ledger
from .messages import Options

_TUNING_REASON = "[tune] chose the hyperparameters for that length, and a longer search may differ"


def describe_limits(runs: Sequence[Run], options: Options, is_tuned: bool) -> list[str]:
    """Return a notice for each task whose `steps` cannot be raised despite `keep_checkpoints`."""
    if not options.keep_checkpoints:
        return []
    notices = []
    for env, run in {run.setup.task.name: run for run in runs}.items():
        if reason := _TUNING_REASON if is_tuned else find_length_dependence(run):
            notices.append(f"{env}: despite keep_checkpoints, steps cannot be raised: {reason}.")
    return notices


def find_extensible_envs(
    runs: Sequence[Run], ledger: Ledger, options: Options, is_tuned: bool
) -> set[str]:
    """Return the environments whose `steps` may differ from the ledger's. Nothing is written.

    Args:
        runs: The runs of the study's first round.
        ledger: The ledger, before its `check_settings`.
        options: The output directory, the engine and `keep_checkpoints`.
        is_tuned: Whether the study tunes its hyperparameters.

    Raises:
        InputError: If `steps` was raised with `keep_checkpoints`, but the runs cannot continue.
    """
    runs_by_env = collections.defaultdict(list)
    for run in runs:
        stored_settings = ledger.settings.get(run.setup.task.name)
        if stored_settings and stored_settings["steps"] != run.setup.steps:
            runs_by_env[run.setup.task.name].append(ledger.attach_revisions(run))
    outcomes = ledger.read_outcomes() if runs_by_env else {}
    envs = set()
    for env, env_runs in runs_by_env.items():
        steps = env_runs[0].setup.steps
        finished_lengths = (
            shorter_run.setup.steps
            for run in env_runs
            for shorter_run in iterate_shorter_runs(run, ledger)
            if compute_ledger_key(shorter_run) in outcomes
        )
        earlier_steps = max(finished_lengths, default=ledger.settings[env]["steps"])
        if any(compute_ledger_key(run) in outcomes for run in env_runs):
            envs.add(env)  # The study is back at one of its earlier lengths.
        elif options.keep_checkpoints and steps > earlier_steps and ledger.has_results(env):
            reason = _TUNING_REASON if is_tuned else None
            reason = reason or _find_refusal_reason(env_runs, outcomes, ledger, options)
            if reason:
                raise InputError(
                    f"Cannot raise steps from {earlier_steps:,} to {steps:,} for {env}: {reason}. "
                    "Nothing has changed. Change steps, or start a new study with another --out."
                )
            envs.add(env)
    return envs


def _find_refusal_reason(
    runs: Sequence[Run], outcomes: Mapping[str, Outcome], ledger: Ledger, options: Options
) -> str | None:
    """Describe why none of the finished `runs` of one task can continue, or return None."""
    reason = None
    for run in runs:
        for shorter_run in iterate_shorter_runs(run, ledger):
            outcome = outcomes.get(compute_ledger_key(shorter_run))
            if outcome is None or outcome.status == "diverged":
                continue
            engine, _ = choose_engine(run, options.engine)
            checkpoints = Checkpoints(options.output_directory, engine.name)
            if setting_reason := get_unextensible_reason(run, shorter_run.setup.steps):
                return setting_reason
            if checkpoints.find_extensible_paths(shorter_run):
                return None
            reason = _describe_missing_checkpoint(outcome, engine.name)
            break
    return reason


def _describe_missing_checkpoint(outcome: Outcome, engine_name: str) -> str:
    stored_versions = outcome.versions.split(", ")
    current_versions = get_package_versions().split(", ")
    if changed_versions := [name for name in stored_versions if name not in current_versions]:
        return f"its runs trained with {', '.join(changed_versions)}, which checkpoints need too"
    if outcome.engine != engine_name:
        return f"its runs trained in the {outcome.engine} engine, and not in {engine_name}"
    return (
        "its runs have no checkpoints at that length. They trained without keep_checkpoints = "
        "true, have trained further since, or their checkpoints were deleted"
    )


def iterate_shorter_runs(run: Run, ledger: Ledger) -> Iterator[Run]:
    """Yield `run` with each smaller `steps` that its task has had, the largest first."""
    for steps in sorted(ledger.get_lengths(run.setup.task.name), reverse=True):
        if steps < run.setup.steps:
            yield replace_steps(run, steps)


def _find_start(run: Run, ledger: Ledger, options: Options) -> tuple[int, Path | None]:
    """Return the step that `run` starts from, and the shorter run's checkpoint if it needs one."""
    engine, _ = choose_engine(run, options.engine)
    checkpoints = Checkpoints(options.output_directory, engine.name)
    if own_step := checkpoints.get_latest_step(run):
        return own_step, None
    paths_by_step: dict[int, Path] = {}
    for shorter_run in iterate_shorter_runs(run, ledger):
        if get_unextensible_reason(run, shorter_run.setup.steps) is None:
            paths_by_step |= checkpoints.find_extensible_paths(shorter_run)
    step = max((step for step in paths_by_step if is_regular_step(run.setup, step)), default=0)
    return step, paths_by_step.get(step)


def get_start_step(run: Run, ledger: Ledger, options: Options) -> int:
    """Return the step of the checkpoint that `run` would start from, or 0. Nothing is written."""
    return _find_start(ledger.attach_revisions(run), ledger, options)[0]


def link_shorter_checkpoint(run: Run, ledger: Ledger, options: Options) -> int:
    """Give `run` its shorter version's checkpoint, if it has none. Return the step it starts at."""
    step, source = _find_start(run, ledger, options)
    if source is not None:
        directory = get_checkpoint_directory(options.output_directory, run)
        directory.mkdir(exist_ok=True)
        try:
            (directory / source.name).hardlink_to(source)
        except OSError:  # The file system has no hard links.
            with source.open("rb") as file:
                replace_directory_contents(
                    directory / source.name, lambda copy: shutil.copyfileobj(file, copy)
                )
    return step
