"""The report's files and terminal output, from simulated results."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from boundedpolicies.analysis import figures
from boundedpolicies.analysis.findings import compute_findings
from boundedpolicies.analysis.fonts import escape_missing_glyphs
from boundedpolicies.analysis.latex import escape_latex
from boundedpolicies.analysis.report import write_report
from boundedpolicies.analysis.results import read_results, write_results
from boundedpolicies.analysis.validation import validate_results

from .simulation import make_results


@pytest.fixture
def render_texts(tmp_path, capsys, monkeypatch):
    """Return a function from results to the text of each output. It rasterises no figure."""
    figure_texts = []

    def record_texts(figure, path, **_):
        figure_texts.extend(text.get_text() for text in figure.findobj(Text))
        path.touch()

    monkeypatch.setattr(Figure, "savefig", record_texts)

    def render(results):
        write_results(results, tmp_path / "results.csv")
        page = write_report(tmp_path).read_text("utf-8")
        return {
            "html": page,
            "terminal": capsys.readouterr().out,
            "latex": (tmp_path / "summary.tex").read_text("utf-8"),
            "figures": " | ".join(figure_texts).replace("\n", " "),
        }

    return render


def test_report_of_one_seed_imports_neither_torch_nor_scipy_stats(tmp_path):
    write_results(make_results([0, 0, 0], seed_count=1), tmp_path / "results.csv")
    script = (
        "import sys, boundedpolicies.cli as cli; cli.report(sys.argv[1]); "
        "assert not {'torch', 'scipy.stats'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert (tmp_path / "report.html").exists()


def test_diverged_and_failed_runs_are_listed(render_texts):
    results = make_results([0, 0, 0]).astype({"error": object})
    results.loc[30, ["status", "return"]] = "diverged", np.nan
    results.loc[40, ["status", "return", "error"]] = "failed", np.nan, "Out of memory."
    texts = render_texts(results)
    for output in ("html", "terminal"):
        assert "10, 1 diverged" in texts[output]
        assert "10, 1 failed" in texts[output]
        assert "Failed: clipped at spread 0.25, seed 0. Out of memory." in texts[output]


def test_only_worse_rows_are_highlighted(render_texts):
    page = render_texts(make_results([-5, 0, 40], 0.5))["html"]
    assert "<td>not worse</td>" in page
    (highlighted_row,) = (line for line in page.splitlines() if line.startswith("<tr class"))
    assert "<td>worse</td>" in highlighted_row


def test_learning_curve_includes_seeds_between_their_episodes():
    (task,) = compute_findings(make_results([0, 0, 0]).assign(steps=3000))
    axes = Figure().subplots()
    curves = pd.DataFrame([[1, 1, 1], [np.nan, 9, np.nan]])  # The second has one long episode.
    figures._plot_curve(axes, task.arms[0], curves, "black")
    assert axes.lines[0].get_ydata().tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    ("metric", "name"),
    [
        ("area", "mean evaluation return over training"),
        ("mean_action_return", "mean-action return"),
    ],
)
def test_every_output_names_the_metric_and_the_starting_spread(metric, name, render_texts):
    results = make_results([0, 20, 40]).assign(metric=metric, learn_spread=True)
    results[metric] = results["return"]
    texts = render_texts(results)
    assert f"<th>{name}</th>" in texts["html"]
    assert f"Task-v0 ({name}), against tanh, clipped costs return from" in texts["terminal"]
    assert f"{{Task-v0, SAC: {name}}}" in texts["latex"]
    assert f"Verdicts by {name}" in texts["figures"]
    for text in texts.values():
        assert "starting spread" in text
        assert "at spread" not in text
        assert "from spread" not in text


def test_every_output_reports_dependence_on_the_evaluation_action(render_texts, tmp_path):
    results = make_results([0, 20, 40], 0.2).replace({"clipped": "beta"}).assign(clips=False)
    results["mean_action_return"] = make_results([0, 0, 40], 0.2)["return"]
    texts = render_texts(results)
    for output in ("html", "terminal", "latex"):
        assert (
            "beta at spread 0.25 depends on the evaluation action: "
            "worse by deterministic return, equivalent by mean-action return."
        ) in texts[output]
        assert "(the median for tanh; the mean for beta), which can" in texts[output]
    assert "depends on the evaluation action" in texts["figures"]
    summary = pd.read_csv(tmp_path / "summary.csv").tail(3)
    assert summary["depends_on_evaluation_action"].tolist() == [False, True, False]
    assert summary["mean_action_verdict"].tolist() == ["equivalent", "equivalent", "worse"]
    assert set(summary["deterministic_action"]) == {"mean"}


def test_every_table_states_the_required_seed_count(render_texts, tmp_path):
    texts = render_texts(make_results([0, 0, 0], seed_count=5))
    for output in ("html", "terminal", "latex"):
        assert "need at least 9 seeds" in texts[output]
    assert pd.read_csv(tmp_path / "summary.csv")["too_few_seeds"].tail(3).tolist() == [True] * 3


def test_figures_show_eight_of_1000_action_dimensions(render_texts):
    results = make_results([0, 0, 0], seed_count=1).head(1).assign(histograms=[[0.025] * 40_000])
    texts = render_texts(results)
    assert "The first 8 of 1,000 dimensions." in texts["html"]
    assert "dimension 7" in texts["figures"]
    assert "dimension 8" not in texts["figures"]


def test_labels_stay_text(render_texts, tmp_path):
    env = '=HYPERLINK("x")<script>$\\frac$[/bold]/../..'
    labels = {"Task-v0": env, "tanh": "@a,b", "clipped": "_private"}
    texts = render_texts(make_results([0, 0, 0]).replace(labels))
    assert set(pd.read_csv(tmp_path / "results.csv")["env"]) == {f"'{env}"}
    assert set(read_results(tmp_path / "results.csv")["env"]) == {env}
    assert "<script>" not in texts["html"]
    assert env in texts["terminal"]
    assert "@a,b | _private | random policy" in texts["figures"]  # The legend.
    assert [path.parent for path in tmp_path.rglob("*.png")] == [tmp_path / "figures"] * 2


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("[v2] wide", "{}[v2] wide"),
        ("\t*star", "{}*star"),
        ("$a_{1}$ 50% & #", r"\$a\_\{1\}\$ 50\% \& \#"),
        ("a|b<c>\\d", r"a\textbar{}b\textless{}c\textgreater{}\textbackslash{}d"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("--lr", r"-\kern0pt-lr"),
        ('"q"', r"\texttt{\char34}q\texttt{\char34}"),
        ("two\n\nlines", "two lines"),
    ],
)
def test_latex_escapes(label, expected):
    assert escape_latex(label) == expected


def test_report_writes_tables_and_figures_for_a_paper(tmp_path):
    results = make_results([0, 20, 40]).replace({"Task-v0": "=50%_a&b", "clipped": "[clipped]"})
    write_results(results, tmp_path / "results.csv")
    write_report(tmp_path, quiet=True)
    summary = pd.read_csv(tmp_path / "summary.csv", keep_default_na=False)
    assert summary["verdict"].tolist() == ["", "", "", "equivalent", "worse", "worse"]
    assert set(zip(summary["env"], summary["runs"], strict=True)) == {("'=50%_a&b", 10)}
    latex = (tmp_path / "summary.tex").read_text("ascii")
    assert r"{=50\%\_a\&b, SAC: deterministic return}" in latex
    assert "\n{}[clipped] & 0.25 & 10 &" in latex
    assert "\n{}[clipped] & starts between 0.05 and 0.25 " in latex
    png_names = {path.stem for path in tmp_path.glob("figures/*.png")}
    pdf_names = {path.stem for path in tmp_path.glob("figures/*.pdf")}
    assert png_names == pdf_names > {"verdicts"}


def test_labels_in_other_scripts_are_drawn_without_missing_glyphs(tmp_path, recwarn):
    results = make_results([0, 20, 40]).replace({"Task-v0": "倒立振子", "clipped": "क्लिप ตัด"})
    write_results(results, tmp_path / "results.csv")
    assert "倒立振子" in write_report(tmp_path, quiet=True).read_text("utf-8")
    assert [warning for warning in recwarn if "missing from" in str(warning.message)] == []
    assert escape_missing_glyphs("倒立") != escape_missing_glyphs("振子")


def test_report_of_a_table_with_pending_runs_is_marked_as_partial(render_texts, tmp_path, capsys):
    results = make_results([0, 20, 40])[
        ["env", "distribution", "spread", "seed", "return", "status"]
    ]
    results.loc[results.index[-15:], ["status", "return"]] = "pending", np.nan
    directory = tmp_path / "running"
    texts = [write_report(directory, results=results).read_text("utf-8"), capsys.readouterr().out]
    for text in [*texts, (directory / "summary.tex").read_text("utf-8")]:
        assert "Partial report: 15 of 60 planned runs have no result yet." in text
    assert "10, 5 pending" in texts[1]
    assert not (directory / "results.csv").exists()
    summary = pd.read_csv(directory / "summary.csv")
    assert summary["partial"].all()
    assert summary["verdict"].dropna().tolist() == ["pending"] * 3


def test_results_file_may_have_only_pending_runs(render_texts):
    results = make_results([0, 0, 0]).assign(status="pending")
    results[["return", "random_return", "realised_spread", "boundary_mass"]] = np.nan
    texts = render_texts(pd.concat([results, results.assign(env="Other-v0")]).reset_index())
    assert "no verdict until the first round of seeds is complete" in texts["terminal"]
    assert "(partial)" in texts["figures"]


def test_every_output_has_the_pooled_and_the_range_comparisons(render_texts):
    results = make_results([0, 20, 40], 0.2)
    narrowed = results.assign(env="Task-v0, range 0.3", **{"return": results["return"] + 30})
    tables = [results, results.assign(env="Other-v0"), narrowed]
    texts = render_texts(pd.concat(tables, ignore_index=True))
    for output in ("html", "terminal"):
        assert "clipped at spread 1 costs return on average, by at most" in texts[output]
        assert "the same policy on Task-v0, each of tanh, clipped gains return" in texts[output]
    assert "Mean over tasks" in texts["latex"]
    assert "Against Task-v0 &" in texts["latex"]
    assert "Partial" not in texts["html"]


@pytest.mark.parametrize("label", ["clipped", "a label that is too long for a tick"])
def test_figures_of_one_spread_label_every_axis(label, tmp_path, monkeypatch):
    all_axes = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: all_axes.extend(figure.axes))
    results = make_results([0, 0, 0]).query("spread == 1").replace({"clipped": label})
    (task,) = compute_findings(validate_results(results))
    list(figures.draw_task_figures(task, tmp_path / "task"))
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in all_axes)
    legend_texts = [text.get_text() for text in all_axes[0].figure.legends[0].get_texts()]
    assert legend_texts == ["tanh", label, "random policy"]
