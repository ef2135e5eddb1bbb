"""A study never mixes results from before and after a change, and refuses nothing else."""

import dataclasses
import runpy
import sys

import numpy as np
import optuna
import pandas as pd
import pytest

from boundedpolicies.engines import Run, Setup
from boundedpolicies.environments import Task
from boundedpolicies.errors import InputError
from boundedpolicies.execution.keys import compute_run_hash
from boundedpolicies.heads import Head
from boundedpolicies.study import run_study
from tests.envs import TargetEnv
from tests.studies import TINY, read_trials

OPTIONS = {"workers": 1, "quiet": True}
TASK = """
import gymnasium as gym
from tests.envs import TargetEnv
from {name}_costs import get_late_cost

class LateCostEnv(TargetEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - get_late_cost(self, action), *rest

gym.register("{name}-v0", LateCostEnv)
"""
COSTS = """
COST = {cost}
def get_late_cost(env, action):
    return COST if len(env.actions) > 40 and abs(action[0]) == 1 else 0
"""
SCRIPT = """
import gymnasium as gym
from boundedpolicies.study import run_study

CONFIG = {"bonus": 0}

class BonusWrapper(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward + CONFIG["bonus"] * truncated, terminated, truncated, info

def make_env():
    return BonusWrapper(gym.make("boundedpolicies/Drift-v0"))

study = dict(envs=[make_env], distributions="tanh", seeds=1, steps=20, eval_episodes=1)
results = run_study(study, output_directory, workers=1, quiet=True)
"""


pytestmark = pytest.mark.usefixtures("skip_reports")


@pytest.fixture
def write_task(tmp_path, monkeypatch, request):
    """Return a function that writes a task with a cost beyond the signature, and returns its id."""
    name = f"task_{request.node.name}"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(cost):
        (tmp_path / f"{name}.py").write_text(TASK.format(name=name))
        (tmp_path / f"{name}_costs.py").write_text(COSTS.format(cost=cost))
        return f"{name}:{name}-v0"

    return write


def test_edited_task_is_refused_until_the_change_is_accepted(write_task, tmp_path):
    study = TINY | {"envs": write_task("0.0")}
    run_study(study, tmp_path, **OPTIONS)
    write_task("0.25")
    with pytest.raises(InputError, match=r"in: module \w+_costs\. .*--accept-changes"):
        run_study(study | {"seeds": 3}, tmp_path, **OPTIONS)
    run_study(study, tmp_path, accept_changes=True, **OPTIONS)
    for cost in ("0.25", "0.0"):  # Both versions are now known to give these results.
        write_task(cost)
        run_study(study, tmp_path, **OPTIONS)
    assert len(read_trials(tmp_path)) == 4


def test_repair_trains_again_and_reverting_restores_each_revision(write_task, tmp_path):
    env = write_task("float('nan')")
    study = TINY | {"envs": env, "seeds": 1, "spreads": 0.5}
    broken = run_study(study, tmp_path, **OPTIONS)
    assert broken["status"].tolist() == ["ok", "failed"]  # Only clipping reaches the bound.
    assert f"{env} gave the reward nan" in broken["error"][1]

    write_task("0.0")
    repaired = run_study(study, tmp_path, **OPTIONS)
    assert repaired["status"].tolist() == ["ok", "ok"]
    assert repaired["seconds"][0] != broken["seconds"][0]

    write_task("float('nan')")
    pd.testing.assert_frame_equal(run_study(study, tmp_path, **OPTIONS), broken)
    write_task("0.25")  # A third version must not take the keys of the second.
    assert not set(run_study(study, tmp_path, **OPTIONS)["seconds"]) & set(repaired["seconds"])
    write_task("0.0")
    pd.testing.assert_frame_equal(run_study(study, tmp_path, **OPTIONS), repaired)
    assert [trial.state.name for trial in read_trials(tmp_path)].count("COMPLETE") == 5


def test_script_can_extend_its_study_but_not_edit_its_task(tmp_path):
    def run_script(text):
        (tmp_path / "script.py").write_text(text)
        variables = {"output_directory": tmp_path}
        return runpy.run_path(str(tmp_path / "script.py"), variables, "__main__")["results"]

    run_script(SCRIPT)
    extended = "# A comment.\n" + SCRIPT.replace("seeds=1", "seeds=2").replace(
        '"tanh"', '["tanh", "beta"]'
    )
    assert len(run_script(extended)) == 4
    with pytest.raises(InputError, match=r"in: variable __main__\.CONFIG\."):
        run_script(extended.replace('"bonus": 0', '"bonus": 1000'))
    assert len(read_trials(tmp_path)) == 4


def test_explicit_default_values_match_omitted_ones(tmp_path):
    study = {"envs": "Pendulum-v1", "distributions": "tanh", "seeds": 1, "steps": 2}
    study |= {"eval_episodes": 1, "hyperparameters": {"tau": 0.005}}
    expected = run_study(study, tmp_path, **OPTIONS)
    explicit_defaults = {
        "hyperparameters": {"gamma": 0.99, "net_arch": [256, 256], "activation_fn": "ReLU"},
        "env_kwargs": {"g": 10, "max_episode_steps": 200},
    }
    pd.testing.assert_frame_equal(
        run_study(study | explicit_defaults, tmp_path, **OPTIONS), expected
    )
    with pytest.raises(InputError, match=r"tau was 0\.005 and is now 0\.5"):
        run_study(study | {"hyperparameters": {"tau": 0.5}}, tmp_path, **OPTIONS)
    with pytest.raises(InputError, match=r"kwargs was \{\} and is now \{'g': 9\}"):
        run_study(study | {"env_kwargs": {"g": 9}}, tmp_path, **OPTIONS)


def test_new_study_has_ten_seeds_and_compares_mean_actions(tmp_path):
    study = {key: value for key, value in TINY.items() if key != "seeds"}
    study |= {"distributions": "tanh", "spreads": 1.0, "steps": 10, "evaluations": 2}
    results = run_study(study, tmp_path, **OPTIONS)
    assert results["seed"].tolist() == list(range(10))
    assert set(results["metric"]) == {"mean_action_return"}
    assert [curve[-1] for curve in results["evaluations"]] == results["mean_action_return"].tolist()
    assert (results["mean_action_return"] != results["return"]).all()


def test_trial_values_keep_the_first_metric(tmp_path):
    study = TINY | {"distributions": "tanh", "steps": 10}
    run_study(study | {"seeds": 1, "metric": "stochastic_return"}, tmp_path, **OPTIONS)
    results = run_study(study, tmp_path, **OPTIONS)
    ledger = optuna.load_study(study_name="study", storage=f"sqlite:///{tmp_path}/study.db")
    assert ledger.metric_names == ["stochastic_return"]
    assert [trial.value for trial in ledger.trials] == results["stochastic_return"].tolist()


def test_keys_do_not_depend_on_the_addresses_of_arguments():
    values = [(np.random.default_rng(0), lambda action: action) for _ in range(2)]
    tasks = [Task("task", TargetEnv, {"value": value}) for value in values]
    assert len({compute_run_hash(Run(Setup(task, 1), Head("tanh"), 0)) for task in tasks}) == 1


def test_new_head_option_changes_keys_only_where_it_is_set():
    @dataclasses.dataclass(frozen=True)
    class ExtendedHead(Head):
        new_option: bool = False

    heads = (Head("beta"), ExtendedHead("beta"), ExtendedHead("beta", new_option=True))
    old, same, other = (
        compute_run_hash(Run(Setup(Task.from_env("Pendulum-v1"), 1), head, 0)) for head in heads
    )
    assert old == same != other
