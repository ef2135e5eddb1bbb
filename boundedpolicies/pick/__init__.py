"""`pick`: what to change about a task's actions, given how it is trained.

`probe` inspects the task without training, and `agent` any trained model. `selection` then runs a
`race` over a `space` of candidates, and `answer` states what it has shown as a `Choice`.
"""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from ..engines import Run
from ..environments import Env, EnvFactory, Task
from ..errors import DeadlineError, InputError
from ..execution.messages import pickle_for_worker
from ..heads import Head
from ..sb3.preprocessing import Statistics
from ..settings import MAX_FRAME_STACK
from .agent import AgentFindings, inspect_agent, load_agent
from .audit import describe_agent, describe_dimensions
from .budget import parse_budget
from .candidate import Candidate, format_range
from .choice import Choice
from .code import format_program
from .control import create_control_run, inspect_task, load_entry
from .isolation import IsolatedCaller
from .probe import Dimension, create_unprobed_dimensions, probe_dimensions

__all__ = ["Choice", "pick"]

_MAX_PROBE_SECONDS = 10
_MAX_PROBE_FRACTION = 0.1
#: Creation gets this long even past the deadline, as imports alone can exceed a short budget.
_MIN_CREATION_SECONDS = 2
_DEFAULT_STEPS = 1_000_000
_MAX_STEPS = 10**10
_PROBE_HEADLINE = "Nothing was trained, so this is only a probe. Give a budget to test a change."


def pick(
    env: str | Env | EnvFactory,
    budget: str | float | None = None,
    *,
    algorithm: str = "sac",
    hyperparameters: Mapping[str, Any] | None = None,
    steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    normalize_observations: bool | None = None,
    normalize_rewards: bool | None = None,
    frame_stack: int | None = None,
    zoo: bool | str = False,
    candidates: Sequence[Any] | None = None,
    model: BaseAlgorithm | str | Path | None = None,
    vec_normalize: Statistics | None = None,
    out: str | Path | None = None,
    accept_changes: bool = False,
    workers: int | None = None,
    seed: int = 0,
    quiet: bool = False,
    started: float | None = None,
) -> Choice:
    """Search for a better action range, family and starting spread than a setup has.

    Setups are compared by `return`: that of the actions of `predict(deterministic=True)`.

    Args:
        env: A Gymnasium id, a function that returns a new environment, or an environment. That
            is copied, and refused if the copy would differ from it.
        budget: Seconds, or a time such as "10m". Without one, the task is only probed.
        algorithm: The name of any algorithm that a study accepts, such as "sac" or "ppo".
        hyperparameters: The algorithm's arguments, with any `policy_kwargs`, and `n_envs`.
        steps: The environment steps that you train for; by default a million.
        env_kwargs: Keyword arguments for `gymnasium.make`, or for the function.
        wrappers: Each a class or "module:Class", alone or paired with its keyword arguments.
        normalize_observations: Whether to train with `VecNormalize`'s `norm_obs`.
        normalize_rewards: Whether to train with `VecNormalize`'s `norm_reward`.
        frame_stack: The `n_stack` of a `VecFrameStack`, which is outside any `VecNormalize`.
        zoo: Whether the task's entry in RL Zoo supplies the arguments from `hyperparameters` to
            `frame_stack` that you do not give, or the name of another entry.
        candidates: The families to try, as names, lists by dimension, or `Head` objects.
        model: A model that was trained on the task, or its path, whose pickled code then runs.
            Ranges are taken from its actions, and none that costs it return is tried.
        vec_normalize: The `VecNormalize` of `model` or its saved file, as in `diagnose`.
        out: A directory for the answer, the report and the runs. A later call with the same setup
            goes on from them.
        accept_changes: Keep the runs in `out` although the task's code or behaviour has changed.
        workers: The number of training processes; by default one for each CPU core.
        seed: Seeds the search and the training runs.
        quiet: Whether to hide the progress.
        started: When the budget began, by `time.monotonic`; by default now.

    Returns:
        The setup to train with, the evidence for it, and the code that builds its model.
    """
    start_time = started or time.monotonic()
    budget_seconds = math.inf if budget is None else parse_budget(budget)
    deadline = start_time + budget_seconds
    if not 0 <= seed < 10**5:
        raise InputError(f"seed must be between 0 and 99,999, but is {seed}.")
    if steps is not None and not 1 <= steps <= _MAX_STEPS:
        raise InputError(f"steps must be between 1 and {_MAX_STEPS:,}, but is {steps}.")
    if frame_stack is not None and (
        type(frame_stack) is not int or not 1 <= frame_stack <= MAX_FRAME_STACK
    ):
        raise InputError(
            f"frame_stack must be an integer between 1 and {MAX_FRAME_STACK:,}, but is "
            f"{frame_stack!r}."
        )
    if model is None and vec_normalize is not None:
        raise InputError(f"{vec_normalize=} needs the `model` that was trained under it.")
    output_directory = Path(out) if out else None
    if output_directory:
        from . import output  # Like `selection`, it loads Optuna, which a probe does not need.

        output.check_output_directory(output_directory)
    algorithm = algorithm.strip().lower()
    env, zoo_entry = load_entry(env, algorithm, zoo)
    zoo_entry = zoo_entry.replace_settings(
        steps=steps,
        env_kwargs={**zoo_entry.env_kwargs, **(env_kwargs or {})},
        wrappers=None if wrappers is None else tuple(wrappers),
        normalize_observations=normalize_observations,
        normalize_rewards=normalize_rewards,
        frame_stack=frame_stack,
    )
    entries = [candidates] if isinstance(candidates, str) else candidates or ()
    heads = [entry if isinstance(entry, Head) else Head(entry) for entry in entries]

    with contextlib.ExitStack() as stack:
        # Without a budget there is no deadline to enforce, so this process calls the environment.
        caller = None
        if budget is not None:
            caller = stack.enter_context(contextlib.closing(IsolatedCaller(deadline)))
        try:
            # An instance is compared with its copy in this process, where its edits exist.
            copy_deadline = max(deadline, time.monotonic() + _MIN_CREATION_SECONDS)
            task = dataclasses.replace(
                Task.from_env(
                    env, zoo_entry.env_kwargs, zoo_entry.wrappers, deadline=copy_deadline
                ),
                normalize_observations=zoo_entry.normalize_observations,
                normalize_rewards=zoo_entry.normalize_rewards,
                frame_stack=zoo_entry.frame_stack,
            )
            task, casts_observations = _check_task(task, caller)
        except DeadlineError:
            raise InputError(
                f"budget={budget!r} ended while the environment was still being created and "
                "checked. Give a longer budget."
            ) from None
        control = create_control_run(
            task, algorithm, hyperparameters or {}, zoo_entry.steps or _DEFAULT_STEPS, zoo_entry
        )
        format_code = functools.partial(format_program, casts_observations=casts_observations)
        # Formatted first, so that a setup with no source form is refused before any training.
        format_code(control)
        loaded_model = None if model is None else load_agent(model, vec_normalize, task)
        dimensions = create_unprobed_dimensions(task)
        agent = None
        with contextlib.suppress(DeadlineError):
            probe_seconds = min(_MAX_PROBE_SECONDS, _MAX_PROBE_FRACTION * budget_seconds)
            probe = functools.partial(probe_dimensions, task, time.monotonic() + probe_seconds)
            dimensions = _call_function(probe, caller)
            if loaded_model:
                inspect = functools.partial(inspect_agent, loaded_model, dimensions, seed)
                agent = _call_function(inspect, caller)
    if budget is None:
        choice = _create_probe_choice(control, dimensions, agent, format_code)
        if output_directory:
            output.write_answer(choice, output_directory)
        return choice

    from .selection import SelectionOptions, run_selection

    options = SelectionOptions(
        budget_seconds, deadline, output_directory, workers, seed, accept_changes, quiet
    )
    return run_selection(control, dimensions, heads, agent, format_code, options)


