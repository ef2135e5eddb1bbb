"""Terminal output that does not fail when the stream's encoding lacks a character."""

import codecs
import sys
from typing import IO, Any, TextIO, cast

from rich.console import Console

#: The name of a codec error handler that spells mathematical signs in ASCII.
TRANSLITERATE = "boundedpolicies.transliterate"

# Signs that occur in tables map to one character, which keeps the columns aligned.
_ASCII_SPELLINGS = str.maketrans(
    dict(zip("−–×÷′▁▂▃▄▅▆▇█", "--x/'_.:-=+*#", strict=True))
    | {"σ": "sigma", "α": "alpha", "β": "beta", "γ": "gamma", "τ": "tau", "π": "pi"}
    | {"²": "^2", "±": "+/-", "≥": ">=", "≤": "<=", "√": "sqrt", "∞": "inf", "…": "..."}
    | {"‡": "**", "“": '"', "”": '"'}
)


def _transliterate(error: UnicodeError) -> tuple[str, int]:
    """Replace unencodable text. A character with no ASCII spelling becomes a backslash escape."""
    if not isinstance(error, UnicodeEncodeError):
        raise error
    text = error.object[error.start : error.end].translate(_ASCII_SPELLINGS)
    return text.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(TRANSLITERATE, _transliterate)


class _TransliteratingStream:
    """Wraps a stream of the calling program, whose own error handler must stay as it is."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        return self._stream.write(text.encode(encoding, TRANSLITERATE).decode(encoding))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def create_console(stderr: bool = False, **options: Any) -> Console:
    """Return a Rich console that transliterates the characters that its stream cannot encode.

    Args:
        stderr: Whether to write to standard error, and not to standard output.
        **options: Further keyword arguments for `rich.console.Console`.
    """
    stream = sys.stderr if stderr else sys.stdout
    if stream is None:  # Under pythonw. Rich then discards the output.
        return Console(stderr=stderr, **options)
    return Console(file=cast(IO[str], _TransliteratingStream(stream)), stderr=stderr, **options)
