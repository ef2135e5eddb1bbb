"""Running, resuming and extending a study."""

import contextlib
import json
import re
import sqlite3
import subprocess
import sys

import optuna
import pandas as pd
import pytest
import torch
from stable_baselines3 import SAC

from boundedpolicies.analysis.answer import format_answer
from boundedpolicies.analysis.findings import compute_findings
from boundedpolicies.diagnose import diagnose, load_cell
from boundedpolicies.errors import InputError
from boundedpolicies.heads import Head
from boundedpolicies.study import run_study
from tests.envs import DICT, TargetEnv
from tests.studies import MEASURES, TINY, read_trials, start_cli, write_study

OPTIONS = {"workers": 1, "quiet": True}


@pytest.mark.usefixtures("skip_reports")  # The command's own process still writes one.
def test_run_command_runs_resumes_and_extends(tmp_path):
    out = tmp_path / "out 100% é?"
    process = start_cli("run", write_study(tmp_path, TINY), "--out", out, "--workers", 1)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "Training 4 runs" in output
    assert "boundary mass" in output
    assert "data:image/png" in (out / "report.html").read_text()
    assert len(list(out.glob("figures/*.png"))) == 4
    first = pd.read_csv(out / "results.csv")
    assert first["engine"].eq("lockstep").all()
    assert first.groupby("seed")["random_return"].nunique().eq(1).all()  # Seeds are paired.

    out = out.rename(tmp_path / "moved")
    extended_study = TINY | {
        "distributions": ["Student", "tanh", "clipped"],
        "spreads": [0.1, 0.3],
        "seeds": 3,
    }
    results = run_study(extended_study, out, **OPTIONS)
    pd.testing.assert_frame_equal(run_study(extended_study, out, **OPTIONS), results)
    assert len(results.merge(first, on=["distribution", "spread", "seed", "seconds"])) == 4
    trials = read_trials(out)
    assert len({tuple(trial.params.values()) for trial in trials}) == len(trials) == 18
    assert sorted(t.value for t in trials) == sorted(results["mean_action_return"])

    with pytest.raises(InputError, match="steps was 60 and is now 70"):
        run_study(TINY | {"steps": 70}, out, **OPTIONS)
    with pytest.raises(InputError, match=r"gamma was unset and is now 0\.5"):
        run_study(
            TINY | {"hyperparameters": TINY["hyperparameters"] | {"gamma": 0.5}}, out, **OPTIONS
        )
    with pytest.raises(InputError, match="would be overwritten"):
        run_study(TINY, out, storage=f"sqlite:///{tmp_path}/other.db", **OPTIONS)
    with contextlib.closing(sqlite3.connect(out / "study.db")) as database, database:
        database.execute(
            "UPDATE study_user_attributes SET value_json = '99' WHERE key = 'format_version'"
        )
    with pytest.raises(InputError, match="format 99"):
        run_study(TINY, out, **OPTIONS)


