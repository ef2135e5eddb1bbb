"""Converts a trained model to another family."""

import contextlib
import copy
import math
import pkgutil
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from torch import Tensor

from ..errors import InputError
from ..evaluation import collect_episodes
from ..evaluation.wrappers import freeze_wrappers, iterate_wrappers
from .agent import Agent
from .normalization import get_normalizers, get_vec_layers
from .options import BoundedPolicy
from .output_transfer import copy_outputs, fit_outputs, get_action_signature
from .preprocessing import (
    Preprocessing,
    Statistics,
    get_preprocessing,
    has_trained_in_env,
)
from .stages import get_shapes

_FIT_STATE_COUNT = 4096
_GSDE_RESAMPLE_STEPS = 16
_FIT_MESSAGE = (
    "with a fit. On other states, in the worst dimension, the action is off by {action_gap:.2%} "
    "of the range on average, and the realised spread by {spread_gap:.2g}"
)
_BOUNDED_POLICY_NAMES = {
    "stable_baselines3.sac.policies": "BoundedSACPolicy",
    "stable_baselines3.common.policies": "BoundedActorCriticPolicy",
    "sb3_contrib.tqc.policies": "BoundedTQCPolicy",
    "sb3_contrib.crossq.policies": "BoundedCrossQPolicy",
    "sb3_contrib.common.recurrent.policies": "BoundedRecurrentPolicy",
}
#: These options belong to the old family, so the converted policy does not inherit them.
_FAMILY_OPTIONS = (
    "distribution_kwargs",
    "deterministic",
    "bounded_location",
    "straight_through",
    "inward_gradient",
    "bounds_penalty",
)
_OUTPUT_LAYER_PREFIXES = (
    "actor.mu.",
    "actor.log_std",
    "actor.extra_output_layer.",
    "action_net.",
    "log_std",
    "extra_output_layer.",
)


def convert[Model: BaseAlgorithm](
    model: Model,
    distribution: Any,
    *,
    vec_normalize: Statistics | None = None,
    quiet: bool = False,
    **options: Any,
) -> Model:
    """Return a copy of a stock or bounded model with another family, ready for further training.

    The copy keeps the critics, the temperature, the replay buffer and the optimisers' state, and
    shares the environment with its normalisation. If the two distributions agree, it acts exactly
    as before. Otherwise its output layer is fitted on states from the replay buffer, or else from
    rollouts in the environment.

    Args:
        model: The model to convert. It is not changed, except that rollouts reset its environment.
        distribution: The new family, or a list with one for each action dimension.
        vec_normalize: For a loaded model, the `VecNormalize` that it was trained under, its saved
            file, or False if there was none. The copy's environment gets these statistics.
        quiet: Whether to skip printing the remaining error.
        options: Any other options of a bounded policy, such as `distribution_kwargs`. A `spread`
            replaces the noise that the model has learned.

    Returns:
        A model of the same class. Its `conversion` is a dict with `exact`, and with `action_gap`
        and `spread_gap`: the worst dimension's mean errors, as fractions of the action range.
    """
    source = Agent(model.policy)
    converted = _copy_with_new_policy(model, {"distribution": distribution, **options})
    target = Agent(converted.policy)
    overrides_spread = "spread" in options or options.get("learn_spread") is False
    copy_outputs(source, target, with_noise=not overrides_spread)
    # A stock policy does not record `load_state_dict`, so only training shows its weights' origin.
    target.network.weights_loaded = getattr(
        source.network, "weights_loaded", not has_trained_in_env(model)
    )
    needs_fit = overrides_spread or get_action_signature(source) != get_action_signature(target)
    if needs_fit or vec_normalize is not None:
        # A saved on-policy model shows whether it had VecNormalize. An off-policy one may not.
        is_ambiguous = isinstance(model, OffPolicyAlgorithm) and not has_trained_in_env(model)
        if needs_fit and model.env is None and not _has_enough_transitions(model):
            raise InputError(
                f"Converting from {source.head.name!r} to {target.head.name!r} needs states to fit "
                "on, but model.env is None. Load the model with its environment, as in "
                "`load(path, env=env)`, with any VecNormalize."
            )
        preprocessing = get_preprocessing(model, vec_normalize, allow_unknown=not is_ambiguous)
        _attach_statistics(converted, preprocessing)
    result = {"exact": True, "action_gap": 0.0, "spread_gap": 0.0}
    if needs_fit:
        features = _collect_features(model, converted, source)
        result = fit_outputs(source, target, features, with_noise=not overrides_spread)
    vars(converted)["conversion"] = result
    if not quiet:
        summary = "exactly" if result["exact"] else _FIT_MESSAGE.format(**result)
        print(f"Converted to {target.head.name} {summary}.")
    return converted


