"""An engine's input (`Setup`, `Run`) and its output (`Outcome`, `Failure`)."""

import json
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from stable_baselines3.common.noise import ActionNoise

from ..environments import Task
from ..errors import TaskError
from ..heads import Head
from .action_noise import describe_action_noise
from .algorithms import get_hyperparameter_specs
from .schedules import SCHEDULE_NAMES, is_schedule

Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True)
class Setup:
    """The settings that runs must share to be compared.

    Attributes:
        task: The environment.
        steps: The environment steps of a full run, summed over its environments.
        algorithm: A key of `ALGORITHMS`.
        hyperparameters: The algorithm's and the policy's arguments, by SB3's names.
        eval_episodes: The number of episodes in an evaluation.
        precision: The dtype of the hidden layers' products. "bfloat16" needs the lockstep engine.
        evaluations: The number of equally spaced evaluations. The last is at the final step.
        curve_statistic: The action in those evaluations: the "mean" for every family, or each
            policy's own "deterministic" action. It is constant within a ledger, so no key has it.
        evaluates_all_actions: Whether the final evaluation also rolls out the mean and sampled
            actions. If not, it measures `return` alone, in about a third of the time, and takes the
            histograms and the boundary measures at the states of those episodes.
    """

    task: Task
    steps: int
    algorithm: str = "sac"
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    eval_episodes: int = 10
    precision: Precision = "float32"
    evaluations: int = 1
    curve_statistic: Literal["mean", "deterministic"] = "mean"
    evaluates_all_actions: bool = True

    @cached_property
    def settings(self) -> dict[str, Any]:
        """SB3's defaults, updated with `hyperparameters`."""
        defaults = {
            name: parameter.default
            for name, parameter in get_hyperparameter_specs(self.algorithm).items()
        }
        return defaults | dict(self.hyperparameters)

    @property
    def schedule_names(self) -> list[str]:
        """The hyperparameters that vary with the fraction of `steps` that remains."""
        return [name for name in SCHEDULE_NAMES if is_schedule(self.hyperparameters.get(name))]

    @cached_property
    def description(self) -> dict[str, Any]:
        """Every setting as JSON data, for the run's key. Fingerprints distinguish other objects."""
        task = self.task
        settings: dict[str, Any] = {
            "env": task.name,
            "id": task.source if isinstance(task.source, str) else None,
            "kwargs": task.kwargs,
            "wrappers": task.wrappers,
            "normalize_observations": task.normalize_observations,
            "algorithm": self.algorithm,
            "steps": self.steps,
            "eval_episodes": self.eval_episodes,
            "precision": self.precision,
            **self.hyperparameters,
        }
        # Keys stored by 0.1.0 lack these settings, so each is included only if it is not default.
        if task.normalize_rewards:
            settings["normalize_rewards"] = task.normalize_rewards
        if task.action_range:
            settings["action_range"] = task.action_range
        if task.frame_stack > 1:
            settings["frame_stack"] = task.frame_stack
        if not self.evaluates_all_actions:
            settings["evaluates_all_actions"] = False
        if self.evaluations > 1:
            settings["evaluations"] = self.evaluations
        return json.loads(json.dumps(settings, default=_describe_object))  # type: ignore[no-any-return]


def _describe_object(value: Any) -> Any:
    """Return JSON data for a setting that is an object, with no memory address in it."""
    if isinstance(value, ActionNoise):
        return describe_action_noise(value)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


@dataclass(frozen=True)
class Run:
    """The training of one agent.

    Attributes:
        setup: The settings that it shares with the runs that it is compared with.
        head: The policy's action distribution and its options.
        seed: Seeds the model and the episodes.
        pause_at: A step at which to evaluate and save a checkpoint, for a later call to resume.
        label: The value of the ``distribution`` column in results.
        revisions: The revision of its task and of each of its families. Empty if all are 0.
    """

    setup: Setup
    head: Head
    seed: int
    pause_at: int | None = None
    label: str = ""
    revisions: tuple[int, ...] = ()

    @property
    def last_step(self) -> int:
        """The step at which this call stops training."""
        return min(self.pause_at or self.setup.steps, self.setup.steps)

    @property
    def pauses(self) -> bool:
        """Whether `last_step` is less than `setup.steps`."""
        return self.last_step < self.setup.steps

    @property
    def precision(self) -> Precision:
        """The setup's precision, except that a stock policy always trains in float32."""
        return "float32" if self.head.is_stock else self.setup.precision

    def count_evaluations_due(self, step: int) -> int:
        """Return the number of evaluations due by `step`, excluding the final evaluation."""
        return min(self.setup.evaluations - 1, step * self.setup.evaluations // self.setup.steps)

    def __str__(self) -> str:
        spread = f", spread {self.head.spread}" if self.head.spread else ""
        return f"{self.setup.task.name}, {self.label}{spread}, seed {self.seed}"


@dataclass(frozen=True)
class Outcome:
    """A trained run's measurements. A diverged run has the random policy's return.

    Attributes:
        status: "diverged" if training or evaluation produced a value that is not finite.
        engine: The name of the engine that trained the run.
        measures: Numbers by their column in ``results.csv``.
        curve: The mean return of the training episodes that ended in each twentieth of the run.
        histogram: The fraction of executed actions in each of 40 equal bins of the action range.
        versions: The versions of the packages that affect results.
        evaluations: The mean return at each of the setup's evaluations, if it has several.
        histograms: The concatenated histograms of the action dimensions, if there are several.
    """

    status: Literal["ok", "diverged"]
    engine: str
    measures: dict[str, float]
    curve: list[float | None]
    histogram: list[float]
    versions: str
    evaluations: list[float] = field(default_factory=list)
    histograms: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Failure:
    """A run that raised an error. It is retried when its study is resumed."""

    error: str

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        if isinstance(error, TaskError):
            return cls(str(error))
        summary = traceback.format_exception_only(error)[-1].strip()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return cls(f"{summary} (in {frame.name}, line {frame.lineno})")
