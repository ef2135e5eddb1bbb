"""From a table of results to statistics, findings and a report. It needs no torch."""

from typing import TYPE_CHECKING

from .. import lazy

__all__ = ["compare"]

if TYPE_CHECKING:
    from .summary import compare
else:
    __getattr__ = lazy.create_getattr(__name__, {"compare": "summary"})
