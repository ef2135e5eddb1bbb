"""The output directory: its ledger, which a later call goes on from, and the answer's files."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pydantic
from sqlalchemy import URL

from ..analysis.results import RESULTS_FILE_NAME, write_results
from ..engines import Run
from ..errors import DeadlineError, InputError
from ..execution.ledger import Ledger
from ..execution.rows import build_result_row
from ..execution.workspace import check_directory
from .answer import get_latest_scores
from .candidate import Candidate
from .choice import Choice
from .evaluator import METRIC, TrainingEvaluator
from .isolation import IsolatedCaller
from .probe import Dimension
from .race import Race
from .stage import Stage

_LEDGER_FILE_NAME = "pick.db"
_ANSWER_FILE_NAME = "answer.json"
_RANKING_FILE_NAME = "ranking.csv"
_FINALS_FILE_NAME = "finals.csv"
_REPORT_FILE_NAME = "report.html"


def check_output_directory(directory: Path) -> None:
    """Raise an `InputError` unless `directory` is writable, and has no other program's results."""
    check_directory(directory)
    for name in (RESULTS_FILE_NAME, "study.db"):
        if (directory / name).exists() and not (directory / _LEDGER_FILE_NAME).exists():
            raise InputError(
                f"out={directory} already has a {name} that `pick` cannot go on from. Give "
                "another directory."
            )


def get_storage(directory: Path) -> tuple[str, str]:
    """Return the URL and the name of the ledger."""
    url = URL.create("sqlite", database=str(directory / _LEDGER_FILE_NAME))
    return url.render_as_string(), "pick"


def check_stored_setup(ledger: Ledger, control: Run, directory: Path) -> None:
    """Record the user's setup, or raise an `InputError` if the ledger has another's runs."""
    policy = None if control.head.is_stock else control.head.options
    settings = json.loads(json.dumps(control.setup.description | {"policy": policy}))
    stored = ledger.get_or_set_attribute("pick_settings", settings)
    changes = [
        f"{name} was {stored.get(name, 'unset')} and is now {settings.get(name, 'unset')}"
        for name in sorted(stored.keys() | settings.keys())
        if stored.get(name) != settings.get(name)
    ]
    if changes:
        raise InputError(
            f"out={directory} has runs of another setup: {'; '.join(changes)}. Change that back, "
            "or give another directory."
        )


def match_stored_probe(ledger: Ledger, dimensions: Sequence[Dimension]) -> list[Dimension]:
    """Return the findings that the stored runs' ranges came from, recording these if it is new.

    A probe that its time limit cuts off may find other ranges in every call. One that has not
    finished any dimension's flat regions or best actions is not recorded.
    """
    if all(entry.status == "timeout" and not entry.flat_regions for entry in dimensions):
        return list(dimensions)
    stored = ledger.get_or_set_attribute("pick_probe", list(map(dataclasses.asdict, dimensions)))
    return pydantic.TypeAdapter(list[Dimension]).validate_python(stored)


def write_answer(choice: Choice, directory: Path) -> None:
    """Write `choice`, unless it trained nothing and would replace one that has results."""
    if choice.ranking.empty and (directory / RESULTS_FILE_NAME).exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _ANSWER_FILE_NAME).write_text(choice.to_json() + "\n", "utf-8")
    choice.ranking.to_csv(directory / _RANKING_FILE_NAME, index=False, lineterminator="\n")


def write_runs(race: Race, evaluator: TrainingEvaluator, control: Run, directory: Path) -> bool:
    """Write the ranking's runs, and as results the held-out ones or else the last rung's.

    Returns:
        Whether there are such results.
    """

    def build_rows(stage: Stage, candidate: Candidate) -> list[dict[str, Any]]:
        rows = []
        for run, outcome in evaluator.get_outcomes(stage, candidate):
            row = build_result_row(run, outcome, directory)
            if run.pauses:  # The curve's intervals span steps that the run has not reached.
                row["curve"] = []
            rows.append(row | {"reference": control.label, "metric": METRIC})
        return rows

    latest_scores = get_latest_scores(race)
    rows = [row for key, (stage, _) in latest_scores.items() for row in build_rows(stage, key)]
    if rows:
        write_results(pd.DataFrame(rows), directory / _FINALS_FILE_NAME)
    stage = race.test.stage if race.test else race.finished_rung
    if stage is None:
        return False
    results = pd.DataFrame([row for key in stage.candidates for row in build_rows(stage, key)])
    if race.test:
        results = results.assign(round=race.test.rounds * 2, rounds=race.test.round_count)
    write_results(results, directory / RESULTS_FILE_NAME)
    return True


def draw_report(directory: Path, deadline: float) -> bool:
    """Draw the report in a worker, and return whether it finished by `deadline`."""
    report_path = directory / _REPORT_FILE_NAME
    report_path.unlink(missing_ok=True)  # It describes an earlier call's results.
    with contextlib.closing(IsolatedCaller(deadline)) as caller, contextlib.suppress(DeadlineError):
        caller.call_function(functools.partial(_write_report, directory.resolve()))
        return True
    return False


def _write_report(directory: Path) -> None:
    from ..analysis.report import write_report  # Only the worker waits for Matplotlib to load.

    write_report(directory, quiet=True)