def _get_bounded_class(policy_class: type) -> Any:
    if issubclass(policy_class, BoundedPolicy):
        return policy_class
    module_name = policy_class.__module__
    if module_name not in _BOUNDED_POLICY_NAMES:
        raise InputError(
            f"convert takes the stock policies of SAC, PPO and their relatives, and bounded "
            f"ones, but not {module_name}.{policy_class.__name__}."
        )
    return pkgutil.resolve_name(f"boundedpolicies.sb3:{_BOUNDED_POLICY_NAMES[module_name]}")


def _copy_with_new_policy[Model: BaseAlgorithm](model: Model, options: dict[str, Any]) -> Model:
    """Return a copy whose new policy has all of the old weights except the output layer's."""
    source_policy = Agent(model.policy).policy
    policy_class = _get_bounded_class(type(source_policy))
    dropped_options = set(_FAMILY_OPTIONS)
    if "spread" in options:
        dropped_options.add("log_std_init")
    policy_kwargs = {
        name: value for name, value in model.policy_kwargs.items() if name not in dropped_options
    }
    policy_kwargs["features_extractor_class"] = source_policy.features_extractor_class

    module_names, variable_names = model._get_torch_save_params()
    rebuilt_names = {name.partition(".")[0] for name in (*module_names, *variable_names)}
    rebuilt_names |= {"actor", "critic_target"}
    if getattr(model, "replay_buffer", None) is None:
        rebuilt_names.add("replay_buffer")
    shared_names = {"env", "_vec_normalize_env", "_logger"}
    state = copy.deepcopy(
        {
            name: value
            for name, value in vars(model).items()
            if name not in rebuilt_names | shared_names and "batch_norm_stats" not in name
        }
    )
    state |= {"policy_class": policy_class, "policy_kwargs": policy_kwargs | options}
    converted: Any = copy.copy(model)
    vars(converted).update(state, seed=None)  # A seed would reseed the shared environment.
    converted._setup_model()
    vars(converted).update(state)
    _link_replay_buffer(converted)

    _copy_hidden_layers(source_policy, converted.policy)
    policy_names = ("policy", "policy.optimizer", "actor.optimizer")
    other_parameters = {
        name: value for name, value in model.get_parameters().items() if name not in policy_names
    }
    converted.set_parameters(copy.deepcopy(other_parameters), exact_match=False)
    for name in variable_names:
        getattr(converted, name).data.copy_(getattr(model, name).data)
    return converted  # type: ignore[no-any-return]


def _link_replay_buffer(model: Any) -> None:
    """Attach the model's environment to a HER buffer, because a deep copy omits it."""
    replay_buffer: Any = getattr(model, "replay_buffer", None)
    if hasattr(replay_buffer, "set_env") and replay_buffer.env is None:
        replay_buffer.set_env(model.env)


def _copy_hidden_layers(source_policy: Any, target_policy: Any) -> None:
    """Copy the weights outside the output layer, and the actor's optimiser state for them."""

    def remove_compile_prefix(name: str) -> str:
        return name.replace("_orig_mod.", "")

    weights = {}
    for source_name, tensor in source_policy.state_dict().items():
        name = remove_compile_prefix(source_name)
        if not name.startswith(_OUTPUT_LAYER_PREFIXES):
            weights[name] = tensor
    target_policy.load_state_dict(weights, strict=False)
    source_optimizer = getattr(source_policy, "actor", source_policy).optimizer
    target_optimizer = getattr(target_policy, "actor", target_policy).optimizer
    target_parameters = dict(target_policy.named_parameters())
    for source_name, parameter in source_policy.named_parameters():
        name = remove_compile_prefix(source_name)
        if name in weights and parameter in source_optimizer.state:
            moments = copy.deepcopy(source_optimizer.state[parameter])
            target_optimizer.state[target_parameters[name]] = {
                key: moment.to(parameter.device) for key, moment in moments.items()
            }


