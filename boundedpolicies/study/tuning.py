"""Tunes each family on an equal budget, with Optuna's TPE and median pruning.

The search is seeded and every training result is in the ledger. So a resumed study replays the
search in memory, trains nothing that it has trained before, and goes on where it stopped.
"""

import dataclasses
import itertools
import json
from collections.abc import Generator
from typing import Any

import optuna
from optuna.trial import TrialState

from ..engines import Failure, Outcome, Run
from ..engines.checks import validate_run
from ..errors import InputError
from ..execution.coordinator import Coordinator
from ..execution.memory import check_memory
from .config import Range, Study
from .plan import apply_study_hyperparameters, prefix_errors
from .search import SearchTrial, create_search, iterate_trial_batches

#: The fractions of a run's steps after which it may be pruned.
_RUNG_FRACTIONS = (0.25, 0.5)
_RANDOM_TRIAL_COUNT = 4
_MIN_BATCH_COUNT = 3
_MAX_BATCH_SIZE = 16
_FIRST_SEED = 2**31  # Above any seed of a study, so the comparison's seeds are held out.

Search = Generator[list[Run], list[Outcome | Failure], Run]


def check_space(study: Study, runs: list[Run]) -> None:
    """Raise an `InputError` if an end of a range or a choice in `tune.space` is invalid."""
    assert study.tune
    if len(study.spreads) > 1:
        raise InputError(
            f"spreads: a tuning study takes one, but got {study.spreads}. "
            "Put `spread` in [tune.space]."
        )
    for key, dimension in study.tune.space.items():
        values = [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension
        with prefix_errors(f"tune.space.{key}"):
            for value in values:
                candidate_runs = [_apply_values(study, run, {key: value}) for run in runs]
                check_memory(candidate_runs[0].setup)
                validate_run(candidate_runs[0])


def tune_runs(study: Study, runs: list[Run], coordinator: Coordinator) -> list[Run]:
    """Return each run with the best settings that its search finds.

    The searches advance together, so that their runs can share the workers.
    """
    assert study.tune
    ledger = coordinator.ledger
    batch_size = max(1, min(_MAX_BATCH_SIZE, study.tune.budget // _MIN_BATCH_COUNT))
    batch_size = ledger.get_or_set_attribute(
        "trials_at_once", 1 if ledger.began_in_format_1 else batch_size
    )
    searches = [_Tuner(study, run, batch_size, coordinator).run_search() for run in runs]
    best_runs: dict[Search, Run] = {}
    pending_runs = {search: next(search) for search in searches}
    while pending_runs:
        all_runs = list(itertools.chain.from_iterable(pending_runs.values()))
        results = iter(coordinator.complete_runs(all_runs, "Tuning"))
        for search, search_runs in list(pending_runs.items()):
            try:
                pending_runs[search] = search.send([next(results) for _ in search_runs])
            except StopIteration as stop:
                best_runs[search] = stop.value
                del pending_runs[search]
    return [best_runs[search] for search in searches]


class _Tuner:
    """Spends the tuning budget of one family on one task."""

    def __init__(
        self, study: Study, base_run: Run, batch_size: int, coordinator: Coordinator
    ) -> None:
        assert study.tune
        self._study = study
        self._space = study.tune.space
        self._base_run = base_run
        self._batch_size = batch_size
        self._coordinator = coordinator
        self._run_steps = base_run.setup.steps
        self._remaining_steps = study.tune.budget * self._run_steps
        self._trained_steps: dict[SearchTrial[Run], int] = {}
        self._last_error = ""

    def run_search(self) -> Search:
        """Yield lists of runs to train, receive their results, and return the best run."""
        pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
        search = create_search(seed=0, random_trial_count=_RANDOM_TRIAL_COUNT, pruner=pruner)
        candidates: list[Run] = []
        for batch in iterate_trial_batches(search, self._suggest_run, self._get_batch_size):
            candidates += [trial.candidate for trial in batch]
            yield from self._train_batch(batch)
            for trial in batch:
                self._coordinator.discard_checkpoint(trial.candidate)
        label = self._base_run.label
        task_name = self._base_run.setup.task.name
        if not search.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
            raise InputError(
                f"tune: every trial of {label} on {task_name} failed or diverged. "
                f"{self._last_error}"
            )
        self._coordinator.ledger.copy_search(search, f"tuning/{task_name}/{label}")
        return candidates[search.best_trial.number]

    def _get_batch_size(self) -> int:
        """Assume that half of a batch is pruned. `_select_affordable` prunes more if needed."""
        return min(self._batch_size, 2 * (self._remaining_steps // self._run_steps) - 1)

    def _suggest_run(self, trial: optuna.Trial) -> Run:
        values = {key: _suggest_value(trial, key, self._space[key]) for key in self._space}
        run = _apply_values(self._study, self._base_run, values)
        return dataclasses.replace(run, seed=_FIRST_SEED + trial.number)

    def _train_batch(
        self, batch: list[SearchTrial[Run]]
    ) -> Generator[list[Run], list[Outcome | Failure]]:
        """Train the trials from rung to rung, for as long as they are not pruned."""
        self._trained_steps = dict.fromkeys(batch, 0)
        rungs = {max(1, round(fraction * self._run_steps)) for fraction in (*_RUNG_FRACTIONS, 1)}
        active_trials = batch
        for rung in sorted(rungs):
            runs = [dataclasses.replace(trial.candidate, pause_at=rung) for trial in active_trials]
            results = yield runs
            scores = {}
            for trial, result in zip(active_trials, results, strict=True):
                score = self._record_result(trial, result, rung)
                if score is not None:
                    scores[trial] = score
            active_trials = self._select_affordable(scores)
            if not active_trials:
                return

    def _record_result(
        self, trial: SearchTrial[Run], result: Outcome | Failure, rung: int
    ) -> float | None:
        """Charge the trial's steps, and return its score if it is to train beyond step `rung`."""
        measures = {} if isinstance(result, Failure) else result.measures
        trained_steps = int(measures.get("steps", rung))
        self._remaining_steps -= trained_steps - self._trained_steps[trial]
        self._trained_steps[trial] = trained_steps
        if isinstance(result, Failure):
            self._last_error = result.error
            trial.failed = True
            return None
        score = measures.get(self._study.metric, measures.get("return", 0))
        if trained_steps == 0:
            return score  # Its first rollout is longer than this rung.
        trial.optuna_trial.report(score, rung)
        if rung == self._run_steps:
            trial.score = score
            return None
        if result.status == "diverged" or trial.optuna_trial.should_prune():
            return None
        return score

    def _select_affordable(self, scores: dict[SearchTrial[Run], float]) -> list[SearchTrial[Run]]:
        """Return the best trial, and as many of the next best as the remaining steps can finish."""
        selected_trials: list[SearchTrial[Run]] = []
        required_steps = 0
        for trial in sorted(scores, key=scores.__getitem__, reverse=True):
            required_steps += self._run_steps - self._trained_steps[trial]
            if required_steps <= self._remaining_steps or not selected_trials:
                selected_trials.append(trial)
        return selected_trials


def _suggest_value(trial: optuna.Trial, key: str, dimension: Range | list[Any]) -> Any:
    if not isinstance(dimension, Range):
        # As text, since Optuna stores no lists, such as a net_arch.
        return json.loads(
            trial.suggest_categorical(key, [json.dumps(choice) for choice in dimension])
        )
    if isinstance(dimension.low, int) and isinstance(dimension.high, int):
        return trial.suggest_int(key, dimension.low, dimension.high, log=dimension.log)
    return trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)


def _apply_values(study: Study, run: Run, values: dict[str, Any]) -> Run:
    hyperparameters = dict(values)
    head = run.head
    spread = hyperparameters.pop("spread", None)
    if spread is not None and not head.is_stock:
        head = dataclasses.replace(head, spread=spread)
    return dataclasses.replace(
        run, setup=apply_study_hyperparameters(study, run.setup, hyperparameters), head=head
    )
