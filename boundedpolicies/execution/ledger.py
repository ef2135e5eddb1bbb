"""The record of finished cells: an Optuna study with one trial for each.

A trial is written whole, in one transaction, once its cell has ended. So no crash can leave one
running, claim one twice, or mark as visited a cell that has no result.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.exceptions import ExperimentalWarning, StorageInternalError
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from ..engines import Failure, Outcome, Run
from ..environments.fingerprint import FingerprintResult
from ..errors import InputError
from .keys import compute_ledger_key, get_subjects
from .revisions import RevisionHistory
from .storage_url import check_storage_url, mask_secrets

FORMAT_VERSION = 3

# Optuna fixes a categorical axis at its first use, so names that come later share this value.
_OTHER_CATEGORY = "(added later)"


class Ledger:
    """The Optuna study `name` in the storage at `url`, which is created if it does not exist."""

    def __init__(self, url: str, name: str) -> None:
        self._url = url
        self.name = name
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        check_storage_url(url)
        try:
            self._study = self._open_study()
            self._attributes = self._study.user_attrs
        except Exception as error:
            raise InputError(self._describe_error("Cannot open", error)) from None
        version = self._attributes.get("format_version")
        if version is None and self._get_trials():
            raise InputError(
                f"Optuna study {name!r} has no 'format_version' attribute, so boundedpolicies did "
                "not create it. Set another `name`."
            )
        if version is not None and version > FORMAT_VERSION:
            raise InputError(
                f"This study has format {version}. Upgrade boundedpolicies to open it."
            )

    def _open_study(self) -> optuna.Study:
        """Set `storage`, and return the study in it."""
        self.storage = optuna.storages.RDBStorage(self._url, engine_kwargs={"pool_pre_ping": True})
        return optuna.create_study(
            storage=self.storage, study_name=self.name, direction="maximize", load_if_exists=True
        )

    def _describe_error(self, action: str, error: BaseException) -> str:
        details = mask_secrets(f"{self._url}: {error.__cause__ or error}", self._url)
        return f"{action} the storage {details.partition('\n')[0]}"

    @contextlib.contextmanager
    def _translate_errors(self, action: str = "Cannot write to") -> Iterator[None]:
        try:
            yield
        except (StorageInternalError, SQLAlchemyError) as error:
            raise OSError(self._describe_error(action, error)) from None

    def _get_trials(self, *states: TrialState) -> list[FrozenTrial]:
        with self._translate_errors("Cannot read"):
            return self._study.get_trials(deepcopy=False, states=states or None)

    def close(self) -> None:
        self.storage.remove_session()
        self.storage.engine.dispose()

    @property
    def is_new(self) -> bool:
        return "format_version" not in self._attributes

    @property
    def first_format(self) -> int:
        """The format that the study was created in, which decides its defaults."""
        current_format = self._attributes.get("format_version", FORMAT_VERSION)
        return int(self._attributes.get("first_format", current_format))

    @property
    def began_in_format_1(self) -> bool:
        """Whether 0.1.0 created it, with spread 0.5 on every box and no on-policy step limit."""
        return self.first_format == 1

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The settings that `check_settings` has recorded, by environment."""
        return self._attributes.get("settings", {})  # type: ignore[no-any-return]

    def get_lengths(self, env: str) -> set[int]:
        """Return every value of `steps` that `check_settings` has recorded for `env`."""
        earlier_lengths = self._attributes.get("lengths", {}).get(env, [])
        return {*earlier_lengths, self.settings[env]["steps"]} if env in self.settings else set()

    def has_results(self, env: str) -> bool:
        trials = self._get_trials(TrialState.COMPLETE)
        return any(trial.user_attrs["env"] == env for trial in trials)

    def _set_attribute(self, key: str, value: Any) -> None:
        if self._attributes.get(key) != value:
            with self._translate_errors():
                self._study.set_user_attr(key, value)
            self._attributes[key] = value

    def get_or_set_attribute(self, key: str, default: Any) -> Any:
        """Return the attribute `key`, after setting it to `default` if it has no value."""
        self._set_attribute(key, self._attributes.get(key, default))
        return self._attributes[key]

    def check_settings(
        self,
        settings: dict[str, dict[str, Any]],
        labels: Iterable[str],
        extensible_envs: Container[str] = (),
    ) -> None:
        """Record each environment's settings, unless it already has results under others.

        Args:
            settings: The settings as JSON data, by environment.
            labels: The names of the distributions, for the dashboard's axis.
            extensible_envs: The environments whose `steps` may change even so.
        """
        lengths = dict(self._attributes.get("lengths", {}))
        for env in settings.keys() & self.settings.keys():
            old = self.settings[env]
            new = settings[env]
            changed_keys = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
            if "steps" in changed_keys:
                lengths[env] = sorted(self.get_lengths(env))
            if env in extensible_envs:
                changed_keys.discard("steps")
            if changed_keys and self.has_results(env):
                raise InputError(_describe_changes(env, old, new, changed_keys))
        if lengths:
            self._set_attribute("lengths", lengths)
        axes = {"env": [*settings, _OTHER_CATEGORY], "distribution": [*labels, _OTHER_CATEGORY]}
        self.get_or_set_attribute("axes", axes)
        self._set_attribute("settings", self.settings | settings)
        self.get_or_set_attribute("first_format", self.first_format)
        self.get_or_set_attribute("format_version", FORMAT_VERSION)

    def set_trial_metric(self, metric: str) -> None:
        """Make `metric` the value of each trial, unless earlier trials have another.

        Optuna cannot change a finished trial, and a dashboard plots all values on one axis.
        """
        if "trial_metric" in self._attributes and self._get_trials(TrialState.COMPLETE):
            return
        self._set_attribute("trial_metric", metric if self.first_format > 2 else "return")
        with (
            self._translate_errors(),
            warnings.catch_warnings(action="ignore", category=ExperimentalWarning),
        ):
            self._study.set_metric_names([self._attributes["trial_metric"]])

    def find_envs_without(self, measure: str) -> set[str]:
        """Return the environments with a successful run that did not record `measure`."""
        envs = set()
        for trial in self._get_trials(TrialState.COMPLETE):
            outcome = trial.user_attrs["outcome"]
            if outcome["status"] == "ok" and measure not in outcome["measures"]:
                envs.add(trial.user_attrs["env"])
        return envs

    def get_history(self, subject: str) -> RevisionHistory:
        """Return a copy of the stored fingerprints of a task or a family."""
        revision = self._revisions.get(subject, 0)
        entries = self._attributes.get("fingerprints", {}).get(subject)
        if entries is None:
            format_2 = self._attributes.get("identities", {}).get(subject)
            entries = [(revision, format_2)] if format_2 else []
        return RevisionHistory(revision, [tuple(entry) for entry in entries])

    def check_fingerprints(
        self, results: Mapping[str, FingerprintResult], accept_changes: bool
    ) -> list[str]:
        """Select each subject's revision, so that results from two versions of it never mix.

        Nothing is written unless every subject passes. Returns the notices for the user.
        """
        fingerprints = dict(self._attributes.get("fingerprints", {}))
        revisions = dict(self._revisions)
        notices = []
        for subject, result in results.items():
            history = self.get_history(subject)
            count_cells = functools.partial(self._count_cells, subject)
            if notice := history.update(subject, result, accept_changes, count_cells):
                notices.append(notice)
            fingerprints[subject] = [list(entry) for entry in history.entries]
            if history.revision or subject in revisions:
                revisions[subject] = history.revision
        self._set_attribute("format_version", FORMAT_VERSION)
        # In this order, an interruption leaves a revision that the next check selects again.
        self._set_attribute("fingerprints", fingerprints)
        self._set_attribute("revisions", revisions)
        return notices

    @property
    def _revisions(self) -> dict[str, int]:
        return self._attributes.get("revisions", {})  # type: ignore[no-any-return]

    def _get_revisions(self, subjects: Iterable[str]) -> dict[str, int]:
        return {subject: self._revisions.get(subject, 0) for subject in subjects}

    def attach_revisions(self, run: Run) -> Run:
        """Return `run` with the current revisions of its task and families, which its key has."""
        revisions = tuple(self._get_revisions(get_subjects(run)).values())
        return dataclasses.replace(run, revisions=revisions) if any(revisions) else run

    def _count_cells(self, subject: str) -> tuple[int, int]:
        """Count the current cells of `subject` that have finished, and that have only failed."""
        finished_keys = set()
        failed_keys = set()
        for trial in self._get_trials():
            stored = trial.user_attrs
            format_1_subjects = (f"task {stored['env']}", f"family {trial.params['distribution']}")
            revisions = stored.get("subjects") or dict.fromkeys(format_1_subjects, 0)
            if subject in revisions and revisions == self._get_revisions(revisions):
                if trial.state == TrialState.COMPLETE:
                    finished_keys.add(stored["cell"])
                else:
                    failed_keys.add(stored["cell"])
        return len(finished_keys), len(failed_keys - finished_keys)

    def read_outcomes(self) -> dict[str, Outcome]:
        """Return every stored outcome, by its cell's key."""
        attributes = (trial.user_attrs for trial in self._get_trials(TrialState.COMPLETE))
        return {stored["cell"]: Outcome(**stored["outcome"]) for stored in attributes}

    def record(self, run: Run, result: Outcome | Failure) -> None:
        """Add the trial of a run that has ended."""
        names = {"env": run.setup.task.name, "distribution": run.label}
        params: dict[str, Any] = {"seed": run.seed}
        axes: dict[str, BaseDistribution] = {"seed": IntDistribution(0, max(1, run.seed))}
        for axis, choices in self._attributes.get("axes", {}).items():
            params[axis] = names[axis] if names[axis] in choices else _OTHER_CATEGORY
            axes[axis] = CategoricalDistribution(choices)
        if isinstance(run.head.spread, int | float):
            spread = run.head.spread
            params["spread"] = spread
            axes["spread"] = FloatDistribution(min(0.01, spread), max(1, spread), log=True)
        attributes: dict[str, Any] = {"cell": compute_ledger_key(run), "env": names["env"]}
        attributes["steps"] = run.setup.steps
        attributes["subjects"] = self._get_revisions(get_subjects(run))
        if isinstance(result, Failure):
            state = TrialState.FAIL
            value = None
            attributes["error"] = result.error
        else:
            state = TrialState.COMPLETE
            # A diverged run has only "return", which is then that of the random policy.
            metric = self._attributes.get("trial_metric", "return")
            value = result.measures.get(metric, result.measures["return"])
            attributes["outcome"] = dataclasses.asdict(result)
        trial = optuna.trial.create_trial(
            state=state, value=value, params=params, distributions=axes, user_attrs=attributes
        )
        with self._translate_errors():
            self._study.add_trial(trial)

    def copy_search(self, search: optuna.Study, name: str) -> None:
        """Copy an in-memory search into the storage, for optuna-dashboard to show."""
        with self._translate_errors():
            stored = optuna.create_study(
                storage=self.storage,
                study_name=f"{self.name}/{name}",
                direction="maximize",
                load_if_exists=True,
            )
            stored.add_trials(search.trials[len(stored.trials) :])


def _describe_changes(
    env: str, old: Mapping[str, Any], new: Mapping[str, Any], changed_keys: set[str]
) -> str:
    changes = [
        f"{key} was {old.get(key, 'unset')} and is now {new.get(key, 'unset')}"
        for key in sorted(changed_keys)
    ]
    message = (
        f"This study has results for {env} under other settings: {'; '.join(changes)}. "
        "Change them back, or start a new study with another --out."
    )
    if "steps" in changed_keys:
        message += " A study that trains with keep_checkpoints = true can raise its steps later."
    return message
