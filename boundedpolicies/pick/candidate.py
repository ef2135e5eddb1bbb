"""One setting that `pick` can advise."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..engines import Run
from ..engines.checks import apply_hyperparameters
from ..environments.task import Bounds
from ..heads import Head

_TOP_LEVEL_OPTIONS = ("distribution", "spread", "learn_spread")


@dataclass(frozen=True)
class Candidate:
    """A policy's options, and the bounds that it acts in: None for the task's own box."""

    head: Head
    action_range: Bounds | None = None

    def create_run(self, control: Run, seed: int) -> Run:
        """Return the control's run, with this candidate's changes."""
        if self.head == control.head and not self.action_range:
            return dataclasses.replace(control, seed=seed)
        hyperparameters = dict(control.setup.hyperparameters)
        if self.head.spread:
            hyperparameters.pop("log_std_init", None)  # Both would set the starting noise.
        task = control.setup.task
        if self.action_range:
            task = task.narrow_actions(self.action_range)
        setup = dataclasses.replace(control.setup, task=task, hyperparameters=hyperparameters)
        setup = apply_hyperparameters(setup, {}, self.head.learn_spread)
        return Run(setup, self.head, seed, label=str(self))

    def __str__(self) -> str:
        text = self.head.name
        if options := get_other_options(self.head):
            text += f" ({', '.join(f'{name}={value!r}' for name, value in options.items())})"
        if self.head.spread:
            text += f" from spread {self.head.spread}"
        if self.action_range:
            text += f" within {format_range(self.action_range)}"
        return text


def get_other_options(head: Head) -> dict[str, Any]:
    """Return the options of `head` that are not defaults, apart from its family and spread."""
    return {name: value for name, value in head.options.items() if name not in _TOP_LEVEL_OPTIONS}


def format_range(action_range: Bounds) -> str:
    """Return each dimension's interval, or one interval if all dimensions have the same."""
    intervals = [f"[{low:g}, {high:g}]" for low, high in zip(*action_range, strict=True)]
    if len(intervals) > 1 and len(set(intervals)) == 1:
        return f"{intervals[0]} in every dimension"
    return " × ".join(intervals)
