"""Bounded policies for SAC and its relatives. Saved models name this module."""

import warnings
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac.policies import Actor, SACPolicy
from torch import Tensor, nn

from ..distributions import BoundedDistribution
from ..errors import InputError
from ..heads import ActionBox, ActionHead, Head, OutputLayer
from ..heads.bounds_penalty import add_to_loss
from ..heads.box import check_not_nan
from .distribution import BoxDistribution
from .options import BoundedPolicy
from .temperature import TemperatureMonitor


class ActionScalingMixin:
    """SB3's scaling of off-policy actions, clamped to the box and safe where low == high."""

    box: ActionBox

    def scale_action(self, action: NDArray[Any]) -> NDArray[Any]:
        unit = self.box.insert_constant_dimensions(self.box.to_unit(torch.tensor(action)))
        return unit.numpy().reshape(action.shape)

    def unscale_action(self, scaled_action: NDArray[Any]) -> NDArray[Any]:
        unit = self.box.select_variable_dimensions(
            torch.tensor(scaled_action).reshape(-1, self.box.size)
        )
        return self.box.to_env_action(check_not_nan(unit)).numpy().reshape(scaled_action.shape)


class BoundedActorMixin(ActionScalingMixin, OutputLayer):
    """Precedes a stock actor class, and feeds its `mu` and `log_std` to an `ActionHead`."""

    location_layer = "mu"
    stock_families = ("tanh", "tanh-naive")

    action_space: Any
    extract_features: Any
    features_extractor: Any
    latent_pi: nn.Sequential

    def __init__(self, *, head: dict[str, Any], **stock_options: Any) -> None:
        super().__init__(**stock_options)
        self.head = Head(**head)
        self.box = ActionBox(self.action_space)
        self._temperature_monitor = TemperatureMonitor()
        self.install_action_head(ActionHead(self.head, self.box, use_sde=self.use_sde))
        high = (self.box.range > 0).numpy().astype("float32")
        #: It gives log-probs of a replay buffer's scaled actions, for the `imitation` package.
        self.action_dist: Any = BoxDistribution(self, ActionBox(spaces.Box(-high, high)))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        stock: dict[str, Any] = super()._get_constructor_parameters()  # type: ignore[misc]
        return stock | {"head": self.head.policy_kwargs}

    def _compute_features(self, obs: PyTorchObs) -> Any:
        return self.latent_pi(self.extract_features(obs, self.features_extractor))

    def _get_distribution_from_features(self, features: Tensor) -> BoundedDistribution:
        return self.action_head.get_distribution(self.compute_outputs(features))

    def get_action_dist_params(self, obs: PyTorchObs) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Return the arguments of `action_dist.proba_distribution`, as a stock actor does."""
        location, log_scale, *extra_outputs = self.compute_outputs(self._compute_features(obs))
        kwargs = {"extra_outputs": extra_outputs[0]} if extra_outputs else {}
        return location, log_scale, kwargs

    def get_unit_distribution(self, obs: PyTorchObs) -> BoundedDistribution:
        """Return the variable dimensions' distribution on [−1, 1]."""
        return self._get_distribution_from_features(self._compute_features(obs))

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        features = self._compute_features(obs)
        distribution = self._get_distribution_from_features(features)
        if deterministic:
            action = self.head.get_deterministic_action(distribution)
        else:
            action = distribution.rsample(noise=self.get_noise(features))
        return self.box.insert_constant_dimensions(action)

    def action_log_prob(self, obs: PyTorchObs) -> tuple[Tensor, Tensor]:
        features = self._compute_features(obs)
        outputs = self.compute_outputs(features)
        distribution = self.action_head.get_distribution(outputs)
        action, log_probs = self.head.soft_sample(distribution, self.get_noise(features))
        log_prob = log_probs.sum(dim=1)
        if self.box.constant_dimension_count:
            # The automatic target entropy is −1 nat a dimension: credit it to each constant one.
            log_prob = log_prob + self.box.constant_dimension_count
        if self.head.bounds_penalty and torch.is_grad_enabled():
            # Only the actor's loss differentiates both the action and its log-prob.
            penalty = self.action_head.compute_bounds_penalties(outputs[0]).mean()
            action, log_prob = add_to_loss(penalty, action, log_prob)
        if not self.head.learn_spread:
            self._temperature_monitor.attach(log_prob)
        return self.box.insert_constant_dimensions(action), log_prob


class BoundedActor(BoundedActorMixin, Actor):
    """The actor of SAC and TQC."""


class BoundedOffPolicy(ActionScalingMixin, BoundedPolicy):
    """Swaps the actor of a stock policy through its `make_actor`."""

    actor_class: ClassVar[type[BoundedActorMixin]] = BoundedActor
    actor: Any
    actor_kwargs: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        # A policy cannot see its algorithm, but TD3 and DDPG read this attribute during setup.
        if name == "actor_target":
            raise AttributeError(
                f"TD3 and DDPG have no action distribution, so they cannot use "
                f"{type(self).__name__}. Give them 'MlpPolicy', or use SAC."
            )
        return super().__getattr__(name)

    def _check_families_are_reparameterizable(self) -> None:
        for name, family in self.head.families_by_name.items():
            if not family.has_rsample:
                raise InputError(
                    f"SAC and its relatives cannot use the distribution {name!r}, because "
                    f"{family.no_rsample_reason}. Use PPO, A2C or TRPO."
                )

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        self._check_families_are_reparameterizable()
        if indices := self.box.placeholder_dimensions:
            low = self.box.low[indices[0]]
            high = self.box.high[indices[0]]
            warnings.warn(
                f"The bounds of action dimensions {indices}, such as [{low:g}, {high:g}], "
                "look like placeholders. This algorithm explores the whole box, so it learns far "
                "better within the bounds that the task really needs. Set them with "
                "boundedpolicies.environments.ActionRange.",
                stacklevel=1,
            )
        if "log_std_init" in self._options and not self._options.get("use_sde"):
            warnings.warn(
                "As in the stock policy, log_std_init has no effect without use_sde=True. "
                "Set spread instead.",
                stacklevel=1,
            )
        options = self._update_features_extractor(self.actor_kwargs, features_extractor)
        return self.actor_class(head=self.head.policy_kwargs, **options).to(self.device)


class BoundedSACPolicy(BoundedOffPolicy, SACPolicy):
    """A policy for `stable_baselines3.SAC` with any family, for vector, Dict or image input.

    >>> SAC(BoundedSACPolicy, "Pendulum-v1", policy_kwargs=dict(distribution="beta", spread=0.25))
    """
