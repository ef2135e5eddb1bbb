"""The fingerprint of a task or a family: digests of the user's code, and a numerical signature.

The coordinator creates a request, with digests of the values that it will send. A worker completes
it with digests of the modules that it imports, and with the signature.
"""

import contextlib
import copy
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from ..distributions import BoundedDistribution
from ..evaluation import collect_episodes, create_open_loop_policy, sample_uniform_actions
from ..evaluation.wrappers import iterate_wrappers
from ..heads import ActionBox
from . import format_2_digests
from .format_2_digests import FORMAT_2_PYTHON_KEY
from .source_digests import CANDIDATE_PREFIX, Imports, compute_source_digests
from .task import Env, Task
from .value_digests import NUMBER_PREFIX, ValueDigests, compute_value_digests
from .vector.adapters import get_simulator_instance, iterate_vector_wrappers
from .vector.view import SubEnvView

#: Digests as strings, and the signature as lists of numbers. The keys are a stored format, and so
#: are the seeds and the points that the signature is computed from.
Fingerprint = dict[str, str | list[float]]

_SIGNATURE_STEPS = 12
# A value that varies between rollouts is left out, so an unseeded task is no change. Rollouts of a
# task with few outcomes can agree by chance, so a mismatch has to be confirmed by more of them.
_MIN_ROLLOUT_COUNT = 3
_MAX_ROLLOUT_COUNT = 24


@dataclass(frozen=True)
class FingerprintResult:
    """A fingerprint, with the digests of format 2 if the ledger has any to compare them with."""

    fingerprint: Fingerprint
    format_2_digests: dict[str, str]

    def can_check_digests(self, stored: Fingerprint) -> bool:
        """Return False if `stored` has format 2 digests from another version of Python."""
        current_python = self.format_2_digests.get(FORMAT_2_PYTHON_KEY)
        return not is_format_2(stored) or stored[FORMAT_2_PYTHON_KEY] == current_python

    def find_changes(self, stored: Fingerprint) -> list[str]:
        """Describe each entry that differs from `stored`."""
        if not is_format_2(stored):
            current = _select_digests(self.fingerprint)
            all_names = _select_digests(stored).keys() | current.keys()
            names = {name for name in all_names if not name.startswith(CANDIDATE_PREFIX)}
            names |= stored.keys() & current.keys()
        else:
            current = self.format_2_digests if self.can_check_digests(stored) else {}
            names = stored.keys() & current.keys()
        changes = [
            _describe_change(name, str(stored.get(name)), str(current.get(name)))
            for name in sorted(names)
            if stored.get(name) != current.get(name)
        ]
        return changes + _find_signature_changes(stored, self.fingerprint)


@dataclass(frozen=True)
class TaskRequest:
    """What a worker needs to compute the fingerprint of a task."""

    task: Task
    hyperparameters: Mapping[str, Any]
    values: ValueDigests
    stored: Sequence[Fingerprint]

    @classmethod
    def create(
        cls, task: Task, hyperparameters: Mapping[str, Any], stored: Sequence[Fingerprint] = ()
    ) -> Self:
        """`stored` holds the task's fingerprints in the ledger."""
        arguments = {"factory": task.source, "wrappers": task.wrappers}
        arguments |= {f"env_kwargs.{name}": value for name, value in task.kwargs.items()}
        arguments |= {f"hyperparameters.{name}": value for name, value in hyperparameters.items()}
        values = compute_value_digests(arguments)
        for name, value in arguments.items():
            if _is_json(value):  # The ledger compares these as settings, and names both values.
                del values.digests[name]
        return cls(task, hyperparameters, values, stored)

    def compute(
        self, with_rollout: bool = True, on_step: Callable[[], None] = lambda: None
    ) -> FingerprintResult:
        """Return the fingerprint. `on_step` is called after each step of a rollout."""
        imports = copy.deepcopy(self.values.imports)
        fingerprint: Fingerprint = dict(self.values.digests)
        legacy_digests = {}
        with contextlib.closing(self.task.make()) as env:
            if any(map(is_format_2, self.stored)):
                legacy_digests = format_2_digests.compute_task_digests(
                    self.task, self.hyperparameters, env
                )
            fingerprint |= _inspect_env(env, imports)
        if with_rollout:
            with contextlib.suppress(Exception):  # Training will raise it too, and report it.
                fingerprint |= self._compute_reproducible_signature(on_step)
        # After the rollouts, which may have extended `sys.path` or loaded modules.
        fingerprint |= compute_source_digests(imports)
        return FingerprintResult(fingerprint, legacy_digests)

    def _compute_reproducible_signature(self, on_step: Callable[[], None]) -> Fingerprint:
        signature = compute_rollout_signature(self.task, on_step)
        for rollout_count in range(1, _MAX_ROLLOUT_COUNT):
            has_mismatch = any(_find_signature_changes(stored, signature) for stored in self.stored)
            if rollout_count >= _MIN_ROLLOUT_COUNT and not has_mismatch:
                break
            repeat = compute_rollout_signature(self.task, on_step)
            signature = {name: value for name, value in signature.items() if repeat[name] == value}
        return signature


