"""Times each phase of a batch in a worker, by training a shortened copy with the real engine.

The copy keeps the batch's runs, networks and minibatch size. Times are wall-clock seconds, so they
include any wait for a simulator or a GPU. Importing this module does not import Optuna.
"""

import contextlib
import dataclasses
import functools
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..engines import Engine, Failure, Outcome, Run, Setup, Supervisor
from ..engines.algorithms import is_on_policy
from ..engines.evaluation import ENDLESS_TASK_STEPS, run_periodic_evaluation
from ..environments import Env, Task
from ..environments.episodes import EpisodeLog
from ..environments.wrapper_state import WrapperState
from ..errors import TaskError
from ..evaluation import collect_episodes, create_random_policy
from ..evaluation.wrappers import TimeLimit, iterate_wrappers
from .messages import Options
from .supervisor import DirectorySupervisor

#: The time to spend on training steps, and on each sample of episodes.
_TRAINING_SECONDS = 0.7
_EPISODE_SECONDS = 0.4
_FIRST_EPISODE_SECONDS = 2.0
_WARMUP_STEP_COUNT = 24
_MAX_ROLLOUT_COUNT = 200
_MIN_ROLLOUT_TRANSITION_COUNT = 128
#: The rollout to time for an algorithm that updates on a whole rollout at once.
_FULL_BATCH_TRANSITION_COUNT = 2048
_MAX_EPISODE_COUNT = 10
_MIN_EPISODE_STEPS = 4
# These only select how many evaluation steps to time: three rollouts, and the random baseline.
_ROLLOUTS_PER_EVALUATION = 3.3
_POLICY_STEP_SECONDS = 0.001


@dataclass(frozen=True)
class EpisodeSample:
    """Episodes of the uniformly random policy.

    Attributes:
        lengths: The steps of each.
        is_complete: Whether any ended while timed. If not, `lengths` has the evaluation's limit.
        max_steps: The task's time limit, or None if it has no `TimeLimit`.
        step_seconds: The time of one environment step.
    """

    lengths: list[int]
    is_complete: bool
    max_steps: int | None
    step_seconds: float

    @property
    def mean_length(self) -> float:
        return statistics.fmean(self.lengths)

    @property
    def max_growth(self) -> float:
        """The factor by which episodes lengthen if all of them reach the time limit."""
        return (self.max_steps or self.mean_length) / self.mean_length


@dataclass(frozen=True)
class TrainingTiming:
    """The seconds that each part of training takes for one run of a batch.

    Attributes:
        setup: Creating its environments and its model.
        warmup_step: One transition before `learning_starts`.
        step: One later transition, without the update.
        update: One gradient step or, on-policy, all epochs over one minibatch.
    """

    setup: float
    warmup_step: float
    step: float
    update: float


@dataclass(frozen=True)
class EvaluationTiming:
    """The seconds that one evaluation of one run takes.

    Attributes:
        fixed: Saving files, and creating and resetting environments.
        episodes: Its episodes, if they are as long as the random policy's.
    """

    fixed: float = 0.0
    episodes: float = 0.0


@dataclass(frozen=True)
class BatchTiming:
    """The measured cost of one run of a batch. It depends on the batch's size and families.

    Attributes:
        loading_seconds: The time of a minimal first run. In a new worker, it loads the engine.
        checkpoint_bytes: The size of a checkpoint without its stored transitions.
        model_bytes: The size of the saved model, or 0 if models are not saved.
        outcome: The outcome of a shortened run, as a sample of what a study stores.
    """

    training: TrainingTiming
    final_evaluation: EvaluationTiming
    periodic_evaluation: EvaluationTiming
    episodes: EpisodeSample
    loading_seconds: float
    checkpoint_bytes: int
    model_bytes: int
    outcome: Outcome

    @property
    def fixed_seconds(self) -> float:
        """The seconds that do not depend on a run's steps: its setup and its final evaluation."""
        return self.training.setup + self.final_evaluation.fixed + self.final_evaluation.episodes

    def predict_step_seconds(self, setup: Setup) -> float:
        """Return the seconds of one transition after `learning_starts`, with its updates."""
        update_rate = _get_update_rate(setup, self.episodes.mean_length)
        return self.training.step + update_rate * self.training.update

    def predict_phases(self, run: Run, first_step: int = 0) -> dict[str, float]:
        """Return the seconds of each phase of `run`, from `first_step` to its `last_step`."""
        setup = run.setup
        step_count = max(0, run.last_step - first_step)
        learning_starts = setup.settings.get("learning_starts", 0)
        warmup_count = min(step_count, max(0, learning_starts - first_step))
        learning_count = step_count - warmup_count
        update_count = learning_count * _get_update_rate(setup, self.episodes.mean_length)
        periodic_count = run.count_evaluations_due(run.last_step)
        periodic_count -= run.count_evaluations_due(min(first_step, run.last_step))
        final = self.final_evaluation
        periodic = self.periodic_evaluation
        return {
            "setup": self.training.setup + final.fixed + periodic_count * periodic.fixed,
            "warm-up": warmup_count * self.training.warmup_step,
            "collection": learning_count * self.training.step,
            "updates": update_count * self.training.update,
            "evaluation": final.episodes + periodic_count * periodic.episodes,
        }


