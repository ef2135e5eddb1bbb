"""Decides whether a simulator can reset some sub-environments and leave the others unchanged.

Gymnasium defines `reset(options={"reset_mask": mask})` for that, but a simulator that does not
implement it silently resets every sub-environment.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from ...evaluation import sample_uniform_actions
from ..wrapper_state import prepare_for_evaluation
from .adapters import EnvPoolAdapter, iterate_vector_wrappers
from .arrays import Mask, select_rows
from .simulator import Simulator

_STEPS_BEFORE_RESET = 3
_STEPS_AFTER_RESET = 5


def supports_masked_reset(simulator: Simulator, create_spare: Callable[[], Simulator]) -> bool:
    """Return whether a masked reset of `simulator` is known to affect only the masked rows.

    Args:
        simulator: It is neither reset nor stepped.
        create_spare: Creates an equal simulator, to test code that is not Gymnasium's or EnvPool's.
    """
    env = simulator.env
    if env.num_envs == 1 or simulator.autoreset_mode is AutoresetMode.DISABLED:
        return True
    has_custom_wrapper = not all(map(_is_from_gymnasium, iterate_vector_wrappers(env)))
    is_known_base = isinstance(env.unwrapped, EnvPoolAdapter) or (
        simulator.accepts_seed_list and _is_from_gymnasium(env.unwrapped)
    )
    if is_known_base and not has_custom_wrapper:
        return True
    mask = np.arange(env.num_envs) == 0
    try:
        with contextlib.closing(create_spare()) as spare:
            prepare_for_evaluation(spare.env, {})  # Running statistics would couple the rows.
            if not is_known_base and not _keeps_other_observations(spare, mask):
                return False
            return not has_custom_wrapper or _keeps_other_transitions(spare, mask)
    except Exception:  # It refuses the option. Training reports any other error.
        return False


def _is_from_gymnasium(layer: object) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


def _keeps_other_observations(simulator: Simulator, mask: Mask) -> bool:
    """Return whether a masked reset keeps the other rows, which a full reset does change."""
    simulator.reset(0)
    observations, *_ = _record_steps(simulator, _STEPS_BEFORE_RESET, ~mask)[-1]
    after_masked_reset = select_rows(simulator.reset(None, mask), ~mask)
    after_full_reset = select_rows(simulator.reset(None), ~mask)
    return data_equivalence(observations, after_masked_reset, exact=True) and not data_equivalence(
        observations, after_full_reset, exact=True
    )


def _keeps_other_transitions(simulator: Simulator, mask: Mask) -> bool:
    """Return whether the other rows continue as they would have without a masked reset."""
    rollouts = []
    for resets in (False, True):
        simulator.reset(0)
        _record_steps(simulator, _STEPS_BEFORE_RESET, ~mask)
        if resets:
            simulator.reset(None, mask)
        rollouts.append(_record_steps(simulator, _STEPS_AFTER_RESET, ~mask))
    return data_equivalence(rollouts[0], rollouts[1], exact=True)


def _record_steps(simulator: Simulator, step_count: int, rows: Mask) -> tuple[Any, ...]:
    """Take fixed random actions. Return each step's observations, rewards and dones in `rows`."""
    env = simulator.env
    actions = sample_uniform_actions(env.single_action_space, np.random.default_rng(1))
    records = []
    for action in itertools.islice(actions, step_count):
        step = simulator.step(np.repeat(action[None], env.num_envs, axis=0))
        records.append((select_rows(step.observations, rows), step.rewards[rows], step.dones[rows]))
    return tuple(records)
