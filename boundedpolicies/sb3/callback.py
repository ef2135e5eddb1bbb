"""Logs the effect of the action bounds on a policy during training."""

from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback

from ..distributions import BoundedDistribution, Noise
from .agent import Agent
from .measures import compute_diagnostic_measures

_STATES_PER_RECORD = 32
_NON_TENSORBOARD_FORMATS = ("stdout", "log", "json", "csv")


def compute_boundary_scalars(distribution: BoundedDistribution, agent: Agent) -> dict[str, float]:
    """Return each measure by its tag: `bounds_<index>/<name>`, and the mean as `bounds/<name>`.

    Args:
        distribution: The agent's action distribution, with shape (state_count, dimension_count).
        agent: The agent that it came from.
    """
    scalars = {}
    for name, values in compute_diagnostic_measures(distribution, agent.head).items():
        if name not in ("lowest_in_use", "highest_in_use"):
            scalars[f"bounds/{name}"] = float(values.mean())
            for index, value in zip(agent.box.variable_dimensions, values, strict=True):
                scalars[f"bounds_{index}/{name}"] = float(value)
    return scalars


class BoundaryCallback(BaseCallback):
    """Records `bounds/boundary_mass` and related measures, for any SB3 model with Box actions.

    Each record holds means over about 32 evenly spaced states since the previous one. TensorBoard
    also gets each dimension's values, and a histogram of actions. The callback does not consume
    training's random numbers.

    Args:
        log_freq: The number of steps of the vectorised environment between records.
    """

    def __init__(self, log_freq: int = 2000) -> None:
        super().__init__()
        self.log_freq = log_freq
        self._stride = max(1, log_freq // _STATES_PER_RECORD)
        self._distributions: list[BoundedDistribution] = []

    def _init_callback(self) -> None:
        self._agent = Agent(self.model.policy)
        self._noise = Noise(torch.Generator(self.model.device).manual_seed(0))

    def _on_step(self) -> bool:
        if self.n_calls % self._stride == 0:
            distribution, _ = self._agent.get_distribution(
                self.model._last_obs, self._get_lstm_states()
            )
            self._distributions.append(distribution)
        if self.n_calls % self.log_freq == 0:
            self._record_measures()
        return True

    def _get_lstm_states(self) -> Any:
        if not self._agent.recurrent:
            return None
        model: Any = self.model
        continues = torch.as_tensor(~model._last_episode_starts, device=model.device).unsqueeze(1)
        return tuple(state * continues for state in model._last_lstm_states.pi)

    def _record_measures(self) -> None:
        distribution = self._distributions[0].concatenate(self._distributions[1:])
        self._distributions.clear()
        for tag, value in compute_boundary_scalars(distribution, self._agent).items():
            is_mean = tag.startswith("bounds/")
            self.logger.record(tag, value, exclude=None if is_mean else _NON_TENSORBOARD_FORMATS)
        actions = distribution.rsample([8], self._noise)
        self.logger.record("bounds/actions", actions, exclude=_NON_TENSORBOARD_FORMATS)
