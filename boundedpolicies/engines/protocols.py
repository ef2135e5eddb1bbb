"""The interface of an engine, and the callbacks that its caller provides."""

from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from stable_baselines3.common.base_class import BaseAlgorithm

from ..environments.wrapper_state import WrapperState
from .run import Failure, Outcome, Run, Setup

#: "latest" is a run's full state. "final" replaces it, and serves only to repeat the evaluation.
#: "last_rollout" is kept beside either: an on-policy run's state before its resized last rollout.
CheckpointKind = Literal["latest", "final", "last_rollout"]


@dataclass
class Supervisor:
    """The callbacks of an engine. This base class discards messages and saves no files.

    Attributes:
        device: The torch device to train on.
        active_run_index: Its one item is the index of the run whose environment is executing, or
            −1. It may be shared memory, which outlives a process that hangs or crashes.
        keeps_checkpoints: Whether a finished run saves all that a longer run needs to continue it.
        logs_scalars: Whether to compute the scalars for `log_scalars`.
    """

    device: str = "cpu"
    active_run_index: MutableSequence[int] = field(default_factory=lambda: [-1])
    keeps_checkpoints: bool = False
    logs_scalars: bool = False

    def send_heartbeat(self, steps: int | None = None) -> None:
        """Reset the timeout. `steps` is the environment steps completed, summed over the runs."""

    def notify(self, text: str) -> None:
        """Show `text` to the user."""

    def start_log(self, run: Run, step: int) -> None:
        """Announce that `run` trains from `step`, which invalidates what it has logged since."""

    def log_scalars(self, run: Run, step: int, scalars: Mapping[str, float]) -> None:
        """Log values by their TensorBoard tags, after `start_log`."""

    def is_checkpoint_due(self) -> bool:
        """Return whether the checkpoint interval has elapsed."""
        return False

    def load_checkpoint(self, run: Run, engine: str, device: str = "cpu") -> Any:
        """Return the last state that `engine` saved for `run`, on `device`, or None."""

    def save_checkpoint(
        self, run: Run, engine: str, step: int, state: Any, kind: CheckpointKind = "latest"
    ) -> None:
        """Replace the checkpoint of `run` under `engine` with the picklable `state` at `step`."""

    def save_model(self, run: Run, model: BaseAlgorithm, wrappers: WrapperState) -> None:
        """Save the final `model` of `run`, with the state of its environment's `wrappers`."""


class Engine(Protocol):
    """Trains batches of runs. `name` is its value in the ``engine`` column of results."""

    name: str

    def get_unsupported_reason(self, run: Run) -> str | None:
        """Return the setting of `run` that this engine does not support, or None."""

    def get_batch_key(self, run: Run) -> dict[str, Any]:
        """Return the settings of `run` that all runs of a batch must share, as JSON data."""

    def get_stack_size(self, setup: Setup, device: str) -> int:
        """Return the preferred number of runs in a batch of `setup` on the torch `device`."""

    def train(self, runs: Sequence[Run], supervisor: Supervisor) -> Iterator[Outcome | Failure]:
        """Train the runs, and yield the result of each in order.

        Args:
            runs: Supported runs with the same batch key and the same `last_step`.
            supervisor: Receives heartbeats, and stores checkpoints and models.
        """
