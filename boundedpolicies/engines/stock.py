"""The `sb3` engine: one run at a time, through the algorithm's own `learn`."""

import contextlib
import copy
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from ..environments.episodes import EpisodeLog, SeededEpisodes
from ..environments.vector.sb3_vec_env import VectorTaskVecEnv
from ..errors import DivergedError, TaskError
from .algorithms import plan_last_rollout
from .building import build_model, make_envs
from .evaluation import compute_outcome, run_periodic_evaluation
from .extension import respace_evaluations
from .frame_stack import restore_frame_stack
from .protocols import CheckpointKind, Supervisor
from .replay_state import restore_replay_buffer, truncate_episodes
from .run import Outcome, Run, Setup
from .training_log import PolicyInput, TrainingLog

ENGINE_NAME = "sb3"

type _TrainingEnvs = list[SeededEpisodes] | VectorTaskVecEnv

# Model attributes that belong to one process, and are rebuilt on resuming.
_PROCESS_LOCAL_ATTRIBUTES = frozenset({"env", "_vec_normalize_env", "_logger", "collect_rollouts"})
# These are rebuilt too: no rollout is used after its update, and the sizes follow the run's steps.
_UNSAVED_ATTRIBUTES = _PROCESS_LOCAL_ATTRIBUTES | {"rollout_buffer", "buffer_size", "n_steps"}


class StockEngine:
    """Implements `Engine` for every algorithm and hyperparameter, in float32."""

    name = ENGINE_NAME

    def get_unsupported_reason(self, run: Run) -> str | None:
        return None if run.precision == "float32" else f"precision = {run.precision!r}"

    def get_batch_key(self, run: Run) -> dict[str, Any]:
        return run.setup.description

    def get_stack_size(self, setup: Setup, device: str) -> int:
        return 1

    def train(self, runs: Sequence[Run], supervisor: Supervisor) -> Iterator[Outcome]:
        for run in runs:
            with contextlib.ExitStack() as exit_stack:
                envs = _open_envs(run, exit_stack)
                model = build_model(run, envs, supervisor.device)
                trainer = _Trainer(run, envs, supervisor)
                is_finite = trainer.train(model)
            trained_model = model if is_finite else None
            yield compute_outcome(
                run, trained_model, trainer.logs, ENGINE_NAME, trainer.cpu_seconds, supervisor
            )


def _open_envs(run: Run, exit_stack: contextlib.ExitStack) -> _TrainingEnvs:
    if run.setup.task.is_vectorized:
        vec_env = VectorTaskVecEnv(run.setup.task, run.setup.settings["n_envs"], run.seed)
        exit_stack.callback(vec_env.close)
        return vec_env
    envs = make_envs(run)
    for env in envs:
        exit_stack.callback(env.close)
    return envs


class _StepLimitError(Exception):
    """Interrupts `learn` before a rollout that would exceed the step limit."""


