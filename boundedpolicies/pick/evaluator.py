"""Trains a race's stages through a coordinator."""

import dataclasses
import math
import time

import numpy as np
from numpy.typing import NDArray
from rich.console import Console

from ..engines import Failure, Outcome, Run
from ..errors import DeadlineError, InputError
from ..execution.batches import create_batches
from ..execution.checkpoints import Checkpoints
from ..execution.coordinator import Coordinator
from ..execution.keys import compute_ledger_key
from .candidate import Candidate
from .proxy import Fidelity
from .speed import SpeedModel
from .stage import Scores, Stage

#: The user's `predict` gives the deterministic action, so that action's return is what counts.
METRIC = "return"

_SEED_STRIDE = 10_000


class TrainingEvaluator:
    """A `StageEvaluator` whose results and checkpoints are in the coordinator's directory.

    Args:
        coordinator: Its `deadline` is the race's.
        control: The user's own run.
        seed: Each value gives the stages' seeds another offset.
        console: Shows the stage that is training, and a line for each that has finished.
    """

    def __init__(self, coordinator: Coordinator, control: Run, seed: int, console: Console) -> None:
        self._coordinator = coordinator
        self._control = control
        self._seed_offset = seed * _SEED_STRIDE
        self._console = console
        self._speed_models: dict[Fidelity, SpeedModel] = {}
        self._base_runs: dict[tuple[Candidate, Fidelity], Run] = {}

    @property
    def remaining_seconds(self) -> float:
        return max(0, self._coordinator.deadline - time.monotonic())

    def _create_runs(self, stage: Stage, candidate: Candidate) -> list[Run]:
        key = (candidate, stage.fidelity)
        if key not in self._base_runs:
            setup = stage.fidelity.apply_to(self._control.setup)
            run = candidate.create_run(dataclasses.replace(self._control, setup=setup), 0)
            self._base_runs[key] = self._coordinator.ledger.attach_revisions(run)
        base_run = self._base_runs[key]
        return [
            dataclasses.replace(base_run, seed=self._seed_offset + seed, pause_at=stage.steps)
            for seed in stage.seeds
        ]

    def _create_stage_runs(self, stage: Stage) -> list[Run]:
        # Sorted, since lockstep batches the calls of adjacent runs of one family.
        candidates = sorted(stage.candidates, key=str)
        return [run for candidate in candidates for run in self._create_runs(stage, candidate)]

    def estimate_seconds(self, stage: Stage) -> float:
        coordinator = self._coordinator
        runs = self._create_stage_runs(stage)
        finished_keys = {compute_ledger_key(run) for run in runs if coordinator.get_result(run)}
        if len(finished_keys) == len(runs):
            return 0
        options = coordinator.options
        batches = []
        for batch in create_batches(runs, finished_keys, options, coordinator.pool.memory_per_job):
            checkpoints = Checkpoints(options.output_directory, batch.engine.name)
            batches.append((batch, checkpoints.get_latest_step(batch.runs[0])))
        if not self.remaining_seconds or any(step > stage.steps for _, step in batches):
            return math.inf
        speed_model = self._speed_models.setdefault(stage.fidelity, SpeedModel(coordinator))
        try:
            return speed_model.estimate_seconds(batches)
        except DeadlineError:
            return math.inf

    def train(self, stage: Stage) -> None:
        expected_seconds = self.estimate_seconds(stage)
        if not expected_seconds:
            return
        if not self.remaining_seconds:
            raise DeadlineError
        runs = self._create_stage_runs(stage)
        work = f"{len(runs)} runs of {len(stage.candidates)} settings to {stage.steps:,} steps"
        start_time = time.monotonic()
        with self._console.status(f"Training {work}, for about {expected_seconds:.0f} s"):
            results = self._coordinator.complete_runs(runs)
        seconds = time.monotonic() - start_time
        self._speed_models[stage.fidelity].slowdown *= seconds / expected_seconds
        self._console.print(f"Trained {work} in {seconds:.0f} s.", markup=False)
        pairs = zip(runs, results, strict=True)
        failures = {run.label: result for run, result in pairs if isinstance(result, Failure)}
        if self._control.label in failures:
            error = failures[self._control.label].error
            raise InputError(f"{self._control.setup.task.name} fails with your setup. {error}")
        for label, failure in failures.items():
            self._console.print(f"Do not use {label}, which fails. {failure.error}", markup=False)

    def get_outcomes(self, stage: Stage, candidate: Candidate) -> list[tuple[Run, Outcome]]:
        """Return the candidate's finished runs in `stage`, in the order of their seeds."""
        runs = self._create_runs(stage, candidate)
        pairs = zip(runs, map(self._coordinator.get_result, runs), strict=True)
        return [(run, result) for run, result in pairs if isinstance(result, Outcome)]

    def get_scores(self, stage: Stage) -> dict[Candidate, Scores]:
        scores = {}
        for candidate in stage.candidates:
            if pairs := self.get_outcomes(stage, candidate):
                scores[candidate] = Scores(
                    np.array([outcome.measures[METRIC] for _, outcome in pairs]),
                    np.array([outcome.measures["random_return"] for _, outcome in pairs]),
                    np.mean([_get_bound_masses(*pair) for pair in pairs], axis=0),
                )
        return scores


def _get_bound_masses(run: Run, outcome: Outcome) -> NDArray[np.float64]:
    """Return the histograms' first and last bins, as (2, n_dimensions). A diverged run has none."""
    box = run.setup.task.box
    masses = np.zeros((2, box.size))
    if outcome.histogram:
        indices = box.variable_dimensions
        histograms = np.reshape(outcome.histograms or outcome.histogram, (len(indices), -1))
        masses[:, indices] = histograms[:, [0, -1]].T
    return masses
