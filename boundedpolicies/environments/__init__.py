"""Task descriptions, their fingerprints, and the wrappers for training and evaluation."""

from .action_range import ActionRange
from .float_observations import FloatObservations
from .task import Env, EnvFactory, Task, require_new_instances
from .vector.sb3_vec_env import make_sb3_vec_env

__all__ = [
    "ActionRange",
    "Env",
    "EnvFactory",
    "FloatObservations",
    "Task",
    "make_sb3_vec_env",
    "require_new_instances",
]