@dataclass(frozen=True)
class FamilyRequest:
    """What a worker needs to compute the fingerprint of a family."""

    family: type[BoundedDistribution]
    values: ValueDigests
    stored: Sequence[Fingerprint]

    @classmethod
    def create(cls, family: type[BoundedDistribution], stored: Sequence[Fingerprint] = ()) -> Self:
        """`stored` holds the family's fingerprints in the ledger."""
        return cls(family, compute_value_digests(_get_user_class(family)), stored)

    def compute(self) -> FingerprintResult:
        outputs = torch.tensor([[-0.7, 0.2, 1.4], [-2, -0.5, 0.3]]).double()
        extra_count = self.family.output_count - 2
        extra_outputs = [torch.linspace(-1, 1, 3 * extra_count).double().reshape(3, extra_count)]
        distribution = self.family.from_policy(*outputs, *(extra_outputs if extra_count else []))
        signature = torch.cat(
            [
                distribution.icdf(0.2),
                distribution.log_prob(0.3),
                distribution.entropy_at(1),
                distribution.deterministic,
            ]
        )
        fingerprint: Fingerprint = {"its law": _to_finite_floats(signature.tolist())}
        fingerprint |= self.values.digests | compute_source_digests(self.values.imports)
        legacy_digests = {}
        if any(map(is_format_2, self.stored)):
            legacy_digests = format_2_digests.compute_digests(_get_user_class(type(distribution)))
        return FingerprintResult(fingerprint, legacy_digests)


def is_format_2(fingerprint: Fingerprint) -> bool:
    return FORMAT_2_PYTHON_KEY in fingerprint


def compute_rollout_signature(
    task: Task, on_step: Callable[[], None] = lambda: None
) -> Fingerprint:
    """Return the task's bounds, and its rewards and summed observations under fixed actions."""
    with contextlib.closing(task.make()) as env:
        box = ActionBox(env.action_space)
        actions = sample_uniform_actions(env.action_space, np.random.default_rng(0), 1.3)
        (episode,) = collect_episodes(
            create_open_loop_policy(actions),
            [env],
            seeds=[1],
            max_steps=_SIGNATURE_STEPS,
            keep_observations=True,
            on_step=on_step,
        )
        observation_sums = [
            np.asarray(spaces.flatten(env.observation_space, observation)).sum()
            for observation in episode.observations
        ]
        time_limits = [vars(wrapper).get("_max_episode_steps") for wrapper in iterate_wrappers(env)]
    return {
        "its action bounds": _to_finite_floats([*box.low, *box.high]),
        "its observations": _to_finite_floats(observation_sums),
        "its rewards": _to_finite_floats(episode.rewards),
        "its episode length": _to_finite_floats([limit for limit in time_limits if limit]),
    }


def _inspect_env(env: Env, imports: Imports) -> dict[str, str]:
    """Add the modules of `env` to `imports`, and return a digest of its registered arguments."""
    _add_class_modules([env.unwrapped, *iterate_wrappers(env)], imports)
    if isinstance(env.unwrapped, SubEnvView):
        return _inspect_vector_env(env.unwrapped.viewed_vector_env, imports)
    return _inspect_registration(env.unwrapped.spec, "entry_point", imports)


def _inspect_vector_env(vector_env: VectorEnv, imports: Imports) -> dict[str, str]:
    """Apply `_inspect_env` to a vector environment, and to any first sub-environment."""
    simulator = get_simulator_instance(vector_env)
    _add_class_modules([simulator, *iterate_vector_wrappers(vector_env)], imports)
    if isinstance(simulator, SyncVectorEnv | DummyVecEnv):
        return _inspect_env(simulator.envs[0], imports)
    if isinstance(simulator, AsyncVectorEnv):
        with contextlib.closing(simulator.env_fns[0]()) as sub_env:
            return _inspect_env(sub_env, imports)
    return _inspect_registration(vector_env.spec, "vector_entry_point", imports)


def _add_class_modules(layers: Sequence[Any], imports: Imports) -> None:
    for layer in layers:
        imports.module_names.update(cls.__module__ for cls in type(layer).__mro__)


def _inspect_registration(
    spec: EnvSpec | None, entry_point_name: str, imports: Imports
) -> dict[str, str]:
    if spec is None or spec.id not in gym.registry:
        return {}
    entry_point = getattr(spec, entry_point_name)
    if isinstance(entry_point, str):
        imports.add_string(entry_point)
    else:
        imports.module_names.add(str(getattr(entry_point, "__module__", "")))
    # They may come from a data file. Any other object is the work of code that has a digest.
    arguments = {name: x for name, x in gym.registry[spec.id].kwargs.items() if _is_json(x)}
    values = compute_value_digests({"its registered kwargs": arguments})
    imports.module_names.update(values.imports.module_names)
    return values.digests


def _get_user_class(family: type) -> dict[str, type]:
    """A built-in family has only its signature, since a release may reorganise its classes."""
    is_built_in = family.__module__.startswith("boundedpolicies.")
    return {} if is_built_in else {"its class": family}


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError, ValueError:
        return False
    return True


def _to_finite_floats(values: Sequence[Any]) -> list[float]:
    return [float(x) if math.isfinite(x) else sys.float_info.max for x in values]


def _select_digests(fingerprint: Fingerprint) -> dict[str, str]:
    return {name: value for name, value in fingerprint.items() if isinstance(value, str)}


def _describe_change(name: str, stored: str, current: str) -> str:
    if stored.startswith(NUMBER_PREFIX) and current.startswith(NUMBER_PREFIX):
        return f"{name} (from {stored[1:]} to {current[1:]})"
    return name


def _find_signature_changes(stored: Fingerprint, current: Fingerprint) -> list[str]:
    changes = []
    for name in sorted(stored.keys() & current.keys()):
        old = stored[name]
        new = current[name]
        if not (isinstance(old, list) and isinstance(new, list)):
            continue
        if len(old) != len(new) or not np.allclose(old, new, rtol=1e-5, atol=1e-7):
            changes.append(name)
    return changes
