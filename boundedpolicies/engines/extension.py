"""Decides when a run can continue from the checkpoint of a shorter run with the same settings."""

from stable_baselines3.common.type_aliases import TrainFrequencyUnit

from ..environments.episodes import EpisodeLog
from .algorithms import is_on_policy, plan_last_rollout
from .run import Run, Setup


def find_length_dependence(run: Run) -> str | None:
    """Describe the hyperparameter, if any, through which `steps` affects the earlier steps."""
    if names := run.setup.schedule_names:
        return f"a longer run would stretch the schedule of {' and '.join(names)}"
    train_freq = run.setup.settings.get("train_freq")
    if isinstance(train_freq, tuple) and train_freq[1] in ("episode", TrainFrequencyUnit.EPISODE):
        return f"train_freq = {train_freq!r} counts episodes, so the last rollout is cut short"
    return None


def get_unextensible_reason(run: Run, earlier_steps: int) -> str | None:
    """Describe why `run` cannot continue its version with `earlier_steps`, or return None."""
    if reason := find_length_dependence(run):
        return reason
    steps = run.setup.steps
    evaluations = run.setup.evaluations
    if steps % earlier_steps and steps < evaluations * earlier_steps:
        return (
            f"{evaluations = } would need evaluations at steps that the runs have passed, unless "
            f"steps is a multiple of {earlier_steps:,}"
        )
    return None


def is_regular_step(setup: Setup, step: int) -> bool:
    """Whether a run of `setup` reaches `step` through rollouts of the regular length only.

    `step` is that of a shorter run's checkpoint. An on-policy run resizes its last rollout.
    """
    if not is_on_policy(setup.algorithm):
        return True
    n_steps = setup.settings["n_steps"]
    n_envs = setup.settings["n_envs"]
    last_rollout_start, _ = plan_last_rollout(setup.steps, n_steps, n_envs, batch_size=None)
    return bool(step <= last_rollout_start and step % (n_steps * n_envs) == 0)


def respace_evaluations(log: EpisodeLog, saved_steps: int, steps: int) -> None:
    """Keep those evaluations of a run of `saved_steps` that a run of `steps` also has."""
    stride = steps // saved_steps
    log.evaluations = log.evaluations[stride - 1 :: stride]
