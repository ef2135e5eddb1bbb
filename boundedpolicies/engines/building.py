"""Builds a run's environments and its untrained SB3 model."""

import copy
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize

from ..environments import Env
from ..environments.episodes import SeededEpisodes
from ..environments.float_observations import FloatObservations, needs_float_observations
from ..sb3.options import get_stock_options
from .algorithms import ACTIVATIONS, get_algorithm_classes
from .dynamo import skip_dynamo_import
from .run import Run, Setup
from .schedules import SCHEDULE_NAMES, create_schedule


def make_envs(run: Run) -> list[SeededEpisodes]:
    """Return the run's `n_envs` training environments. The caller closes them."""
    return [
        SeededEpisodes(run.setup.task.make_checked(), run.seed, env_index)
        for env_index in range(run.setup.settings["n_envs"])
    ]


def build_model(
    run: Run, envs: Sequence[Env] | VecEnv, device: str = "cpu", *, cast_observations: bool = True
) -> BaseAlgorithm:
    """Return the run's untrained model. Like any seeded SB3 model, it seeds the global generators.

    Args:
        run: The run whose algorithm, hyperparameters, policy and seed to use.
        envs: The result of `make_envs(run)`, or a `VectorTaskVecEnv`.
        device: The torch device of the model's parameters.
        cast_observations: Whether to apply `FloatObservations` if the task needs it. To find that
            out for an integer Box, another instance of the environment is reset.
    """
    setup = run.setup
    if isinstance(envs, VecEnv):
        vec_env = envs
    else:
        if cast_observations and needs_float_observations(setup.task):
            envs = [FloatObservations(env) for env in envs]
        vec_env = DummyVecEnv([lambda env=env: env for env in envs])  # type: ignore[misc]
    policy, kwargs = get_model_arguments(run)
    if "buffer_size" in setup.settings and isinstance(setup.settings["train_freq"], int):
        # Allocate no more than the run can fill, so that checkpoints stay small.
        max_transitions = setup.steps + (setup.settings["train_freq"] + 1) * vec_env.num_envs
        kwargs["buffer_size"] = min(setup.settings["buffer_size"], max_transitions)
    vec_env = _wrap_vec_env(setup, vec_env)
    algorithm_class, _ = get_algorithm_classes(setup.algorithm)
    with skip_dynamo_import():
        model: BaseAlgorithm = algorithm_class(
            policy, vec_env, seed=run.seed, device=device, **kwargs
        )
    model.set_logger(Logger(None, []))  # The default logger creates a directory for every run.
    return model


def _wrap_vec_env(setup: Setup, vec_env: VecEnv) -> VecEnv:
    task = setup.task
    if task.normalize_observations or task.normalize_rewards:
        vec_env = BaseAlgorithm._wrap_env(vec_env)  # Transpose images inside VecNormalize.
        vec_env = VecNormalize(
            vec_env, **get_vec_normalize_kwargs(setup, vec_env.observation_space)
        )
    if task.frame_stack > 1:
        # With images transposed first, the outermost wrapper's stack is the model's observation.
        vec_env = VecFrameStack(BaseAlgorithm._wrap_env(vec_env), task.frame_stack)
    return vec_env


def get_model_arguments(run: Run) -> tuple[Any, dict[str, Any]]:
    """Return the policy (a class, or SB3's alias) and the algorithm's keyword arguments.

    The values are deep copies, as SB3 modifies `policy_kwargs` and `action_noise` has state.
    """
    algorithm_class, policy = get_algorithm_classes(run.setup.algorithm)
    kwargs = copy.deepcopy(dict(run.setup.hyperparameters))
    kwargs.pop("n_envs", None)
    for name in SCHEDULE_NAMES:
        if isinstance(kwargs.get(name), str):
            kwargs[name] = create_schedule(kwargs[name])
    policy_kwargs = {name: kwargs.pop(name) for name in get_stock_options(policy) if name in kwargs}
    if isinstance(policy_kwargs.get("activation_fn"), str):
        policy_kwargs["activation_fn"] = ACTIVATIONS[policy_kwargs["activation_fn"]]
    if run.head.is_stock:
        policy = _get_stock_policy_alias(algorithm_class, run.setup.task.spaces[0])
    else:
        policy_kwargs |= {name: getattr(run.head, name) for name in run.head.options}
    return policy, kwargs | {"policy_kwargs": policy_kwargs}


def get_vec_normalize_kwargs(setup: Setup, observation_space: spaces.Space[Any]) -> dict[str, Any]:
    """Return the keyword arguments of `VecNormalize`. It skips images, which policies scale."""
    keys = []
    if isinstance(observation_space, spaces.Dict):
        keys = [key for key, subspace in observation_space.items() if _is_vector_space(subspace)]
    has_vectors = bool(keys) or _is_vector_space(observation_space)
    kwargs = {
        "norm_obs": setup.task.normalize_observations and has_vectors,
        "norm_reward": setup.task.normalize_rewards,
        "gamma": setup.settings["gamma"],
    }
    if keys:
        kwargs["norm_obs_keys"] = keys
    return kwargs


def _is_vector_space(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and not is_image_space(space)


def _get_stock_policy_alias(algorithm_class: Any, observation_space: spaces.Space[Any]) -> str:
    """Return the algorithm's alias for the space, such as "MlpPolicy" or "CnnLstmPolicy"."""
    if isinstance(observation_space, spaces.Dict):
        prefix = "MultiInput"
    elif is_image_space(observation_space):
        prefix = "Cnn"
    else:
        prefix = "Mlp"
    aliases = (alias for alias in algorithm_class.policy_aliases if alias.startswith(prefix))
    return next(aliases, prefix)  # SB3 reports an unknown alias.
