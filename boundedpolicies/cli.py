"""The command line. Each command wraps one public function, which it imports when called."""

import ast
import contextlib
import gc
import io
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from . import __version__
from .console import TRANSLITERATE, create_console
from .errors import InputError

_EXIT_FAILURE = 1
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130
_RESUME_HINT = "Finished runs are kept: the same command resumes the study."


class _TransliteratingGroup(TyperGroup):
    """Configures the output streams before arguments are parsed, and so before `--help` prints."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors=TRANSLITERATE)
        return super().main(*args, **kwargs)


app = typer.Typer(
    cls=_TransliteratingGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@contextlib.contextmanager
def _report_errors(hint: str = "") -> Iterator[None]:
    """Exit with a message and no traceback. `hint` follows an `OSError` or an interruption."""
    try:
        yield
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(_EXIT_BAD_INPUT) from None
    except OSError as error:
        print(f"Error: {error}\n{hint}".strip(), file=sys.stderr)
        raise typer.Exit(_EXIT_FAILURE) from None
    except KeyboardInterrupt:
        print(f"Interrupted. {hint}".strip(), file=sys.stderr)
        raise typer.Exit(_EXIT_INTERRUPTED) from None


Wrappers = Annotated[
    list[str] | None,
    Option("--wrapper", help="module:Class, or 'module:Class(name=value)'; innermost first."),
]


def _parse_wrappers(texts: list[str] | None) -> list[tuple[str, dict[str, Any]]]:
    """Return the class path and the keyword arguments of each `--wrapper`."""
    wrappers = []
    for text in texts or ():
        name, _, arguments = text.partition("(")
        try:
            call: Any = ast.parse(f"f({arguments or ')'}", mode="eval").body
            if call.args:
                raise ValueError
            kwargs = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        except SyntaxError, ValueError, AttributeError:
            raise InputError(f"--wrapper {text!r} is not module:Class(name=value, ...).") from None
        wrappers.append((name.strip(), kwargs))
    return wrappers


def _parse_assignments(option: str, texts: list[str] | None) -> dict[str, Any]:
    """Parse each name=value given for `option`. A value is a Python literal, or else a string."""
    values: dict[str, Any] = {}
    for text in texts or ():
        name, separator, value = (part.strip() for part in text.partition("="))
        if not separator:
            raise InputError(f"{option} {text!r} is not name=value.")
        literal = value.capitalize() if value in ("true", "false") else value
        try:
            values[name] = ast.literal_eval(literal)
        except SyntaxError, ValueError:
            values[name] = value
    return values


@contextlib.contextmanager
def _freeze_imports() -> Iterator[None]:
    """Exclude the libraries imported here from garbage collection, during import and at exit.

    The user's modules are imported later, so their objects are finalised as usual.
    """
    if "torch" in sys.modules:  # Another program is calling the command, and owns the collector.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _start_fork_server(device: str = "cpu") -> None:
    """Let the workers' imports proceed concurrently with those of this process."""
    from .execution.processes import COMMON_MODULES, FORK_SERVER, can_fork

    if can_fork(device):
        FORK_SERVER.ensure_running(COMMON_MODULES)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compare, diagnose and choose action distributions for bounded control."""
    sys.path.append(str(Path.cwd()))  # For `module:EnvId`.
    # Imports create about a million long-lived objects, and each full collection visits them all.
    gc.set_threshold(100_000)


@app.command()
def run(
    study: Annotated[Path, Argument(help="A study file, in TOML.")],
    out: Annotated[
        Path | None,
        Option(help="The directory for results.csv and report.html; required unless --dry-run."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the file and estimate its cost; write nothing.")
    ] = False,
    workers: Annotated[
        int | None, Option(help="Processes; by default one for each core or GPU.")
    ] = None,
    engine: Annotated[
        str | None, Option(help="lockstep or sb3; by default lockstep if it can.")
    ] = None,
    storage: Annotated[
        str | None, Option(help="An Optuna storage URL.", envvar="BOUNDEDPOLICIES_STORAGE")
    ] = None,
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:<index>.")] = "cpu",
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Keep the results of a task that has been edited.")
    ] = False,
) -> None:
    """Run, resume or extend a study, or estimate its cost."""
    start_time = time.monotonic()
    with _report_errors("" if dry_run else _RESUME_HINT):
        if out is None and not dry_run:
            raise InputError("--out is required, except with --dry-run.")
        from .study import load_study

        settings = load_study(study)  # Reports a mistake in the file before torch is imported.
        if not scheduler:
            _start_fork_server(device)
        with _freeze_imports():
            from .study import run_study

        options: dict[str, Any] = {
            "workers": workers,
            "engine": engine,
            "storage": storage,
            "scheduler": scheduler,
            "device": device,
            "accept_changes": accept_changes,
        }
        if dry_run:
            from .study import estimate_study

            print(estimate_study(settings, out, started=start_time, **options))
            return
        assert out
        results = run_study(settings, out, **options)
    failure_count = (results["status"] == "failed").sum()
    if failure_count:
        summary = f"{failure_count} of {len(results)} runs failed."
        print(f"Error: {summary} {_RESUME_HINT}", file=sys.stderr)
        raise typer.Exit(_EXIT_FAILURE)


@app.command()
def report(
    directory: Annotated[
        Path, Argument(help="A study's output directory, or any directory with results.csv.")
    ],
) -> None:
    """Draw a study's report again, or a partial one if it is running or was interrupted."""
    with _report_errors():
        from .study import write_report

        write_report(directory)


