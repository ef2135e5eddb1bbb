"""Settings of small studies, and helpers that run the command line in a subprocess."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import optuna
import psutil

ROOT = Path(__file__).parents[1]

TINY = {
    "envs": ["tests.envs:Aim-v0"],
    "distributions": ["tanh", "clipped"],
    "spreads": [0.1],
    "seeds": 2,
    "steps": 60,
    "eval_episodes": 2,
    "hyperparameters": {"net_arch": [8], "batch_size": 16, "learning_starts": 20},
}
LONGER = TINY | {"steps": 300, "stack_size": 2}

MEASURES = ["distribution", "seed", "status", "return", "stochastic_return", "realised_spread"]


def format_toml(value):
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f'"{key}" = {format_toml(item)}' for key, item in value.items()) + "}"
        )
    return (
        f"[{', '.join(map(format_toml, value))}]" if isinstance(value, list) else json.dumps(value)
    )


def write_study(directory, settings):
    path = directory / "study.toml"
    path.write_text("".join(f"{key} = {format_toml(value)}\n" for key, value in settings.items()))
    return path


def start_cli(*arguments, module="boundedpolicies", **options):
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options,
    )


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout} s."
        time.sleep(0.02)
    return value


def create_gated_study(directory):
    """Return `LONGER`, with runs that stall after step 100 until `directory/gate` is removed."""
    return LONGER | {
        "envs": ["tests.envs:Gated-v0"],
        "env_kwargs": {"gate": str(directory / "gate")},
        "checkpoint_seconds": 0.5,
    }


def start_gated_study(directory, *arguments, overrides=None, **options):
    """Start the `run` command, and return its process once all four runs have a checkpoint."""
    (directory / "gate").touch()
    study = write_study(directory, create_gated_study(directory) | (overrides or {}))
    process = start_cli("run", study, "--out", directory, *arguments, **options)
    wait_until(lambda: len(list(directory.glob("checkpoints/*/*-1??.pickle"))) >= 4)
    return process


def wait_for_exit(processes):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(has_exited, processes)), timeout=20)


def read_trials(output_directory):
    return optuna.load_study(
        study_name="study", storage=f"sqlite:///{output_directory}/study.db"
    ).trials
