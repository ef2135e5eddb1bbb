"""Reports of a study that is still running or was interrupted."""

import subprocess

import pandas as pd
import pytest
from typer.testing import CliRunner

from boundedpolicies.cli import app
from boundedpolicies.errors import InputError
from boundedpolicies.execution.ledger import Ledger
from boundedpolicies.study import run_study, write_report
from boundedpolicies.study.journal import JOURNAL_FILE_NAME, read_journal
from tests.studies import MEASURES, TINY, start_cli

STUDY = TINY | {"steps": 1, "eval_episodes": 1}


def interrupt_study(study, directory, monkeypatch, result_count, **options):
    """Run `study` until it has recorded `result_count` more results."""
    record = Ledger.record
    recorded_runs = []

    def record_or_interrupt(self, run, result):
        if len(recorded_runs) == result_count:
            raise KeyboardInterrupt
        recorded_runs.append(run)
        record(self, run, result)

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "record", record_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_study(study, directory, workers=1, quiet=True, **options)


def test_an_interrupted_study_has_a_partial_report(tmp_path, monkeypatch, skip_reports):
    directory = tmp_path / "out"
    storage = f"sqlite:///{tmp_path}/other.db"
    interrupt_study(STUDY, directory, monkeypatch, 3, storage=storage)
    with (directory / JOURNAL_FILE_NAME).open("a") as file:
        file.write('{"env": "tests.e')  # As after a SIGKILL during a write.
    partial_results = read_journal(directory)
    assert partial_results["status"].value_counts().to_dict() == {"ok": 3, "pending": 1}

    environment = {"PYTHONPROFILEIMPORTTIME": "1"}
    process = start_cli("report", directory, env=environment, stderr=subprocess.PIPE)
    output, imports = process.communicate()
    assert process.returncode == 0, imports
    assert "partial" in output.lower()
    assert "torch" not in [line.rpartition("|")[2].strip() for line in imports.splitlines()]
    assert pd.read_csv(directory / "summary.csv")["partial"].all()
    assert not (directory / "results.csv").exists()

    results = run_study(STUDY, directory, workers=1, storage=storage, quiet=True)
    is_finished = partial_results["status"] == "ok"
    pd.testing.assert_frame_equal(
        partial_results.loc[is_finished, MEASURES], results.loc[is_finished, MEASURES]
    )
    assert read_journal(directory) is None


def test_a_partial_report_leaves_earlier_results_unchanged(tmp_path, monkeypatch, skip_reports):
    run_study(STUDY, tmp_path, workers=1, quiet=True)
    path = tmp_path / "results.csv"
    pd.read_csv(path).assign(comment="kept").to_csv(path, index=False)
    content = path.read_bytes()
    interrupt_study(STUDY | {"seeds": 3}, tmp_path, monkeypatch, 1)

    tables = []
    monkeypatch.setattr(
        "boundedpolicies.analysis.report.write_report",
        lambda _path, _quiet, results: tables.append(results),
    )
    write_report(tmp_path)
    write_report(path)
    assert tables[0]["status"].value_counts().to_dict() == {"ok": 5, "pending": 1}
    assert tables[1] is None
    assert path.read_bytes() == content

    run_study(STUDY | {"seeds": 3}, tmp_path, workers=1, quiet=True)
    assert pd.read_csv(path)["comment"].tolist().count("kept") == 4


def test_a_study_is_partial_until_results_are_written(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("boundedpolicies.study.runner.write_results", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_study(STUDY, tmp_path, workers=1, quiet=True)
    assert "pending" in set(read_journal(tmp_path)["status"])


def test_a_report_before_the_first_result_names_the_cause(tmp_path, monkeypatch):
    interrupt_study(STUDY, tmp_path, monkeypatch, 0)
    result = CliRunner().invoke(app, ["report", str(tmp_path)])
    assert result.exit_code == 2
    assert "None of the 4 planned runs" in result.output

    (tmp_path / JOURNAL_FILE_NAME).write_text("")  # As during tuning.
    with pytest.raises(InputError, match="No compared run"):
        write_report(tmp_path)
    (tmp_path / JOURNAL_FILE_NAME).write_text("[1]\n")
    with pytest.raises(InputError, match="line 1"):
        write_report(tmp_path)
