"""gSDE with RL Zoo's SAC settings on MountainCarContinuous-v0."""

import math
import multiprocessing
from pathlib import Path

import gymnasium as gym
import rl_zoo3
import torch
import yaml
from common import record
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from boundedpolicies.sb3 import BoundedSACPolicy

ENV_ID = "MountainCarContinuous-v0"
SEEDS = range(5)
POLICY_NAMES = ("beta", "tanh", "stock")
EVAL_EPISODE_COUNT = 20
EVAL_INTERVAL_STEPS = 2_496  # A multiple of the rollout length, 32.


def train_until_solved(policy_name, seed):
    """Return a table cell: the last evaluation's mean return, and its step."""
    torch.set_num_threads(1)
    zoo_path = Path(rl_zoo3.__file__).parent / "hyperparams/sac.yml"
    hyperparameters = yaml.safe_load(zoo_path.read_text())[ENV_ID]
    max_steps = hyperparameters.pop("n_timesteps")
    policy = hyperparameters.pop("policy")
    policy_kwargs = eval(hyperparameters.pop("policy_kwargs"))
    if policy_name != "stock":
        policy = BoundedSACPolicy
        policy_kwargs["distribution"] = policy_name
    model = SAC(policy, ENV_ID, policy_kwargs=policy_kwargs, seed=seed, **hyperparameters)
    eval_env = VecMonitor(DummyVecEnv([lambda: gym.make(ENV_ID)] * EVAL_EPISODE_COUNT))
    threshold = gym.spec(ENV_ID).reward_threshold
    mean_return = -math.inf
    while mean_return < threshold and model.num_timesteps + EVAL_INTERVAL_STEPS <= max_steps:
        model.learn(EVAL_INTERVAL_STEPS, reset_num_timesteps=False)
        eval_env.seed(1000)
        mean_return = evaluate_policy(model, eval_env, EVAL_EPISODE_COUNT)[0]
    cell = f"{mean_return:.1f} at {model.num_timesteps:,}"
    print(policy_name, seed, cell, flush=True)
    return cell


if __name__ == "__main__":
    arguments = [(name, seed) for name in POLICY_NAMES for seed in SEEDS]
    with multiprocessing.get_context("spawn").Pool() as pool:
        cells = iter(pool.starmap(train_until_solved, arguments, chunksize=1))
    rows = [[name, *(next(cells) for _ in SEEDS)] for name in POLICY_NAMES]
    record("mountain-car", ["", *(f"seed {seed}" for seed in SEEDS)], rows[::-1])
