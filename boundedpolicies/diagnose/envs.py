"""Creates evaluation environments with the observation preprocessing of a model's training."""

import contextlib
import copy
from collections.abc import Iterator

import gymnasium as gym

from ..engines.evaluation import open_evaluation_envs
from ..environments import Env, Task
from ..environments.wrapper_state import prepare_for_evaluation
from ..errors import InputError
from ..evaluation.wrappers import (
    freeze_wrappers,
    get_numeric_state,
    has_learned_state,
    iterate_wrappers,
)
from ..sb3.stages import Stage, get_shapes, wrap_env
from .sources import LoadedModel


@contextlib.contextmanager
def open_envs(loaded: LoadedModel, episode_count: int, instance: Env | None) -> Iterator[list[Env]]:
    """Yield environments with the model's preprocessing and frozen statistics.

    Args:
        loaded: The model and its task.
        episode_count: The maximum number of environments.
        instance: The user's own environment, if the task wraps one. Its learned state is restored.
    """
    task = loaded.task
    task.spaces  # noqa: B018  (raises InputError if the task cannot be made)
    with contextlib.ExitStack() as stack:

        def make_env() -> Env:
            env = task.make_checked()  # `wrapper_state`'s depths include the checking wrapper.
            try:
                stack.enter_context(freeze_wrappers(env))
                prepare_for_evaluation(env, loaded.wrapper_state or {})
                stages = _restore_learned_state(env, loaded, instance)
                wrapped_env = wrap_env(env, stages, loaded.model.observation_space)
                _check_spaces(loaded, wrapped_env)
            except BaseException:
                env.close()
                raise
            return wrapped_env

        env_count = episode_count if instance is None else 1
        yield stack.enter_context(open_evaluation_envs(Task(task.name, make_env), env_count))


def _restore_learned_state(env: Env, loaded: LoadedModel, instance: Env | None) -> list[Stage]:
    """Restore the trained state of `env`'s wrappers, and return the stages that `env` lacks."""
    preprocessing = loaded.preprocessing
    wrappers = [wrapper for wrapper in iterate_wrappers(env) if has_learned_state(wrapper)][::-1]
    if not wrappers:
        preprocessing.check_statistics_are_local()
        return preprocessing.stages
    if loaded.wrapper_state is not None:
        return preprocessing.vec_stages
    trained_wrappers = preprocessing.learned_wrappers
    if list(map(type, wrappers)) == list(map(type, trained_wrappers)):
        for wrapper, trained_wrapper in zip(wrappers, trained_wrappers, strict=True):
            vars(wrapper).update(copy.deepcopy(get_numeric_state(trained_wrapper)))
        prepare_for_evaluation(env, {})
        return preprocessing.vec_stages
    for wrapper in wrappers:
        if isinstance(wrapper, gym.wrappers.NormalizeObservation):
            is_trained = wrapper.obs_rms.count >= 1
        else:
            is_trained = wrapper in iterate_wrappers(instance)
        if not is_trained:
            preprocessing.check_statistics_are_local()
            raise InputError(
                f"The {type(wrapper).__name__} in env is new, and a model's file does not include "
                "the state that this wrapper learned in training. As env, pass an instance whose "
                "wrapper has that state."
            )
    return preprocessing.vec_stages


def _check_spaces(loaded: LoadedModel, env: Env) -> None:
    model = loaded.model
    shapes_match = get_shapes(env.observation_space) == get_shapes(model.observation_space)
    if not shapes_match or env.action_space != model.action_space:
        raise InputError(
            f"The model has observation_space={model.observation_space} and "
            f"action_space={model.action_space}, but {loaded.task.name} has "
            f"{env.observation_space} and {env.action_space}. If the model "
            "was trained under VecFrameStack, pass that wrapper as vec_normalize."
        )
