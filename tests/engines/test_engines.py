"""The behaviour that both engines share: checkpoints, failures, step limits and evaluation."""

import dataclasses
import pickle
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch

from boundedpolicies.engines import Failure, Run, Setup, Supervisor
from boundedpolicies.engines.algorithms import ALGORITHMS
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.engines.evaluation import derive_evaluation_seeds, open_evaluation_envs
from boundedpolicies.environments import Task
from boundedpolicies.environments.batch import TrainingBatch
from boundedpolicies.environments.episodes import SeededEpisodes, derive_episode_seed
from boundedpolicies.evaluation import compute_random_returns
from boundedpolicies.execution.messages import FileWritten, Notice
from boundedpolicies.heads import Head, StockHead
from boundedpolicies.sb3.agent import Agent
from tests.engines.reference import load_model
from tests.engines.runs import TERMINATING_TASK, make_setup, make_supervisor
from tests.envs import FaultyEnv, TargetEnv
from tests.models import SETTINGS, train_runs

parametrize_engine = pytest.mark.parametrize("engine", ["lockstep", "sb3"])


def get_returns(outcomes):
    return [outcome.measures["return"] for outcome in outcomes]


def train_until_pause(run, pause_at, engine, output_directory):
    """Leave a checkpoint at step `pause_at`."""
    paused_run = dataclasses.replace(run, pause_at=pause_at)
    list(train_runs([paused_run], engine, make_supervisor(output_directory)))


@pytest.mark.parametrize(
    ("engine", "validate_args"), [("lockstep", True), ("sb3", True), ("sb3", False)]
)
def test_a_diverged_run_has_an_outcome_and_does_not_affect_other_runs(engine, validate_args):
    torch.distributions.Distribution.set_default_validate_args(validate_args)
    head = Head("beta") if engine == "lockstep" else StockHead("tanh")

    def train_three_seeds(task):
        return list(train_runs([Run(make_setup(task), head, seed) for seed in range(3)], engine))

    fault = {"fault": "huge", "at": 31, "seed": derive_episode_seed(1, 0, 0)}
    outcomes = train_three_seeds(Task("faulty", FaultyEnv, fault))
    control_outcomes = train_three_seeds(Task.from_env(TargetEnv))
    assert [outcome.status for outcome in outcomes] == ["ok", "diverged", "ok"]
    assert outcomes[1].measures["return"] == control_outcomes[1].measures["random_return"]
    assert get_returns(outcomes[::2]) == get_returns(control_outcomes[::2])


@pytest.mark.parametrize(
    ("engine", "algorithm"),
    [("lockstep", "sac"), ("lockstep", "ppo"), *(("sb3", name) for name in ALGORITHMS)],
)
def test_a_resumed_run_equals_an_uninterrupted_run(engine, algorithm, tmp_path):
    task = Task(
        "pendulum",
        "Pendulum-v1",
        {"max_episode_steps": 50},
        normalize_observations=True,
        normalize_rewards=True,
    )
    hyperparameters = SETTINGS[algorithm] | {"net_arch": [16]}
    if "learning_starts" in hyperparameters:  # A few updates on each side of the pause suffice.
        hyperparameters["train_freq"] = 4
    if algorithm == "sac":
        hyperparameters |= {"ent_coef": "auto", "buffer_size": 50, "train_freq": 1}
    if algorithm == "ppo":
        hyperparameters |= {"n_envs": 2, "n_steps": 32}
    run = Run(Setup(task, 128, algorithm, hyperparameters, eval_episodes=1), Head("beta"), 0)
    (uninterrupted,) = train_runs([run], engine)

    train_until_pause(run, 64, engine, tmp_path)
    messages = []
    supervisor = make_supervisor(tmp_path, messages.append, checkpoint_seconds=0)
    (resumed,) = train_runs([run], engine, supervisor)
    first_path = next(message.path for message in messages if isinstance(message, FileWritten))
    first_checkpoint_step = int(Path(first_path).stem.rpartition("-")[2])
    assert first_checkpoint_step >= 64
    resumed.measures["seconds"] = uninterrupted.measures["seconds"]
    assert resumed == uninterrupted


def test_models_do_not_share_policy_kwargs():
    run = Run(make_setup(net_arch=[16, 24]), StockHead("tanh"), 0)
    build_model(run, make_envs(run)).policy_kwargs["net_arch"].append(1)
    assert run.setup.hyperparameters == make_setup(net_arch=[16, 24]).hyperparameters