def _get_update_rate(setup: Setup, episode_length: float) -> float:
    """Return the number of `TrainingTiming.update`s per transition."""
    settings = setup.settings
    n_envs: int = settings["n_envs"]
    if is_on_policy(setup.algorithm):
        rollout_size: int = settings["n_steps"] * n_envs
        if "n_epochs" not in settings:
            return 1 / min(rollout_size, _FULL_BATCH_TRANSITION_COUNT)
        return math.ceil(rollout_size / int(settings["batch_size"] or rollout_size)) / rollout_size
    if settings["gradient_steps"] < 0:
        return 1.0
    train_freq = settings["train_freq"]
    frequency, unit = (train_freq, "step") if isinstance(train_freq, int) else train_freq
    rollout_length = frequency * (episode_length if unit == "episode" else 1)
    return float(settings["gradient_steps"] / (rollout_length * n_envs))


class _SampleCompleteError(Exception):
    """Interrupts an engine or a rollout that has been timed for long enough."""


class _TimingSupervisor(DirectorySupervisor):
    """Records when an engine passes each point, and keeps its files in a temporary directory.

    Attributes:
        step_times: The time after each step of the training environments.
        evaluation_start_time: The time after the first step that follows `save_model`.
    """

    def __init__(self, options: Options, parent: Supervisor) -> None:
        super().__init__(options)
        self._parent = parent
        self.step_times: list[float] = []
        self.evaluation_start_time = math.inf
        self.model: Any = None
        self._timed_steps = 0
        self._first_stop_index = math.inf
        self._rollout_length = 1

    def stop_after_sample(self, first_index: int, rollout_length: int) -> None:
        """Stop once the whole rollouts from `step_times[first_index]` on take long enough."""
        self._first_stop_index = first_index
        self._rollout_length = rollout_length

    def send_heartbeat(self, steps: int | None = None) -> None:
        self._parent.send_heartbeat()
        now = time.perf_counter()
        if self.model is not None:
            self.evaluation_start_time = min(self.evaluation_start_time, now)
        if steps is None or steps <= self._timed_steps:
            return
        self._timed_steps = steps
        self.step_times.append(now)
        sample_length = len(self.step_times) - 1 - self._first_stop_index
        if sample_length > 0 and sample_length % self._rollout_length == 0:
            elapsed_seconds = now - self.step_times[int(self._first_stop_index)]
            is_last = sample_length >= _MAX_ROLLOUT_COUNT * self._rollout_length
            if is_last or elapsed_seconds > _TRAINING_SECONDS:
                raise _SampleCompleteError

    def notify(self, text: str) -> None:
        self._parent.notify(text)

    def save_model(self, run: Run, model: Any, wrappers: WrapperState) -> None:
        super().save_model(run, model, wrappers)
        self.model = model


class _TimeLimitWithResetLog(TimeLimit[Any, Any]):
    """A time limit that appends the start time and the end time of each reset to `reset_log`."""

    def __init__(self, env: Env, max_steps: int, reset_log: list[tuple[float, float]]) -> None:
        super().__init__(env, max_steps)
        self._append_to_log = reset_log.append  # A list would count as the wrapper's state.

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        start_time = time.perf_counter()
        result = super().reset(**kwargs)
        self._append_to_log((start_time, time.perf_counter()))
        return result


