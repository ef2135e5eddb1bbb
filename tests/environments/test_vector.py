"""Tasks whose factory returns a vector environment."""

import dataclasses
import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector as vector_wrappers
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from boundedpolicies.engines import Failure, Run
from boundedpolicies.engines.checks import apply_hyperparameters
from boundedpolicies.engines.evaluation import open_evaluation_batch
from boundedpolicies.environments import Task, make_sb3_vec_env, require_new_instances
from boundedpolicies.environments.episodes import derive_episode_seed
from boundedpolicies.environments.fingerprint import TaskRequest
from boundedpolicies.environments.vector.training import VectorEpisodes
from boundedpolicies.errors import InputError, TaskError
from boundedpolicies.evaluation import collect_episodes, create_random_policy
from boundedpolicies.heads import Head
from tests.engines.reference import load_model
from tests.engines.runs import make_setup, make_supervisor
from tests.environments.vector_envs import (
    ENV_COUNT,
    CountingEnv,
    CountingVectorEnv,
    RecountRewards,
    make_sync_env,
)
from tests.envs import FaultyEnv, TerminatingEnv
from tests.models import train_runs

MODES = ["NextStep", "SameStep", "Disabled"]
FACTORIES = {
    **{f"sync {mode}": functools.partial(make_sync_env, mode) for mode in MODES},
    **{f"native {mode}": functools.partial(CountingVectorEnv, ENV_COUNT, mode) for mode in MODES},
    "no reset_mask": lambda: CountingVectorEnv(uses_mask=False),
    "required arguments": lambda num_envs, seed: CountingVectorEnv(num_envs, seed=seed),
    "async": lambda: AsyncVectorEnv([CountingEnv] * ENV_COUNT, context="fork"),
    "list of infos": lambda: vector_wrappers.DictInfoToList(make_sync_env("SameStep")),
    "episode statistics": lambda: vector_wrappers.RecordEpisodeStatistics(make_sync_env()),
    "wrapper that ignores reset_mask": lambda: RecountRewards(make_sync_env()),
    "vector_entry_point": "tests.environments.vector_envs:CountingVector-v0",
    "VecEnv": lambda: DummyVecEnv([CountingEnv] * ENV_COUNT),
}

parametrize_engine = pytest.mark.parametrize("engine", ["lockstep", "sb3"])
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def create_task(factory, **fields):
    return Task("task", factory, **fields).inspect_vectorization()


def create_run(task, seed=0, algorithm="sac", steps=72, **overrides):
    if algorithm == "ppo":
        overrides = {"n_steps": 8, "batch_size": 12, "n_epochs": 1} | overrides
    setup = make_setup(task, steps, algorithm=algorithm, n_envs=ENV_COUNT, **overrides)
    return Run(setup, Head("tanh"), seed)


def train_run(run, engine, output_directory):
    """Return the outcome's measures and curve, and the policy's weights."""
    (outcome,) = train_runs([run], engine, make_supervisor(output_directory, save_models=True))
    assert not isinstance(outcome, Failure), outcome
    measures = {name: value for name, value in outcome.measures.items() if name != "seconds"}
    return measures, outcome.curve, load_model(run, output_directory).policy.parameters_to_vector()


def record_lengths(factory, seed):
    """Check 25 steps against the known answer, and return the episodes' lengths."""
    vec_env = make_sb3_vec_env(factory, ENV_COUNT, seed=seed)
    rng = np.random.default_rng(0)
    lengths = []
    observations = vec_env.reset()
    for _ in range(25):
        actions = rng.uniform(-2, 2, (ENV_COUNT, 1)).astype(np.float32)
        next_observations, rewards, dones, infos = vec_env.step(actions)
        for index, (length, count, _) in enumerate(observations):
            expected = [length, count + 1, actions[index, 0]]
            assert rewards[index] == count + 1
            assert dones[index] == (count + 1 == length)
            if dones[index]:
                assert infos[index]["terminal_observation"].tolist() == expected
                assert infos[index]["TimeLimit.truncated"] == (length % 2 == 1)
                assert infos[index]["episode"]["r"] == length * (length + 1) / 2
                assert next_observations[index, 1:].tolist() == [0, 0]
                lengths.append(length)
            else:
                assert next_observations[index].tolist() == expected
        observations = next_observations
    vec_env.close()
    return lengths


