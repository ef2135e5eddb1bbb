"""The event files of both engines, read back by TensorBoard and compared with SB3's own."""

import dataclasses

import numpy as np
import pytest
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from boundedpolicies.engines import Run, Setup
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.environments import Task
from boundedpolicies.execution.messages import LogRecord, LogStarted
from boundedpolicies.execution.tensorboard import EventFiles, get_log_path
from boundedpolicies.heads import Head, StockHead
from tests.engines.event_files import read_scalars
from tests.engines.runs import TERMINATING_TASK, make_setup, make_supervisor
from tests.envs import IMAGE, TargetEnv
from tests.models import train_runs

TASK = dataclasses.replace(TERMINATING_TASK, normalize_observations=True)


@pytest.fixture(autouse=True)
def _log_every_20_steps(monkeypatch):
    monkeypatch.setattr("boundedpolicies.engines.training_log._MIN_RECORD_INTERVAL", 20)


def train_with_logs(runs, engine, directory):
    """Return the outcomes, and the scalars of each run."""
    event_files = EventFiles(directory)

    def write_message(message):
        if isinstance(message, LogStarted | LogRecord):
            event_files.write_message(message)

    supervisor = make_supervisor(directory, write_message, tensorboard=True)
    outcomes = list(train_runs(runs, engine, supervisor))
    return outcomes, [read_scalars(directory / get_log_path(run)) for run in runs]


@pytest.mark.parametrize(
    ("algorithm", "shared", "per_run"),
    [
        (
            "sac",
            {"train_freq": 5, "gradient_steps": 2, "n_envs": 2},
            [{}, {"ent_coef": 0.3}, {"learning_rate": "lin_1e-3"}],
        ),
        (
            "ppo",
            {},
            [
                {},
                {"target_kl": 2e-3, "learning_rate": 0.01},
                {"clip_range_vf": 0.01, "n_epochs": 2},
            ],
        ),
    ],
)
def test_both_engines_log_equal_values_and_change_no_result(algorithm, shared, per_run, tmp_path):
    heads = [StockHead.from_algorithm_type(algorithm == "ppo"), Head("clipped"), Head("beta")]
    runs = [
        Run(make_setup(TASK, 70, algorithm=algorithm, **shared, **changes), head, seed)
        for seed, (head, changes) in enumerate(zip(heads, per_run, strict=True))
    ]
    logs = {}
    for engine in ("lockstep", "sb3"):
        outcomes, logs[engine] = train_with_logs(runs, engine, tmp_path / engine)
        for outcome, expected in zip(outcomes, train_runs(runs, engine), strict=True):
            expected.measures["seconds"] = outcome.measures["seconds"]
            assert outcome == expected
    for actual, expected in zip(logs["lockstep"], logs["sb3"], strict=True):
        assert actual.keys() == expected.keys()
        assert {"bounds/boundary_mass", "bounds_1/overshoot", "eval/mean_reward"} < actual.keys()
        assert [step for step, _ in actual["rollout/ep_rew_mean"]] == [20, 40, 60, 70]
        for tag, values in expected.items():
            np.testing.assert_allclose(actual[tag], values, rtol=2e-3, atol=2e-5, err_msg=tag)


def test_tags_and_values_are_those_that_sb3_writes(tmp_path):
    run = Run(make_setup(steps=60, algorithm="ppo", n_envs=2, n_steps=10), Head("tanh"), 0)
    _, (actual,) = train_with_logs([run], "lockstep", tmp_path)
    model = build_model(run, make_envs(run))
    model.set_env(make_monitored_vec_env(run))
    model.set_logger(configure(str(tmp_path / "sb3"), ["tensorboard"]))
    model.learn(80).logger.close()
    expected = read_scalars(tmp_path / "sb3")
    del expected["time/fps"]
    assert len(expected) == 12
    for tag, values in expected.items():
        delay = 20 if tag.startswith("train/") else 0  # SB3 writes them after the next rollout.
        expected_values = [(step - delay, value) for step, value in values[:3]]
        np.testing.assert_allclose(actual[tag], expected_values, rtol=2e-3, atol=2e-5, err_msg=tag)


def make_monitored_vec_env(run):
    return DummyVecEnv([lambda env=env: Monitor(env) for env in make_envs(run)])


@pytest.mark.parametrize("engine", ["lockstep", "sb3"])
def test_a_resumed_run_replaces_the_records_after_its_checkpoint(engine, tmp_path):
    run = Run(make_setup(TASK, 80, train_freq=4), Head("clipped"), 0)
    _, (expected,) = train_with_logs([run], engine, tmp_path / "uninterrupted")

    event_files = EventFiles(tmp_path)

    def interrupt_at_step_60(message):
        if isinstance(message, LogStarted | LogRecord):
            event_files.write_message(message)
            if message.step == 60:
                raise KeyboardInterrupt

    supervisor = make_supervisor(tmp_path, interrupt_at_step_60, tensorboard=True)
    due_steps = iter([False] * 7 + [True])
    supervisor.is_checkpoint_due = lambda: next(due_steps, False)
    with pytest.raises(KeyboardInterrupt):
        list(train_runs([run], engine, supervisor))
    assert supervisor.load_checkpoint(run, engine)
    _, (actual,) = train_with_logs([run], engine, tmp_path)
    assert actual == expected


@pytest.mark.parametrize(
    ("algorithm", "hyperparameters", "observations"),
    [
        ("recurrent-ppo", {"n_steps": 10, "batch_size": 10, "lstm_hidden_size": 4}, IMAGE),
        ("crossq", {"learning_starts": 16, "batch_size": 8, "use_sde": True}, None),
    ],
)
def test_a_policy_with_state_is_measured_and_not_changed(
    algorithm, hyperparameters, observations, tmp_path
):
    task = Task("target", TargetEnv, {"observations": observations} if observations else {})
    hyperparameters |= {"net_arch": [8]} | ({"n_epochs": 1} if observations else {})
    run = Run(Setup(task, 24, algorithm, hyperparameters, 1), Head("tanh"), 0)
    (outcome,), (scalars,) = train_with_logs([run], "sb3", tmp_path)
    (expected,) = train_runs([run], "sb3")
    assert outcome.measures["stochastic_return"] == expected.measures["stochastic_return"]
    assert scalars["bounds/boundary_mass"][-1][0] == 24
    if algorithm == "crossq":  # It updates its actor in every third gradient step only.
        assert [step for step, _ in scalars["train/actor_loss"]] == [20, 24]


def test_directory_names_are_safe_and_distinct():
    names = ["../a/b", "..\\a\\b", "a:b", "A:B", "é" * 300, "", "."]
    runs = [
        Run(make_setup(Task(name, "Pendulum-v1")), Head("tanh"), 0, label=name) for name in names
    ]
    directories = [get_log_path(run).removeprefix("tensorboard/") for run in runs]
    assert len({name.lower() for name in directories}) == len(names)
    for name in directories:
        assert not set(name) & set('/\\:*?"<>| ')
        assert not name.startswith(".")
        assert len(name.encode()) < 150
    run = Run(
        make_setup(Task("m:Hop-v0", "Pendulum-v1")), Head("beta", spread=0.5), 3, label="beta"
    )
    assert get_log_path(run).startswith("tensorboard/m-Hop-v0_beta_spread0.5_seed3_")
