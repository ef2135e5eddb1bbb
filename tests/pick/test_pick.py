import json
import os
import threading
import time
from unittest import mock

import gymnasium as gym
import pandas as pd
import psutil
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from typer.testing import CliRunner

from boundedpolicies.analysis.results import read_results
from boundedpolicies.cli import app
from boundedpolicies.environments import Task
from boundedpolicies.errors import InputError
from boundedpolicies.execution.coordinator import Coordinator
from boundedpolicies.heads import Head
from boundedpolicies.pick import pick, selection
from boundedpolicies.pick.budget import parse_budget
from boundedpolicies.pick.candidate import Candidate
from boundedpolicies.pick.control import create_control_run
from boundedpolicies.pick.selection import validate_setup
from tests.envs import TargetEnv, WideRangeEnv
from tests.pick.envs import BLOCK_SECONDS, BlockingEnv, MainThreadEnv

FAST_HYPERPARAMETERS = {
    "net_arch": [16],
    "batch_size": 32,
    "gamma": 0,
    "learning_rate": 1e-2,
    "ent_coef": 0.01,
}


def build_printed_model(code, env):
    scope = {"env": env}
    exec(code, scope)
    return scope["model"]


def test_a_real_race_narrows_a_wide_box_and_a_second_call_trains_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr("boundedpolicies.pick.race._FIRST_SEED_COUNTS", (1,))
    monkeypatch.setattr("boundedpolicies.pick.race._SEED_FACTORS", (1, 2))
    arguments = {
        "hyperparameters": FAST_HYPERPARAMETERS,
        "steps": 300,
        "candidates": ["tanh"],
        "out": tmp_path,
        "workers": 1,
    }
    choice = pick(WideRangeEnv(), "1h", **arguments)
    assert (choice.answer, choice.evidence, choice.steps) == ("change", "confirmed", 300)
    assert str(choice).startswith("Change to tanh")
    (_, low), (_, high) = choice.action_range
    assert -30 < low < -0.5 < 0.5 < high < 30
    model = build_printed_model(choice.code, WideRangeEnv())
    assert model.action_space.high[1] == pytest.approx(high)
    assert (model.policy.head, model.gamma) == (Head("tanh", choice.spread), 0)

    held_out = read_results(tmp_path / "results.csv")
    control, best = held_out.groupby("distribution")["return"].mean()
    assert best - control == pytest.approx(choice.effect.mean)
    summary = pd.read_csv(tmp_path / "summary.csv")
    (interval,) = summary[["difference", "difference_low", "difference_high"]].dropna().to_numpy()
    assert interval == pytest.approx(choice.effect)
    finals = read_results(tmp_path / "finals.csv")
    assert finals["seed"].max() < held_out["seed"].min()
    means = finals.groupby("distribution")["return"].mean()
    assert sorted(choice.ranking["mean"]) == pytest.approx(sorted(means))
    assert choice.ranking.set_index("distribution")["action_range"].isna()["stock"]
    assert json.loads((tmp_path / "answer.json").read_text("utf-8"))["evidence"] == "confirmed"
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "against stock" in report
    assert "deterministic return" in report

    monkeypatch.setattr("boundedpolicies.pick.output.draw_report", mock.Mock())
    monkeypatch.setattr(Coordinator, "complete_runs", mock.Mock(side_effect=AssertionError))
    assert pick(WideRangeEnv(), "1h", **arguments).action_range == choice.action_range
    with pytest.raises(InputError, match="steps was 300 and is now 400"):
        pick(WideRangeEnv(), "1h", **arguments | {"steps": 400})


