"""Calls the user's environment in a worker process, which can be killed at a deadline.

A thread would not do: it cannot be stopped, and an environment that installs a signal handler or
opens a window needs the main thread of its process.
"""

import functools
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from ..errors import DeadlineError, InputError
from ..execution.messages import Job, JobEnded, JobResult, Options, Progress, pickle_for_worker
from ..execution.pool import LocalPool


class IsolatedCaller:
    """Calls functions in one worker process, until `time.monotonic()` passes `deadline`.

    After a `DeadlineError` the worker may still be busy, and only `close` may be called.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._pool = LocalPool(1)
        self._pool.warm_up(1)

    def call_function[Result](
        self, function: Callable[[], Result], min_seconds: float = 0
    ) -> Result:
        """Return `function()`, or raise `DeadlineError`.

        Args:
            function: It and its result must be picklable.
            min_seconds: The time that it gets even past the deadline, once the worker has started.

        Raises:
            InputError: If `function` raises an exception, or the worker dies.
        """
        deadline = self._deadline
        is_waiting_for_start = min_seconds > 0
        work = functools.partial(_yield_pickled_result, function)
        self._pool.submit(0, Job(work, [], Options(output_directory=Path())))
        result: Any = None
        while is_waiting_for_start or time.monotonic() < deadline:
            match self._pool.receive():
                case _, Progress() if is_waiting_for_start:
                    is_waiting_for_start = False
                    deadline = max(deadline, time.monotonic() + min_seconds)
                case _, JobResult(_, payload):
                    result = pickle.loads(payload)
                case _, JobEnded(error):
                    if error:
                        raise InputError(f"env failed in a worker process. {error}")
                    if isinstance(result, InputError):
                        raise result
                    return cast("Result", result)
        raise DeadlineError

    def close(self) -> None:
        """Kill the worker, with any process that the environment has started."""
        self._pool.close()


def _yield_pickled_result(function: Callable[[], object], *_job_arguments: Any) -> Iterator[bytes]:
    """The work of a job. An `InputError` is a result, so that its message arrives unchanged."""
    try:
        result = function()
    except InputError as error:
        result = error
    # The protocol's plain pickle would refuse a space whose class is from the user's script.
    yield pickle_for_worker(result, "The environment's space")
