"""Files that earlier releases wrote. Never regenerate them: add a directory for each release."""

import json
import runpy
import shutil
import sys
import zipfile

import gymnasium as gym
import numpy as np
import optuna
import pandas as pd
import pytest

from boundedpolicies.analysis.report import write_report
from boundedpolicies.diagnose import load_cell
from boundedpolicies.engines.algorithms import get_algorithm_classes
from boundedpolicies.errors import InputError
from boundedpolicies.execution.ledger import Ledger
from boundedpolicies.sb3.loading import load_model
from boundedpolicies.study import load_study, read_results, run_study

from .studies import ROOT

STORED = ROOT / "tests/stored"
MODEL_WITH_LAMBDAS = STORED / "0.1.0/python-3.11/ppo.zip"
MODEL_PATHS = sorted([*STORED.glob("*/*.zip"), *STORED.glob("*/models/*.zip")])
STUDY_DIRECTORIES = sorted(path.parent for path in STORED.rglob("study.db"))
OBSERVATIONS = np.float32([[-1], [0], [1]])
PENDULUM_OBSERVATIONS = np.float32([[1, 0, 0], [0, 1, -4]])


pytestmark = pytest.mark.usefixtures("skip_reports")


def get_sample_id(path):
    return path.relative_to(STORED).as_posix()


def open_sample(directory, output_directory):
    """Copy a sample's ledger and models to `output_directory`, and return its study."""
    shutil.copy(directory / "study.db", output_directory)
    if (directory / "models").exists():
        shutil.copytree(directory / "models", output_directory / "models")
    if (directory / "study.py").exists():
        return runpy.run_path(str(directory / "study.py"), run_name="__main__")["STUDY"]
    return load_study(directory / "study.toml")


def read_trials(output_directory):
    """Return the trials of the ledger and of each tuning search, by Optuna study."""
    storage = optuna.storages.RDBStorage(f"sqlite:///{output_directory}/study.db")
    names = optuna.get_all_study_names(storage)
    return {name: optuna.load_study(study_name=name, storage=storage).trials for name in names}


@pytest.mark.parametrize("path", MODEL_PATHS, ids=get_sample_id)
def test_stored_model_predicts_its_recorded_actions(path, tmp_path):
    expected = json.loads(path.with_name("actions.json").read_text())[path.stem]
    algorithm = path.name.partition(".")[0]
    model = get_algorithm_classes(algorithm)[0].load(path, device="cpu")
    actions, _ = model.predict(OBSERVATIONS, deterministic=True)
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    model.save(tmp_path / "resaved")
    for reloaded in (type(model).load(tmp_path / "resaved", device="cpu"), load_model(path)):
        np.testing.assert_array_equal(
            reloaded.predict(OBSERVATIONS, deterministic=True)[0], actions
        )


def test_stored_cell_loads_with_its_task_and_normalization():
    directory = STORED / "0.2.0/saved-models"
    model, env = load_cell(directory)
    actions, _ = model.predict(env.normalize_obs(PENDULUM_OBSERVATIONS), deterministic=True)
    expected = json.loads((directory / "actions.json").read_text())
    np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_model_with_schedules_from_another_python_predicts_its_recorded_actions():
    loaded = load_model(MODEL_WITH_LAMBDAS)
    loaded_with_custom_objects = type(loaded).load(
        MODEL_WITH_LAMBDAS, custom_objects={"learning_rate": 1e-3, "clip_range": 0.2}, device="cpu"
    )
    for model in (loaded, loaded_with_custom_objects):
        actions, _ = model.predict(PENDULUM_OBSERVATIONS, deterministic=True)
        np.testing.assert_allclose(actions, [[-0.002066], [-0.023587]], atol=1e-5)
    loaded_with_custom_objects.set_env(gym.make("Pendulum-v1"))
    assert loaded_with_custom_objects.learn(64).num_timesteps == 64


def test_other_code_from_another_python_is_refused(tmp_path):
    with (
        zipfile.ZipFile(MODEL_WITH_LAMBDAS) as source,
        zipfile.ZipFile(tmp_path / "ppo.zip", "w") as target,
    ):
        data = json.loads(source.read("data"))
        target.writestr("data", json.dumps(data | {"policy_kwargs": data["learning_rate"]}))
        for name in set(source.namelist()) - {"data"}:
            target.writestr(name, source.read(name))
    with pytest.raises(InputError, match=r"policy_kwargs of .* code that Python 3\.11 compiled"):
        load_model(tmp_path / "ppo.zip")


@pytest.mark.parametrize("directory", STUDY_DIRECTORIES, ids=get_sample_id)
def test_stored_study_opens_unchanged_without_training(directory, tmp_path):
    study = open_sample(directory, tmp_path)
    columns = list(pd.read_csv(directory / "results.csv").columns)
    expected = read_results(directory / "results.csv")[columns]
    trials = read_trials(tmp_path)
    for _ in range(2):  # As it was stored, and after any migration.
        results = run_study(study, tmp_path, workers=1, quiet=True)
        pd.testing.assert_frame_equal(results[columns], expected)
        assert read_trials(tmp_path) == trials


