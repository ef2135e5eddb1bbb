"""The algorithms that a run can name, and the hyperparameters that each takes."""

import functools
import inspect
import pkgutil
from typing import Any

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch import nn

from ..errors import InputError, format_unknown_name
from ..sb3.options import get_stock_options

#: The import path of each algorithm's class, and the name of its bounded policy's class.
ALGORITHMS = {
    "sac": ("stable_baselines3:SAC", "BoundedSACPolicy"),
    "sac-v1": ("boundedpolicies.sb3:SACv1", "BoundedSACPolicy"),
    "tqc": ("sb3_contrib:TQC", "BoundedTQCPolicy"),
    "crossq": ("sb3_contrib:CrossQ", "BoundedCrossQPolicy"),
    "ppo": ("stable_baselines3:PPO", "BoundedActorCriticPolicy"),
    "a2c": ("stable_baselines3:A2C", "BoundedActorCriticPolicy"),
    "trpo": ("sb3_contrib:TRPO", "BoundedActorCriticPolicy"),
    "recurrent-ppo": ("sb3_contrib:RecurrentPPO", "BoundedRecurrentPolicy"),
}

#: Keys store these activations by name, and any other as a class.
ACTIVATIONS = {cls.__name__.lower(): cls for cls in (nn.ReLU, nn.Tanh, nn.ELU, nn.GELU, nn.SiLU)}

# Constructor parameters that the engines set or rely on, so that a run cannot set them.
_RESERVED_PARAMETERS = frozenset({
    "self", "args", "kwargs", "policy", "env", "policy_kwargs", "seed", "device", "verbose",
    "tensorboard_log", "stats_window_size", "_init_setup_model", "rollout_buffer_class",
})  # fmt: skip


def get_algorithm_classes(algorithm: str) -> tuple[Any, Any]:
    """Return the algorithm's class and its bounded policy's class, for a key of `ALGORITHMS`."""
    if algorithm not in ALGORITHMS:
        raise InputError(format_unknown_name("algorithm", algorithm, ALGORITHMS))
    algorithm_path, policy_name = ALGORITHMS[algorithm]
    try:
        algorithm_class = pkgutil.resolve_name(algorithm_path)
        policy_class = pkgutil.resolve_name(f"boundedpolicies.sb3:{policy_name}")
    except ImportError:
        raise InputError(f"{algorithm!r} needs sb3-contrib: pip install sb3-contrib") from None
    return algorithm_class, policy_class


@functools.cache
def get_hyperparameter_specs(algorithm: str) -> dict[str, inspect.Parameter]:
    """Return the algorithm's hyperparameters by name, with SB3's defaults and annotations.

    They are its constructor's parameters, its stock policy's, and `n_envs`.
    """
    algorithm_class, policy_class = get_algorithm_classes(algorithm)
    parameters = dict(inspect.signature(algorithm_class).parameters)
    if "kwargs" in parameters:
        parameters = dict(inspect.signature(algorithm_class.__base__).parameters) | parameters
    parameters |= get_stock_options(policy_class)
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters["activation_fn"] = inspect.Parameter(
        "activation_fn", kind, default=None, annotation=str
    )
    parameters["n_envs"] = inspect.Parameter("n_envs", kind, default=1, annotation=int)
    return {
        name: parameter
        for name, parameter in parameters.items()
        if name not in _RESERVED_PARAMETERS
    }


def is_on_policy(algorithm: str) -> bool:
    algorithm_class, _ = get_algorithm_classes(algorithm)
    return issubclass(algorithm_class, OnPolicyAlgorithm)


def plan_last_rollout(
    total_steps: int, n_steps: int, n_envs: int, batch_size: int | None
) -> tuple[int, int]:
    """Resize an on-policy run's last rollout so that the run does not exceed `total_steps`.

    The last rollout takes the remaining steps: from half a rollout to one and a half.

    Args:
        total_steps: The run's environment steps, summed over its environments.
        n_steps: The steps per environment in a regular rollout.
        n_envs: The number of environments.
        batch_size: The minibatch size, or None if the algorithm has no minibatches.

    Returns:
        The total step count at which the last rollout starts, and its steps per environment.
    """
    rollout_count = max(1, round(total_steps / (n_steps * n_envs)))
    earlier_steps_per_env = (rollout_count - 1) * n_steps
    length = total_steps // n_envs - earlier_steps_per_env
    # RecurrentPPO divides by a minibatch's standard deviation, which needs two samples.
    if batch_size and length != n_steps and length > 1 and length * n_envs % batch_size == 1:
        length -= 1
    return earlier_steps_per_env * n_envs, length
