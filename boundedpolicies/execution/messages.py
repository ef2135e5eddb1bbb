"""What passes between the coordinator and a worker. Importing it does not import torch."""

import math
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from ..errors import InputError


@dataclass(frozen=True)
class Options:
    """How runs are executed. Nothing here changes a result beyond rounding.

    Attributes:
        output_directory: The output directory, for checkpoints and models.
        device: "cpu", "cuda" or "cuda:<index>".
        engine: The name of the engine that the user requires, if any.
        stack_size: The number of runs in a batch, if the user has set it.
        save_models: Whether to save each run's final model.
        keep_checkpoints: Whether to keep each finished run's state, so that it can train longer.
        tensorboard: Whether to write each run's TensorBoard log.
        checkpoint_seconds: The interval between checkpoints.
        checkpoint_time: A `time.monotonic` value after which each local job saves once more.
        timeout_seconds: How long a job may report no progress before its worker is killed.
    """

    output_directory: Path
    device: str = "cpu"
    engine: str | None = None
    stack_size: int | None = None
    save_models: bool = False
    keep_checkpoints: bool = False
    tensorboard: bool = False
    checkpoint_seconds: float = 120
    checkpoint_time: float = math.inf
    timeout_seconds: float = 600


class Job(NamedTuple):
    """`work(runs, supervisor)` yields a result for each run, as an engine's `train` does."""

    work: Callable[..., Iterator[Any]]
    runs: list[Any]
    options: Options

    def pickle(self) -> PickledJob:
        return PickledJob(pickle_for_worker((self.work, self.runs), "The job"), self.options)


class PickledJob(NamedTuple):
    """A job in transit. Only the worker unpickles `payload`, and so imports the user's code."""

    payload: bytes
    options: Options

    def unpickle(self) -> tuple[Callable[..., Iterator[Any]], list[Any]]:
        """The job's `work` and `runs`."""
        try:
            work, runs = pickle.loads(self.payload)
        except Exception as error:
            raise pickle.UnpicklingError(
                f"The worker cannot unpickle the job: {error!r}. Every module that an environment "
                "factory, a wrapper or a distribution refers to must be importable in the worker."
            ) from error
        return work, runs


def pickle_for_worker(value: object, description: str) -> bytes:
    """Pickle `value`, or raise an `InputError` whose message starts with `description`."""
    try:
        payload: bytes = cloudpickle.dumps(value)
    except Exception as error:
        raise InputError(
            f"{description} cannot be pickled for the worker processes: {error!r}. Create locks, "
            "files and connections inside the environment factory, or define the factory in an "
            "importable module."
        ) from error
    return payload


class Progress(NamedTuple):
    """A heartbeat, with the environment steps completed, summed over the job's runs."""

    steps: int


class Notice(NamedTuple):
    """Text to show to the user."""

    text: str


class LogStarted(NamedTuple):
    """A run trains from `step`. `path` is its log's directory, relative to the output directory."""

    path: str
    step: int


class LogRecord(NamedTuple):
    """Values by their TensorBoard tags, for the log at `path`."""

    path: str
    step: int
    scalars: dict[str, float]


class FileWritten(NamedTuple):
    """A checkpoint or a model is complete. `path` is relative to the output directory."""

    path: str


class JobResult(NamedTuple):
    """The value that a job's `work` yielded at `result_index`. In transit it is pickled."""

    result_index: int
    value: Any

    def pickle_value(self) -> JobResult:
        try:
            return JobResult(self.result_index, pickle.dumps(self.value))
        except Exception as error:
            message = f"The worker cannot pickle result {self.result_index} of its job: {error!r}"
            raise pickle.PicklingError(message) from error

    def unpickle_value(self) -> JobResult:
        try:
            return JobResult(self.result_index, pickle.loads(self.value))
        except Exception as error:
            message = (
                f"The coordinator cannot unpickle result {self.result_index} of a job: {error!r}"
            )
            raise pickle.UnpicklingError(message) from error


class JobEnded(NamedTuple):
    """A job's last message.

    Attributes:
        error: Empty if every run has a result.
        is_worker_lost: The worker disappeared, which need not be the fault of any run.
        is_disk_full: A write failed for lack of space, so no other job can succeed either.
        active_run_index: The index of the run whose environment was executing, or −1.
    """

    error: str = ""
    is_worker_lost: bool = False
    is_disk_full: bool = False
    active_run_index: int = -1


Message = Progress | Notice | LogStarted | LogRecord | FileWritten | JobResult | JobEnded