class _Trainer(BaseCallback):
    """Enforces a run's step limit, and evaluates, logs and checkpoints it between rollouts.

    Between rollouts, every collected transition has been stored and trained on.
    """

    model: Any

    def __init__(self, run: Run, envs: _TrainingEnvs, supervisor: Supervisor) -> None:
        super().__init__()
        self.run = run
        self.envs = envs
        self.n_envs: int = run.setup.settings["n_envs"]
        self.supervisor = supervisor
        self._start_time = time.process_time()
        self._restored_action_noise: ActionNoise | None = None
        self._training_log: TrainingLog | None = None

    @property
    def cpu_seconds(self) -> float:
        """The run's CPU time, including that before its checkpoint."""
        return time.process_time() - self._start_time

    @property
    def logs(self) -> list[EpisodeLog]:
        """The log of each training environment."""
        if isinstance(self.envs, VectorTaskVecEnv):
            return self.envs.episodes.logs
        return [env.log for env in self.envs]

    def train(self, model: BaseAlgorithm) -> bool:
        """Train to `run.last_step`, from any checkpoint. Return whether the model stayed finite."""
        self.model = model
        checkpoint = self.supervisor.load_checkpoint(self.run, ENGINE_NAME, str(model.device))
        if checkpoint:
            self._restore_checkpoint(checkpoint)
        first_step = model.num_timesteps
        self._rollout_start = first_step
        if self.supervisor.logs_scalars:
            inputs = checkpoint["policy_inputs"] if checkpoint else []
            self._training_log = TrainingLog(self.run, self.supervisor, first_step, inputs)
        self._evaluation_count = len(self.logs[0].evaluations)
        try:
            if isinstance(model, OnPolicyAlgorithm):
                self._train_on_policy()
            else:
                self._train_off_policy()
        except DivergedError:
            return False
        except ValueError:  # torch raises this once a stock policy's weights are NaN.
            if self._has_finite_parameters():
                raise
        if model.num_timesteps > first_step:  # A "final" checkpoint restores no replay buffer.
            trains_again = self.run.pauses or self.supervisor.keeps_checkpoints
            self._save_checkpoint("latest" if trains_again else "final")
        return self._has_finite_parameters()

    def _train_off_policy(self) -> None:
        frequency, unit = self.model.train_freq
        counts_episodes = unit == TrainFrequencyUnit.EPISODE
        rollout_size = 1 if counts_episodes else frequency * self.n_envs
        self._train_until(self.run.last_step, rollout_size)
        episode_count = len(self.logs[0].finished)
        if counts_episodes and not self.run.pauses and episode_count < frequency:
            raise TaskError(
                f"train_freq = ({frequency}, 'episode'), but too few of {self.run.setup.task.name} "
                f"ended in {self.run.last_step:,} steps for one update: {episode_count} episodes. "
                "Give train_freq in steps."
            )

    def _train_on_policy(self) -> None:
        n_envs = self.n_envs
        n_steps = self.model.n_steps
        batch_size = getattr(self.model, "batch_size", None)
        last_start, last_length = plan_last_rollout(
            self.run.setup.steps, n_steps, n_envs, batch_size
        )
        self._train_until(min(last_start, self.run.last_step), n_steps * n_envs)
        if not self.run.pauses:
            if self.supervisor.keeps_checkpoints and self.model.num_timesteps == last_start > 0:
                self._save_checkpoint("last_rollout")
            self._set_rollout_length(last_length)
            self._train_until(last_start + last_length * n_envs, last_length * n_envs)
            self._set_rollout_length(n_steps)

    def _set_rollout_length(self, n_steps: int) -> None:
        buffer = self.model.rollout_buffer
        self.model.n_steps = n_steps
        buffer.buffer_size = n_steps
        if hasattr(buffer, "hidden_state_shape"):
            buffer.hidden_state_shape = (n_steps, *buffer.hidden_state_shape[1:])

    def _train_until(self, step_limit: int, rollout_size: int) -> None:
        """Train on every rollout of `rollout_size` transitions that ends by `step_limit`."""
        self._max_rollout_start = step_limit - rollout_size
        # Schedules span the setup's steps, wherever the run pauses.
        remaining_steps = self.run.setup.steps - self.model.num_timesteps
        collect_rollouts = self.model.collect_rollouts

        def prepare_and_collect(*args: Any, **kwargs: Any) -> Any:
            self._prepare_rollout()
            return collect_rollouts(*args, **kwargs)

        # `_on_rollout_start` is too late for a checkpoint: gSDE has drawn the rollout's noise by
        # then, and would draw it again on resuming.
        self.model.collect_rollouts = prepare_and_collect
        try:
            with contextlib.suppress(_StepLimitError):
                # With a `log_interval`, SB3 would clear the values that `_log_update` reads.
                self.model.learn(
                    remaining_steps, self, log_interval=None, reset_num_timesteps=False
                )
        finally:
            del self.model.collect_rollouts
            torch.set_flush_denormal(False)
        self._log_update()

    def _has_finite_parameters(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self.model.policy.parameters())

    def _on_training_start(self) -> None:
        if self._restored_action_noise is not None:  # `learn` has just reset the model's.
            self.model.action_noise = self._restored_action_noise

    def _on_step(self) -> bool:
        self.supervisor.send_heartbeat(min(self.num_timesteps, self.run.last_step))
        training_log = self._training_log
        if training_log and training_log.is_input_due(self.num_timesteps - self.n_envs):
            training_log.inputs.append(self._get_policy_input())
        # Only a rollout that is measured in episodes can exceed the run's steps.
        return self.num_timesteps < self.run.setup.steps or not self._is_waiting_for_episodes()

    def _is_waiting_for_episodes(self) -> bool:
        """Return whether the current rollout needs more episodes to end."""
        train_freq = self.locals.get("train_freq")
        if train_freq is None or train_freq.unit == TrainFrequencyUnit.STEP:
            return False
        episode_count = self.locals["num_collected_episodes"] + self.locals["dones"][0]
        return bool(episode_count < train_freq.frequency)

    def _get_policy_input(self) -> PolicyInput:
        """Return the input from which the policy chose the first environment's last action."""
        batch = self.model._last_obs
        if isinstance(batch, dict):
            observation = {key: values[0].copy() for key, values in batch.items()}
        else:
            observation = batch[0].copy()
        lstm_states = getattr(self.model, "_last_lstm_states", None)
        if lstm_states is None:
            return PolicyInput(observation)
        continues = not self.model._last_episode_starts[0]
        return PolicyInput(observation, [state[:, :1] * continues for state in lstm_states.pi])

    def _log_update(self) -> None:
        """Log the latest update if it is due, with what SB3 has recorded since the last record."""
        model = self.model
        rollout_start = self._rollout_start
        self._rollout_start = model.num_timesteps
        if self._training_log is None or model.num_timesteps == rollout_start:
            return
        if self._training_log.is_record_due(rollout_start, model.num_timesteps):
            scalars = {
                tag: float(value)
                for tag, value in model.logger.name_to_value.items()
                if "tensorboard" not in model.logger.name_to_excluded[tag]
            }
            if model.ep_success_buffer:
                scalars["rollout/success_rate"] = float(np.mean(model.ep_success_buffer))
            self._training_log.write_record(model, self.logs, scalars)
            model.logger.dump()  # It has no outputs, so this only clears its values.

    def _prepare_rollout(self) -> None:
        torch.set_flush_denormal(False)
        self._log_update()
        step = self.model.num_timesteps
        if self.run.count_evaluations_due(step) > self._evaluation_count:
            run_periodic_evaluation(self.run, step, self.model, self.logs[0], self.supervisor)
            self._evaluation_count = self.run.count_evaluations_due(step)
        if step > self._max_rollout_start:
            raise _StepLimitError
        if self.supervisor.is_checkpoint_due():
            self._save_checkpoint("latest")

    def _on_rollout_end(self) -> None:
        # Adam's moments for inactive ReLUs decay into denormals, which are many times slower.
        torch.set_flush_denormal(True)

    def _save_checkpoint(self, kind: CheckpointKind) -> None:
        """Save the training state. A run with only its evaluation left needs no replay buffer."""
        excluded = _UNSAVED_ATTRIBUTES
        if kind == "final":
            excluded |= {"replay_buffer"}
        vec_normalize = self.model.get_vec_normalize_env()
        normalizer_state = None
        if vec_normalize is not None:
            normalizer_state = vec_normalize.__getstate__() | {"returns": vec_normalize.returns}
        checkpoint = {
            "model": {name: x for name, x in vars(self.model).items() if name not in excluded},
            "normalizer": normalizer_state,
            "logs": self.logs,
            "random": (random.getstate(), np.random.get_state(), torch.get_rng_state()),  # noqa: NPY002
            "seconds": self.cpu_seconds,
            "total_steps": self.run.setup.steps,
            "policy_inputs": self._training_log.inputs if self._training_log else [],
        }
        step = self.model.num_timesteps
        self.supervisor.save_checkpoint(self.run, ENGINE_NAME, step, checkpoint, kind)

    def _restore_envs(self, logs: list[EpisodeLog]) -> bool:
        """Adopt `logs`, and return whether their unfinished episodes were replayed."""
        if isinstance(self.envs, VectorTaskVecEnv):
            return self.envs.episodes.restore(logs, self.supervisor.send_heartbeat)
        for env, log in zip(self.envs, logs, strict=True):
            env.restore(log)
        return True

    def _abandon_episodes(self) -> None:
        """Make `learn` reset the environments, so that no transition spans two episodes."""
        self.model._last_obs = None
        self._restored_action_noise = None
        if replay_buffer := getattr(self.model, "replay_buffer", None):
            truncate_episodes(replay_buffer)

    def _restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.model.env.reset()
        for log in checkpoint["logs"]:
            respace_evaluations(log, checkpoint["total_steps"], self.run.setup.steps)
        is_replayed = self._restore_envs(checkpoint["logs"])
        if "replay_buffer" in checkpoint["model"]:
            saved_buffer = checkpoint["model"].pop("replay_buffer")
            restore_replay_buffer(self.model.replay_buffer, saved_buffer)
        vars(self.model).update(checkpoint["model"])
        restore_frame_stack(self.model)
        self._restored_action_noise = copy.deepcopy(self.model.action_noise)
        vec_normalize = self.model.get_vec_normalize_env()
        if vec_normalize is not None:
            vars(vec_normalize).update(checkpoint["normalizer"])
        if not is_replayed:
            self._abandon_episodes()
        python_state, numpy_state, torch_state = checkpoint["random"]
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002  (SB3 samples from the global generator)
        torch.set_rng_state(torch_state.cpu())
        self._start_time -= checkpoint["seconds"]
