"""The state that the collector and a learner share, and the `Learner` protocol."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from gymnasium import spaces
from torch import Tensor

from ...distributions.rescaled import from_unit, to_unit
from ...heads import ActionBox
from ..protocols import Supervisor
from ..run import Failure, Run, Setup
from .normalizer import StackedNormalizer


@dataclass
class RunState:
    """One run of a stack.

    Attributes:
        model: The run's SB3 model. It supplies the initial weights and the hyperparameters, and
            is stale until `Learner.sync_model` updates it.
        generator: The run's copy of the torch generator that SB3 would sample actions from.
        diverged: Whether the policy has given a NaN action.
        failure: The error that one of the run's environments has raised, if any.
    """

    run: Run
    model: Any
    generator: torch.Generator
    diverged: bool = False
    failure: Failure | None = None


class Stack:
    """Runs that have equal network shapes and shared hyperparameters.

    Attributes:
        first_run, first_model: The source of every setting that the runs share.
        low, high: The action bounds in the task's units, (n_runs, 1, action_size), on the CPU.
        send_heartbeat: Tells the supervisor that a long update is still progressing.
    """

    def __init__(self, run_states: Sequence[RunState], supervisor: Supervisor) -> None:
        self.run_states = run_states
        self.device = torch.device(supervisor.device)
        self.send_heartbeat = supervisor.send_heartbeat
        self.models = [state.model for state in run_states]
        self.first_run = run_states[0].run
        self.first_model = run_states[0].model
        self.boxes = [ActionBox(model.action_space) for model in self.models]
        self.low = torch.stack([box.low for box in self.boxes]).unsqueeze(1)
        self.high = torch.stack([box.high for box in self.boxes]).unsqueeze(1)
        self._host_bounds = [self.low, self.high, self.low == self.high]
        self._device_bounds = [tensor.to(self.device) for tensor in self._host_bounds]
        self.observation_size = spaces.flatdim(self.first_model.observation_space)
        self.action_size = self.boxes[0].size
        self.normalizer = StackedNormalizer(self.models, self.observation_size, self.device)

    def __len__(self) -> int:
        return len(self.run_states)

    def to_column(self, values: Iterable[float]) -> Tensor:
        """Return one number per run as a float32 tensor of shape (n_runs, 1, 1)."""
        return torch.tensor(list(values), dtype=torch.float32, device=self.device).view(-1, 1, 1)

    def unscale_actions(self, actions: Tensor) -> Tensor:
        """Map CPU actions of shape (n_runs, n_envs, action_size) from [−1, 1] to [low, high]."""
        if actions.dtype == self.low.dtype:  # Even a `to` that copies nothing slows a rollout.
            return from_unit(actions, self.low, self.high)
        dtype = torch.promote_types(actions.dtype, self.low.dtype)
        return from_unit(actions.to(dtype), self.low.to(dtype), self.high.to(dtype))

    def scale_actions(self, actions: Tensor) -> Tensor:
        """Invert `unscale_actions`, in float32, on the CPU or the stack's device.

        A dimension with low == high maps to 0.
        """
        low, high, is_constant = self._host_bounds if actions.is_cpu else self._device_bounds
        return to_unit(actions, low, high).masked_fill_(is_constant, 0).float()


class Learner(Protocol):
    """An algorithm that trains a stack.

    The collector repeats: `start_rollout`; then `select_actions` and `store_transitions` for each
    step; then `update`. Their tensors are on the CPU, and neither observations nor rewards are
    normalised. `step` counts one run's transitions, summed over its environments.

    Attributes:
        shared_hyperparameters: The supported names whose values are equal within a stack.
        per_run_hyperparameters: The supported names whose values may differ between its runs.
            A hyperparameter in neither set must have SB3's default value.
        last_rollout_start: The first step of a last rollout that is resized to fit the run's
            `steps`, or None if all rollouts have one length.
    """

    shared_hyperparameters: ClassVar[frozenset[str]]
    per_run_hyperparameters: ClassVar[frozenset[str]]
    last_rollout_start: int | None = None

    def __init__(self, stack: Stack, saved_states: Sequence[Any]) -> None:
        """`saved_states` has one result of `get_state` per run, or None for a new run."""

    @staticmethod
    def get_unsupported_reason(run: Run) -> str | None:
        """Describe an unsupported value of a supported hyperparameter, if the run has one."""

    @staticmethod
    def estimate_activation_bytes(setup: Setup) -> int:
        """Return the size of one run's hidden activations for one minibatch."""

    def start_rollout(self, step: int) -> int:
        """Return the steps per environment before the next update, or 0 to end training."""

    def select_actions(self, observations: Tensor) -> Tensor:
        """Map observations (n_runs, n_envs, observation_size) to (n_runs, n_envs, action_size).

        The actions are in the task's units. The collector clips them to the action box.
        """

    def store_transitions(
        self, next_observations: Tensor, rewards: Tensor, terminated: Tensor, dones: Tensor
    ) -> None:
        """Store one transition per environment, for the last actions.

        Args:
            next_observations: (n_runs, n_envs, observation_size), from before any reset.
            rewards: (n_runs, n_envs, 1).
            terminated: (n_runs, n_envs, 1), true where the episode reached a terminal state.
            dones: (n_runs, n_envs, 1), true where it was terminated or truncated.
        """

    def update(self, step: int, compute_scalars: bool) -> list[dict[str, float]] | None:
        """Take the gradient steps that follow a rollout.

        Returns:
            If `compute_scalars` and there was a gradient step: for each run, the values that
            SB3's `train` would record, by tag.
        """

    def sync_model(self, run_index: int) -> Any:
        """Copy a run's weights and optimiser state into its SB3 model, and return the model."""

    def get_state(self, run_index: int, include_buffer: bool) -> Any:
        """Return a run's picklable training state, with or without its stored transitions."""
