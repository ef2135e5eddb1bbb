"""Lists the batches that a study would train, by running its own logic with no training."""

import dataclasses
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from ..engines import Failure, Outcome, Run
from ..execution.batches import Batch, choose_engine, create_batches
from ..execution.coordinator import Coordinator, ResultCallback
from ..execution.extension import get_start_step
from ..execution.keys import compute_ledger_key, compute_run_hash
from . import tuning
from .config import Study
from .runner import train_rounds


@dataclass(frozen=True)
class Stage:
    """Batches that are queued together. The next stage starts once all of them have ended.

    Attributes:
        batches: Each batch, with the step that each of its runs starts from.
        kind: "optional" is a round of seeds that is trained only if a comparison is undecided.
    """

    batches: list[tuple[Batch, list[int]]]
    kind: Literal["tuning", "required", "optional"]

    @property
    def runs(self) -> list[Run]:
        return [run for batch, _ in self.batches for run in batch.runs]


class PlanningCoordinator(Coordinator):
    """Records the stages that it is asked to train, and writes nothing."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.stages: list[Stage] = []
        self._paused_steps: dict[str, int] = {}

    def add_stage(
        self, runs: Sequence[Run], kind: Literal["tuning", "required", "optional"]
    ) -> None:
        """Record the batches of those `runs` that have no result."""
        runs = [self.ledger.attach_revisions(run) for run in runs]
        batches = create_batches(runs, self._results, self.options, self.pool.memory_per_job)
        stage = Stage([], kind)
        for batch in batches:
            for reason in choose_engine(batch.runs[0], self.options.engine)[1]:
                self.log(f"{reason} It will train with the {batch.engine.name} engine.", once=True)
            stage.batches.append((batch, [self._get_first_step(run) for run in batch.runs]))
        if batches:
            self.stages.append(stage)

    def _get_first_step(self, run: Run) -> int:
        stored_step = get_start_step(run, self.ledger, self.options)
        return max(stored_step, self._paused_steps.get(compute_run_hash(run), 0))

    def complete_runs(
        self, runs: Sequence[Run], title: str = "Training", on_result: ResultCallback | None = None
    ) -> list[Outcome | Failure]:
        """Give each tuning trial that has no result a random score, the same at every rung."""
        self.add_stage(runs, "tuning")
        results = []
        for run in map(self.ledger.attach_revisions, runs):
            run_hash = compute_run_hash(run)
            measures = {"return": random.Random(run_hash).random()}
            result = self._results.get(compute_ledger_key(run))
            if result is None:
                result = Outcome("ok", "", measures, [], [], "")
                self._paused_steps[run_hash] = run.last_step
            results.append(result)
        return results

    def discard_checkpoint(self, run: Run) -> None:
        """Keep the checkpoint."""


def plan_stages(
    study: Study, cells: list[Run], reference: str | None, coordinator: PlanningCoordinator
) -> pd.DataFrame:
    """Fill `coordinator.stages`, and return the results so far, with the next round as pending."""
    if study.tune:
        cells = tuning.tune_runs(study, cells, coordinator)
    results = train_rounds(study, cells, reference, coordinator)
    pending_rounds = results.loc[results["status"] == "pending", "round"]
    current_rows = results[results["round"].isin(pending_rounds.unique())]
    current_runs = zip(current_rows["cell"], current_rows["seed"], strict=True)
    coordinator.add_stage(
        [dataclasses.replace(cells[cell], seed=seed) for cell, seed in current_runs], "required"
    )
    last_rounds = dict(zip(current_rows["cell"], current_rows["round"], strict=True))
    for index, seeds in enumerate(study.rounds):
        runs = [
            dataclasses.replace(cells[cell], seed=seed)
            for cell, last_round in last_rounds.items()
            if last_round <= index
            for seed in seeds
        ]
        coordinator.add_stage(runs, "optional")
    return results
