"""Trains each of RL Zoo's continuous-action entries for one update, in a study with `zoo = true`.

    python benchmarks/zoo_coverage.py

It needs the `zoo` extra. An entry is tried if its task works without this project, so install
gymnasium[box2d], opencv-python-headless, highway-env, gymnasium-robotics, panda-gym and
pybullet_envs_gymnasium. The study shortens only episodes, rollouts and updates, and uses at most
two environments.
"""

import collections
import contextlib
import functools
import importlib
import tempfile
import traceback
import warnings
from unittest import mock

import gymnasium as gym
from common import record

from boundedpolicies.engines.algorithms import ALGORITHMS, is_on_policy
from boundedpolicies.errors import InputError
from boundedpolicies.study import run_study
from boundedpolicies.study.config import parse_study
from boundedpolicies.study.plan import plan_runs
from boundedpolicies.zoo import load_zoo_entry, read_zoo_entries

EPISODE_STEPS = 8
MAX_ENV_COUNT = 2
#: The entries that are no task, and the tasks that have discrete actions and are not installed.
SKIPPED_PREFIXES = ("default", "atari", "MiniGrid-")


@functools.cache
def find_task(entry_name):
    """Return the id of the entry's task or its newest version, its action space and any error."""
    name = entry_name.rpartition("-v")[0]
    module = "gymnasium_robotics:" if name.startswith("Fetch") else ""
    error = None
    for env_id in (entry_name, name):  # Without a version, Gymnasium takes the newest.
        try:
            with contextlib.closing(gym.make(module + env_id)) as env:
                env.reset(seed=0)
                return module + env.spec.id, env.action_space, None
        except Exception as exception:
            location = f"in {traceback.extract_tb(exception.__traceback__)[-1].name}"
            error = f"{type(exception).__name__}: {str(exception).split('. ')[0] or location}"
    return None, None, error


def create_override(algorithm, env_id):
    """Return the settings that shorten a run to one update."""
    settings = load_zoo_entry(algorithm, env_id, True).hyperparameters
    n_envs = min(settings.get("n_envs", 1), MAX_ENV_COUNT)
    steps = n_envs * EPISODE_STEPS
    if is_on_policy(algorithm):
        hyperparameters = {"n_steps": EPISODE_STEPS}
        if algorithm.endswith("ppo"):
            hyperparameters["n_epochs"] = 1
    else:
        train_freq = settings.get("train_freq", 1)
        if isinstance(train_freq, int):
            steps = n_envs * max(EPISODE_STEPS, train_freq)
        hyperparameters = {"learning_starts": steps - 1, "gradient_steps": 1}
    return {"steps": steps, "hyperparameters": hyperparameters | {"n_envs": n_envs}}


def create_study(algorithm, env_ids):
    return {
        "envs": env_ids,
        "algorithm": algorithm,
        "zoo": True,
        "distributions": ["tanh"],
        "seeds": 1,
        "eval_episodes": 1,
        "env_kwargs": {"max_episode_steps": EPISODE_STEPS},
        "overrides": {env_id: create_override(algorithm, env_id) for env_id in env_ids},
    }


def measure_algorithm(algorithm):
    """Yield the entry, the task, the status and the engine or the reason, for each entry."""
    entry_names = {}
    for entry_name in read_zoo_entries(algorithm):
        if entry_name.startswith(SKIPPED_PREFIXES):
            continue
        env_id, action_space, error = find_task(entry_name)
        if error:
            yield entry_name, "", "unavailable", error
        elif isinstance(action_space, gym.spaces.Box):
            try:
                plan_runs(parse_study(create_study(algorithm, [env_id])))
                entry_names[env_id] = entry_name
            except InputError as refusal:
                yield entry_name, env_id, "refused", str(refusal)
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("boundedpolicies.study.runner.write_report"),
    ):
        study = create_study(algorithm, list(entry_names))
        results = run_study(study, directory, workers=1, quiet=True)
    for row in results.itertuples():
        yield entry_names[row.env], row.env, row.status, row.error or row.engine


def main():
    warnings.simplefilter("ignore")
    importlib.import_module("rl_zoo3.import_envs")
    algorithms = [name for name in ALGORITHMS if name != "sac-v1"]  # It shares SAC's entries.
    rows = [(algorithm, *row) for algorithm in algorithms for row in measure_algorithm(algorithm)]
    record("zoo-coverage", ["algorithm", "entry", "task", "status", "detail"], rows)
    counts = collections.Counter(row[3] for row in rows)
    print(f"{counts['ok']} of {len(rows) - counts['unavailable']} entries trained: {counts}")


if __name__ == "__main__":
    main()
