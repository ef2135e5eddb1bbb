"""The training loop of a stack: it steps the environments, evaluates, logs and checkpoints."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from ...environments.batch import TrainingBatch, open_env_batch
from ...environments.episodes import derive_episode_seed
from ...environments.guard import has_nan
from ...environments.vector.stack import VectorTrainingBatch
from ..building import build_model
from ..dynamo import skip_dynamo_import
from ..evaluation import compute_outcome, run_periodic_evaluation
from ..extension import respace_evaluations
from ..protocols import CheckpointKind, Supervisor
from ..run import Failure, Outcome, Run
from ..training_log import PolicyInput, TrainingLog
from .stack import Learner, RunState, Stack

ENGINE_NAME = "lockstep"

_NO_ACTIVE_RUN = -1


class Collector:
    """Trains one stack, with any `Learner`.

    Attributes:
        step: The transitions that each run has collected, summed over its environments.
        envs: The environments of all runs, with their current raw observations and their logs.
    """

    def __init__(self, runs: Sequence[Run], supervisor: Supervisor) -> None:
        self.runs = runs
        self.supervisor = supervisor
        self.run_states: list[RunState] = []
        self.step = 0
        self._restored_cpu_seconds = 0.0
        self._training_logs: list[TrainingLog] = []  # One for each run, or none.

    def train(self, learner_class: type[Learner]) -> Iterator[Outcome | Failure]:
        """Train every run, from its checkpoint if it has one, and yield the results in order."""
        with skip_dynamo_import(), contextlib.ExitStack() as exit_stack:
            self._set_up_stack(learner_class, exit_stack)
            self._start_time = time.process_time()
            self._run_training_loop()
        cpu_seconds = self.cpu_seconds_per_run
        for run_index, state in enumerate(self.run_states):
            self._set_active_run(run_index)
            yield state.failure or self._compute_outcome(run_index, cpu_seconds)

    @property
    def cpu_seconds_per_run(self) -> float:
        """The stack's CPU time, including that before its checkpoints, divided by its size."""
        elapsed_seconds = time.process_time() - self._start_time
        return (self._restored_cpu_seconds + elapsed_seconds) / len(self.runs)

    def _set_active_run(self, run_index: int) -> None:
        """Record whose code is about to execute, so that a hang or crash is attributed to it."""
        self.supervisor.active_run_index[0] = run_index

    def _set_up_stack(self, learner_class: type[Learner], exit_stack: contextlib.ExitStack) -> None:
        self.envs = self._open_envs(exit_stack)
        checkpoints = []
        for run_index, run in enumerate(self.runs):
            self._set_active_run(run_index)
            state = self._create_run_state(run_index)
            self.run_states.append(state)
            checkpoint = self.supervisor.load_checkpoint(run, ENGINE_NAME)
            self.supervisor.send_heartbeat()
            step = checkpoint["step"] if checkpoint else 0
            if run_index > 0 and step != self.step:
                raise ValueError(
                    f"Runs in lockstep must resume from one step, not {self.step} and {step}."
                )
            self.step = step
            if checkpoint:
                self._restore_run_state(state, checkpoint)
            if self.supervisor.logs_scalars:
                inputs = checkpoint["policy_inputs"] if checkpoint else []
                self._training_logs.append(TrainingLog(run, self.supervisor, step, inputs))
            checkpoints.append(checkpoint)
        self._set_active_run(_NO_ACTIVE_RUN)

        self.stack = Stack(self.run_states, self.supervisor)
        self._low = self.stack.low.numpy()
        self._high = self.stack.high.numpy()
        self._start_envs(checkpoints)
        normalizer = self.stack.normalizer
        normalizer.update_obs_rms(self.envs.observations)
        for run_index, checkpoint in enumerate(checkpoints):
            if checkpoint:
                normalizer.set_state(run_index, checkpoint["normalizer"])
        saved_states = [checkpoint["learner"] if checkpoint else None for checkpoint in checkpoints]
        self.learner = learner_class(self.stack, saved_states)

    def _open_envs(self, exit_stack: contextlib.ExitStack) -> TrainingBatch | VectorTrainingBatch:
        n_envs = self.runs[0].setup.settings["n_envs"]
        active_run_index = self.supervisor.active_run_index

        def set_active_env(index: int) -> None:
            active_run_index[0] = index // n_envs

        def set_starting_env(index: int) -> None:
            set_active_env(index)
            self.supervisor.send_heartbeat()

        tasks = [run.setup.task for run in self.runs]
        seeds = [run.seed for run in self.runs]
        if tasks[0].is_vectorized:
            envs = VectorTrainingBatch(tasks, seeds, n_envs, set_active_env, set_starting_env)
            return exit_stack.enter_context(contextlib.closing(envs))
        batch = exit_stack.enter_context(
            open_env_batch(tasks, n_envs, set_active_env, set_starting_env)
        )
        return TrainingBatch(batch, seeds)

    def _create_run_state(self, run_index: int) -> RunState:
        run = self.runs[run_index]
        model = build_model(run, self.envs.get_envs(run_index))
        generator = torch.Generator(self.supervisor.device).manual_seed(run.seed)
        if generator.device.type == "cpu":
            # SB3 samples actions from the global generator, after it initialises the weights.
            generator.set_state(torch.get_rng_state())
        return RunState(run, model, generator)

    def _restore_run_state(self, state: RunState, checkpoint: dict[str, Any]) -> None:
        device_type, generator_state = checkpoint["generator"]
        if device_type == state.generator.device.type:
            state.generator.set_state(generator_state)
        else:  # The generators of different device types have incompatible states.
            state.generator.manual_seed(derive_episode_seed(state.run.seed, checkpoint["step"]))
        for log in checkpoint["logs"]:
            respace_evaluations(log, checkpoint["total_steps"], state.run.setup.steps)
        state.diverged = checkpoint["diverged"]
        self._restored_cpu_seconds += checkpoint["seconds"]

    def _start_envs(self, checkpoints: Sequence[Any]) -> None:
        """Reset the environments, or restore them. There is a checkpoint for all runs or none."""
        self.envs.start(np.float64 if self.stack.normalizer.norm_obs else np.float32)
        if all(checkpoints):
            self.envs.restore(
                [checkpoint["logs"] for checkpoint in checkpoints],
                [checkpoint["observations"] for checkpoint in checkpoints],
                self.supervisor.send_heartbeat,
            )
        self._set_active_run(_NO_ACTIVE_RUN)
        self._record_failures()
        for run_index, state in enumerate(self.run_states):
            if state.diverged:
                self.envs.stop_run(run_index)

    def _record_failures(self) -> None:
        for run_index, error in self.envs.errors.items():
            state = self.run_states[run_index]
            state.failure = state.failure or Failure.from_exception(error)

    def _run_training_loop(self) -> None:
        first_run = self.runs[0]
        first_step = self.step
        keeps_checkpoints = self.supervisor.keeps_checkpoints
        logs = self._training_logs
        self._run_periodic_evaluations()  # One may be due at a shorter run's final step.
        while rollout_length := self.learner.start_rollout(self.step):
            rollout_start = self.step
            if keeps_checkpoints and 0 < rollout_start == self.learner.last_rollout_start:
                self._save_checkpoints("last_rollout")
            evaluation_count = first_run.count_evaluations_due(self.step)
            for _ in range(rollout_length):
                if logs and logs[0].is_input_due(self.step):
                    self._sample_policy_inputs()
                self._collect_step()
                self.supervisor.send_heartbeat(self.step * len(self.run_states))
            if all(state.failure for state in self.run_states):
                return
            is_record_due = bool(logs) and logs[0].is_record_due(rollout_start, self.step)
            with _flush_denormals():  # Not around the environments, which may use torch.
                scalars = self.learner.update(self.step, compute_scalars=is_record_due)
            if is_record_due:
                self._write_records(scalars)
            if first_run.count_evaluations_due(self.step) > evaluation_count:
                self._run_periodic_evaluations()
            if self.supervisor.is_checkpoint_due():
                self._save_checkpoints("latest")
        # Save even a finished run, as its final evaluation may be interrupted.
        if self.step > first_step:  # A "final" checkpoint restores no replay buffer.
            self._save_checkpoints("latest" if first_run.pauses or keeps_checkpoints else "final")

    def _sample_policy_inputs(self) -> None:
        """Give each run's log the normalised observation of its first environment."""
        columns = torch.from_numpy(self.envs.observations[:, 0, :, None].copy())
        rows = self.stack.normalizer.normalize_observations(columns).numpy()[:, :, 0]
        space = self.stack.first_model.observation_space
        for training_log, row in zip(self._training_logs, rows, strict=True):
            training_log.inputs.append(PolicyInput(spaces.unflatten(space, row)))

    def _write_records(self, scalars_by_run: list[dict[str, float]] | None) -> None:
        for run_index, state in enumerate(self.run_states):
            if not (state.diverged or state.failure):
                self._training_logs[run_index].write_record(
                    self._sync_model(run_index),
                    self.envs.get_logs(run_index),
                    scalars_by_run[run_index] if scalars_by_run else {},
                )

    def _collect_step(self) -> None:
        """Take one step in every environment, and give the transitions to the learner."""
        envs = self.envs
        with torch.inference_mode():
            actions = self.learner.select_actions(torch.from_numpy(envs.observations)).numpy()
        actions = np.maximum(actions.astype(self._low.dtype, copy=False), self._low)
        np.minimum(actions, self._high, out=actions)
        if has_nan(actions):
            # Keep a stopped run at its index: removing it would change tensor shapes, and so the
            # other runs' rounding.
            for run_index in np.flatnonzero(np.isnan(actions).any(axis=(1, 2))).tolist():
                self.run_states[run_index].diverged = True
                envs.stop_run(run_index)

        next_observations, rewards, terminated, dones = envs.step(actions)
        self._set_active_run(_NO_ACTIVE_RUN)
        if envs.errors:
            self._record_failures()

        # As in VecNormalize, the statistics include a reset observation, not the terminal one.
        normalizer = self.stack.normalizer
        normalizer.update_obs_rms(envs.observations)
        normalizer.update_return_rms(rewards, dones)
        self.learner.store_transitions(
            torch.from_numpy(next_observations),
            torch.from_numpy(rewards),
            torch.from_numpy(terminated),
            torch.from_numpy(dones),
        )
        self.step += actions.shape[1]

    def _sync_model(self, run_index: int) -> Any:
        """Return a run's SB3 model, with its current weights, step count and normalisation."""
        model = self.learner.sync_model(run_index)
        model.num_timesteps = self.step
        self.stack.normalizer.copy_to_vec_normalize(
            run_index, model, self.envs.observations[run_index]
        )
        return model

    def _run_periodic_evaluations(self) -> None:
        for run_index, state in enumerate(self.run_states):
            if state.diverged or state.failure:
                continue
            self._set_active_run(run_index)
            log = self.envs.get_logs(run_index)[0]
            if state.run.count_evaluations_due(self.step) > len(log.evaluations):
                model = self._sync_model(run_index)
                run_periodic_evaluation(state.run, self.step, model, log, self.supervisor)
        self._set_active_run(_NO_ACTIVE_RUN)

    def _compute_outcome(self, run_index: int, cpu_seconds: float) -> Outcome:
        state = self.run_states[run_index]
        model = None if state.diverged else self._sync_model(run_index)
        logs = self.envs.get_logs(run_index)
        with skip_dynamo_import():  # Saving the model reads its optimisers' state.
            return compute_outcome(
                state.run, model, logs, ENGINE_NAME, cpu_seconds, self.supervisor
            )

    def _save_checkpoints(self, kind: CheckpointKind) -> None:
        logs = self._training_logs
        for run_index, state in enumerate(self.run_states):
            if state.failure:
                continue
            checkpoint = {
                "learner": self.learner.get_state(run_index, include_buffer=kind != "final"),
                "normalizer": self.stack.normalizer.get_state(run_index),
                "step": self.step,
                "observations": self.envs.observations[run_index],
                "generator": (state.generator.device.type, state.generator.get_state()),
                "diverged": state.diverged,
                "logs": self.envs.get_logs(run_index, include_actions=True),
                "seconds": self.cpu_seconds_per_run,
                "total_steps": state.run.setup.steps,
                "policy_inputs": logs[run_index].inputs if logs else [],
            }
            self.supervisor.save_checkpoint(state.run, ENGINE_NAME, self.step, checkpoint, kind)


@contextlib.contextmanager
def _flush_denormals() -> Iterator[None]:
    """Adam's moments for inactive ReLUs decay into denormals, which are many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
