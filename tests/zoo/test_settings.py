"""Schedules, frame stacking, HER, classes and action noise, as a study file gives them."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import ConstantSchedule

from boundedpolicies.diagnose import diagnose, load_cell
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.engines.evaluation import derive_evaluation_seeds
from boundedpolicies.errors import InputError
from boundedpolicies.execution.batches import choose_engine
from boundedpolicies.execution.keys import compute_run_hash
from boundedpolicies.pick import pick
from boundedpolicies.study import run_study
from boundedpolicies.study.config import parse_study
from boundedpolicies.study.plan import plan_runs
from tests.engines.runs import make_supervisor
from tests.envs import DICT, IMAGE, TargetEnv
from tests.models import train_runs
from tests.zoo.envs import CustomExtractor, GoalEnv

PPO_SETTINGS = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "net_arch": [8]}
SAC_SETTINGS = {"learning_starts": 10, "batch_size": 8, "net_arch": [8]}
HER_SETTINGS = SAC_SETTINGS | {
    "replay_buffer_class": "HerReplayBuffer",
    "replay_buffer_kwargs": {"n_sampled_goal": 2},
}


def create_study(env=TargetEnv, **settings):
    study = {"envs": [env], "distributions": "tanh", "steps": 32, "seeds": 1, "eval_episodes": 1}
    return study | settings


def plan_run(env=TargetEnv, **settings):
    return plan_runs(parse_study(create_study(env, **settings)))[0]


def test_linear_schedule_falls_to_zero_in_both_engines():
    schedules = {"learning_rate": " LIN_2e-2", "clip_range": "lin_0.4", "clip_range_vf": "0.5"}
    run = plan_run(algorithm="ppo", hyperparameters=PPO_SETTINGS | schedules)
    model = build_model(run, make_envs(run))
    assert [model.lr_schedule(x) for x in (1, 0.25, 0)] == pytest.approx([0.02, 0.005, 0])
    assert (model.clip_range(0.5), model.clip_range_vf(0.5)) == (0.2, 0.5)
    assert run.setup.schedule_names == ["learning_rate", "clip_range"]

    (stock,) = train_runs([run], "sb3")
    (lockstep,) = train_runs([run], "lockstep")
    assert lockstep.measures["return"] == pytest.approx(stock.measures["return"], rel=1e-4)


def test_only_a_varying_function_is_a_schedule():
    functions = {"learning_rate": ConstantSchedule(0.1), "clip_range": lambda remaining: remaining}
    run = plan_run(algorithm="ppo", hyperparameters=functions)
    assert run.setup.schedule_names == ["clip_range"]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("activation_fn", "leakyrelu", torch.nn.LeakyReLU),
        ("activation_fn", "torch.nn:ELU", torch.nn.ELU),
        ("optimizer_class", "AdamW", torch.optim.AdamW),
        ("features_extractor_class", "tests.zoo.envs:CustomExtractor", CustomExtractor),
        ("replay_buffer_class", "HerReplayBuffer", HerReplayBuffer),
        (
            "action_noise",
            {"type": "ornstein-uhlenbeck", "std": [0.5]},
            OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.5)),
        ),
    ],
)
def test_toml_value_equals_the_python_object(name, text, value):
    env = GoalEnv if name == "replay_buffer_class" else TargetEnv
    run = plan_run(env, hyperparameters={name: text})
    assert compute_run_hash(run) == compute_run_hash(plan_run(env, hyperparameters={name: value}))
    engine, (reason,) = choose_engine(run, None)
    assert engine.name == "sb3"
    assert f"does not support {name} = " in reason


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (GoalEnv, {"hyperparameters": HER_SETTINGS, "normalize_observations": True}),
        (GoalEnv, {"hyperparameters": SAC_SETTINGS, "frame_stack": 3}),
        (
            TargetEnv,
            {
                "algorithm": "ppo",
                "hyperparameters": PPO_SETTINGS,
                "frame_stack": 3,
                "normalize_observations": True,
            },
        ),
    ],
)
def test_run_resumes_exactly_within_an_episode(env, settings, tmp_path):
    run = plan_run(env, **settings)
    (expected,) = train_runs([run], "sb3")
    list(train_runs([dataclasses.replace(run, pause_at=18)], "sb3", make_supervisor(tmp_path)))
    (resumed,) = train_runs([run], "sb3", make_supervisor(tmp_path))
    assert resumed.status == "ok"
    assert resumed.curve == expected.curve
    assert resumed.measures["return"] == expected.measures["return"]


@pytest.mark.usefixtures("skip_reports")
def test_stacked_models_are_evaluated_as_sb3_runs_them(tmp_path):
    def make_image_env():
        return TargetEnv(observations=IMAGE)

    study = create_study(
        envs=[TargetEnv, make_image_env],
        algorithm="ppo",
        steps=8,
        hyperparameters=PPO_SETTINGS | {"ortho_init": False},
        frame_stack=3,
        normalize_observations=True,
        save_models=True,
    )
    results = run_study(study, tmp_path, workers=1, quiet=True)
    assert results["engine"].tolist() == ["sb3", "sb3"]
    for name, expected_return in zip(results["env"], results["return"], strict=True):
        model, env = load_cell(tmp_path, name)
        assert model.observation_space.shape[0] == 3
        env.seed(derive_evaluation_seeds(0, 1)[0])
        observations = env.reset()
        total_reward = 0
        for _ in range(5):
            observations, rewards, _, _ = env.step(model.predict(observations, None, None, True)[0])
            total_reward += rewards.item()
        assert total_reward == pytest.approx(expected_return, rel=1e-5)
        diagnosis = diagnose(tmp_path, name, episodes=1)
        assert diagnosis.returns["deterministic"] == pytest.approx(expected_return, rel=1e-5)


def test_picks_code_has_her_a_schedule_and_action_noise(monkeypatch):
    monkeypatch.setattr("boundedpolicies.pick._MAX_PROBE_SECONDS", 0)
    settings = HER_SETTINGS | {
        "buffer_size": 50,
        "learning_rate": "lin_0.5",
        "action_noise": {"type": "normal", "std": 0.25},
    }
    scope = {"make_env": GoalEnv}
    exec(pick(GoalEnv, hyperparameters=settings).code, scope)
    model = scope["model"]
    assert (type(model.replay_buffer), model.replay_buffer.n_sampled_goal) == (HerReplayBuffer, 2)
    assert (model.lr_schedule(0.5), model.action_noise._sigma.tolist()) == (0.25, [0.25])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("learning_rate", "exp_0.1", "learning_rate must be .* but is 'exp_0.1'"),
        ("learning_rate", "lin_-1", "but is 'lin_-1'"),
        ("learning_rate", "lin_nan", "but is 'lin_nan'"),
        ("activation_fn", "LeekyReLU", "activation_fn 'LeekyReLU'. Did you mean 'LeakyReLU'"),
        ("activation_fn", "math:sqrt", "subclass of Module, but is 'math:sqrt'"),
        ("optimizer_class", "absent:Adam", "optimizer_class = 'absent:Adam' cannot be imported"),
        ("replay_buffer_class", 3, "replay_buffer_class must be .* but is 3"),
        ("replay_buffer_class", "HerReplayBuffer", "HerReplayBuffer needs Dict observations"),
        ("action_noise", {"type": "pink", "std": 1}, "action_noise = .*'pink'.*: type: "),
        ("action_noise", {"type": "normal", "std": -1}, "action_noise = .*-1.*: std: "),
        ("action_noise", {"type": "normal", "std": [1, 2]}, r"std = \[1.0, 2.0\], but actions"),
        ("features_extractor_kwargs", {"size": 4}, "features_extractor_kwargs = {'size': 4}"),
        ("noise_type", "normal", "noise_type = 'normal' .* Use action_noise"),
        ("verbose", 1, "verbose = 1 .* tensorboard = true"),
        ("tensorboard_log", "logs", "tensorboard_log = 'logs' .* tensorboard = true"),
        ("frame_stack", 2, "'frame_stack' belongs above"),
    ],
)
def test_invalid_hyperparameter_is_named_with_its_value(name, value, message):
    with pytest.raises(InputError, match=message):
        plan_run(hyperparameters={name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"callbacks": ["a:B"]}, r"callbacks = \['a:B'\] .* tensorboard = true"),
        ({"wrappers": "gymnasium.wrappers:RecordVideo"}, "RecordVideo.*save_models"),
        ({"frame_stack": 0}, "frame_stack: .* but is 0"),
        ({"frame_stack": 2, "normalize_rewards": True}, "frame_stack = 2 cannot be combined"),
        ({"frame_stack": 2, "env_kwargs": {"observations": DICT}}, "frame_stack = 2 needs"),
        (
            {"env": GoalEnv, "frame_stack": 2, "hyperparameters": HER_SETTINGS},
            "cannot be combined with frame_stack = 2",
        ),
    ],
)
def test_invalid_study_key_is_named_with_its_value(settings, message):
    with pytest.raises(InputError, match=message):
        plan_run(**settings)


def test_parsing_a_study_does_not_import_torch():
    code = "import sys, boundedpolicies.study.config; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
