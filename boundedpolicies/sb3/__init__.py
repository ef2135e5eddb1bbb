"""The Stable-Baselines3 plugin."""

from typing import TYPE_CHECKING

from .. import lazy
from .callback import BoundaryCallback
from .conversion import convert
from .export import export_module
from .off_policy import BoundedSACPolicy
from .on_policy import BoundedActorCriticPolicy
from .sac_v1 import SACv1

__all__ = [
    "BoundaryCallback",
    "BoundedActorCriticPolicy",
    "BoundedSACPolicy",
    "SACv1",
    "convert",
    "export_module",
]

# These need sb3-contrib, which is optional.
if TYPE_CHECKING:
    from .contrib import BoundedCrossQPolicy as BoundedCrossQPolicy
    from .contrib import BoundedRecurrentPolicy as BoundedRecurrentPolicy
    from .contrib import BoundedTQCPolicy as BoundedTQCPolicy
else:
    __getattr__ = lazy.create_getattr(
        __name__,
        dict.fromkeys(
            ["BoundedCrossQPolicy", "BoundedRecurrentPolicy", "BoundedTQCPolicy"], "contrib"
        ),
    )
