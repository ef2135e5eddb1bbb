"""SB3's own policies as action heads."""

from collections.abc import Sequence

from torch import Tensor

from ..distributions import BoundedDistribution, NaiveClippedGaussian, TanhGaussian
from .action_head import ActionHead
from .box import ActionBox
from .options import Head
from .task_units import UnitTransform

#: SB3's `LOG_STD_MIN` and `LOG_STD_MAX`, to which stock SAC clamps log σ.
_STOCK_LOG_STD_RANGE = (-20, 2)


class _StockTanhGaussian(TanhGaussian):
    """Stock SAC's distribution, whose log-prob adds an epsilon to the Jacobian of tanh."""

    def _log_prob(self, z: Tensor, u: Tensor) -> Tensor:
        return self._gaussian_log_prob(z) - (1 - u.tanh().square() + 1e-6).log()


class StockActionHead(ActionHead):
    """The head of a stock SB3 policy, whose outputs are a Gaussian's mean and log σ.

    Args:
        options: The family that describes the policy's executed actions.
        box: The action space.
        squash_output: The policy's attribute of that name. If True, its actions are on [−1, 1],
            as in SAC. If False, its Gaussian is in the task's units, as in PPO.
    """

    def __init__(self, options: Head, box: ActionBox, *, squash_output: bool) -> None:
        super().__init__(options, box)
        self.squash_output = squash_output

    def convert_gaussian(self, mean: Tensor, std: Tensor) -> BoundedDistribution:
        """Return the executed action's distribution on [−1, 1], for the policy's own Gaussian.

        Args:
            mean: Shape (batch_size, box.size), before any squashing or clipping.
            std: The same shape and units as `mean`.
        """
        scale = self.box.select_variable_dimensions(std)
        if self.squash_output:
            location = self.box.select_variable_dimensions(mean)
        else:
            location = self.box.to_unit(mean)
            scale = 2 * scale / self.box.select_variable_dimensions(self.box.range).to(scale)
        return self.options.families[0].unchecked(location, scale)

    def get_distribution(self, outputs: Sequence[Tensor]) -> BoundedDistribution:
        mean, log_std = outputs
        if self.squash_output:
            log_std = log_std.clamp(*_STOCK_LOG_STD_RANGE)
        return self.convert_gaussian(mean, log_std.exp().expand_as(mean))

    def get_training_distribution(self, outputs: Sequence[Tensor]) -> BoundedDistribution:
        """Return SB3's own distribution over every dimension, with the same rounding."""
        mean, log_std = outputs
        if self.squash_output:
            return _StockTanhGaussian.from_policy(mean, log_std.clamp(*_STOCK_LOG_STD_RANGE))
        return NaiveClippedGaussian.from_policy(mean, log_std.expand_as(mean))

    @property
    def trains_in_task_units(self) -> bool:
        return self.box.is_unit or not self.squash_output

    def get_unit_transform(self) -> UnitTransform:
        if self.squash_output:
            return super().get_unit_transform()
        gain = 2 / self.box.select_variable_dimensions(self.box.range).double()
        offset = -1 - self.box.select_variable_dimensions(self.box.low) * gain
        return UnitTransform(offset, gain, gain.log())
