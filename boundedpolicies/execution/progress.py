"""Training progress: a bar on a terminal, and a periodic line in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress

SECONDS_BETWEEN_LINES = 60.0


@contextlib.contextmanager
def show_progress(console: Console, title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of steps completed, out of `total`."""
    with Progress(console=console, speed_estimate_period=300, refresh_per_second=2) as bar:
        task_id = bar.add_task(title, total=total)
        last_line_time = time.monotonic()

        def update_progress(completed_steps: int) -> None:
            nonlocal last_line_time
            bar.update(task_id, completed=completed_steps)
            if console.is_terminal or time.monotonic() - last_line_time < SECONDS_BETWEEN_LINES:
                return
            last_line_time = time.monotonic()
            line = f"{title}: {completed_steps / total:.0%}"
            if remaining_seconds := bar.tasks[0].time_remaining:
                line += f", {timedelta(seconds=remaining_seconds)} left"
            console.print(line, markup=False)

        yield update_progress