def test_study_trains_custom_tasks_variants_and_the_stock_policy(tmp_path, capfd):
    def make_dict_env():
        return TargetEnv(observations=DICT)

    study = TINY | {
        "envs": ["../wide", make_dict_env, "Reacher-v5"],
        "distributions": ["stock", "coarse"],
        "variants": {"coarse": {"distribution": "clipped", "action_resolution": 1}},
        "spreads": [0.1, 0.2],
        "learn_spread": False,
        "seeds": [7],
        "steps": 25,
        "save_models": True,
        "overrides": {
            "../wide": {
                "id": "tests.envs:Aim-v0",
                "env_kwargs": {"low": -4, "high": 4},
                "wrappers": [
                    {"name": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": -9}}
                ],
                "hyperparameters": {"gamma": 0.5},
            },
            "make_dict_env": {"normalize_observations": True},
        },
    }
    results = run_study(study, tmp_path, workers=1).set_index(["env", "distribution"]).sort_index()
    assert "make_dict_env: the lockstep engine does not support" in capfd.readouterr().err
    assert len(results) == 9  # The control has no spread to sweep.
    assert results["status"].eq("ok").all()
    assert results["temperature"].eq(0.1).all()
    assert results.loc["../wide", "return"].eq(-45).all()
    assert results.loc["Reacher-v5", "engine"].tolist() == ["lockstep"] * 3
    assert {path.parent.name for path in tmp_path.rglob("*.png")} == {"figures"}

    model = SAC.load(tmp_path / results.loc["../wide", "model"].iloc[0])
    assert (model.gamma, model.action_space.high) == (0.5, 4)
    assert model.policy.head == Head("clipped", 0.1, learn_spread=False, action_resolution=1)
    assert diagnose(
        tmp_path / results.loc["make_dict_env", "model"].iloc[0], make_dict_env
    ).normalised


def test_tuning_uses_equal_budgets_and_compares_on_held_out_seeds(tmp_path, request):
    space = {"learning_rate": [1e-7, 1e-2], "spread": {"low": 0.1, "high": 0.3, "log": True}}
    settings = TINY["hyperparameters"] | {"gamma": 0, "ent_coef": 0.01}
    study = TINY | {
        "steps": 160,
        "hyperparameters": settings,
        "tune": {"budget": 6, "space": space},
    }
    results = run_study(study, tmp_path, **OPTIONS)
    assert {json.loads(text)["learning_rate"] for text in results["hyperparameters"]} == {1e-2}
    assert results["seed"].tolist() == [0, 1, 0, 1]

    storage = f"sqlite:///{tmp_path}/study.db"
    names = [name for name in optuna.get_all_study_names(storage) if "tuning" in name]
    searches = [optuna.load_study(study_name=name, storage=storage).trials for name in names]
    assert len(searches) == 2
    for trials in searches:
        assert 5 * 160 < sum(trial.last_step for trial in trials) <= 6 * 160
    assert any(t.state.name == "PRUNED" for trials in searches for t in trials)
    trained = read_trials(tmp_path)
    assert sum(trial.params["seed"] < 2 for trial in trained) == 4

    request.getfixturevalue("skip_reports")
    pd.testing.assert_frame_equal(
        run_study(study, tmp_path, **OPTIONS)[MEASURES], results[MEASURES]
    )
    assert len(read_trials(tmp_path)) == len(trained)


def test_cli_import_does_not_load_torch_or_pandas():
    script = "import sys, boundedpolicies.cli; print({'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.usefixtures("skip_reports")
def test_a_log_file_shows_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("boundedpolicies.execution.progress.SECONDS_BETWEEN_LINES", 0)
    run_study(TINY, tmp_path, workers=2)
    percentages = [int(x) for x in re.findall(r"Training 4 runs: (\d+)%", capsys.readouterr().err)]
    assert (percentages[0], percentages[-1]) == (0, 100)
    assert percentages == sorted(percentages)


@pytest.mark.usefixtures("skip_reports")
def test_results_do_not_depend_on_the_number_of_workers(tmp_path):
    study = TINY | {
        "envs": "Pendulum-v1",
        "distributions": ["tanh", "beta", "clipped"],
        "steps": 300,
    }
    study["hyperparameters"] = {"net_arch": [16, 16], "batch_size": 30, "learning_rate": 3e-3}
    serial_results, parallel_results = (
        run_study(study, tmp_path / str(n), workers=n, quiet=True) for n in (1, 3)
    )
    pd.testing.assert_frame_equal(
        *(t.drop(columns="seconds") for t in (serial_results, parallel_results)), check_exact=True
    )


@pytest.mark.usefixtures("skip_reports")
def test_a_rerun_keeps_added_columns_and_lists_only_saved_models(tmp_path):
    path = tmp_path / "results.csv"
    run_study(TINY, tmp_path, **OPTIONS)
    edited = pd.read_csv(path).assign(**{"My notes": ["a", "=1+1", "", "0,5"]})
    edited.iloc[::-1].to_csv(path, index=False, sep=";", decimal=",")
    results = run_study(TINY | {"seeds": 3, "save_models": True}, tmp_path, **OPTIONS)
    assert pd.read_csv(path)["My notes"].fillna("").tolist() == ["a", "=1+1", "", "", "0,5", ""]
    assert [bool(name) for name in results["model"]] == [False, False, True] * 2
    assert not any(tmp_path.glob("results-*"))

    before = path.read_bytes()
    run_study(TINY | {"seeds": 1}, tmp_path, **OPTIONS)  # Two notes lose their rows.
    assert (tmp_path / "results-before-1.csv").read_bytes() == before


def test_variants_are_identified_by_family_and_options(tmp_path):
    variants = {
        "coarse": {"distribution": "clipped", "action_resolution": 0.1},
        "Coarse": {"distribution": "clipped", "action_resolution": 0.5},
        "unclipped.": {"distribution": "beta"},
        "unclipped": {"distribution": "truncated"},
    }
    results = run_study(
        TINY | {"distributions": list(variants), "variants": variants}, tmp_path, **OPTIONS
    )
    assert results["distribution"].unique().tolist() == list(variants)
    assert results["options"][2] == '{"action_resolution": 0.5}'
    (findings,) = compute_findings(results)
    assert findings.reference == "unclipped"
    assert {arm.distribution for arm in findings.arms if arm.clips} == {"coarse", "Coarse"}


def test_on_policy_study_uses_stock_initialization_and_exact_step_count(tmp_path):
    study = {"envs": "tests.envs:Rover-v0", "algorithm": "ppo", "steps": 300, "seeds": 2}
    random_state = torch.get_rng_state()
    results = run_study(study | {"distributions": ["tanh", "stock"]}, tmp_path, **OPTIONS)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert results["steps"].eq(300).all()
    assert results["clips"].tolist() == [False, False, True, True]
    assert results["stochastic_return"].between(-10, 0).all()  # At spread 0.5 it is −17.
    assert "nan" not in format_answer(compute_findings(results)[0])


@pytest.mark.usefixtures("skip_reports")
def test_lockstep_ppo_results_are_independent_of_worker_count(tmp_path):
    study = TINY | {
        "algorithm": "ppo",
        "distributions": ["stock", "beta"],
        "normalize_rewards": True,
        "hyperparameters": {"net_arch": [8], "n_steps": 10, "batch_size": 10, "n_envs": 2},
    }
    serial_results, parallel_results = (
        run_study(study, tmp_path / str(n), workers=n, quiet=True) for n in (1, 2)
    )
    assert set(serial_results["engine"]) == {"lockstep"}
    pd.testing.assert_frame_equal(
        serial_results[MEASURES], parallel_results[MEASURES], check_exact=True
    )


def test_ranges_metric_and_reference_apply_to_results_and_summary(tmp_path):
    options = {"ranges": [1, 0.25], "metric": "Area", "evaluations": 3, "reference": "Clipped"}
    study = TINY | options | {"env_kwargs": {"low": [0, -1], "high": [8, 1]}, "save_models": True}
    results = run_study(study, tmp_path, **OPTIONS)
    assert results["area"].tolist() == pytest.approx([sum(x) / 3 for x in results["evaluations"]])
    box = load_cell(tmp_path, "tests.envs:Aim-v0, range 0.25", "tanh")[0].action_space
    assert (box.low.tolist(), box.high.tolist()) == ([3, -0.25], [5, 0.25])
    summary = pd.read_csv(tmp_path / "summary.csv").set_index(["env", "distribution"])
    means = results.groupby(["env", "distribution"])["area"].mean()
    assert summary["mean"].to_dict() == pytest.approx(means.to_dict())
    assert summary["verdict"].isna().tolist() == [False, True] * 2


def test_seed_rounds_resume_without_retraining(tmp_path, request):
    first = run_study(TINY, tmp_path, **OPTIONS)
    study = TINY | {"seeds": {"min": 2, "max": 5}}
    results = run_study(study, tmp_path, **OPTIONS)
    # Two policies that have hardly trained stay undecided.
    assert results["round"].tolist() == [1, 1, 2, 2, 3] * 2
    assert results["seed"].tolist() == [*range(5)] * 2
    assert results.query("round == 1")["seconds"].tolist() == first["seconds"].tolist()
    request.getfixturevalue("skip_reports")
    pd.testing.assert_frame_equal(run_study(study, tmp_path, **OPTIONS), results)
    assert len(read_trials(tmp_path)) == 10