def time_batch(
    engine: Engine, options: Options, runs: Sequence[Run], supervisor: Supervisor
) -> Iterator[BatchTiming]:
    """Yield the timing of `runs`. With the first two arguments bound, it is a job's work."""
    # Any warning would be about the shortened settings, which are not the user's.
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):

        def create_supervisor(name: str) -> _TimingSupervisor:
            local_options = dataclasses.replace(
                options,
                output_directory=Path(directory, name),
                checkpoint_seconds=math.inf,
                tensorboard=False,  # A short run would log at every step.
            )
            return _TimingSupervisor(local_options, supervisor)

        sample_run = runs[len(runs) // 2]
        episodes = _sample_episodes(sample_run.setup.task, supervisor)
        start_time = time.perf_counter()
        _train_briefly(engine, _limit_episodes(sample_run, 1, 1, []), create_supervisor("first"))
        loading_seconds = time.perf_counter() - start_time
        training = _time_training(engine, runs, episodes, create_supervisor("training"))
        outcome, final, periodic = _time_evaluations(
            engine, sample_run, episodes, create_supervisor("evaluation")
        )
        checkpoint_bytes = count_directory_bytes(Path(directory, "evaluation/checkpoints"))
        model_bytes = count_directory_bytes(Path(directory, "evaluation/models"))
    yield BatchTiming(
        training, final, periodic, episodes, loading_seconds, checkpoint_bytes, model_bytes, outcome
    )


def count_directory_bytes(directory: Path) -> int:
    """Return the total size of the files under `directory`, which is 0 if it does not exist."""
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def _sample_episodes(task: Task, supervisor: Supervisor) -> EpisodeSample:
    lengths: list[int] = []
    step_count = 0

    def count_step() -> None:
        nonlocal step_count
        step_count += 1
        supervisor.send_heartbeat()
        timeout = _EPISODE_SECONDS if lengths else _FIRST_EPISODE_SECONDS
        if time.perf_counter() - start_time > timeout:
            raise _SampleCompleteError

    with contextlib.closing(task.make_checked()) as env:
        wrappers = [wrapper for wrapper in iterate_wrappers(env) if isinstance(wrapper, TimeLimit)]
        max_steps = min((wrapper._max_episode_steps for wrapper in wrappers), default=None)
        env.reset(seed=0)  # A simulator may connect or compile at its first reset.
        start_time = time.perf_counter()
        with contextlib.suppress(_SampleCompleteError):
            for seed in range(_MAX_EPISODE_COUNT):
                policy = create_random_policy(env.action_space, seed)
                (episode,) = collect_episodes(policy, [env], [seed], on_step=count_step)
                lengths.append(len(episode.rewards))
                if lengths == [max_steps] * 2:
                    break
        step_seconds = (time.perf_counter() - start_time) / step_count
    assumed_lengths = [max_steps or ENDLESS_TASK_STEPS]
    return EpisodeSample(lengths or assumed_lengths, bool(lengths), max_steps, step_seconds)


def _shorten_rollouts(setup: Setup, episodes: EpisodeSample) -> tuple[dict[str, Any], int, int]:
    """Return hyperparameters for short rollouts, the warm-up's length and a rollout's length.

    Lengths are steps per environment. An off-policy rollout has two, so that one has no update.
    """
    settings = setup.settings
    n_envs = settings["n_envs"]
    if is_on_policy(setup.algorithm):
        transition_count = _FULL_BATCH_TRANSITION_COUNT
        if "n_epochs" in settings:
            batch_size = settings["batch_size"] or settings["n_steps"] * n_envs
            transition_count = batch_size * math.ceil(_MIN_ROLLOUT_TRANSITION_COUNT / batch_size)
        length = max(2, min(settings["n_steps"], transition_count // n_envs))
        return {"n_steps": length}, 0, length
    warmup_length = _WARMUP_STEP_COUNT
    if settings["replay_buffer_class"]:  # HER samples only from episodes that have ended.
        episode_length = episodes.max_steps or settings["learning_starts"] / n_envs
        warmup_length = max(warmup_length, 2 * math.ceil(episode_length / 2))
    overrides = {"learning_starts": warmup_length * n_envs, "train_freq": 2, "gradient_steps": 1}
    return overrides, warmup_length, 2


def _replace_schedule(run: Run, steps_per_env: int, hyperparameters: dict[str, Any]) -> Run:
    setup = dataclasses.replace(
        run.setup,
        steps=steps_per_env * run.setup.settings["n_envs"],
        hyperparameters={**run.setup.hyperparameters, **hyperparameters},
        evaluations=1,
    )
    return dataclasses.replace(run, setup=setup, pause_at=None)


def _limit_episodes(
    run: Run, episode_count: int, max_steps: int, reset_log: list[tuple[float, float]]
) -> Run:
    task = run.setup.task
    time_limit = functools.partial(_TimeLimitWithResetLog, max_steps=max_steps, reset_log=reset_log)
    wrappers = (*task.wrappers, (time_limit, {}))
    setup = dataclasses.replace(
        run.setup, task=dataclasses.replace(task, wrappers=wrappers), eval_episodes=episode_count
    )
    return dataclasses.replace(run, setup=setup)


def _train_runs(engine: Engine, runs: Sequence[Run], supervisor: Supervisor) -> Outcome:
    """Train `runs`, and return the first one's outcome."""
    result = next(engine.train(runs, supervisor))
    if isinstance(result, Failure):
        raise TaskError(result.error)
    return result


def _train_briefly(engine: Engine, run: Run, supervisor: Supervisor) -> Outcome:
    """Train `run` for two steps and one update, then save and evaluate it."""
    overrides: dict[str, Any] = {"n_steps": 2}
    if not is_on_policy(run.setup.algorithm):
        has_custom_buffer = bool(
            run.setup.settings["replay_buffer_class"]
        )  # HER cannot sample yet.
        learning_starts = 2 * run.setup.settings["n_envs"] if has_custom_buffer else 0
        overrides = {"learning_starts": learning_starts, "train_freq": 2, "gradient_steps": 1}
    elif "n_epochs" in run.setup.settings:
        overrides["batch_size"] = 2 * run.setup.settings["n_envs"]
    return _train_runs(engine, [_replace_schedule(run, 2, overrides)], supervisor)


def _time_training(
    engine: Engine, runs: Sequence[Run], episodes: EpisodeSample, supervisor: _TimingSupervisor
) -> TrainingTiming:
    overrides, warmup_length, rollout_length = _shorten_rollouts(runs[0].setup, episodes)
    # The first off-policy update allocates memory. Other first rollouts are long enough to count.
    first_index = warmup_length + rollout_length if warmup_length else 0
    supervisor.stop_after_sample(first_index, rollout_length)
    steps_per_env = first_index + (_MAX_ROLLOUT_COUNT + 2) * rollout_length
    short_runs = [_replace_schedule(run, steps_per_env, overrides) for run in runs]
    start_time = time.perf_counter()
    with contextlib.suppress(_SampleCompleteError):
        _train_runs(engine, short_runs, supervisor)
        raise TaskError("Its training diverged in the first steps.")

    # Interval i follows step i, and includes an update if that step ends a rollout.
    intervals = np.diff(supervisor.step_times) / len(runs)
    rollouts = intervals[first_index:].reshape(-1, rollout_length)
    step_seconds = float(rollouts[:, :-1].mean())
    update_seconds = max(0.0, float(rollouts[:, -1].mean()) - step_seconds)
    warmup_seconds = float(intervals[1 : warmup_length - 1].mean()) if warmup_length else 0.0
    setup = short_runs[0].setup
    n_envs = setup.settings["n_envs"]
    updates_per_rollout = rollout_length * n_envs * _get_update_rate(setup, episodes.mean_length)
    return TrainingTiming(
        setup=(supervisor.step_times[0] - start_time) / len(runs),
        warmup_step=warmup_seconds / n_envs,
        step=step_seconds / n_envs,
        update=update_seconds / updates_per_rollout,
    )


def _time_evaluations(
    engine: Engine, run: Run, episodes: EpisodeSample, supervisor: _TimingSupervisor
) -> tuple[Outcome, EvaluationTiming, EvaluationTiming]:
    """Time the final and a periodic evaluation on truncated episodes, and scale them up."""
    episode_count = min(run.setup.eval_episodes, _MAX_EPISODE_COUNT)
    step_seconds = _ROLLOUTS_PER_EVALUATION * episode_count * episodes.step_seconds
    max_steps = int(_EPISODE_SECONDS / (step_seconds + _POLICY_STEP_SECONDS))
    max_steps = max(_MIN_EPISODE_STEPS, max_steps)
    timed_length = statistics.fmean(min(length, max_steps) for length in episodes.lengths)
    reset_log: list[tuple[float, float]] = []

    def split_elapsed_time(start_time: float) -> EvaluationTiming:
        end_time = time.perf_counter()
        first_step_time = min(supervisor.evaluation_start_time, end_time)
        reset_seconds = sum(end - start for start, end in reset_log if start > first_step_time)
        stepping_seconds = end_time - first_step_time - reset_seconds
        count_ratio = run.setup.eval_episodes / episode_count
        return EvaluationTiming(
            fixed=first_step_time - start_time + count_ratio * reset_seconds,
            episodes=count_ratio * stepping_seconds * episodes.mean_length / timed_length,
        )

    short_run = _limit_episodes(run, episode_count, max_steps, reset_log)
    outcome = _train_briefly(engine, short_run, supervisor)
    final = split_elapsed_time(supervisor.step_times[-1])
    if run.setup.evaluations == 1 or supervisor.model is None:
        return outcome, final, EvaluationTiming()
    supervisor.evaluation_start_time = math.inf
    start_time = time.perf_counter()
    run_periodic_evaluation(short_run, 0, supervisor.model, EpisodeLog(), supervisor)
    return outcome, final, split_elapsed_time(start_time)