def test_training_and_evaluation_seeds_are_disjoint():
    training_seeds = {derive_episode_seed(0, 0, episode) for episode in range(1000)}
    assert training_seeds.isdisjoint(derive_evaluation_seeds(0, 1000))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@parametrize_engine
@pytest.mark.parametrize(("algorithm", "steps"), [("sac", 400), ("ppo", 2000)])
def test_engines_learn_on_a_gpu(engine, algorithm, steps):
    overrides = {"gamma": 0.0, "ent_coef": 0.01, "learning_rate": 1e-2}
    setup = make_setup(Task.from_env(TargetEnv), steps, algorithm=algorithm, **overrides)
    runs = [Run(setup, Head(name, 0.2), 0) for name in ("tanh", "beta")]
    assert min(get_returns(train_runs(runs, engine, Supervisor("cuda")))) > -0.1


@pytest.mark.parametrize(("fault", "message"), [("nan", "reward nan"), ("inf", "observation")])
def test_a_non_finite_transition_fails_only_its_own_run(fault, message):
    task = Task("faulty", FaultyEnv, {"fault": fault, "seed": derive_episode_seed(1, 0, 0)})
    runs = [Run(make_setup(task), Head("beta"), seed) for seed in range(3)]
    first, failure, last = train_runs(runs, "lockstep")
    assert first.status == last.status == "ok"
    assert isinstance(failure, Failure)
    assert failure.error.startswith("faulty gave")
    with pytest.raises(Exception, match=f"faulty gave .*{message}"):
        list(train_runs(runs[1:2], "sb3"))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("steps", [20, 150])
def test_no_run_exceeds_its_step_limit(algorithm, steps, tmp_path):
    hyperparameters = SETTINGS[algorithm] | {"net_arch": [8], "n_envs": 2}
    if steps == 150 and "learning_starts" in hyperparameters:
        hyperparameters["learning_starts"] = 140  # The number of updates is irrelevant here.
    setup = Setup(Task.from_env(TargetEnv), steps, algorithm, hyperparameters, eval_episodes=1)
    run = Run(setup, Head("tanh"), 0)
    (outcome,) = train_runs([run], "sb3", make_supervisor(tmp_path, save_models=True))
    model = load_model(run, tmp_path)
    assert outcome.measures["steps"] == model.num_timesteps == steps
    assert model.n_steps == hyperparameters.get("n_steps", 1)
    assert model._n_updates > 0 or steps < hyperparameters["learning_starts"]


def test_episodic_train_freq_fails_if_no_episode_ends():
    setup = make_setup(Task("endless", TargetEnv, {"length": 10**9}), train_freq=(1, "episode"))
    with pytest.raises(Exception, match="too few of endless ended in 60 steps"):
        list(train_runs([Run(setup, Head("tanh"), 0)], "sb3"))


class ConstantRewardEnv(gym.Env):
    """Gives a reward of 1 per step. Observations alternate between 99 and 101."""

    observation_space = gym.spaces.Box(99, 101)
    action_space = gym.spaces.Box(-1, 1)

    def __init__(self, episode_length):
        self.episode_length = episode_length

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.float32([99]), {}

    def step(self, action):
        self.step_count += 1
        observation = np.float32([99 + 2 * (self.step_count % 2)])
        return observation, 1.0, False, self.step_count == self.episode_length, {}


@pytest.mark.parametrize(("episode_length", "expected"), [(12_000, 12_000), (None, 10_000)])
def test_evaluation_truncates_only_endless_episodes(episode_length, expected):
    task = Task("constant", ConstantRewardEnv, {"episode_length": episode_length})
    with open_evaluation_envs(task, 1) as envs:
        assert compute_random_returns(envs[0], [1]) == expected


@parametrize_engine
def test_evaluation_uses_the_frozen_statistics_of_wrappers(engine, tmp_path):
    wrappers = (
        ("gymnasium.wrappers:NormalizeObservation", {}),
        ("gymnasium.wrappers:NormalizeReward", {}),
    )
    task = Task("constant", ConstantRewardEnv, {"episode_length": 9}, wrappers)
    run = Run(make_setup(task, 90), Head("tanh"), 0)
    train_until_pause(run, 81, engine, tmp_path)
    with mock.patch.object(
        Agent, "get_distribution", autospec=True, side_effect=Agent.get_distribution
    ) as spy:
        (outcome,) = train_runs([run], engine, make_supervisor(tmp_path))
    observations = [call.args[1] for call in spy.call_args_list]
    assert outcome.measures["return"] == pytest.approx(9)
    np.testing.assert_allclose(np.abs(observations), 1, atol=0.3)
    assert len(np.unique(observations)) == 2