@pytest.mark.parametrize("name", FACTORIES)
def test_every_step_is_a_transition_and_depends_on_the_seed(name):
    lengths = record_lengths(FACTORIES[name], seed=0)
    assert len(set(lengths)) > 2
    assert lengths == record_lengths(FACTORIES[name], seed=0)
    assert lengths != record_lengths(FACTORIES[name], seed=1)


@pytest.mark.parametrize("name", FACTORIES)
def test_a_view_gives_whole_seeded_episodes(name):
    env = Task("task", FACTORIES[name]).make()
    lengths = []
    for seed in [0, 1, 2, 3, 4, 0, 1]:
        length = int(env.reset(seed=seed)[0][0])
        steps = [env.step(np.ones(1, np.float32)) for _ in range(length)]
        assert [step[1] for step in steps] == list(range(1, length + 1))
        assert steps[-1][0].tolist() == [length, length, 1]
        assert steps[-1][2:4] == (length % 2 == 0, length % 2 == 1)
        lengths.append(length)
    env.close()
    assert lengths[-2:] == lengths[:2]
    assert len(set(lengths)) > 1


@pytest.mark.parametrize("name", FACTORIES)
def test_evaluation_gives_whole_distinct_episodes(name):
    def get_actions(observations, _active_indices, _step):
        return [np.array([index / 4], np.float32) for index in range(len(observations))]

    with open_evaluation_batch(create_task(FACTORIES[name]), 7, {}, lambda: None) as batch:
        episodes = collect_episodes(get_actions, batch, range(0, 70, 10), keep_observations=True)
    for index, episode in enumerate(episodes):
        length = len(episode.rewards)
        assert episode.rewards == list(range(1, length + 1))
        assert episode.observations[-1].tolist() == [length, length, index / 4]
    assert len({episode.total_reward for episode in episodes}) > 2


def test_evaluation_truncates_an_endless_task(monkeypatch):
    monkeypatch.setattr("boundedpolicies.engines.evaluation.MAX_EPISODE_STEPS", 20)
    monkeypatch.setattr("boundedpolicies.engines.evaluation.ENDLESS_TASK_STEPS", 5)
    task = create_task(functools.partial(make_sync_env, env_fn=PendulumEnv))
    with open_evaluation_batch(task, 2, {}, lambda: None) as batch:
        episodes = collect_episodes(create_random_policy(task.spaces[1], 0), batch, [1, 3])
    assert [len(episode.rewards) for episode in episodes] == [5, 5]


@pytest.mark.parametrize(("uses_mask", "expected_count"), [(True, 1), (False, ENV_COUNT)])
def test_a_simulator_is_copied_only_without_masked_resets(uses_mask, expected_count):
    simulators = []

    def make_env():
        simulators.append(CountingVectorEnv(uses_mask=uses_mask))
        return simulators[-1]

    episodes = VectorEpisodes(create_task(make_env), ENV_COUNT, seed=0)
    episodes.reset()
    for _ in range(50):
        episodes.step(np.zeros((ENV_COUNT, 1), np.float32))
    assert sum(not simulator.closed for simulator in simulators) == expected_count


@parametrize_engine
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_each_mode_trains_and_resumes_like_single_environments(engine, algorithm, tmp_path):
    fields = {"normalize_observations": True, "action_range": ((-0.5,), (0.75,))}
    single_run = create_run(Task("task", TerminatingEnv, **fields), algorithm=algorithm)
    *expected, expected_weights = train_run(single_run, engine, tmp_path / "single")
    for mode in MODES:
        task = create_task(functools.partial(make_sync_env, mode, TerminatingEnv), **fields)
        run = create_run(task, algorithm=algorithm)
        paused_run = dataclasses.replace(run, pause_at=48)
        list(train_runs([paused_run], engine, make_supervisor(tmp_path / mode)))
        *actual, weights = train_run(run, engine, tmp_path / mode)
        assert actual == expected
        np.testing.assert_array_equal(weights, expected_weights)