def test_runs_that_overran_their_steps_are_not_mixed_with_shorter_ones(tmp_path):
    study = open_sample(STORED / "0.1.0-wide-box", tmp_path)
    with pytest.raises(ValueError, match="for 128 steps, and new ones would for 100"):
        run_study(study.model_copy(update={"seeds": [0, 1]}), tmp_path, workers=1, quiet=True)


def test_stored_results_give_a_report(tmp_path):
    shutil.copy(STORED / "0.2.0/rounds/results.csv", tmp_path)
    write_report(tmp_path, quiet=True)
    summary = pd.read_csv(tmp_path / "summary.csv").set_index("distribution")
    expected = pd.read_csv(tmp_path / "results.csv").groupby("distribution")["area"].mean()
    assert summary["mean"].to_dict() == pytest.approx(expected.to_dict())


def test_stored_study_keeps_its_metric_and_curve_statistic_when_extended(tmp_path, monkeypatch):
    study = open_sample(STORED / "0.2.0/defaults", tmp_path)
    statistics = []
    record = Ledger.record

    def record_statistic(ledger, run, result):
        statistics.append(run.setup.curve_statistic)
        record(ledger, run, result)

    monkeypatch.setattr(Ledger, "record", record_statistic)
    for seed_count in (6, 7):  # The second run finds a migrated ledger.
        extended = study.model_copy(update={"seeds": list(range(seed_count))})
        results = run_study(extended, tmp_path, workers=1, quiet=True)
        assert set(results["metric"]) == {"return"}
    assert statistics == ["deterministic"] * 4
    values = [trial.value for trial in read_trials(tmp_path)["study"]]
    assert sorted(values) == sorted(results["return"])
    assert len(run_study(study, tmp_path, workers=1, quiet=True)) == 10


def test_metric_that_stored_runs_lack_is_refused_without_writing(tmp_path):
    directory = STORED / "0.2.0/tuning"
    study = open_sample(directory, tmp_path).model_copy(update={"metric": "mean_action_return"})
    with pytest.raises(InputError, match=r"Drift-v0 predate that measure. Remove `metric`"):
        run_study(study, tmp_path, workers=1, quiet=True)
    assert (tmp_path / "study.db").read_bytes() == (directory / "study.db").read_bytes()


@pytest.mark.parametrize(
    ("sample", "added", "removed"),
    [
        ("0.2.0/saved-models", "n_epochs", "gamma"),
        ("0.1.0", "gamma", None),
        ("0.2.0/tuning", "tau", None),
    ],
)
def test_stored_cells_are_found_with_explicit_or_omitted_defaults(sample, added, removed, tmp_path):
    study = open_sample(STORED / sample, tmp_path)
    trials = read_trials(tmp_path)
    defaults = {"n_epochs": 10, "gamma": 0.99, "tau": 0.005}
    hyperparameters = study.hyperparameters | {added: defaults[added]}
    hyperparameters.pop(removed, None)
    study = study.model_copy(update={"hyperparameters": hyperparameters})
    run_study(study, tmp_path, workers=1, quiet=True)
    assert read_trials(tmp_path) == trials


@pytest.fixture
def editable_sample(tmp_path, monkeypatch):
    """A copy of the study whose task is in a user's module, with that copy first on the path."""
    shutil.copytree(
        STORED / "0.2.0/user-module",
        tmp_path,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return tmp_path / "study.toml"


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_format_2_digests_are_checked_and_then_replaced(editable_sample, tmp_path):
    bonus_path = tmp_path / "stored_goal_bonus.py"
    replace_text(bonus_path, "BONUS = 1.0", "BONUS = 1000.0")
    with pytest.raises(InputError, match=r"stored_goal_bonus.BONUS \(from 1.0 to 1000.0\)"):
        run_study(editable_sample, tmp_path, workers=1, quiet=True)

    replace_text(bonus_path, "BONUS = 1000.0", "# A comment.\nBONUS = 1.0")
    run_study(editable_sample, tmp_path, workers=1, quiet=True)
    # Format 2 missed a statement that changes a variable without assigning to its name.
    replace_text(bonus_path, "BONUS = 1.0", "BONUS = 1.0\nglobals().update(BONUS=2)")
    with pytest.raises(InputError, match="in: module stored_goal_bonus"):
        run_study(editable_sample, tmp_path, workers=1, quiet=True)


def test_format_2_digests_from_another_python_give_a_notice(editable_sample, tmp_path, capsys):
    ledger = optuna.load_study(study_name="study", storage=f"sqlite:///{tmp_path}/study.db")
    identities = ledger.user_attrs["identities"]
    identities["task stored_goal:StoredGoal-v0"]["python"] = "3.13"
    ledger.set_user_attr("identities", identities)
    run_study(editable_sample, tmp_path, workers=1)
    assert "StoredGoal-v0 cannot be checked" in capsys.readouterr().err
    assert len(ledger.trials) == 2
