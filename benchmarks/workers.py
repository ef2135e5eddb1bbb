"""How studies scale with workers, the time of a search, and the memory that a worker takes."""

import contextlib
import tempfile
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
from common import record

from boundedpolicies.study import run_study

OBSERVATION_SIZE = 1000


class WideObservationEnv(gym.Env):
    """Fills a large replay buffer quickly."""

    observation_space = gym.spaces.Box(-1, 1, (OBSERVATION_SIZE,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.ones(OBSERVATION_SIZE, np.float32), {}

    def step(self, action):
        return np.ones(OBSERVATION_SIZE, np.float32), 0.0, True, False, {}


def time_study(study, workers):
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        results = run_study(
            {"distributions": "tanh", "eval_episodes": 1} | study,
            output_directory,
            workers=workers,
            quiet=True,
        )
        return results, time.perf_counter() - start_time


def measure_scaling():
    study = {
        "envs": "Pendulum-v1",
        "seeds": 64,
        "steps": 1500,
        "hyperparameters": {"net_arch": [64, 64]},
    }
    for workers in (1, 2):
        results, wall_seconds = time_study(study, workers)
        yield (
            workers,
            f"{workers * results['steps'].sum() / results['seconds'].sum():,.0f}",
            f"{wall_seconds:.1f} s",
        )


def measure_search():
    space = {
        "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
        "tau": {"low": 0.002, "high": 0.05, "log": True},
        "spread": {"low": 0.05, "high": 1.0, "log": True},
    }
    study = {"envs": "Pendulum-v1", "seeds": 1, "steps": 4000}
    study |= {"hyperparameters": {"net_arch": [64, 64]}, "tune": {"budget": 32, "space": space}}
    return 32, f"{time_study(study, workers=2)[1]:.1f} s"


def measure_memory(steps, run_count=4):
    peak_bytes = 0
    stop_event = threading.Event()

    def track_peak_memory():
        nonlocal peak_bytes
        while not stop_event.wait(0.01):
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process().children(recursive=True)
                peak_bytes = max(
                    [peak_bytes, *(process.memory_info().rss for process in descendants)]
                )

    threading.Thread(target=track_peak_memory).start()
    study = {
        "envs": WideObservationEnv,
        "seeds": run_count,
        "steps": steps,
        "checkpoint_seconds": 2,
        "stack_size": run_count,
    }
    time_study(study | {"hyperparameters": {"learning_starts": steps - 10}}, workers=1)
    stop_event.set()
    return (
        f"{run_count * steps * (2 * OBSERVATION_SIZE + 3) * 4 / 2**20:,.0f}",
        f"{peak_bytes / 2**20:,.0f}",
    )


if __name__ == "__main__":
    # The first study of a process also waits for the fork server to load.
    time_study({"envs": "Pendulum-v1", "seeds": 1, "steps": 1}, workers=1)
    record("workers", ["workers", "steps a second in training", "whole study"], measure_scaling())
    record("search", ["budget", "whole study"], [measure_search()])
    record(
        "memory",
        ["replay data, MiB", "worker's peak, MiB"],
        [measure_memory(100), measure_memory(40_000)],
    )
