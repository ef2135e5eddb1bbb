"""Detects a temperature that diverges because a fixed spread cannot reach the target entropy."""

import math
import warnings

from torch import Tensor

from ..errors import DivergedError

_CHECK_INTERVAL = 20
_MAX_GROWTH_FACTOR = 1000
_REMEDY = "Give the algorithm a number for ent_coef, such as 0.1, or set learn_spread=True."


class TemperatureMonitor:
    """Reads SAC's temperature from the actor's gradients, and raises if it diverges.

    A policy has no reference to its algorithm. The temperature equals the gradient of the actor's
    loss in the log-probs, summed over the batch.
    """

    def __init__(self) -> None:
        self._update_count = 0
        self._initial_temperature: float | None = None
        self._warned = False

    def attach(self, log_prob: Tensor) -> None:
        if log_prob.requires_grad:
            if self._update_count % _CHECK_INTERVAL == 0:
                log_prob.register_hook(self._check_temperature)
            self._update_count += 1

    def _check_temperature(self, gradient: Tensor) -> None:
        temperature = float(gradient.sum())
        if self._initial_temperature is None:
            self._initial_temperature = temperature
        if temperature > _MAX_GROWTH_FACTOR * self._initial_temperature > 0:
            raise DivergedError(
                f"The temperature has diverged, from {self._initial_temperature:.3g} to "
                f"{temperature:.3g}: the fixed spread cannot reach the target entropy. {_REMEDY}"
            )
        if not self._warned and not math.isclose(
            temperature, self._initial_temperature, rel_tol=1e-4
        ):
            self._warned = True
            warnings.warn(
                "The temperature is being tuned, but the spread is fixed, so the target entropy "
                f"may be unattainable and the temperature may diverge. {_REMEDY}",
                RuntimeWarning,
                stacklevel=1,
            )
