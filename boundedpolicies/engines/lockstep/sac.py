"""SAC as a `Learner`. It follows the order and the random streams of SB3's `learn`."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.torch_layers import get_actor_critic_arch
from torch import Tensor

from ..run import Run, Setup
from .buffer import TransitionBuffer
from .replay_sampler import ReplaySampler
from .sac_update import ReplayBatch, SACLosses, StackedSAC
from .stack import Learner, Stack
from .transfer import copy_to_model, load_from_model


class SACLearner(Learner):
    """Owns the replay buffer and the update schedule. `StackedSAC` has the gradient step.

    Attributes:
        warmup_spaces: Per run, the seeded action space to sample before `learning_starts`.
        transition_count: The transitions that each run has stored, including overwritten ones.
    """

    shared_hyperparameters = frozenset({
        "buffer_size", "learning_starts", "batch_size", "train_freq", "gradient_steps",
        "target_update_interval", "net_arch", "n_critics", "activation_fn", "n_envs",
    })  # fmt: skip
    per_run_hyperparameters = frozenset({
        "learning_rate", "tau", "gamma", "ent_coef", "target_entropy",
    })  # fmt: skip

    @staticmethod
    def get_unsupported_reason(run: Run) -> str | None:
        train_freq = run.setup.settings["train_freq"]
        if not isinstance(train_freq, int):
            return f"train_freq = {train_freq!r}"
        if not all(_get_hidden_widths(run.setup)):
            return "a network with no hidden layer"
        return None

    @staticmethod
    def estimate_activation_bytes(setup: Setup) -> int:
        actor_widths, critic_widths = _get_hidden_widths(setup)
        unit_count = sum(actor_widths) + setup.settings["n_critics"] * sum(critic_widths)
        return int(torch.float32.itemsize * unit_count * setup.settings["batch_size"])

    def __init__(self, stack: Stack, saved_states: Sequence[Any]) -> None:
        self.stack = stack
        self.sac = StackedSAC(stack)
        self.n_envs = stack.first_model.n_envs
        self.warmup_spaces = [copy.deepcopy(model.action_space) for model in stack.models]
        # Seed each copy again: an action space that is a class attribute has the last run's seed.
        for space, state in zip(self.warmup_spaces, stack.run_states, strict=True):
            space.seed(state.run.seed)
        self.transition_count = 0
        self.update_count = 0
        self.capacity = max(1, stack.first_model.buffer_size // self.n_envs) * self.n_envs
        # In the order of ReplayBatch's fields.
        field_sizes = [stack.observation_size, stack.action_size, stack.observation_size, 1, 1]
        self.replay_buffer = TransitionBuffer(len(stack), self.capacity, field_sizes, stack.device)
        seeds = [state.run.seed for state in stack.run_states]
        self.sampler = ReplaySampler(seeds, self.n_envs, stack.first_model.batch_size, stack.device)

        for run_index, model in enumerate(stack.models):
            if saved_states[run_index]:
                self._set_state(run_index, saved_states[run_index])
            load_from_model(self.sac.get_parameter_views(model, run_index))
        for weights in (self.sac.actor, self.sac.critic, self.sac.critic_target):
            weights.sync_compute_weights()

    def start_rollout(self, step: int) -> int:
        length: int = self.stack.first_model.train_freq.frequency
        return length if step + length * self.n_envs <= self.stack.first_run.last_step else 0

    def select_actions(self, observations: Tensor) -> Tensor:
        stack = self.stack
        if self.transition_count < stack.first_model.learning_starts:
            samples = [[space.sample() for _ in range(self.n_envs)] for space in self.warmup_spaces]
            actions = torch.from_numpy(np.array(samples)).flatten(2)
        else:
            normalized_observations = stack.normalizer.normalize_observations(observations.mT)
            scaled_actions = self.sac.sample_actions(normalized_observations).cpu()
            actions = stack.unscale_actions(scaled_actions)
        self._last_observations = observations
        # SB3 also scales the action back to [−1, 1] for its buffer, with this rounding.
        self._last_scaled_actions = stack.scale_actions(actions)
        return actions

    def store_transitions(
        self, next_observations: Tensor, rewards: Tensor, terminated: Tensor, dones: Tensor
    ) -> None:
        normalizer = self.stack.normalizer
        fields = [
            self._last_observations,
            self._last_scaled_actions,
            normalizer.clip_terminal_observations(next_observations, dones),
            rewards,
            ~terminated,
        ]
        position = self.transition_count % self.capacity
        self.replay_buffer.rows[:, position : position + self.n_envs] = torch.cat(fields, dim=2)
        self.transition_count += self.n_envs

    def update(self, step: int, compute_scalars: bool) -> list[dict[str, float]] | None:
        model = self.stack.first_model
        if step <= model.learning_starts:
            return None
        self.sac.update_schedules(progress_remaining=1 - step / self.stack.first_run.setup.steps)
        self.stack.normalizer.copy_statistics_to_device()
        gradient_steps = model.gradient_steps
        if gradient_steps < 0:  # One for each transition of the rollout.
            gradient_steps = model.train_freq.frequency * self.n_envs
        losses: list[SACLosses] | None = [] if compute_scalars else None
        steps_per_env = min(self.transition_count, self.capacity) // self.n_envs
        for gradient_step in range(gradient_steps):
            update_target = gradient_step % model.target_update_interval == 0
            self.sampler.stage_indices(steps_per_env)
            self.take_gradient_step(update_target, losses)
            self.update_count += 1
            self.stack.send_heartbeat()
        return self.sac.summarize_losses(losses) if losses else None

    def take_gradient_step(self, update_target: bool, losses: list[SACLosses] | None) -> None:
        """Train on the staged minibatch. Every tensor that this uses is already on the device."""
        batch = ReplayBatch(*self.replay_buffer.gather(self.sampler.indices))
        normalizer = self.stack.normalizer
        normalized_batch = batch._replace(
            observations=normalizer.normalize_observations(batch.observations),
            next_observations=normalizer.normalize_observations(batch.next_observations),
            rewards=normalizer.normalize_rewards(batch.rewards),
        )
        self.sac.update(normalized_batch, update_target, losses)

    def sync_model(self, run_index: int) -> Any:
        model = self.stack.models[run_index]
        copy_to_model(self.sac.get_parameter_views(model, run_index))
        model._n_updates = self.update_count
        return model

    def get_state(self, run_index: int, include_buffer: bool) -> dict[str, Any]:
        model = self.sync_model(run_index)
        row_count = min(self.transition_count, self.capacity) if include_buffer else 0
        return {
            "parameters": model.get_parameters(),
            "log_ent_coef": model.log_ent_coef,
            "transition_count": self.transition_count,
            "update_count": self.update_count,
            "replay_rows": self.replay_buffer.rows[run_index, :row_count].cpu().numpy(),
            "replay_rng": self.sampler.rngs[run_index],
            "warmup_space": self.warmup_spaces[run_index],
        }

    def _set_state(self, run_index: int, state: dict[str, Any]) -> None:
        """Restore the result of `get_state`. The parameters go into the run's SB3 model."""
        model = self.stack.models[run_index]
        model.set_parameters(state["parameters"])
        if model.log_ent_coef is not None:
            model.log_ent_coef.data = state["log_ent_coef"].data
        self.transition_count = state["transition_count"]
        self.update_count = state["update_count"]
        rows = torch.from_numpy(state.pop("replay_rows"))  # Popped, so that its memory is freed.
        self.replay_buffer.rows[run_index, : len(rows)] = rows
        self.sampler.rngs[run_index].set_state(state["replay_rng"].get_state())
        self.warmup_spaces[run_index] = state["warmup_space"]


def _get_hidden_widths(setup: Setup) -> tuple[list[int], list[int]]:
    """Return the actor's hidden widths and each critic's."""
    net_arch = setup.settings["net_arch"]
    return get_actor_critic_arch([256, 256] if net_arch is None else net_arch)