class ActionMutatingEnv(TargetEnv):
    """Modifies its action in place, and fails if torch is flushing denormals."""

    def step(self, action):
        assert torch.tensor(1e-39) * 2 > 0
        if self.steps == 0:
            self.action_sum = 0
        self.action_sum += action.item()
        observation, reward, terminated, truncated, info = super().step(action)
        action *= 0.5
        return observation, reward + self.action_sum, terminated, truncated, info


@parametrize_engine
def test_engine_and_environment_have_no_side_effects_on_each_other(engine, tmp_path):
    run = Run(make_setup(Task("mutating", ActionMutatingEnv, {"length": 20})), Head("tanh"), 0)
    (uninterrupted,) = train_runs([run], engine)
    train_until_pause(run, 50, engine, tmp_path)
    (resumed,) = train_runs([run], engine, make_supervisor(tmp_path))
    assert resumed.curve == uninterrupted.curve


@pytest.mark.parametrize(("engine", "run_count"), [("lockstep", 2), ("sb3", 1)])
def test_an_interrupted_evaluation_loses_no_training(engine, run_count, tmp_path, monkeypatch):
    runs = [Run(make_setup(), Head("tanh"), seed) for seed in range(run_count)]
    expected_returns = get_returns(train_runs(runs, engine))
    with (
        mock.patch.object(Agent, "get_distribution", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        list(train_runs(runs, engine, make_supervisor(tmp_path)))
    for cls in (SeededEpisodes, TrainingBatch):
        monkeypatch.setattr(cls, "step", None)  # Any further training step would fail.
    assert get_returns(train_runs(runs, engine, make_supervisor(tmp_path))) == expected_returns


@parametrize_engine
def test_a_gpu_checkpoint_resumes_on_a_cpu(engine, tmp_path, monkeypatch):
    run = Run(make_setup(), Head("tanh"), 0)
    supervisor = make_supervisor(tmp_path)
    train_until_pause(run, 50, engine, tmp_path)

    # Rewrite the checkpoint as a GPU would have saved it.
    checkpoint = supervisor.load_checkpoint(run, engine)
    if engine == "lockstep":
        checkpoint["generator"] = ("cuda", torch.zeros(16, dtype=torch.uint8))
    else:
        checkpoint["model"]["device"] = torch.device("cuda")
        checkpoint["model"]["replay_buffer"].device = torch.device("cuda")
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        supervisor.save_checkpoint(run, engine, 50, checkpoint)
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="CUDA"):
            pickle.loads(next(tmp_path.rglob("*.pickle")).read_bytes())

    (outcome,) = train_runs([run], engine, supervisor)
    assert outcome.status == "ok"
    assert outcome.measures["steps"] == 60


@pytest.mark.parametrize(("precision", "expected_count"), [("float32", 0), ("bfloat16", 1)])
def test_slow_bfloat16_emits_a_notice(precision, expected_count, monkeypatch, tmp_path):
    monkeypatch.setattr("boundedpolicies.engines.lockstep.measure_bfloat16_slowdown", lambda: 16)
    messages = []
    run = Run(make_setup(steps=1, precision=precision), Head("tanh"), 0)
    list(train_runs([run], "lockstep", make_supervisor(tmp_path, messages.append)))
    notices = [message.text for message in messages if isinstance(message, Notice)]
    assert len(notices) == expected_count
    assert all("no instructions for bfloat16" in notice for notice in notices)


@parametrize_engine
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_periodic_evaluations_equal_those_of_paused_runs(engine, algorithm, tmp_path):
    task = dataclasses.replace(TERMINATING_TASK, normalize_observations=True)
    overrides = {"train_freq": 4} if algorithm == "sac" else {}
    setup = make_setup(task, 120, algorithm=algorithm, **overrides)
    expected_returns = []
    for pause_at in (40, 80, None):
        (outcome,) = train_runs([Run(setup, Head("tanh"), 0, pause_at)], engine)
        expected_returns.append(outcome.measures["mean_action_return"])

    run = Run(dataclasses.replace(setup, evaluations=3), Head("tanh"), 0)
    train_until_pause(run, 40, engine, tmp_path)
    (outcome,) = train_runs([run], engine, make_supervisor(tmp_path))
    assert outcome.evaluations == expected_returns
    assert outcome.measures["area"] == pytest.approx(np.mean(expected_returns))
    dimension_histograms = np.reshape(outcome.histograms, (2, 40))
    np.testing.assert_allclose(dimension_histograms.mean(axis=0), outcome.histogram, atol=1e-4)
