"""Writes runs' TensorBoard logs. Only the coordinator does, so workers need no shared disk."""

import dataclasses
import hashlib
import importlib.util
import re
import time
from pathlib import Path
from typing import Any

from ..engines import Run
from ..errors import InputError
from .keys import compute_run_hash, replace_steps
from .messages import LogRecord, LogStarted

_MAX_NAME_PART_LENGTH = 48


def check_tensorboard_installed() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError(
            'tensorboard = true needs TensorBoard: pip install "boundedpolicies[tensorboard]"'
        )


def get_log_path(run: Run) -> str:
    """Return the run's log directory, relative to the output directory.

    It does not depend on `steps`, so an extended run continues its log. The digest separates runs
    whose names are equal after sanitising, or on a file system that ignores case.
    """
    parts = [run.setup.task.name, run.label]
    if isinstance(run.head.spread, int | float):
        parts.append(f"spread{run.head.spread:g}")
    parts.append(f"seed{run.seed}")
    identity = compute_run_hash(replace_steps(run, 0)) + run.label
    parts.append(hashlib.sha256(identity.encode()).hexdigest()[:8])
    safe_parts = [re.sub(r"[^\w.]+", "-", part).strip("-.") for part in parts]
    name = "_".join(
        part.encode()[:_MAX_NAME_PART_LENGTH].decode(errors="ignore") for part in safe_parts
    )
    is_tuning_trial = run.pause_at is not None
    return f"tensorboard/tuning/{name}" if is_tuning_trial else f"tensorboard/{name}"


@dataclasses.dataclass
class EventFiles:
    """The event files under `output_directory`: one for each time that a run starts or resumes.

    A `SummaryWriter` would hold a thread and an open file for each of thousands of runs.
    """

    output_directory: Path
    _files_by_log: dict[str, Path] = dataclasses.field(default_factory=dict)

    def write_message(self, message: LogStarted | LogRecord) -> None:
        # Imported here, as TensorBoard is optional.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        events: list[Any]
        if isinstance(message, LogStarted):
            # TensorBoard reads a directory's files in the order of their names.
            directory = self.output_directory / message.path
            self._files_by_log[message.path] = directory / f"events.out.tfevents.{time.time_ns()}"
            # At a START event, it discards the earlier files' records from that step on.
            start = SessionLog(status=SessionLog.START)
            events = [
                Event(wall_time=time.time(), file_version="brain.Event:2"),
                Event(wall_time=time.time(), step=message.step + 1, session_log=start),
            ]
        else:
            events = [Event(wall_time=time.time(), step=message.step)]
            for tag, value in message.scalars.items():
                events[0].summary.value.add(tag=tag, simple_value=value)
        path = self._files_by_log[message.path]
        path.parent.mkdir(parents=True, exist_ok=True)  # The user may delete logs at any time.
        with path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