@app.command()
def bias(
    loc: Annotated[float | None, Option(help="One point's location; by default 0.")] = None,
    spread: Annotated[float | None, Option(help="One point's σ ÷ range; by default 0.25.")] = None,
    optimum: Annotated[float, Option(help="The reward is −(action − optimum)².")] = 0.5,
    distribution: Annotated[list[str] | None, Option(help="Only this family; repeatable.")] = None,
    csv: Annotated[bool, Option("--csv", help="Print the reward's estimators as CSV.")] = False,
    out: Annotated[Path, Option(help="The directory for the whole map's figures.")] = Path(
        "bias-map"
    ),
) -> None:
    """Compute the exact map of boundary bias, or with --loc or --spread one point of it."""
    with _report_errors():
        from .exact import bias_map, report

        is_single_point = loc is not None or spread is not None
        grid: tuple[list[float], list[float]] | tuple[()] = ()
        if is_single_point:
            grid = ([loc or 0.0], [0.25 if spread is None else spread])
        exact = bias_map(*grid, optimum=optimum, distributions=distribution)
        if csv:
            print(report.format_reward_csv(exact, is_single_point), end="")
        elif is_single_point:
            print(report.format_point(exact))
        else:
            print(report.format_map(exact, report.write_map(exact, out)))
            print(f"\nFigures: {out / 'figures'}")


@app.command()
def diagnose(
    model: Annotated[
        Path,
        Argument(help="A saved model, or an RL Zoo run's or a study's directory. Its code runs."),
    ],
    env: Annotated[str | None, Option(help="A Gymnasium id, or module:EnvId.")] = None,
    wrappers: Wrappers = None,
    vec_normalize: Annotated[Path | None, Option(help="Its saved VecNormalize statistics.")] = None,
    distribution: Annotated[str | None, Option(help="In a study, the run's family.")] = None,
    spread: Annotated[float | None, Option(help="In a study, the run's spread.")] = None,
    seed: Annotated[int, Option(help="Seeds the episodes, and names a study's run.")] = 0,
    episodes: Annotated[int, Option(help="The number of episodes, with noise and without.")] = 10,
    plot: Annotated[Path | None, Option(help="Draw the actions to this PNG, PDF or SVG.")] = None,
) -> None:
    """Show what the action bounds do to a trained agent."""
    with _report_errors():
        with _freeze_imports():
            from .diagnose import diagnose

        diagnosis = diagnose(
            model,
            env,
            wrappers=_parse_wrappers(wrappers),
            vec_normalize=vec_normalize,
            episodes=episodes,
            seed=seed,
            distribution=distribution,
            spread=spread,
        )
        create_console().print(diagnosis)
        if plot:
            diagnosis.draw(plot)


@app.command()
def pick(
    env: Annotated[str, Argument(help="A Gymnasium id, or module:EnvId.")],
    budget: Annotated[
        str | None, Option(help="Time to search for, such as 90s, 10m or 1h.")
    ] = None,
    algorithm: Annotated[str, Option(help="The algorithm that you train with.")] = "sac",
    steps: Annotated[int | None, Option(help="The steps that you train for.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="A hyperparameter, as name=value; repeatable.")
    ] = None,
    env_kwargs: Annotated[
        list[str] | None, Option("--env-kwarg", help="For gymnasium.make, as name=value.")
    ] = None,
    wrappers: Wrappers = None,
    normalize_observations: Annotated[
        bool, Option("--normalize-observations", help="Use VecNormalize on observations.")
    ] = False,
    normalize_rewards: Annotated[
        bool, Option("--normalize-rewards", help="Use VecNormalize on rewards.")
    ] = False,
    frame_stack: Annotated[
        int | None, Option(help="Stack this many frames, as VecFrameStack does.")
    ] = None,
    zoo: Annotated[
        bool, Option("--zoo", help="Take the settings that you do not give from RL Zoo.")
    ] = False,
    candidates: Annotated[
        list[str] | None, Option("--candidate", help="A family to try; repeatable.")
    ] = None,
    model: Annotated[
        Path | None, Option(help="A trained model to take a range from. Its code runs.")
    ] = None,
    vec_normalize: Annotated[Path | None, Option(help="Its saved VecNormalize statistics.")] = None,
    out: Annotated[
        Path | None, Option(help="A directory for the report, which a later call goes on from.")
    ] = None,
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Keep the runs of a task that has been edited.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the answer as JSON.")] = False,
    workers: Annotated[
        int | None, Option(help="Processes; by default one for each core or GPU.")
    ] = None,
    seed: Annotated[int, Option(help="Another seed repeats the search afresh.")] = 0,
) -> None:
    """Find what to change about a task's actions: their range, family and starting spread."""
    start_time = time.monotonic()
    with _report_errors("The same command goes on from the finished runs." if out else ""):
        if budget:
            _start_fork_server()
        with _freeze_imports():
            from .pick import pick

        choice = pick(
            env,
            budget,
            algorithm=algorithm,
            hyperparameters=_parse_assignments("--set", settings),
            steps=steps,
            env_kwargs=_parse_assignments("--env-kwarg", env_kwargs),
            # With None, an option that is not given leaves RL Zoo's value.
            wrappers=_parse_wrappers(wrappers) or None,
            normalize_observations=normalize_observations or None,
            normalize_rewards=normalize_rewards or None,
            frame_stack=frame_stack,
            zoo=zoo,
            candidates=candidates,
            model=model,
            vec_normalize=vec_normalize,
            out=out,
            accept_changes=accept_changes,
            workers=workers,
            seed=seed,
            started=start_time,
        )
        print(choice.to_json() if as_json else choice)


@app.command("list")
def list_families() -> None:
    """Show the installed families."""
    import inspect

    from .heads.registry import families, get_plugin_package

    for name, family in families().items():
        summary = (inspect.getdoc(family) or "").partition("\n")[0]
        print(f"{name:<19}{get_plugin_package(name) or 'built in':<29}{summary}")