def _check_task(task: Task, caller: IsolatedCaller | None) -> tuple[Task, bool]:
    """Return `task` with its `num_envs` and `spaces`, and whether it needs `FloatObservations`."""
    inspect = functools.partial(inspect_task, task)
    if caller:
        pickle_for_worker(task, f"The environment {task.name!r}")  # Its error names the task.
        properties = caller.call_function(inspect, _MIN_CREATION_SECONDS)
    else:
        properties = inspect()
    task = dataclasses.replace(task, num_envs=properties.num_envs)
    vars(task)["spaces"] = properties.spaces
    return task, properties.casts_observations


def _call_function[Result](function: Callable[[], Result], caller: IsolatedCaller | None) -> Result:
    return caller.call_function(function) if caller else function()


def _create_probe_choice(
    control: Run,
    dimensions: Sequence[Dimension],
    agent: AgentFindings | None,
    format_code: Callable[[Run], str],
) -> Choice:
    """Return the user's own setup, within any range that a trained agent suggests."""
    run = control
    headline = _PROBE_HEADLINE
    if agent and agent.ranges:
        action_range = next(iter(agent.ranges))
        run = Candidate(control.head, action_range).create_run(control, 0)
        headline = f"Try the range {format_range(action_range)}, or give a budget to test it."
    return Choice.from_run(
        run,
        code=format_code(run),
        answer="probe",
        evidence="probe",
        headline=headline,
        reason=describe_agent(agent) if agent else "",
        audit=describe_dimensions(dimensions),
    )