def _attach_statistics(model: BaseAlgorithm, preprocessing: Preprocessing) -> None:
    """Wrap the model's environment in the `VecNormalize` layers that it lacks."""
    env = model.env
    attached_wrappers = [
        wrapper for local_env in _get_local_envs(env) for wrapper in iterate_wrappers(local_env)
    ]
    has_wrappers = all(wrapper in attached_wrappers for wrapper in preprocessing.learned_wrappers)
    required_normalizers = preprocessing.vec_normalizers
    if has_wrappers and required_normalizers == get_normalizers(env):
        return
    policy_shapes = get_shapes(model.observation_space)
    shapes_match = all(
        get_shapes(layer.observation_space) == policy_shapes for layer in required_normalizers
    )
    if env is None or get_normalizers(env) or not (has_wrappers and shapes_match):
        raise InputError(
            "The converted model shares the model's environment, which does not have the "
            "statistics in vec_normalize. Load the model with an env that is wrapped as in "
            "training, as in `load(path, env=VecNormalize.load(statistics_path, env))`."
        )
    for layer in required_normalizers:
        # `set_venv` needs a layer without a `venv`: one loaded from a file, or a deep copy.
        normalizer = layer if vars(layer)["venv"] is None else copy.deepcopy(layer)
        normalizer.set_venv(env)
        env = normalizer
    model.set_env(env)


def _get_local_envs(env: VecEnv | None) -> list[gym.Env[Any, Any]]:
    layers = [layer for layer in get_vec_layers(env) if isinstance(layer, DummyVecEnv)]
    return [local_env for layer in layers for local_env in layer.envs]


def _has_enough_transitions(model: Any) -> bool:
    replay_buffer = getattr(model, "replay_buffer", None)
    if replay_buffer is None:
        return False
    return bool(replay_buffer.size() * model.n_envs >= _FIT_STATE_COUNT // 4)


def _collect_features(model: Any, converted: Any, agent: Agent) -> Tensor:
    """Return the inputs of `model`'s output layer, with shape (state_count, feature_count)."""
    agent.policy.set_training_mode(False)
    with torch.no_grad(), agent.record_features() as features:
        if _has_enough_transitions(model):
            normalizer = converted.get_vec_normalize_env()
            agent.get_distribution_from_tensors(
                model.replay_buffer.sample(_FIT_STATE_COUNT, env=normalizer).observations
            )
        else:
            # Both models start a new episode when they next learn.
            model._last_obs = None
            converted._last_obs = None
            _run_policy(agent.policy, converted.env, use_sde=model.use_sde)
    return torch.cat(features).double()


def _run_policy(policy: Any, env: VecEnv, use_sde: bool) -> None:
    lstm_states = None

    def get_actions(observations: list[Any], _active_indices: list[int], step: int) -> list[Any]:
        nonlocal lstm_states
        batch, episode_starts = observations[0]
        if use_sde and step % _GSDE_RESAMPLE_STEPS == 0:
            policy.reset_noise(env.num_envs)
        actions, lstm_states = policy.predict(batch, lstm_states, episode_starts)
        return [actions]

    step_count = math.ceil(_FIT_STATE_COUNT / env.num_envs)
    with _freeze_statistics(env):
        collect_episodes(get_actions, [_VecEnvAdapter(env)], [0], max_steps=step_count)


class _VecEnvAdapter(gym.Env[Any, Any]):
    """A `VecEnv` as one unending episode, which observes (observations, episode_starts).

    `reset` ignores its seed, so that the training environment's random streams continue.
    """

    def __init__(self, env: VecEnv) -> None:
        self._env = env

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return (self._env.reset(), np.ones(self._env.num_envs, dtype=bool)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, dones, _ = self._env.step(action)
        return (observations, dones), float(rewards.sum()), False, False, {}


@contextlib.contextmanager
def _freeze_statistics(env: VecEnv) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for local_env in _get_local_envs(env):
            stack.enter_context(freeze_wrappers(local_env))
        for layer in get_vec_layers(env):
            if isinstance(layer, VecNormalize):
                stack.callback(setattr, layer, "training", layer.training)
                layer.training = False
        yield