def test_another_programs_results_are_not_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match=r"already has a results\.csv"):
        pick(WideRangeEnv, "1h", out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_expired_budget_is_reported_and_changes_nothing(monkeypatch, tmp_path, capfd):
    monkeypatch.setattr("boundedpolicies.pick._MIN_CREATION_SECONDS", BLOCK_SECONDS)
    choice = pick(TargetEnv, "1s", started=time.monotonic() - 1, out=tmp_path)
    assert (choice.answer, choice.evidence) == ("budget too small", "unconfirmed")
    assert json.loads((tmp_path / "answer.json").read_text("utf-8"))["ranking"] == []
    assert capfd.readouterr().err == ""
    assert choice.code.endswith("model = SAC('MlpPolicy', env)")


def test_without_a_budget_the_command_probes_the_setup_that_it_is_given():
    arguments = [
        "pick",
        "tests.envs:Rover-v0",
        "--json",
        "--algorithm",
        "PPO",
        "--set",
        "n_steps=64",
    ]
    arguments += ["--set", "net_arch = [8]", "--set", "activation_fn=relu"]
    arguments += ["--wrapper", "gymnasium.wrappers:ClipReward(min_reward=-9)"]
    answer = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert answer["answer"] == "probe"
    assert any("[1], the best constant action" in note for note in answer["audit"])
    model = build_printed_model(answer["code"], WideRangeEnv())
    assert (model.n_steps, model.policy.net_arch, model.policy.activation_fn) == (
        64,
        [8],
        torch.nn.ReLU,
    )


class TagWrapper(gym.Wrapper):
    def __init__(self, env, tag):
        super().__init__(env)


def test_invalid_arguments_raise_specific_errors():
    edited_env = gym.make("InvertedPendulum-v5")
    edited_env.unwrapped.model.opt.gravity[2] = -1
    for env, options, message in [
        (edited_env, {}, "a copy differs in env.unwrapped.model"),
        (make_vec_env(TargetEnv), {}, "an instance of DummyVecEnv"),
        (TargetEnv, {"algorithm": "pop"}, "Did you mean 'ppo'"),
        (TargetEnv, {"hyperparameters": {"gama": 0.9}}, "Did you mean 'gamma'"),
        (TargetEnv, {"candidates": ["betta"]}, "Did you mean 'beta'"),
        (
            TargetEnv,
            {"wrappers": [(TagWrapper, {"tag": threading.Lock()})]},
            "neither imported nor pickled",
        ),
        (lambda: edited_env, {}, "returns the same environment in every call"),
        (TargetEnv(), {"env_kwargs": {"low": 0}}, "cannot apply to an environment instance"),
        (TargetEnv, {"steps": 10**18}, "steps must be"),
        (TargetEnv, {"model": 3}, "model must be an SB3 model or its path, but is 3"),
        (TargetEnv, {"vec_normalize": "a.pkl"}, "needs the `model`"),
        (TargetEnv, {"steps": 0}, "steps must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            pick(env, **options)
    for flag, text in [("--set", "gamma"), ("--wrapper", "a:B(1)"), ("--wrapper", "a:B(x=y)")]:
        result = CliRunner().invoke(app, ["pick", "Pendulum-v1", flag, text])
        assert (result.exit_code, text in result.output) == (2, True)


def test_parse_budget_accepts_common_formats():
    budgets = ("90s", "10m", " 10 Min", "1h30m", "0.5 hours", "45", 2.5)
    assert list(map(parse_budget, budgets)) == [90, 600, 600, 5400, 1800, 45, 2.5]
    for budget in ("soon", "-5m", "0", "10ms", "nan", "", "1.2.3"):
        with pytest.raises(ValueError, match="not a time"):
            parse_budget(budget)


@pytest.mark.parametrize("method", ["reset", "step"])
def test_a_blocked_instance_cannot_overrun_the_budget(method, tmp_path):
    pid_path = tmp_path / "pid"
    start_time = time.monotonic()
    env = BlockingEnv(method, pid_path)
    pick(TargetEnv, "1s", started=start_time - 1, quiet=True)  # Waits for the fork server to load.
    choice = pick(env, "3s", quiet=True, workers=1)
    assert time.monotonic() - start_time < BLOCK_SECONDS / 2
    assert choice.answer == "budget too small"
    assert "the probe did not finish" in choice.audit[0]
    assert not psutil.pid_exists(int(pid_path.read_text()))


def test_a_blocked_constructor_cannot_overrun_the_budget(tmp_path):
    with pytest.raises(ValueError, match="budget='1s' ended while the environment was still"):
        pick(BlockingEnv, "1s", env_kwargs={"method": "__init__", "pid_path": tmp_path / "pid"})


@pytest.mark.parametrize("is_instance", [False, True])
def test_an_environment_that_needs_the_main_thread_works_with_a_budget(is_instance, monkeypatch):
    monkeypatch.setattr("boundedpolicies.pick.selection.run_selection", mock.Mock())
    pick(MainThreadEnv() if is_instance else MainThreadEnv, "1h")
    (dimension,) = selection.run_selection.call_args.args[1]
    assert dimension.status == "complete"


def test_an_instance_is_not_stepped_after_the_deadline(monkeypatch):
    monkeypatch.setattr("boundedpolicies.pick._MIN_CREATION_SECONDS", 0)
    thread_ids = []

    def step_slowly(action):
        thread_ids.append(threading.get_ident())
        time.sleep(0.3)
        return action

    env = gym.wrappers.TransformAction(TargetEnv(length=100), step_slowly, None)
    with pytest.raises(ValueError, match="ended while the environment was still"):
        pick(env, "1s")
    assert set(thread_ids) == {threading.get_ident()}
    assert len(thread_ids) <= 4


def test_errors_in_the_worker_name_their_cause():
    with pytest.raises(InputError, match=r"^Unknown environment 'Pendulm-v1'"):
        pick("Pendulm-v1", "1h")
    env = TargetEnv()
    with pytest.raises(InputError, match="returns the same environment in every call"):
        pick(lambda: env, "1h")
    with pytest.raises(InputError, match=r"env failed in a worker process.*exit code"):
        pick(lambda: os._exit(3), "1h")


def test_candidates_create_no_environment_in_the_calling_process():
    factory = mock.Mock(side_effect=WideRangeEnv)
    task = Task("rover", factory)
    control = create_control_run(task, "sac", {}, 100)
    assert task.spaces[1] == WideRangeEnv.action_space
    run = Candidate(Head("beta"), ((0, -2), (1, 2))).create_run(control, 0)
    assert run.setup.task.box.high.tolist() == [1, 2]
    validate_setup(control, [Head("beta")])
    assert factory.call_count == 1
