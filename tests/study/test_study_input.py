"""Validation of study files, and equivalent spellings of their values."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from typer.testing import CliRunner

from boundedpolicies.cli import app
from boundedpolicies.errors import InputError
from boundedpolicies.execution.keys import compute_ledger_key
from boundedpolicies.study import load_study, run_study
from boundedpolicies.study.config import parse_study
from boundedpolicies.study.plan import expand_first_round, plan_runs
from tests.envs import TargetEnv
from tests.studies import TINY

CLEAN = """envs = ["Pendulum-v1"]
distributions = ["beta"]
spreads = [0.25]
seeds = 2
steps = 100000
[hyperparameters]
net_arch = [64]
buffer_size = 1000
ent_coef = 0.1
"""
NON_CANONICAL = """\ufeffenvs = " Pendulum-v1"  # Mine\r
algorithm = "SAC"\r
distributions = ["Beta", "beta"]\r
spreads = 0.25\r
seeds = [0, 1]\r
steps = 1e5\r
[hyperparameters]\r
net_arch = 64\r
buffer_size = 1e3\r
ent_coef = "0.1"\r
"""


def test_non_canonical_file_gives_the_same_keys(tmp_path):
    keys = []
    for text in (CLEAN, NON_CANONICAL):
        (tmp_path / "study.toml").write_bytes(text.encode())
        study = load_study(tmp_path / "study.toml")
        keys.append(list(map(compute_ledger_key, expand_first_round(study, plan_runs(study)))))
    assert len(keys[0]) == 2
    assert keys[0] == keys[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("spreads", "spread", "Unknown key 'spread'. Did you mean 'spreads'?"),
        (
            "net_arch",
            "netarch",
            "hyperparameters: Unknown sac hyperparameter 'netarch'. Did you mean 'net_arch'?",
        ),
        ('"beta"', '"betta"', "distributions: Unknown distribution 'betta'. Did you mean 'beta'?"),
        (
            "Pendulum-v1",
            "Pendlum-v1",
            "envs: Unknown environment 'Pendlum-v1'. Did you mean 'Pendulum-v1'?",
        ),
        ("Pendulum-v1", "nowhere:Thing-v0", "No module named 'nowhere'"),
        ("Pendulum-v1", "CartPole-v1", "CartPole-v1: Bounded policies need a Box action space"),
        ("0.25", "[0.1, 0.2]", "spread has 2 entries, but there are 1 action dimensions"),
        ("0.25", "0", "spreads: should be greater than 0"),
        ("0.25", "nan", "spreads: should be a finite number"),
        ("0.25", "0.25, 25", "spread must be a number between"),
        ('["beta"]', "[]", "distributions: cannot be empty"),
        ('["Pendulum-v1"]', "3", "envs: should be a valid string"),
        ("seeds = 2", "seeds = 0", "seeds: should be greater than 0"),
        ("seeds = 2", "seeds = true", "seeds: should be a number"),
        ("seeds = 2", "seeds = { min = 9, max = 3 }", "seeds: needs min <= max"),
        ("seeds = 2", "seeds = { min = 1, max = 3 }", "seeds.min: should be greater than or equal"),
        ("seeds = 2", "seeds = { min = 5 }", "seeds.max: is required"),
        ("seeds = 2", "seeds = { min = 5, max = 1e9 }", "the limit is 100,000"),
        ("seeds = 2", "seeds = 1e9", "the limit is 100,000"),
        ("[0.25]\nseeds = 2", "[0.1, 0.2]\nseeds = 60_000", "120,000 cells"),
        (
            "seeds = 2",
            'algorithm = "sacc"',
            "algorithm: Unknown algorithm 'sacc'. Did you mean 'sac'?",
        ),
        ("steps = 100000", "", "steps: is required"),
        ("steps = 100000", "steps = 10.5", "steps: should be a valid integer"),
        (
            "100000",
            str(10**18),
            "steps: is 1,000,000,000,000,000,000, and the limit is 10,000,000,000",
        ),
        (
            "ent_coef = 0.1",
            "[overrides.Pendulum-v1]\nsteps = 1e11",
            "overrides.Pendulum-v1.steps: is",
        ),
        ("steps = 100000", "steps = 100,000", "not valid TOML"),
        ("ent_coef = 0.1", "seeds = 3", "'seeds' belongs above"),
        ("ent_coef = 0.1", "gamma = 99", "gamma must be finite and in [0, 1]"),
        ("ent_coef = 0.1", "learning_rate = 0", "learning_rate must be finite and above 0"),
        ("ent_coef = 0.1", 'batch_size = "many"', "batch_size = 'many'"),
        ("ent_coef = 0.1", "use_sde = true", "With use_sde=True the spread depends on the state"),
        ("ent_coef = 0.1", 'activation_fn = "__import__"', "Unknown activation_fn"),
        ("ent_coef = 0.1", "[overrides.Pendulum-v2]", "Did you mean 'Pendulum-v1'?"),
        ("ent_coef = 0.1", "[env_kwargs]\ngravity = 3", "unexpected keyword argument 'gravity'"),
        ("ent_coef = 0.1", "[tune]\nbudget = 3\nspace.gama = [0.9]", "Did you mean 'gamma'?"),
        ("ent_coef = 0.1", "[tune]\nbudget = 3\nspace.tau = {low = 1, high = 0}", "low < high"),
        (
            CLEAN[CLEAN.index("steps") :],
            'steps = 9\nlearn_spread = false\nhyperparameters.ent_coef = "auto"',
            "runs away",
        ),
        (CLEAN[CLEAN.index("steps") :], "steps = 1e10\nhyperparameters.buffer_size = 1e10", "GiB"),
        (
            "seeds = 2",
            'precision = "bfloat16"\nalgorithm = "sac-v1"',
            "does not support the algorithm sac-v1",
        ),
    ],
)
def test_invalid_input_is_reported_before_any_output(old, new, message, tmp_path):
    (tmp_path / "study.toml").write_text(CLEAN.replace(old, new))
    result = CliRunner().invoke(
        app, ["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]
    )
    assert message in result.output
    assert result.exit_code == 2
    assert not (tmp_path / "out").exists()


def test_unreadable_file_is_reported(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        load_study(tmp_path / "study.toml")
    (tmp_path / "study.toml").write_text(CLEAN, encoding="utf-16")
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        load_study(tmp_path / "study.toml")


@pytest.mark.parametrize("kind", ["factory", "wrapping factory", "registered id"])
def test_shared_environment_instance_is_refused_before_any_output(kind, tmp_path, monkeypatch):
    env = TargetEnv()
    monkeypatch.setitem(gym.registry, "Shared-v0", EnvSpec("Shared-v0", lambda: env))
    sources = {
        "factory": lambda: env,
        "wrapping factory": lambda: gym.wrappers.TimeLimit(env, 3),
        "registered id": "Shared-v0",
    }
    with pytest.raises(InputError, match=r"envs: .* returns the same environment in every call"):
        run_study(TINY | {"envs": [sources[kind]]}, tmp_path / "out", workers=1, quiet=True)
    assert not (tmp_path / "out").exists()


def make_wide_env():
    return TargetEnv(observations=spaces.Box(-1, 1, (10**6,), np.float32))


def make_one_hot_env():
    return TargetEnv(observations=spaces.Discrete(10**9))


@pytest.mark.parametrize(
    "settings",
    [
        {"hyperparameters": {"net_arch": [16384] * 4}},
        {"overrides": {"Pendulum-v1": {"hyperparameters": {"net_arch": [16384] * 4}}}},
        {"hyperparameters": {"n_critics": 10**6}},
        {"envs": [make_wide_env], "hyperparameters": {"net_arch": [4096], "batch_size": 2}},
        {"envs": [make_one_hot_env]},
        {"algorithm": "recurrent-ppo", "hyperparameters": {"lstm_hidden_size": 10**5}},
        {"algorithm": "tqc", "hyperparameters": {"n_quantiles": 10**8}},
        {"tune": {"budget": 2, "space": {"net_arch": [[8], [16384] * 4]}}},
        # Each value fits with the other's default, and only their combination does not.
        {"tune": {"budget": 2, "space": {"net_arch": [[8], [4096] * 2], "n_critics": [2, 100]}}},
    ],
)
def test_oversized_network_is_refused_before_it_is_built(settings, monkeypatch):
    monkeypatch.setattr("boundedpolicies.execution.memory.get_usable_memory", lambda: 16 * 2**30)
    monkeypatch.setattr("boundedpolicies.study.plan.validate_run", lambda _: pytest.fail("built"))
    study = parse_study({"envs": "Pendulum-v1", "distributions": "tanh", "steps": 10} | settings)
    with pytest.raises(InputError, match=r"needs about [\d,]+ GiB, and this machine has 16.0"):
        plan_runs(study)


def test_huge_range_of_seeds_is_refused_before_it_is_expanded():
    with pytest.raises(InputError, match="the limit is 100,000"):
        parse_study({"envs": "x", "distributions": "tanh", "steps": 1, "seeds": range(10**18)})
