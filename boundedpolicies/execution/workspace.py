"""Locks an output directory, opens its ledger and starts its pool of workers."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import torch
from rich.console import Console
from sqlalchemy import URL

from ..console import create_console
from ..engines import Run
from ..errors import InputError
from .batches import choose_engine
from .coordinator import Coordinator
from .ledger import Ledger
from .machine import get_parallel_job_count
from .memory import check_memory
from .messages import Options, pickle_for_worker
from .pool import LocalPool, Pool
from .tensorboard import check_tensorboard_installed

_DEVICE_PATTERN = re.compile(r"cpu|cuda(:(?P<index>0|[1-9][0-9]*))?")


@contextlib.contextmanager
def open_coordinator(
    sample_runs: Sequence[Run],
    options: Options,
    workers: int | None = None,
    scheduler: str | None = None,
    storage: tuple[str, str] | None = None,
    quiet: bool = False,
) -> Iterator[Coordinator]:
    """Open a coordinator. Leaving the context kills every worker.

    Args:
        sample_runs: Runs like those that will be trained. They are checked before any file is made.
        options: The output directory, the device and the other execution settings.
        workers: The number of local processes; by default one for each core, or for each GPU.
        scheduler: The address of a Dask scheduler, to use in place of local processes.
        storage: An Optuna storage URL and a study name; by default SQLite in the output directory.
        quiet: Print no progress.
    """
    check_execution(sample_runs, options, workers, scheduler)
    with (
        _lock_directory(options.output_directory),
        contextlib.closing(Ledger(*get_storage(options.output_directory, storage))) as ledger,
        contextlib.closing(open_pool(workers, scheduler, options.device)) as pool,
    ):
        yield Coordinator(ledger, pool, options, create_log_console(quiet))


def check_execution(
    sample_runs: Sequence[Run], options: Options, workers: int | None, scheduler: str | None
) -> None:
    """Raise an `InputError` if these arguments of `open_coordinator` are invalid."""
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, but is {workers}.")
    _check_device(options.device, is_local=not scheduler)
    _check_runs(sample_runs, options)


def check_directory(directory: Path) -> None:
    """Raise an `InputError` if `directory` could not be created or written to. It is not made."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
        raise InputError(
            f"Cannot use {directory} as the output directory: "
            f"{ancestor} is not a writable directory."
        )


def get_storage(output_directory: Path, storage: tuple[str, str] | None) -> tuple[str, str]:
    """Return `storage`, or else the URL and the study name of SQLite in `output_directory`."""
    url = URL.create("sqlite", database=str(output_directory / "study.db"))
    return storage or (url.render_as_string(), "study")


def create_log_console(quiet: bool) -> Console:
    """Return the console for a coordinator's progress and notices."""
    return create_console(stderr=True, quiet=quiet, highlight=False, soft_wrap=True)


def _check_device(device: str, is_local: bool) -> None:
    """The GPUs are counted only if `is_local`, as a cluster has its own."""
    match = _DEVICE_PATTERN.fullmatch(str(device))
    if match is None:
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:<index>', but is {device!r}.")
    if device == "cpu" or not is_local:
        return
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(match["index"] or 0) >= gpu_count:
        available_devices = ["cpu", *(f"cuda:{index}" for index in range(gpu_count))]
        raise InputError(
            f"device {device!r} is not available. This machine has: {', '.join(available_devices)}."
        )


def _check_runs(runs: Sequence[Run], options: Options) -> None:
    if options.tensorboard:
        check_tensorboard_installed()
    for run in runs:
        check_memory(run.setup, run.head.output_count)
        choose_engine(run, options.engine)
    for name, task in {run.setup.task.name: run.setup.task for run in runs}.items():
        pickle_for_worker(task, f"The environment {name!r}")


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and exclude other coordinators from it."""
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"A study is already running in {directory}.") from None
    except OSError as error:
        raise InputError(
            f"Cannot use {directory} as the output directory: {error.strerror}."
        ) from None
    try:
        yield
    finally:
        lock.release()


def open_pool(workers: int | None, scheduler: str | None, device: str) -> Pool:
    """Return the pool for these arguments of `open_coordinator`. The caller closes it."""
    if not scheduler:
        return LocalPool(workers or get_parallel_job_count(device), device)
    try:
        from .cluster import DaskPool
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install distributed") from None
    return DaskPool(scheduler)
