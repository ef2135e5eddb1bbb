"""The rule for which gains on a proxy are expected to carry over to the user's own training.

In the published studies, the large early leads of one family over another mostly shrank or
vanished. So the rule admits one kind of change: it corrects a policy whose initial actions are on
the wrong scale for the task. docs/choosing.md has the evidence.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..engines import Setup
from ..engines.algorithms import is_on_policy
from ..environments.task import Bounds
from ..heads import STOCK_SPREAD
from .candidate import Candidate
from .probe import Dimension
from .ranges import get_unsaturated_bounds

#: The smallest gain to advise, as a fraction of the gap between the random and the best return.
MIN_GAIN = 0.3
#: A policy is on the wrong scale unless its initial σ ÷ the range in use is between these.
#: Stock PPO starts at 1/47 in studies/pick/cheetah-torques-ppo, and catches up at full length.
SOUND_SPREADS = (1 / 64, 2)
#: Smaller spreads win early and lose late.
MIN_SPREAD = 0.2
#: So do narrow ranges. This is the usual width of a box, in the task's units.
MIN_WIDTH = 2
#: A new bound limits an agent if more of its actions than this are in the adjacent histogram bin.
MAX_BOUND_MASS = 0.1

_Array = NDArray[np.float64]


class InitialAction(NamedTuple):
    """An untrained policy's location and σ in the task's units, each of shape (n_dimensions,)."""

    location: _Array
    scale: _Array


class ExtrapolationRule:
    """Judges candidates against the user's own policy.

    Args:
        setup: The user's setup.
        control: The user's policy in the task's own box.
        dimensions: What the probe has found.
        harmless_ranges: Ranges that were seen to cost a trained agent no return.
    """

    def __init__(
        self,
        setup: Setup,
        control: Candidate,
        dimensions: Sequence[Dimension],
        harmless_ranges: Collection[Bounds] = (),
    ) -> None:
        self._is_on_policy = is_on_policy(setup.algorithm)
        self._unit_scale = float(np.exp(setup.settings["log_std_init"]))
        self._control = control
        self._harmless_ranges = harmless_ranges
        self._box = np.array([dimension.bounds for dimension in dimensions], float).T
        self._unsaturated_box = np.array(list(map(get_unsaturated_bounds, dimensions)), float).T

    def _get_bounds(self, action_range: Bounds | None) -> _Array:
        """Return the low and the high bounds, with shape (2, n_dimensions)."""
        return np.array(action_range, float) if action_range else self._box

    def compute_initial_action(self, candidate: Candidate) -> InitialAction:
        """Return where the policy starts, as docs/sb3.md defines it. gSDE's σ is approximate."""
        low, high = self._get_bounds(candidate.action_range)
        width = high - low
        centre = (low + high) / 2
        head = candidate.head
        if head.spread or not self._is_on_policy:
            return InitialAction(centre, np.array(head.spread or STOCK_SPREAD) * width)
        if head.is_stock:
            return InitialAction(np.zeros_like(width), np.full_like(width, self._unit_scale))
        unit_length = np.minimum(1, width / 2)
        location = np.clip(0, low + unit_length, high - unit_length)
        return InitialAction(location, self._unit_scale * unit_length)

    def find_misscaled_dimensions(
        self, candidate: Candidate, action_range: Bounds | None
    ) -> NDArray[np.bool_]:
        """Return whether `candidate` starts on the wrong scale for a task that uses that range."""
        low, high = np.clip(self._get_bounds(action_range), *self._unsaturated_box)
        location, scale = self.compute_initial_action(candidate)
        width = high - low
        min_spread, max_spread = SOUND_SPREADS
        is_sound = (min_spread * width <= scale) & (scale < max_spread * width)
        is_sound &= (low <= location) & (location <= high)
        return np.asarray(~is_sound & (width > 0))

    def corrects_scale(self, candidate: Candidate) -> bool:
        """Return whether `candidate` starts on the right scale where the user's policy does not."""
        action_range = candidate.action_range
        is_control_misscaled = self.find_misscaled_dimensions(self._control, action_range)
        is_misscaled = self.find_misscaled_dimensions(candidate, action_range)
        has_small_spread = np.min(candidate.head.spread or STOCK_SPREAD) < MIN_SPREAD
        return bool((is_control_misscaled & ~is_misscaled).any() and not has_small_spread)

    def find_untested_bounds(self, candidate: Candidate) -> NDArray[np.bool_]:
        """Return whether each bound excludes actions that may be needed, as (2, n_dimensions)."""
        low, high = self._get_bounds(candidate.action_range)
        is_cut = np.array([low > self._unsaturated_box[0], high < self._unsaturated_box[1]])
        return np.asarray(is_cut & (candidate.action_range not in self._harmless_ranges))

    def is_range_safe(self, candidate: Candidate, bound_masses: _Array) -> bool:
        """Return whether the candidate's range leaves a trained agent the actions that it needs.

        Args:
            candidate: Its range may be the task's own box, which is always safe.
            bound_masses: The fraction of its agents' actions at each bound, as (2, n_dimensions).
        """
        is_untested = self.find_untested_bounds(candidate)
        low, high = self._get_bounds(candidate.action_range)
        is_limiting = (bound_masses > MAX_BOUND_MASS) | (high - low < MIN_WIDTH)
        return not (is_untested & is_limiting).any()

    def allows(self, candidate: Candidate, bound_masses: _Array) -> bool:
        """Return whether `candidate` is of a kind that a proxy can justify."""
        return self.corrects_scale(candidate) and self.is_range_safe(candidate, bound_masses)

    def count_extra_changes(self, candidate: Candidate) -> int:
        """Count what else it changes: the family, and bounds that no trained agent has tested."""
        own_options = self._control.head.options | {"spread": None}
        changes_family = candidate.head.options | {"spread": None} != own_options
        return changes_family + bool(self.find_untested_bounds(candidate).any())
