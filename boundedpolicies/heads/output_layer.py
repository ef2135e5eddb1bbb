"""The last layers of an actor, which compute an `ActionHead`'s outputs from features."""

from typing import Any

from torch import Tensor, nn

from ..distributions import GLOBAL_NOISE, Noise
from .action_head import ActionHead
from .box import ActionBox
from .latent_noise import LatentNoise
from .weights import MarkedNetwork


class OutputLayer(MarkedNetwork):
    """A mixin that precedes a stock network's class, and feeds its outputs to an `ActionHead`.

    As a mixin, it keeps the weights' stock names, and each seed's initial values. `log_std` is a
    layer as in SAC, one parameter for each dimension as in PPO, or gSDE's matrix.
    """

    box: ActionBox
    log_std: Any
    use_sde: bool

    def install_action_head(
        self, action_head: ActionHead, log_std_init: float | None = None
    ) -> None:
        """Replace the stock action distribution, and initialise the outputs.

        Args:
            action_head: The head for this network's box.
            log_std_init: The initial log σ in the task's units. By default, the spread sets it.
        """
        # Without `action_dist`, stock code raises instead of using a Gaussian's log-prob.
        stock_distribution = vars(self).pop("action_dist")
        self.gsde = LatentNoise(stock_distribution) if self.use_sde else None
        self.action_head = action_head
        self._adopt_action_head()
        if not self.gsde:
            self._initialize_log_std(action_head.get_initial_log_std(log_std_init))
        self.extra_output_layer = self._create_extra_output_layer()

    def _initialize_log_std(self, initial_values: Tensor) -> None:
        if isinstance(self.log_std, nn.Linear):
            nn.init.zeros_(self.log_std.weight)
            self.log_std.bias.data.copy_(initial_values)
            self.log_std.requires_grad_(bool(self.head.learn_spread))
            return
        values = self.log_std.data.copy_(initial_values)
        if not self.head.learn_spread:  # TRPO differentiates with respect to every parameter.
            del self.log_std
            self.register_buffer("log_std", values)

    def _create_extra_output_layer(self) -> nn.Module | None:
        """Return a layer of zeros for the outputs after the location and log σ, if any."""
        extra_count = self.action_head.output_count - 2
        if not extra_count:
            return None
        weight = next(self.get_submodule(self.location_layer).parameters())
        # skip_init draws no random numbers, so a seed gives later layers the same weights.
        layer: nn.Module = nn.utils.skip_init(
            nn.Linear, weight.shape[1], extra_count * self.box.size, device=weight.device
        )
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return layer

    def compute_outputs(self, features: Tensor) -> list[Tensor]:
        """Return `action_head`'s outputs for `features` of shape (batch_size, feature_count)."""
        location_layer: Any = self._modules[self.location_layer]
        outputs = [location_layer(features), compute_log_std(features, self.log_std, self.gsde)]
        if self.extra_output_layer is not None:
            outputs.append(self.extra_output_layer(features).unflatten(-1, (self.box.size, -1)))
        return outputs

    def get_noise(self, features: Tensor) -> Noise:
        """Return the source of randomness for sampling at these features."""
        if self.gsde:
            return self.gsde.get_noise(features, self.log_std, self.box)
        return GLOBAL_NOISE

    def reset_noise(self, *args: Any, **kwargs: Any) -> None:
        """Resample gSDE's weights. The count is `batch_size` in actors, and `n_envs` on-policy."""
        assert self.gsde, "reset_noise() is only available when using gSDE"
        self.gsde.stock.sample_weights(self.log_std, *args, *kwargs.values())

    def get_std(self) -> Any:
        """Return the standard deviations of gSDE's weights, as a stock actor does."""
        assert self.gsde, "get_std() is only available when using gSDE"
        return self.gsde.stock.get_std(self.log_std)


def compute_log_std(features: Tensor, log_std: Any, gsde: LatentNoise | None) -> Tensor:
    """Return the log σ output of a stock or bounded network, whose `log_std` attribute is given.

    Its shape is (batch_size, action_size), or (action_size,) if it is the same in every state.
    """
    if gsde:
        return gsde.compute_scale(features, log_std).log()
    return log_std if isinstance(log_std, Tensor) else log_std(features)
