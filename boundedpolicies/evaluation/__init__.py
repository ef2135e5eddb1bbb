"""Rolls out any policy in Gymnasium environments, and measures the random baseline."""

from .baselines import compute_random_returns, create_random_policy, sample_uniform_actions
from .batch import BatchReset, BatchStep, EnvBatch, SerialEnvBatch
from .rollouts import Episode, RolloutPolicy, collect_episodes, create_open_loop_policy
from .seeds import derive_action_seed

__all__ = [
    "BatchReset",
    "BatchStep",
    "EnvBatch",
    "Episode",
    "RolloutPolicy",
    "SerialEnvBatch",
    "collect_episodes",
    "compute_random_returns",
    "create_open_loop_policy",
    "create_random_policy",
    "derive_action_seed",
    "sample_uniform_actions",
]
