"""PPO as a `Learner`. It follows the order and the random streams of SB3's `learn`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common.utils import explained_variance
from torch import Tensor

from ..algorithms import plan_last_rollout
from ..run import Run, Setup
from .ppo_update import PPOLosses, StackedPPO
from .rollout_buffer import StackedRolloutBuffer
from .stack import Learner, Stack
from .transfer import copy_to_model, load_from_model


class _EarlyStops(NamedTuple):
    """What is needed to undo the shuffles of the epochs that `target_kl` has cancelled."""

    minibatch_counts: Tensor  # (n_runs,), those that each run evaluated, on the stack's device.
    shuffle_counts: NDArray[np.int64]  # (n_runs,), the permutations that were drawn.
    rng_states: list[Any]  # Those of `minibatch_rngs`, from before the update.


class PPOLearner(Learner):
    """Collects the rollouts and runs the epochs. `StackedPPO` has the gradient step.

    Attributes:
        minibatch_rngs: Per run, a copy of the global NumPy generator that SB3 shuffles with.
    """

    shared_hyperparameters = frozenset({
        "n_steps", "batch_size", "normalize_advantage", "net_arch", "activation_fn", "n_envs",
    })  # fmt: skip
    per_run_hyperparameters = frozenset({
        "learning_rate", "n_epochs", "gamma", "gae_lambda", "clip_range", "clip_range_vf",
        "ent_coef", "vf_coef", "max_grad_norm", "target_kl", "ortho_init", "log_std_init",
    })  # fmt: skip
    last_rollout_start: int

    @staticmethod
    def get_unsupported_reason(run: Run) -> str | None:
        if not all(_get_hidden_widths(run.setup)):
            return "a network with no hidden layer"
        if run.precision != "float32":
            return f"PPO with precision = {run.precision!r}"
        return None

    @staticmethod
    def estimate_activation_bytes(setup: Setup) -> int:
        actor_widths, critic_widths = _get_hidden_widths(setup)
        unit_count = sum(actor_widths) + sum(critic_widths)
        return int(torch.float32.itemsize * unit_count * setup.settings["batch_size"])

    def __init__(self, stack: Stack, saved_states: Sequence[Any]) -> None:
        model = stack.first_model
        self.stack = stack
        self.ppo = StackedPPO(stack)
        self.minibatch_rngs = [np.random.RandomState(state.run.seed) for state in stack.run_states]
        self.gamma = stack.to_column(m.gamma for m in stack.models)
        self.gae_lambda = stack.to_column(m.gae_lambda for m in stack.models)
        self.n_epochs = np.array([m.n_epochs for m in stack.models])
        self._n_epochs_on_device = torch.from_numpy(self.n_epochs).to(stack.device)
        self._early_stops: _EarlyStops | None = None
        in_task_units = self.ppo.heads.trains_in_task_units
        self._rescales_any_run = not all(in_task_units)
        self._rescales_every_run = not any(in_task_units)
        # Whether each run's distribution is already in the task's units, as (n_runs, 1, 1).
        self._in_task_units = torch.tensor(in_task_units).view(-1, 1, 1)
        self.last_rollout_start, self._last_rollout_length = plan_last_rollout(
            stack.first_run.setup.steps, model.n_steps, model.n_envs, model.batch_size
        )
        self._rollout_length = 0

        for run_index, model in enumerate(stack.models):
            if saved_states[run_index]:
                self._set_state(run_index, saved_states[run_index])
            load_from_model(self.ppo.get_parameter_views(model, run_index))

    def start_rollout(self, step: int) -> int:
        self._apply_early_stops()
        model = self.stack.first_model
        run = self.stack.first_run
        if step + model.n_steps * model.n_envs <= min(self.last_rollout_start, run.last_step):
            length: int = model.n_steps
        elif step == self.last_rollout_start and not run.pauses:
            length = self._last_rollout_length
        else:
            return 0
        if length != self._rollout_length:
            self.buffer = StackedRolloutBuffer(self.stack, length, self.ppo.actor.widths[-1])
            self._rollout_length = length
        self._position = 0
        self.ppo.start_rollout(length)
        return length

    def select_actions(self, observations: Tensor) -> Tensor:
        observations = self._normalize_observations(observations)
        actions = self.ppo.sample_actions(observations).cpu()
        if self._rescales_every_run:
            actions = self.stack.unscale_actions(actions).float()
        elif self._rescales_any_run:
            unscaled_actions = self.stack.unscale_actions(actions).float()
            actions = actions.where(self._in_task_units, unscaled_actions)
        self.buffer.observations[self._position] = observations
        self.buffer.actions[self._position] = actions
        return actions

    def _normalize_observations(self, observations: Tensor) -> Tensor:
        """Normalise observations of shape (n_runs, n_envs, observation_size)."""
        normalizer = self.stack.normalizer
        if not normalizer.norm_obs:
            return observations
        return normalizer.normalize_observations(observations.mT).mT

    def store_transitions(
        self, next_observations: Tensor, rewards: Tensor, terminated: Tensor, dones: Tensor
    ) -> None:
        position = self._position
        self._position += 1
        stored_rewards = self.buffer.rewards[position]
        stored_rewards[:] = self.stack.normalizer.normalize_rewards(rewards).numpy()
        # The rollout's end truncates every episode.
        stored_dones = self.buffer.dones[position]
        stored_dones[:] = True if self._position == self._rollout_length else dones.numpy()
        if not np.count_nonzero(stored_dones):
            return

        # Bootstrap a truncated episode: r ← r + γ V(s′).
        truncated = stored_dones & ~terminated.numpy()
        if truncated.any():
            next_values = self.ppo.predict_values(self._normalize_observations(next_observations))
            stored_rewards[truncated] += (self.gamma * next_values).cpu().numpy()[truncated]

    def update(self, step: int, compute_scalars: bool) -> list[dict[str, float]] | None:
        self.ppo.heads.stop_prefetching()
        self.ppo.update_schedules(progress_remaining=1 - step / self.stack.first_run.setup.steps)
        self._evaluate_rollout()
        self.buffer.compute_advantages(self.gamma, self.gae_lambda)
        losses: list[PPOLosses] | None = [] if compute_scalars else None
        minibatch_counts = self._run_epochs(losses)
        return self._summarize_losses(losses, minibatch_counts) if losses else None

    def _evaluate_rollout(self) -> None:
        """Convert the actions to their distributions' units, and evaluate them and the states.

        SB3 does so at each step. The weights have not changed since, and batches are faster.
        """
        in_task_units = self._in_task_units.to(self.stack.device)
        for chunk in self.buffer.get_chunks():
            if self._rescales_any_run:
                # As in SB3, a log-probability includes the rounding in the task's units.
                actions = chunk.actions.mT
                actions.copy_(actions.where(in_task_units, self.stack.scale_actions(actions)))
            self.ppo.evaluate_chunk(chunk)

    def _run_epochs(self, losses: list[PPOLosses] | None) -> Tensor:
        """Return the number of minibatches that each run has evaluated, as (n_runs,).

        The host does not wait to learn whether `target_kl` has stopped a run. It shuffles for
        every epoch, and a mask on the device cancels the steps. `_apply_early_stops` follows.
        """
        stack = self.stack
        minibatch_counts: Tensor = self._n_epochs_on_device * self.buffer.minibatch_count
        shuffle_counts = np.zeros(len(stack), np.int64)
        active: Tensor | None = None  # False after a run's last epoch or its `target_kl`.
        can_stop_early = self.ppo.max_kl is not None
        if can_stop_early:
            minibatch_counts.zero_()
            rng_states = [rng.get_state() for rng in self.minibatch_rngs]
            self._early_stops = _EarlyStops(minibatch_counts, shuffle_counts, rng_states)

        permutations = np.zeros((len(stack), self.buffer.size), np.int64)
        for epoch in range(self.n_epochs.max()):
            if can_stop_early or epoch >= self.n_epochs.min():
                has_epoch = self._n_epochs_on_device > epoch
                active = has_epoch if active is None else active & has_epoch
            for run_index in np.flatnonzero(self.n_epochs > epoch).tolist():
                permutations[run_index] = self._draw_permutation(run_index)
                shuffle_counts[run_index] += 1
            for chunk in self.buffer.gather_chunks(torch.from_numpy(permutations).to(stack.device)):
                for batch in self.ppo.split_minibatches(chunk):
                    if can_stop_early and active is not None:
                        if active.is_cpu and not active.any():  # A CPU has nothing to wait for.
                            return minibatch_counts
                        minibatch_counts += active
                    active = self.ppo.update(batch, active, losses)
                    stack.send_heartbeat()
        return minibatch_counts

    def _draw_permutation(self, run_index: int) -> NDArray[np.int64]:
        """Start an epoch in one run: count it as SB3 does, and return its order of samples."""
        self.stack.models[run_index]._n_updates += 1
        return self.minibatch_rngs[run_index].permutation(self.buffer.size)

    def _apply_early_stops(self) -> None:
        """Undo `_draw_permutation` for each epoch of the last update that a run did not start."""
        if self._early_stops is None:
            return
        minibatch_counts, shuffle_counts, rng_states = self._early_stops
        self._early_stops = None
        for run_index, minibatch_count in enumerate(minibatch_counts.tolist()):
            epoch_count = math.ceil(minibatch_count / self.buffer.minibatch_count)
            if epoch_count < shuffle_counts[run_index]:
                self.minibatch_rngs[run_index].set_state(rng_states[run_index])
                self.stack.models[run_index]._n_updates -= int(shuffle_counts[run_index])
                for _ in range(epoch_count):
                    self._draw_permutation(run_index)

    def _summarize_losses(
        self, losses: list[PPOLosses], minibatch_counts: Tensor
    ) -> list[dict[str, float]]:
        """Return each run's scalars as SB3 records them, over the minibatches that it evaluated."""
        ppo = self.ppo
        table = torch.stack([torch.stack(minibatch) for minibatch in losses]).cpu()
        epoch_length = self.buffer.minibatch_count
        values = self.buffer.samples.old_values.flatten(1).cpu().numpy()
        returns = values + self.buffer.samples.advantages.flatten(1).cpu().numpy()
        scalars_by_run = []
        for run_index, count in enumerate(minibatch_counts.tolist()):
            run_losses = PPOLosses(*table[:count, :, run_index].T)
            last_epoch_start = (count - 1) // epoch_length * epoch_length
            scalars: dict[str, Any] = {
                **{name: field.mean() for name, field in run_losses._asdict().items()},
                "loss": run_losses.loss[-1],
                "approx_kl": run_losses.approx_kl[last_epoch_start:].mean(),
                "explained_variance": explained_variance(values[run_index], returns[run_index]),
                "std": ppo.log_std[run_index].exp().mean(),
                "learning_rate": ppo.optimizer.learning_rates[run_index],
                "clip_range": ppo.clip_range[run_index],
            }
            if self.stack.models[run_index].clip_range_vf:
                scalars["clip_range_vf"] = ppo.clip_range_vf[run_index]
            scalars_by_run.append({f"train/{name}": float(x) for name, x in scalars.items()})
        return scalars_by_run

    def sync_model(self, run_index: int) -> Any:
        self._apply_early_stops()
        model = self.stack.models[run_index]
        copy_to_model(self.ppo.get_parameter_views(model, run_index))
        return model

    def get_state(self, run_index: int, include_buffer: bool) -> dict[str, Any]:
        """The buffer is never included, as no transition is used again after its update."""
        model = self.sync_model(run_index)
        return {
            "parameters": model.get_parameters(),
            "update_count": model._n_updates,
            "minibatch_rng": self.minibatch_rngs[run_index],
        }

    def _set_state(self, run_index: int, state: dict[str, Any]) -> None:
        """Restore the result of `get_state`. The parameters go into the run's SB3 model."""
        model = self.stack.models[run_index]
        model.set_parameters(state["parameters"])
        model._n_updates = state["update_count"]
        self.minibatch_rngs[run_index] = state["minibatch_rng"]


def _get_hidden_widths(setup: Setup) -> tuple[list[int], list[int]]:
    """Return the actor's hidden widths and the critic's."""
    net_arch = setup.settings["net_arch"]
    if isinstance(net_arch, dict):
        return net_arch.get("pi", []), net_arch.get("vf", [])
    widths = [64, 64] if net_arch is None else net_arch
    return widths, widths
