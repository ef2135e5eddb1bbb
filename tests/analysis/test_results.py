"""Writing and reading `results.csv`."""

import csv

import numpy as np
import pandas as pd
import pytest

from boundedpolicies.analysis.results import REQUIRED_COLUMNS, read_results, write_results

from .simulation import make_results

CLEAN = make_results([0, 20, 40], seed_count=5).round(3)[REQUIRED_COLUMNS]
CSV = CLEAN.to_csv(index=False)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n").replace("False", "FALSE"),
        CLEAN.to_csv(index=False, sep=";", decimal=","),
        CLEAN.to_csv(index=False, sep="\t", quoting=1),
        "My results,,\n\n" + CSV + ",,,\n\n",
        CLEAN.rename(columns=lambda name: name.replace("_", " ").title()).to_csv(),
        CLEAN[REQUIRED_COLUMNS[::-1]].assign(notes="fine").to_csv(index=False),
        CSV.replace("0.125", "12.5%"),
        CSV.replace("sac,clipped,0.25", "SAC,Clipped,0.25"),
    ],
    ids=["excel", "european", "tabs", "title", "headings", "columns", "percent", "case"],
)
def test_spreadsheet_formats_read_as_the_clean_file(text, tmp_path):
    (tmp_path / "saved.csv").write_bytes(text.encode())
    pd.testing.assert_frame_equal(read_results(tmp_path / "saved.csv")[REQUIRED_COLUMNS], CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("return", "reward"), "column 'return'"),
        (CSV.replace("0.125", '"1,250"', 1), "line 2, column boundary_mass: '1,250'"),
        (CSV.replace("0.125", "12.5", 1), "out of range"),
        (CSV.replace("0.125", "0,125", 1), "line 2 has 11 cells"),
        (CSV + CSV.splitlines()[1], "line 32 repeats the run on line 2"),
        (CSV.replace(",ok,", ",done,", 1), "Unknown status"),
        (CSV.replace("0.05", "", 1), "line 2 has no spread"),
        (CLEAN.to_csv(sep=";", decimal=",").replace("0,125", "0.125", 1), "decimal commas"),
        (CSV[:-30], "line 31 has"),
        (CSV.splitlines()[0], "no rows"),
        ("", "no line names the columns"),
    ],
)
def test_ambiguous_file_is_rejected_with_the_cause(text, message, tmp_path):
    (tmp_path / "results.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_results(tmp_path / "results.csv")


def test_numbers_keep_full_precision(tmp_path):
    results = make_results([0, 0, 0])
    results["mean_action_return"] = results["return"] / 3
    write_results(results, tmp_path / "results.csv")
    columns = ["return", "mean_action_return"]
    assert read_results(tmp_path / "results.csv")[columns].equals(results[columns])


@pytest.mark.parametrize("table", [CLEAN, CLEAN.assign(metric="")], ids=["no column", "no value"])
def test_missing_metric_means_return(table, tmp_path):
    table.to_csv(tmp_path / "results.csv", index=False)
    results = read_results(tmp_path / "results.csv")
    assert set(results["metric"]) == {"return"}
    assert results["mean_action_return"].isna().all()


def test_metric_without_values_is_rejected(tmp_path):
    CLEAN.assign(metric="Mean action return").to_csv(tmp_path / "results.csv", index=False)
    with pytest.raises(ValueError, match="line 2 has the status ok, but no mean_action_return"):
        read_results(tmp_path / "results.csv")


def test_histograms_of_1000_dimensions_are_read_back(tmp_path):
    histograms = np.random.default_rng(0).random(40_000).round(4).tolist()
    results = make_results([0, 0, 0]).head(1).assign(histograms=[histograms])
    field_size_limit = csv.field_size_limit()
    write_results(results, tmp_path / "results.csv")
    assert read_results(tmp_path / "results.csv")["histograms"][0] == histograms
    assert write_results(results, tmp_path / "results.csv") is None  # It needs no backup.
    assert csv.field_size_limit() == field_size_limit
