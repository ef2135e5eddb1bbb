"""An answer of `pick`, and how it is shown."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import pandas as pd

from ..analysis.statistics import Interval
from ..engines import Run
from ..environments.task import Bounds
from ..heads.registry import get_family_name
from .candidate import get_other_options

Answer = Literal["change", "keep", "budget too small", "probe"]
Evidence = Literal["confirmed", "proxy", "unconfirmed", "probe"]
RANKING_COLUMNS = ["action_range", "distribution", "spread", "seeds", "mean", "steps", "options"]


@dataclass(frozen=True)
class Choice:
    """What to train with.

    That is the user's own setup, unless the answer is "change", or a trained agent suggested a
    range when there was no budget.

    Attributes:
        answer: "change", "keep", "budget too small" if nothing learned, or "probe" if there was
            no budget.
        evidence: "confirmed" if the held-out test had the user's own setup and steps, "proxy" if
            it had shorter runs or smaller networks, "unconfirmed" if no test finished, and
            "probe" if there was no budget.
        distribution: The policy's family, or one for each action dimension.
        spread: The policy's initial spread, or None for the algorithm's default.
        learn_spread: Whether the spread is trained.
        action_range: The bounds `low` and `high` for an `ActionRange`, if the box is to change.
        options: Any other policy options.
        code: A program that builds `model` with the user's own hyperparameters, given the variable
            `make_env` if `pick` got a function, and otherwise `env`.
        headline: What to do, in one sentence.
        reason: The evidence for the headline, and how to get more.
        effect: The tested candidate's gain in `return`, with its 95% interval.
        resolution: For "keep", the largest gain that this interval allows, as a fraction of the
            gap between a random policy's return and the better of the two.
        steps: The environment steps of each training run in the held-out test.
        needed_seconds: The budget to give next, unless the answer is confirmed.
        audit: What the probe found in each action dimension.
        ranking: A row for each setting that was trained, the user's own included: `action_range`
            (missing for the task's own box), `distribution`, `spread`, `seeds`, the `mean` return
            at `steps`, and other `options`. Those that survived longest come first.
        dropped: The candidates that successive halving eliminated.
    """

    distribution: Any
    spread: Any
    learn_spread: bool
    action_range: Bounds | None
    options: dict[str, Any]
    code: str
    answer: Answer
    evidence: Evidence
    headline: str
    reason: str = ""
    audit: list[str] = field(default_factory=list)
    effect: Interval | None = None
    resolution: float | None = None
    steps: int | None = None
    needed_seconds: float | None = None
    ranking: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=RANKING_COLUMNS), compare=False
    )
    dropped: list[str] = field(default_factory=list)

    @classmethod
    def from_run(cls, run: Run, **findings: Any) -> Self:
        """Return the choice of `run`'s setup. `findings` are the attributes from `code` on."""
        return cls(
            distribution=run.head.distribution,
            spread=run.head.spread,
            learn_spread=run.head.learn_spread,
            action_range=run.setup.task.action_range,
            options=get_other_options(run.head),
            **findings,
        )

    def to_json(self) -> str:
        """Return every attribute as JSON. An `effect` with infinite limits is null."""
        effect = self.effect._asdict() if self.effect and math.isfinite(self.effect.low) else None
        ranking = json.loads(self.ranking.to_json(orient="records"))
        attributes = dataclasses.asdict(self) | {"effect": effect, "ranking": ranking}
        return json.dumps(attributes, indent=2, default=get_family_name)

    def __str__(self) -> str:
        # Training has tested whatever the probe suggested.
        audit = "\n".join(self.audit) if self.ranking.empty else ""
        return "\n\n".join(filter(None, [self.headline, self.reason, audit, self.code]))
