import sqlite3

import gymnasium as gym
import pytest
import sqlalchemy
import torch
from hypothesis import settings

from boundedpolicies.evaluation.wrappers import TimeLimit
from boundedpolicies.study import run_study

from .studies import LONGER, MEASURES

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def _disable_sqlite_fsync(connection, _record):
    """No test cuts the power. A study in a subprocess keeps SQLite's default."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture
def skip_reports(monkeypatch):
    """Omit the report from `run_study`, as its figures take most of a small study's time."""
    monkeypatch.setattr("boundedpolicies.study.runner.write_report", lambda *_, **__: None)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # Compiling turns it off.


@pytest.fixture(autouse=True)
def _restore_time_limit():
    """Undo the replacement of `TimeLimit` by rl_zoo3, if another test has imported that."""
    for module in (gym.wrappers, gym.wrappers.common, gym.envs.registration):
        module.TimeLimit = TimeLimit


@pytest.fixture(scope="session")
def uninterrupted_results(tmp_path_factory):
    """The results of the gated study when no fault occurs."""
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    return run_study(LONGER, output_directory, workers=2, quiet=True)[MEASURES]
