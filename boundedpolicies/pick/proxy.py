"""The ways to train more cheaply than the user does: fewer steps, and smaller networks."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any

from ..engines import Setup
from ..engines.algorithms import is_on_policy
from ..engines.extension import is_regular_step

#: Each rung of successive halving trains this many times as long as the one before.
RUNG_RATIO = 3

_LENGTHS_PER_RUNG = 6
_MIN_STEPS = 1000
_MAX_WIDTH = 64
#: The upper limits of a reduced off-policy setup.
_MAX_VALUES = {"batch_size": 64, "buffer_size": 200_000, "learning_starts": 1000}


@dataclass(frozen=True)
class Fidelity:
    """The user's setup or a reduced one, with the steps at which its runs can pause.

    A run keeps the user's `steps`, so a paused one is the start of a full one, schedules included.
    The lengths do not depend on the budget, so a later call finds an earlier one's results.

    Attributes:
        lengths: Increasing, and ending with the user's `steps`.
        rungs: The subsequence of `lengths` that successive halving uses.
        changes: The hyperparameters that differ from the user's.
    """

    lengths: tuple[int, ...]
    rungs: tuple[int, ...]
    changes: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def is_reduced(self) -> bool:
        return bool(self.changes)

    def apply_to(self, setup: Setup) -> Setup:
        return _replace_hyperparameters(setup, self.changes)


def create_fidelities(setup: Setup) -> list[Fidelity]:
    """Return the fidelity of `setup` itself, and then a reduced one if that is smaller."""
    changes = _find_reductions(setup)
    return [_create_fidelity(setup, entry) for entry in ([{}, changes] if changes else [{}])]


def _replace_hyperparameters(setup: Setup, changes: dict[str, Any]) -> Setup:
    return dataclasses.replace(setup, hyperparameters={**setup.hyperparameters, **changes})


def _find_reductions(setup: Setup) -> dict[str, Any]:
    """Return smaller hyperparameters for an off-policy setup, whose updates dominate its cost."""
    if is_on_policy(setup.algorithm):
        return {}
    settings = setup.settings
    limits = dict(_MAX_VALUES)
    if settings["replay_buffer_class"]:  # HER must not sample before an episode has ended.
        del limits["learning_starts"]
    changes: dict[str, Any] = {name: x for name, x in limits.items() if settings[name] > x}
    net_arch = settings["net_arch"]
    if net_arch is None:  # Every algorithm's default is wider.
        changes["net_arch"] = [_MAX_WIDTH, _MAX_WIDTH]
    elif _limit_widths(net_arch) != net_arch:
        changes["net_arch"] = _limit_widths(net_arch)
    return changes if changes.keys() & {"net_arch", "batch_size"} else {}


def _limit_widths(net_arch: Any) -> Any:
    if isinstance(net_arch, dict):
        return {name: _limit_widths(widths) for name, widths in net_arch.items()}
    return [min(width, _MAX_WIDTH) for width in net_arch]


def _create_fidelity(user_setup: Setup, changes: dict[str, Any]) -> Fidelity:
    setup = _replace_hyperparameters(user_setup, changes)
    settings = setup.settings
    if is_on_policy(setup.algorithm):
        rollout_size = settings["n_steps"] * settings["n_envs"]
        first_update_step = rollout_size
    else:
        train_freq = settings["train_freq"]
        rollout_size = (train_freq if isinstance(train_freq, int) else 1) * settings["n_envs"]
        first_update_step = settings["learning_starts"] + rollout_size
    min_steps = max(_MIN_STEPS, 2 * first_update_step)

    lengths = {setup.steps}
    rungs = {setup.steps}
    for index in itertools.count(1):
        rounded_steps = float(f"{setup.steps / RUNG_RATIO ** (index / _LENGTHS_PER_RUNG):.2g}")
        steps = round(rounded_steps / rollout_size) * rollout_size
        if steps < min_steps:
            break
        if steps < setup.steps and is_regular_step(setup, steps):
            lengths.add(steps)
            if index % _LENGTHS_PER_RUNG == 0:
                rungs.add(steps)
    return Fidelity(tuple(sorted(lengths)), tuple(sorted(rungs)), changes)
