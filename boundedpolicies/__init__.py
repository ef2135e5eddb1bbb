"""Action distributions for bounded continuous control."""

from typing import TYPE_CHECKING

from . import lazy

__version__ = "0.3.0"

__all__ = [
    "Beta",
    "BoundedDistribution",
    "ClippedGaussian",
    "Discretized",
    "TanhGaussian",
    "TanhMixture",
    "TruncatedGaussian",
    "families",
    "family",
]

if TYPE_CHECKING:
    from .distributions import (
        Beta,
        BoundedDistribution,
        ClippedGaussian,
        Discretized,
        TanhGaussian,
        TanhMixture,
        TruncatedGaussian,
    )
    from .heads.registry import families, family
else:
    __getattr__ = lazy.create_getattr(
        __name__,
        dict.fromkeys(__all__, "distributions")
        | dict.fromkeys(["families", "family"], "heads.registry"),
    )
