"""The Beta distribution, parameterised so that a policy can be as wide as a tanh-Gaussian one."""

import math
from typing import Self

from torch import Tensor

from .beta import Beta

_MAX_LOG_ODDS = 14.0  # The mean is then within 2e-6 of a bound.


class WideBeta(Beta):
    """A Beta whose concentrations may fall below 1, with about the tanh-Gaussian's variance.

    Its mean is tanh(location) at every spread. At a large spread, its density is U-shaped.
    """

    location_statistic = None
    is_float32_accurate = False  # Every path computes in float64, so a policy converts only once.

    @classmethod
    def from_policy(cls, location: Tensor, log_scale: Tensor) -> Self:
        """Build the Beta with α, β = w (1 + exp(±2 location)), for w = (1 + √(1 + 2σ²)) / (8σ²).

        At location 0 the variance is 1 − 1/√(1 + 2σ²), which is close to that of tanh(σZ).
        """
        # With q = 1 / (σ√8), w = q (q + √(q² + 1/4)).
        q = (log_scale.new_full((), -math.log(8) / 2) - log_scale).exp()
        weight = q * (q + q.hypot(q.new_full((), 0.5)))
        odds = (location + location).clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS).exp()
        return cls.unchecked(weight.addcmul(weight, odds), weight.addcdiv(weight, odds))
