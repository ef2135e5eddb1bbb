"""Small setups and a supervisor for the engines' tests."""

from boundedpolicies.engines import Setup
from boundedpolicies.environments import Task
from boundedpolicies.execution.messages import Options
from boundedpolicies.execution.supervisor import DirectorySupervisor
from tests.envs import TerminatingEnv

TERMINATING_TASK = Task("terminating", TerminatingEnv, {"low": [0, -5], "high": [10, -3]})

_COMMON_HYPERPARAMETERS = {"net_arch": [16, 24], "learning_rate": 1e-3}
HYPERPARAMETERS = {
    "sac": _COMMON_HYPERPARAMETERS | {"batch_size": 32, "learning_starts": 40},
    "ppo": _COMMON_HYPERPARAMETERS | {"batch_size": 10, "n_steps": 20, "n_epochs": 3},
}


def make_setup(task=TERMINATING_TASK, steps=60, precision="float32", algorithm="sac", **overrides):
    hyperparameters = HYPERPARAMETERS[algorithm] | overrides
    return Setup(task, steps, algorithm, hyperparameters, eval_episodes=2, precision=precision)


def make_supervisor(output_directory, send=lambda message: None, **options):
    """Return a supervisor that writes checkpoints and models under `output_directory`."""
    return DirectorySupervisor(Options(output_directory, **options), send)
