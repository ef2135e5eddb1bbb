"""Studies: a file of settings is expanded into runs, which give results and a report."""

from typing import TYPE_CHECKING

from .. import lazy

__all__ = [
    "Cost",
    "CostEstimate",
    "Study",
    "estimate_study",
    "load_study",
    "read_results",
    "run_study",
    "write_report",
]

if TYPE_CHECKING:
    from .config import Study, load_study
    from .cost import Cost, CostEstimate
    from .estimate import estimate_study
    from .journal import write_report
    from .runner import read_results, run_study  # type: ignore[attr-defined]
else:
    __getattr__ = lazy.create_getattr(
        __name__,
        dict.fromkeys(["Study", "load_study"], "config")
        | dict.fromkeys(["read_results", "run_study"], "runner")
        | dict.fromkeys(["Cost", "CostEstimate"], "cost")
        | {"estimate_study": "estimate", "write_report": "journal"},
    )
