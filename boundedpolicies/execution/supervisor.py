"""The supervisor in a worker: it stores an engine's files, and reports to the coordinator."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from ..engines import Run, Supervisor
from ..engines.protocols import CheckpointKind
from ..environments import Task
from ..environments.wrapper_state import WrapperState
from ..sb3.loading import STATISTICS_SUFFIX, TASK_SUFFIX
from .checkpoints import Checkpoints
from .keys import compute_run_hash
from .messages import FileWritten, LogRecord, LogStarted, Message, Notice, Options, Progress
from .tensorboard import get_log_path

_SECONDS_BETWEEN_REPORTS = 0.25


class DirectorySupervisor(Supervisor):
    """Stores checkpoints and models in the output directory, and passes messages to `send`."""

    def __init__(self, options: Options, send: Callable[[Message], None] = lambda _: None) -> None:
        super().__init__(
            options.device,
            keeps_checkpoints=options.keep_checkpoints,
            logs_scalars=options.tensorboard,
        )
        self._options = options
        self._send = send
        self._steps = 0
        self._last_report_time = -math.inf
        self._last_checkpoint_time = time.monotonic()

    def send_heartbeat(self, steps: int | None = None) -> None:
        if steps is not None:
            self._steps = steps
        now = time.monotonic()
        if now - self._last_report_time > _SECONDS_BETWEEN_REPORTS:
            self._last_report_time = now
            self._send(Progress(self._steps))

    def notify(self, text: str) -> None:
        self._send(Notice(text))

    def start_log(self, run: Run, step: int) -> None:
        self._send(LogStarted(get_log_path(run), step))

    def log_scalars(self, run: Run, step: int, scalars: Mapping[str, float]) -> None:
        if self.logs_scalars:
            self._send(LogRecord(get_log_path(run), step, dict(scalars)))

    def is_checkpoint_due(self) -> bool:
        now = time.monotonic()
        if self._last_checkpoint_time < self._options.checkpoint_time <= now:
            return True
        return now - self._last_checkpoint_time > self._options.checkpoint_seconds

    def load_checkpoint(self, run: Run, engine: str, device: str = "cpu") -> Any:
        return Checkpoints(self._options.output_directory, engine).load(run, device)

    def save_checkpoint(
        self, run: Run, engine: str, step: int, state: Any, kind: CheckpointKind = "latest"
    ) -> None:
        self._report_file(
            Checkpoints(self._options.output_directory, engine).save(run, step, state, kind)
        )
        self._last_checkpoint_time = time.monotonic()

    def save_model(self, run: Run, model: Any, wrappers: WrapperState) -> None:
        if run.pauses or not self._options.save_models:
            return
        if hasattr(model, "buffer_size"):  # `build_model` reduced it to this run's length.
            model.buffer_size = run.setup.settings["buffer_size"]
        path = self._options.output_directory / get_model_path(run)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path, exclude=["_custom_logger"])
        self._report_file(path)
        task = {
            field.name: getattr(run.setup.task, field.name) for field in dataclasses.fields(Task)
        }
        task_path = path.with_suffix(TASK_SUFFIX)
        task_path.write_bytes(cloudpickle.dumps((task, wrappers)))
        self._report_file(task_path)
        if normalizer := model.get_vec_normalize_env():
            statistics_path = path.with_suffix(STATISTICS_SUFFIX)
            normalizer.save(str(statistics_path))
            self._report_file(statistics_path)

    def _report_file(self, path: Path) -> None:
        self._send(FileWritten(path.relative_to(self._options.output_directory).as_posix()))
        self.send_heartbeat()


def get_model_path(run: Run) -> str:
    return f"models/{compute_run_hash(run)}.zip"