@given(st.sampled_from(MODES), st.integers(0, 20), st.integers(0, 99))
def test_restored_episodes_continue_exactly(mode, step_count, seed):
    task = create_task(functools.partial(make_sync_env, mode))
    actions = np.random.default_rng(seed).uniform(-2, 2, (30, ENV_COUNT, 1)).astype(np.float32)
    episodes = VectorEpisodes(task, ENV_COUNT, seed)
    episodes.reset()
    for step_actions in actions[:step_count]:
        episodes.step(step_actions)
    restored = VectorEpisodes(task, ENV_COUNT, seed)
    assert restored.restore(pickle.loads(pickle.dumps(episodes.logs)), lambda: None)
    for step_actions in actions[step_count:]:
        expected = episodes.step(step_actions).observations
        np.testing.assert_array_equal(restored.step(step_actions).observations, expected)
    assert [log.finished for log in restored.logs] == [log.finished for log in episodes.logs]


@parametrize_engine
def test_a_native_simulator_resumes_with_new_episodes(engine, tmp_path):
    run = create_run(create_task(CountingVectorEnv), steps=90)
    supervisor = make_supervisor(tmp_path, keep_checkpoints=True)
    list(train_runs([dataclasses.replace(run, pause_at=45)], engine, supervisor))
    list(train_runs([run], engine, supervisor))
    checkpoint = supervisor.load_checkpoint(run, engine)
    for log in checkpoint["logs"]:
        assert log.steps == 30
        assert {episode_return for _, episode_return in log.finished} <= {3, 6, 10, 15, 21, 28}
    if engine == "sb3":
        buffer = checkpoint["model"]["replay_buffer"]
        observations = buffer.observations[:30]
        np.testing.assert_array_equal(buffer.rewards[:30], observations[..., 1] + 1)
        np.testing.assert_array_equal(buffer.next_observations[:30, :, 1], buffer.rewards[:30])
        assert buffer.dones[14].all()
        assert not observations[15, :, 1].any()


@parametrize_engine
def test_normalising_vector_wrappers_are_frozen_in_evaluation(engine, tmp_path):
    def make_env(num_envs=ENV_COUNT):
        env = vector_wrappers.NormalizeObservation(SyncVectorEnv([CountingEnv] * num_envs))
        return vector_wrappers.NormalizeReward(env)

    run = create_run(create_task(make_env))
    measures, _, _ = train_run(run, engine, tmp_path)
    seeds = [derive_episode_seed(0, index, evaluation=True) for index in range(2)]
    lengths = np.array([CountingEnv().reset(seed=seed)[0][0] for seed in seeds])
    assert measures["return"] == pytest.approx(np.mean(lengths * (lengths + 1) / 2))
    (task_path,) = tmp_path.glob("models/*.task.pkl")
    _, wrapper_state = pickle.loads(task_path.read_bytes())
    assert 72 < wrapper_state[-2, "obs_rms"].count < 72 + 4 * ENV_COUNT


def test_a_fault_fails_its_run_alone():
    def train_three_seeds(**kwargs):
        env_fn = functools.partial(FaultyEnv, **kwargs)
        task = create_task(functools.partial(make_sync_env, env_fn=env_fn))
        return list(train_runs([create_run(task, seed) for seed in range(3)], "lockstep"))

    expected = train_three_seeds(fault="raise", at=1000)
    for fault, message in [("raise", "broke"), ("inf", "not finite")]:
        first, failure, last = train_three_seeds(
            fault=fault, at=20, seed=derive_episode_seed(1, 2, 0)
        )
        assert message in failure.error
        assert first.measures["return"] == expected[0].measures["return"]
        assert last.measures["return"] == expected[2].measures["return"]


