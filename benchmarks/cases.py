"""The engine benchmarks' cases. A timer trains, and returns the CPU-seconds per step."""

from dataclasses import dataclass, field

from common import create_timer
from gymnasium.wrappers import TimeAwareObservation
from stable_baselines3.common.env_util import make_vec_env

from boundedpolicies.engines import ENGINES, Run, Setup, Supervisor
from boundedpolicies.environments import Task
from boundedpolicies.heads import Head


@dataclass
class Case:
    """A training setup. `is_tuned` is whether the lockstep engine was tuned on it."""

    algorithm: str
    env_id: str
    net_arch: list[int]
    batch_size: int
    steps: int
    is_tuned: bool = False
    settings: dict = field(default_factory=dict)
    wrapper: type | None = None

    def __str__(self):
        sizes = f"{'×'.join(map(str, self.net_arch))}, batch {self.batch_size}"
        settings = "".join(f", {name} {value}" for name, value in self.settings.items())
        task = f"{self.env_id} in {self.wrapper.__name__}" if self.wrapper else self.env_id
        return f"{self.algorithm.upper()}, {task}, {sizes}{settings}"


CASES = [
    Case("sac", "Pendulum-v1", [64, 64], 256, 300, is_tuned=True),
    Case("sac", "HalfCheetah-v5", [256, 256], 256, 60, is_tuned=True),
    Case("ppo", "Pendulum-v1", [64, 64], 64, 2048, is_tuned=True),
    Case("ppo", "HalfCheetah-v5", [64, 64], 64, 2048, is_tuned=True),
    Case("ppo", "Hopper-v5", [64, 64], 64, 2048, is_tuned=True),
    Case("sac", "Reacher-v5", [48, 48], 100, 200),
    Case("sac", "Hopper-v5", [128, 128, 128], 128, 60),
    Case("sac", "Humanoid-v5", [256, 256], 256, 30),
    Case("sac", "Ant-v5", [400, 300], 512, 20),
    Case("ppo", "Humanoid-v5", [256, 256], 256, 1024, settings={"n_envs": 2, "n_steps": 512}),
    Case("ppo", "Walker2d-v5", [96, 48], 128, 1024, settings={"n_envs": 8, "n_steps": 128}),
    Case(
        "ppo",
        "Swimmer-v5",
        [64, 64],
        64,
        1024,
        settings={"n_steps": 1024},
        wrapper=TimeAwareObservation,
    ),
    Case("ppo", "MountainCarContinuous-v0", [32, 32], 32, 1024, settings={"n_steps": 512}),
]


def create_lockstep_timer(case, family="tanh", run_count=None, precision="float32", device="cpu"):
    settings = {"net_arch": case.net_arch, "batch_size": case.batch_size, **case.settings}
    if case.algorithm == "sac":
        settings["learning_starts"] = 0
    task = Task.from_env(case.env_id, wrappers=[case.wrapper] if case.wrapper else [])
    setup = Setup(task, case.steps, case.algorithm, settings, 1, precision)
    engine = ENGINES["lockstep"]
    seeds = range(run_count or engine.get_stack_size(setup, device))
    runs = [Run(setup, Head(family), seed) for seed in seeds]
    return lambda: next(engine.train(runs, Supervisor(device))).measures["seconds"] / case.steps


def create_sb3_timer(library, case, device="cpu"):
    """`library` is stable_baselines3, or one with the same interface such as sbx."""
    settings = {"batch_size": case.batch_size, "policy_kwargs": {"net_arch": case.net_arch}}
    settings |= case.settings
    env = make_vec_env(case.env_id, settings.pop("n_envs", 1), wrapper_class=case.wrapper)
    model = getattr(library, case.algorithm.upper())("MlpPolicy", env, device=device, **settings)
    model.learn(102)
    return create_timer(lambda: model.learn(case.steps, reset_num_timesteps=False), case.steps)
