"""Bounded policies for sb3-contrib's algorithms. Saved models name this module."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from ..distributions import NaiveClippedGaussian
from ..errors import InputError
from .off_policy import BoundedActorMixin, BoundedOffPolicy
from .on_policy import BoundedOnPolicy

try:
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
    from sb3_contrib.crossq.policies import Actor, CrossQPolicy
    from sb3_contrib.tqc.policies import TQCPolicy
except ModuleNotFoundError as error:
    raise ImportError("This policy needs sb3-contrib: pip install sb3-contrib") from error


class BoundedTQCPolicy(BoundedOffPolicy, TQCPolicy):
    """A policy for `sb3_contrib.TQC` with any family."""


class BoundedCrossQActor(BoundedActorMixin, Actor):
    """The actor of CrossQ, with its batch renormalisation."""


class BoundedCrossQPolicy(BoundedOffPolicy, CrossQPolicy):
    """A policy for `sb3_contrib.CrossQ` with any family."""

    actor_class = BoundedCrossQActor

    def __init__(self, observation_space: spaces.Space[Any], *args: Any, **options: Any) -> None:
        if isinstance(observation_space, spaces.Dict):
            raise InputError(
                "CrossQ cannot train on Dict observations, with any policy. "
                "Wrap the environment in gymnasium.wrappers.FlattenObservation."
            )
        super().__init__(observation_space, *args, **options)


class BoundedRecurrentPolicy(BoundedOnPolicy, RecurrentActorCriticPolicy):
    """A policy for `sb3_contrib.RecurrentPPO` with any family."""

    def _build(self, lr_schedule: Schedule) -> None:
        if self.head.bounds_penalty and self.can_store_zero_action():
            raise InputError(
                f"bounds_penalty={self.head.bounds_penalty!r} must exclude the zero actions that "
                f"RecurrentPPO pads its sequences with, but a {self.head.name!r} policy also takes "
                f"that action, on a bound of {self.action_space}. Wrap the environment in "
                "gymnasium.wrappers.RescaleAction(env, -1.0, 1.0), or use 'clipped-naive'."
            )
        super()._build(lr_schedule)

    def can_store_zero_action(self) -> bool:
        """Return whether every penalised dimension may store exactly 0, as one of its bounds."""
        families = self.head.families
        for index in self.box.variable_dimensions:
            family = families[index if len(families) > 1 else 0]
            has_zero_bound = self.box.low[index] == 0 or self.box.high[index] == 0
            stores_unclipped = family is NaiveClippedGaussian
            if family.free_location and (stores_unclipped or not has_zero_bound):
                return False
        return True

    def _average_penalties(self, penalties: Tensor, actions: Tensor) -> Tensor:
        # RecurrentPPO masks its padding out of the loss, but does not pass the mask to the policy.
        is_sample = actions.reshape(len(penalties), -1).ne(0).any(dim=1)
        return (penalties * is_sample).sum() / is_sample.sum().clamp_min(1)

    @staticmethod
    def _process_sequence(
        features: Tensor, lstm_states: tuple[Tensor, Tensor], episode_starts: Tensor, lstm: nn.LSTM
    ) -> Any:
        if not torch.compiler.is_exporting():
            return RecurrentActorCriticPolicy._process_sequence(
                features, lstm_states, episode_starts, lstm
            )
        # The stock method branches on the values of episode_starts, which cannot be exported.
        hidden, cell = lstm_states
        sequence_count = hidden.shape[1]
        inputs = features.reshape(sequence_count, -1, lstm.input_size)
        continues = 1 - episode_starts.reshape(sequence_count, -1, 1)
        outputs = []
        for step in range(inputs.shape[1]):
            mask = continues[:, step]
            output, (hidden, cell) = lstm(inputs[None, :, step], (mask * hidden, mask * cell))
            outputs.append(output[0])
        return torch.stack(outputs, dim=1).flatten(0, 1), (hidden, cell)
