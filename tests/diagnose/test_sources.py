"""Loading models from RL Zoo runs, from studies, and with custom wrappers."""

import json
import subprocess
import sys
import zipfile
from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from matplotlib.image import imread
from stable_baselines3 import PPO
from typer.testing import CliRunner

from boundedpolicies.cli import app
from boundedpolicies.diagnose import diagnose, load_cell
from boundedpolicies.engines.evaluation import derive_evaluation_seeds
from boundedpolicies.sb3 import convert, export_module
from boundedpolicies.study import run_study
from tests.envs import TargetEnv
from tests.studies import TINY

ZOO_CONFIG = """
Pendulum-v1:
  n_timesteps: 128
  policy: MlpPolicy
  n_steps: 64
  normalize: true
  frame_stack: 2
  env_kwargs: {g: 3.0}
  env_wrapper: [{rl_zoo3.wrappers.HistoryWrapper: {horizon: 2}}]
"""


def test_a_zoo_run_loads_with_its_wrappers_arguments_and_statistics(tmp_path):
    from rl_zoo3.utils import create_test_env, get_saved_hyperparams

    (tmp_path / "zoo.yml").write_text(ZOO_CONFIG)
    command = "rl_zoo3.train --algo ppo --env Pendulum-v1 -conf zoo.yml --eval-freq 64 -f ."
    subprocess.run(
        [sys.executable, "-m", *command.split()], cwd=tmp_path, check=True, capture_output=True
    )
    run_directory = tmp_path / "ppo/Pendulum-v1_1"
    settings, path = get_saved_hyperparams(run_directory / "Pendulum-v1", test_mode=True)
    env = create_test_env("Pendulum-v1", 1, path, 0, None, False, settings, {"g": 3.0})
    for source, file_name in (
        (run_directory, "Pendulum-v1.zip"),
        (run_directory / "best_model.zip", "best_model.zip"),
    ):
        model = PPO.load(run_directory / file_name)
        total_reward = 0
        done = False
        env.seed(derive_evaluation_seeds(0, 1)[0])
        observation = env.reset()
        while not done:
            action, _ = model.predict(observation, deterministic=True)
            observation, reward, done, _ = env.step(action)
            total_reward += reward.item()
        assert diagnose(source, episodes=1).returns["deterministic"] == pytest.approx(
            total_reward, 1e-4
        )


class ScaleReward(gym.RewardWrapper):
    def reward(self, reward):
        return 0.1 * reward


def write_zoo_run(directory, env_id, model, config):
    (directory / env_id).mkdir()
    (directory / env_id / "args.yml").write_text(yaml.dump({"env": env_id}))
    (directory / env_id / "config.yml").write_text(yaml.dump(config))
    model.save(directory / f"{env_id}.zip")


def test_a_zoo_run_may_use_an_id_that_the_zoo_registers(tmp_path, monkeypatch):
    import rl_zoo3

    env_id = "PendulumNoVel-v1"
    monkeypatch.delitem(sys.modules, "rl_zoo3.import_envs", raising=False)
    monkeypatch.delattr(rl_zoo3, "import_envs", raising=False)
    monkeypatch.delitem(gym.registry, env_id, raising=False)
    write_zoo_run(tmp_path, env_id, PPO("MlpPolicy", "Pendulum-v1"), {})
    assert diagnose(tmp_path, episodes=1).returns["deterministic"] < 0


@pytest.mark.parametrize(("bias", "is_mismatch"), [(0.3, False), (-0.9, True)])
def test_a_zoo_run_is_compared_by_the_rewards_inside_its_env_wrapper(bias, is_mismatch, tmp_path):
    model = PPO("MlpPolicy", TargetEnv(), policy_kwargs={"net_arch": [], "log_std_init": -3})
    model.policy.action_net.weight.data.fill_(0.5)
    model.policy.action_net.bias.data.fill_(bias)
    # Scaled by 0.1, the second policy's return would be above these.
    model.ep_info_buffer = deque([{"r": -0.8}, {"r": -0.9}] * 5)
    write_zoo_run(tmp_path, "Aim-v0", model, {"env_wrapper": f"{__name__}.ScaleReward"})
    kinds = [problem.kind for problem in diagnose(tmp_path).problems]
    assert kinds == (["mismatch"] if is_mismatch else [])