def test_wrappers_of_both_kinds_apply():
    wrappers = [
        (vector_wrappers.TransformReward, {"func": lambda rewards: 2 * rewards}),
        (gym.wrappers.TransformReward, {"func": lambda reward: reward + 1}),
    ]
    for wrapper_count, expected_reward in [(1, 2), (2, 3)]:
        vec_env = make_sb3_vec_env(CountingVectorEnv, wrappers=wrappers[:wrapper_count])
        vec_env.reset()
        rewards = vec_env.step(np.zeros((ENV_COUNT, 1), np.float32))[1]
        assert rewards.tolist() == [expected_reward] * ENV_COUNT


def test_n_envs_follows_the_factory_or_is_passed_to_it():
    def resolve_n_envs(task, **hyperparameters):
        return apply_hyperparameters(make_setup(task), hyperparameters, True).settings["n_envs"]

    assert resolve_n_envs(create_task(make_sync_env)) == ENV_COUNT
    assert resolve_n_envs(create_task(CountingVectorEnv), n_envs=5) == 5
    with pytest.raises(InputError, match="n_envs = 5, but task fixes num_envs = 3"):
        resolve_n_envs(create_task(make_sync_env), n_envs=5)
    with pytest.raises(InputError, match="n_envs = 5, but env_kwargs sets num_envs = 4"):
        resolve_n_envs(create_task(CountingVectorEnv, kwargs={"num_envs": 4}), n_envs=5)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: VecNormalize(DummyVecEnv([CountingEnv])), "set normalize_observations"),
        (lambda num_envs=3: make_sync_env(), "called with num_envs=1"),
        (lambda seed: CountingEnv(), "requires seed"),
        (
            lambda: AsyncVectorEnv([CountingEnv], shared_memory=False, context="fork"),
            "Pass shared_memory=True",
        ),
    ],
)
def test_unusable_factories_are_refused_with_the_fix(factory, message):
    with pytest.raises(InputError, match=message):
        create_task(factory)


def test_instances_are_refused():
    instance = make_sync_env()
    with pytest.raises(InputError, match=r"instance of SyncVectorEnv.*Pass a function"):
        Task.from_env(instance)
    with pytest.raises(InputError, match="same environment in every call"):
        require_new_instances(create_task(lambda: instance))


def test_truncation_needs_the_final_observation():
    class NoFinalObservation(CountingVectorEnv):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    with pytest.raises(TaskError, match="final_obs"):
        record_lengths(functools.partial(NoFinalObservation, mode="SameStep"), seed=0)


def test_an_undeclared_same_step_mode_is_refused():
    def make_env(num_envs):
        env = CountingVectorEnv(num_envs, "SameStep")
        env.metadata = {}
        return env

    with pytest.raises(TaskError, match="declares no autoreset mode"):
        record_lengths(make_env, seed=0)


def test_a_fingerprint_has_the_signature_of_the_sub_environment():
    single = TaskRequest.create(Task("task", CountingEnv), {}).compute().fingerprint
    vector = TaskRequest.create(create_task(make_sync_env), {}).compute().fingerprint
    for name in ("its observations", "its rewards", "its action bounds"):
        assert vector[name] == single[name]


def test_envpool_is_seeded_and_has_no_reset_steps():
    envpool = pytest.importorskip("envpool")

    def record_observations(seed):
        vec_env = make_sb3_vec_env(
            lambda: envpool.make_gymnasium("InvertedPendulum-v5", num_envs=4), seed=seed
        )
        rng = np.random.default_rng(0)
        history = [vec_env.reset()]
        lengths = np.zeros(4, int)
        for _ in range(40):
            observations, _, dones, infos = vec_env.step(rng.uniform(-3, 3, (4, 1)))
            lengths += 1
            assert [info["elapsed_step"] for info in infos] == lengths.tolist()
            for index in np.flatnonzero(dones):
                assert abs(infos[index]["terminal_observation"][1]) > 0.2
                assert np.abs(observations[index]).max() <= 0.01
            lengths[dones] = 0
            history.append(observations)
        assert lengths.max() < 40
        return np.array(history)

    np.testing.assert_array_equal(record_observations(0), record_observations(0))
    assert not np.array_equal(record_observations(0)[0], record_observations(1)[0])
