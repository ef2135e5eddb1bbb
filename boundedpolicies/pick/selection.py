"""Sets up a race, runs it within its budget, and stores what it has shown."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..engines import Run
from ..engines.checks import validate_run
from ..errors import DeadlineError, InputError
from ..execution.coordinator import Coordinator
from ..execution.memory import check_memory
from ..execution.messages import Options
from ..execution.workspace import create_log_console, open_coordinator
from ..heads import Head
from ..settings import format_trpo_penalty_error
from . import output
from .agent import AgentFindings
from .answer import create_choice
from .audit import describe_agent, describe_dimensions
from .candidate import Candidate
from .choice import Choice
from .evaluator import TrainingEvaluator
from .extrapolation import ExtrapolationRule
from .probe import Dimension
from .proxy import create_fidelities
from .race import Race
from .space import create_candidates

# Training ends before the deadline by these CPU times, to stop the workers and to draw the report.
_SHUTDOWN_SECONDS = 1
_REPORT_SECONDS = 6
_MAX_RESERVED_FRACTION = 0.3
#: Training ends this long after the last checkpoints are requested.
_SAVING_SECONDS = 2
_MIN_CPU_SECONDS = 0.02  # About the resolution of a thread's clock on Windows.


@dataclass(frozen=True)
class SelectionOptions:
    """The arguments of `pick` for running a race. `deadline` is a `time.monotonic` value."""

    budget_seconds: float
    deadline: float
    output_directory: Path | None
    workers: int | None
    seed: int
    accept_changes: bool
    quiet: bool


def run_selection(
    control: Run,
    dimensions: Sequence[Dimension],
    heads: Sequence[Head],
    agent: AgentFindings | None,
    format_code: Callable[[Run], str],
    options: SelectionOptions,
) -> Choice:
    """Race candidates against `control`, and write the output directory if there is one.

    Args:
        control: The user's own run.
        dimensions: What the probe has found.
        heads: The families that the user has named, if any.
        agent: What a trained agent has shown, if there is one.
        format_code: Prints a run as `Choice.code`.
        options: The budget and the other settings.
    """
    validate_setup(control, heads)
    directory = options.output_directory
    with contextlib.ExitStack() as stack:
        coordinator = _open_coordinator(stack, control, options)
        if directory:
            output.check_stored_setup(coordinator.ledger, control, directory)
            dimensions = output.match_stored_probe(coordinator.ledger, dimensions)
        own_candidate = Candidate(control.head)
        rule = ExtrapolationRule(
            control.setup, own_candidate, dimensions, agent.ranges if agent else ()
        )
        candidates = create_candidates(control, dimensions, heads, rule, agent)
        start_time = time.monotonic()
        start_cpu_time = time.thread_time()
        candidates = [candidate for candidate in candidates if _is_applicable(candidate, control)]
        cpu_seconds = max(time.thread_time() - start_cpu_time, _MIN_CPU_SECONDS)
        _set_deadline(coordinator, options, (time.monotonic() - start_time) / cpu_seconds)
        console = create_log_console(options.quiet)
        evaluator = TrainingEvaluator(coordinator, control, options.seed, console)
        race = Race(evaluator, own_candidate, candidates, create_fidelities(control.setup), rule)
        with contextlib.suppress(DeadlineError):
            if directory:
                runs = [control, *(candidate.create_run(control, 0) for candidate in candidates)]
                coordinator.check_fingerprints(runs, options.accept_changes)
            race.run()
        coordinator.pool.close()  # Workers that the deadline cut off would slow the report.

        choice = create_choice(race, control, format_code, options.budget_seconds, bool(directory))
        reason = f"{choice.reason} {describe_agent(agent)}" if agent else choice.reason
        audit = describe_dimensions(dimensions)
        choice = dataclasses.replace(choice, reason=reason.strip(), audit=audit)
        if directory:
            output.write_answer(choice, directory)
            has_results = output.write_runs(race, evaluator, control, directory)
            report_deadline = options.deadline - _SHUTDOWN_SECONDS
            if has_results and not output.draw_report(directory, report_deadline):
                message = f"To draw the report, run: boundedpolicies report {directory}"
                console.print(message, markup=False)
    return choice


def _open_coordinator(
    stack: contextlib.ExitStack, control: Run, options: SelectionOptions
) -> Coordinator:
    directory = options.output_directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
    directory = directory.resolve()
    storage = output.get_storage(directory)
    # Its progress bars would count steps, and so look finished before the runs are evaluated.
    return stack.enter_context(
        open_coordinator([control], Options(directory), options.workers, None, storage, quiet=True)
    )


def _set_deadline(coordinator: Coordinator, options: SelectionOptions, load_factor: float) -> None:
    """Leave time for what follows training. `load_factor` is wall time over CPU time."""
    load_factor = max(1, load_factor)
    cpu_seconds = _SHUTDOWN_SECONDS + (_REPORT_SECONDS if options.output_directory else 0)
    max_seconds = _MAX_RESERVED_FRACTION * options.budget_seconds
    coordinator.deadline = options.deadline - min(load_factor * cpu_seconds, max_seconds)
    checkpoint_time = coordinator.deadline - load_factor * _SAVING_SECONDS
    coordinator.options = dataclasses.replace(coordinator.options, checkpoint_time=checkpoint_time)


def _validate_candidate(candidate: Candidate, control: Run) -> None:
    """Build its model on a stub, as making the user's environment could overrun the budget."""
    weight = candidate.head.bounds_penalty
    if weight and control.setup.algorithm == "trpo":  # Its policy refuses it only in an update.
        raise InputError(format_trpo_penalty_error(weight))
    stub_setup = dataclasses.replace(control.setup, task=control.setup.task.create_stub())
    validate_run(candidate.create_run(dataclasses.replace(control, setup=stub_setup), 0))


def validate_setup(control: Run, heads: Sequence[Head]) -> None:
    """Raise an `InputError` if the user's run, or that with one of `heads`, could not start."""
    check_memory(control.setup)
    for head in (control.head, *heads):
        _validate_candidate(Candidate(head), control)


def _is_applicable(candidate: Candidate, control: Run) -> bool:
    """Return whether the user's algorithm and settings, such as gSDE, accept the candidate."""
    try:
        _validate_candidate(Candidate(candidate.head), control)
    except InputError:
        return False
    return True
