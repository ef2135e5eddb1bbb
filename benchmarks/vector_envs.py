"""CPU microseconds for an environment step of the lockstep engine, by how the task is given."""

import contextlib
import statistics
from functools import partial

import envpool
import gymnasium as gym
import numpy as np
from common import record, time_interleaved

from boundedpolicies.environments import Task
from boundedpolicies.environments.batch import TrainingBatch, open_env_batch
from boundedpolicies.environments.vector.stack import VectorTrainingBatch

ENV_IDS = ("Pendulum-v1", "HalfCheetah-v5")
ENV_COUNT = 16
STEP_COUNT = 200
ROUND_COUNT = 5


def open_batches(env_id, exit_stack):
    """Return one run's training batch for each way of giving the task."""

    def open_single_envs(task):
        return TrainingBatch(exit_stack.enter_context(open_env_batch([task], ENV_COUNT)), [0])

    def open_vector_env(factory):
        task = Task.from_env(factory).inspect_vectorization()
        batch = VectorTrainingBatch([task], [0], ENV_COUNT, lambda _: None, lambda _: None)
        return exit_stack.enter_context(contextlib.closing(batch))

    def make_sync_env(num_envs=ENV_COUNT):
        return gym.make_vec(env_id, num_envs, "sync")

    def make_pool(num_envs=ENV_COUNT):
        return envpool.make_gymnasium(env_id, num_envs=num_envs, num_threads=1)

    return {
        "Wrapped single environments": open_single_envs(Task.from_env(env_id, {}, [gym.Wrapper])),
        "`SyncVectorEnv`": open_vector_env(make_sync_env),
        "EnvPool": open_vector_env(make_pool),
        "Its id": open_single_envs(Task.from_env(env_id)),
    }


def step_batch(batch, all_actions):
    for actions in all_actions:
        batch.step(actions)


def measure_column(env_id):
    """Return a formatted cell for each way of giving the task."""
    actions_shape = (STEP_COUNT, 1, ENV_COUNT, *gym.make(env_id).action_space.shape)
    all_actions = np.random.default_rng(0).uniform(-1, 1, actions_shape).astype(np.float32)
    with contextlib.ExitStack() as exit_stack:
        functions = {}
        for title, batch in open_batches(env_id, exit_stack).items():
            batch.start(np.float32)
            functions[title] = partial(step_batch, batch, all_actions)
        seconds = time_interleaved(functions, ROUND_COUNT)
    cells = {}
    for title, round_seconds in seconds.items():
        times = [1e6 * value / (STEP_COUNT * ENV_COUNT) for value in round_seconds]
        cells[title] = f"{statistics.median(times):.1f} ({min(times):.1f}–{max(times):.1f})"
    return cells


if __name__ == "__main__":
    columns = [measure_column(env_id) for env_id in ENV_IDS]
    rows = [[title, *(column[title] for column in columns)] for title in columns[0]]
    record("vector-envs", ["µs a step", *ENV_IDS], rows)
