"""Chooses the `EnvBatch` of a task, and seeds and logs its training episodes."""

from .opening import open_env_batch
from .training import TrainingBatch

__all__ = ["TrainingBatch", "open_env_batch"]