def test_a_zoo_run_without_its_statistics_is_rejected(tmp_path):
    write_zoo_run(tmp_path, "Aim-v0", PPO("MlpPolicy", TargetEnv()), {"normalize": True})
    with pytest.raises(ValueError, match=r"vecnormalize\.pkl is missing"):
        diagnose(tmp_path)


def test_a_model_from_the_old_gym_package_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "old.zip", "w") as archive:
        space = {":type:": "<class 'gym.spaces.box.Box'>"}
        archive.writestr("data", json.dumps({"action_space": space}))
    with pytest.raises(ValueError, match="old `gym` package"):
        diagnose(tmp_path / "old.zip", "Pendulum-v1")


@pytest.mark.usefixtures("skip_reports")
def test_a_cell_of_a_study_reproduces_its_return(tmp_path):
    task_options = {
        "wrappers": "gymnasium.wrappers:NormalizeObservation",
        "env_kwargs": {"high": 3},
    }
    study = TINY | task_options | {"normalize_observations": True, "save_models": True}
    results = run_study(study, tmp_path, workers=1, quiet=True).set_index(["distribution", "seed"])
    expected = results.loc[("clipped", 1), "return"]
    diagnosis = diagnose(tmp_path, distribution="Clipped", seed=1, episodes=2)
    assert diagnosis.returns["deterministic"] == pytest.approx(expected)

    model, env = load_cell(tmp_path, TINY["envs"][0], "clipped", 1)
    total_reward = 0
    for seed in derive_evaluation_seeds(1, 2):
        env.seed(seed)
        observation = env.reset()
        for _ in range(5):
            observation, reward, *_ = env.step(model.predict(observation, deterministic=True)[0])
            total_reward += reward.item() / 2
    assert total_reward == pytest.approx(expected, 1e-5)

    raw_env = TargetEnv(high=3)
    for module in (export_module(model), export_module(model, env)):
        total_reward = 0
        for seed in derive_evaluation_seeds(1, 2):
            observation, _ = raw_env.reset(seed=seed)
            for _ in range(5):
                action = module(torch.tensor(observation)[None])[0].numpy()
                observation, reward, *_ = raw_env.step(action)
                total_reward += reward / 2
        assert total_reward == pytest.approx(expected, 1e-4)
    converted = convert(model, "truncated", quiet=True)
    assert converted.conversion["action_gap"] < 0.02
    assert converted.learn(4, reset_num_timesteps=False).num_timesteps > model.num_timesteps
    for cell, message in [
        ({}, "one of: tanh, clipped"),
        ({"distribution": "tanh", "seed": 7}, "seed"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_cell(tmp_path, **cell)


def test_an_instance_is_stepped_without_a_copy_and_left_open():
    env = TargetEnv([0, 0], [1, 2])
    env.close = pytest.fail
    diagnose(PPO("MlpPolicy", TargetEnv([0, 0], [1, 2])), env, episodes=3)
    assert len(env.actions) >= 3 * 3 * env.length


def test_the_command_takes_wrappers_and_plots_the_actions(tmp_path):
    wrapped = gym.wrappers.RescaleAction(TargetEnv(), np.float32(0), np.float32(8))
    PPO("MlpPolicy", wrapped).save(tmp_path / "model")
    arguments = ["diagnose", str(tmp_path / "model.zip"), "--env", "Aim-v0", "--episodes", "2"]
    assert CliRunner().invoke(app, arguments).exit_code == 2
    arguments += ["--wrapper", "gymnasium.wrappers:RescaleAction(min_action=0.0, max_action=8.0)"]
    assert CliRunner().invoke(app, [*arguments, "--plot", str(tmp_path / "a.png")]).exit_code == 0
    assert imread(tmp_path / "a.png").std() > 0
