"""The package's exceptions, and the message for an unknown name."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An argument, a setting or a file is invalid. Commands print it without a traceback."""


class DivergedError(FloatingPointError, ValueError):
    """Training has produced numbers that are not finite.

    Stock policies raise `ValueError` then, and tuners such as RL Zoo's prune a trial on it.
    """


class TaskError(Exception):
    """An environment is at fault, for example by returning a reward that is not finite."""


class DeadlineError(Exception):
    """The time budget has expired. The results that were complete by then are recorded."""


def format_unknown_name(
    kind: str, name: object, valid: Iterable[str], *, list_all: bool = True
) -> str:
    """Return the error message for an unknown name, with the closest valid name as a suggestion.

    Args:
        kind: What the name identifies, such as "algorithm".
        name: The unknown name.
        valid: The valid names.
        list_all: Whether the message lists every valid name.
    """
    names = sorted(valid)
    names_by_casefold = {candidate.casefold(): candidate for candidate in names}
    close_matches = difflib.get_close_matches(str(name).casefold(), names_by_casefold, n=1)
    hint = f" Did you mean {names_by_casefold[close_matches[0]]!r}?" if close_matches else ""
    choices = f" Choose from: {', '.join(names)}." if list_all else ""
    return f"Unknown {kind} {name!r}.{hint}{choices}"
