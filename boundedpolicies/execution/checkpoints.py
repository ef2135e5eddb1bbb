"""The files from which unfinished runs resume, and finished ones train longer."""

import hashlib
import io
import os
import pickle
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch

from ..engines import Run
from ..engines.evaluation import get_package_versions
from ..engines.protocols import CheckpointKind
from .keys import compute_run_hash


def get_checkpoint_directory(output_directory: Path, run: Run) -> Path:
    return output_directory / "checkpoints" / compute_run_hash(run)


def _get_last_rollout_directory(output_directory: Path, run: Run) -> Path:
    return output_directory / "checkpoints" / f"{compute_run_hash(run)}-last-rollout"


def delete_checkpoints(output_directory: Path, run: Run) -> None:
    """Delete every checkpoint of `run`, of any engine."""
    for get_directory in (get_checkpoint_directory, _get_last_rollout_directory):
        shutil.rmtree(get_directory(output_directory, run), ignore_errors=True)


@dataclass(frozen=True)
class Checkpoints:
    """One engine's checkpoints, as `checkpoints/<run key>/<engine and versions>-<step>.pickle`.

    One of kind "final" has `-final` before its step. One of kind "last_rollout" has a directory of
    its own, so that later ones do not replace it.

    They are pickles of live objects, so those written by other package versions are ignored.
    """

    output_directory: Path
    engine_name: str

    @property
    def _file_prefix(self) -> str:
        versions_digest = hashlib.sha256(get_package_versions().encode()).hexdigest()
        return f"{self.engine_name}{versions_digest[:8]}"

    def _get_paths_by_step(self, run: Run) -> dict[int, Path]:
        return self._find_paths(get_checkpoint_directory(self.output_directory, run), "*")

    def _find_paths(self, directory: Path, pattern: str) -> dict[int, Path]:
        paths = directory.glob(f"{self._file_prefix}-{pattern}.pickle")
        return {int(path.stem.rpartition("-")[2]): path for path in paths}

    def find_extensible_paths(self, run: Run) -> dict[int, Path]:
        """The checkpoints of `run` that hold its full state, by step."""
        paths_by_step: dict[int, Path] = {}
        for get_directory in (get_checkpoint_directory, _get_last_rollout_directory):
            paths_by_step |= self._find_paths(get_directory(self.output_directory, run), "[0-9]*")
        return paths_by_step

    def get_latest_step(self, run: Run) -> int:
        """The step from which `run` would resume, which is 0 without a checkpoint."""
        return max(self._get_paths_by_step(run), default=0)

    def load(self, run: Run, device: str) -> Any:
        """The latest state of `run` with its tensors on `device`, or None without a checkpoint."""
        paths_by_step = self._get_paths_by_step(run)
        if not paths_by_step:
            return None
        with paths_by_step[max(paths_by_step)].open("rb") as file:
            return _DeviceUnpickler(file, device).load()

    def save(self, run: Run, step: int, state: Any, kind: CheckpointKind) -> Path:
        """Replace the checkpoint of `run`, and return the new file's path."""
        if kind == "last_rollout":
            directory = _get_last_rollout_directory(self.output_directory, run)
        else:
            directory = get_checkpoint_directory(self.output_directory, run)
        prefix = f"{self._file_prefix}-final" if kind == "final" else self._file_prefix
        path = directory / f"{prefix}-{step}.pickle"
        replace_directory_contents(path, lambda file: cloudpickle.dump(state, file, protocol=5))
        return path


class _DeviceUnpickler(pickle.Unpickler):
    """Unpickles every tensor onto one device. `torch.load` would hold a replay buffer twice."""

    def __init__(self, file: IO[bytes], device: str) -> None:
        super().__init__(file)
        self._device = torch.device(device)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(io.BytesIO(data), self._device, weights_only=False)
        if (module, name) == ("torch", "device"):
            return lambda *_: self._device
        return super().find_class(module, name)


def replace_directory_contents(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Create `path` atomically with `write(file)`, then delete the other files beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(".partial")
    try:
        with partial_path.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    for outdated_path in set(path.parent.iterdir()) - {path}:
        outdated_path.unlink()
