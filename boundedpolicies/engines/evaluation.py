"""Evaluates a trained agent on held-out episodes, and computes a run's `Outcome`."""

import contextlib
import functools
import importlib.metadata
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from ..distributions import BoundedDistribution, Noise
from ..environments import Env, Task
from ..environments.batch import open_env_batch
from ..environments.episodes import EpisodeLog, derive_episode_seed
from ..environments.vector.evaluation import VectorEvaluationBatch
from ..environments.wrapper_state import WrapperState, prepare_for_evaluation
from ..errors import DivergedError
from ..evaluation import (
    EnvBatch,
    SerialEnvBatch,
    collect_episodes,
    compute_random_returns,
    create_random_policy,
    derive_action_seed,
)
from ..evaluation.wrappers import TimeLimit, iterate_wrappers
from ..heads.box import check_not_nan
from ..sb3.agent import Agent
from ..sb3.measures import Array, compute_action_histogram, compute_bound_measures
from .frame_stack import prepare_agent
from .protocols import Supervisor
from .run import Outcome, Run

#: The step at which an evaluation episode is truncated if the task has no `TimeLimit`.
MAX_EPISODE_STEPS = 100_000
#: The step limit instead, if a random policy's episode exceeds `MAX_EPISODE_STEPS`.
ENDLESS_TASK_STEPS = 10_000

_MAX_ENV_COUNT = 10
_RANDOM_EPISODE_COUNT = 3
_CURVE_POINT_COUNT = 20
_EVALUATION_TAG = "eval/mean_reward"  # That of SB3's `EvalCallback`.
_PACKAGE_NAMES = ("boundedpolicies", "torch", "stable-baselines3", "gymnasium", "mujoco", "optuna")


@dataclass(frozen=True)
class AgentRollout:
    """The results of several evaluation episodes.

    Attributes:
        returns: The undiscounted return of each episode, with shape (n_episodes,).
        distribution: The action distribution at every visited state, with the shape of `actions`.
        actions: The policy's actions on [−1, 1], with shape (n_states, n_action_dimensions).
    """

    returns: Array
    distribution: BoundedDistribution
    actions: Tensor


@contextlib.contextmanager
def open_evaluation_envs(
    task: Task,
    episodes: int,
    wrappers: WrapperState | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> Iterator[list[Env]]:
    """Yield environments whose episodes are finite, and close them afterwards.

    Args:
        task: The task to instantiate.
        episodes: The number of episodes. There is one environment for each, up to 10.
        wrappers: The wrappers' state after training, which is restored and frozen.
        on_step: Called after each step of the rollout that finds an episode's step limit.
    """
    with contextlib.ExitStack() as stack:
        envs = [
            stack.enter_context(contextlib.closing(task.make_checked()))
            for _ in range(min(episodes, _MAX_ENV_COUNT))
        ]
        yield _prepare_envs(envs, wrappers, on_step)


@contextlib.contextmanager
def open_evaluation_batch(
    task: Task, episodes: int, wrappers: WrapperState, on_step: Callable[[], None]
) -> Iterator[EnvBatch]:
    """Yield a batch that equals `open_evaluation_envs`, and is vectorised if the task allows it."""
    env_count = min(episodes, _MAX_ENV_COUNT)
    # `prepare_agent` stacks frames in a wrapper around each environment.
    if task.is_vectorized and task.frame_stack == 1:
        with contextlib.closing(VectorEvaluationBatch(task, env_count, wrappers)) as vector_batch:
            vector_batch.step_limit = _measure_episode_limit(vector_batch, on_step)
            yield vector_batch
        return
    with open_env_batch([task], env_count, vectorize=task.frame_stack == 1) as batch:
        if isinstance(batch, SerialEnvBatch):
            yield SerialEnvBatch(_prepare_envs(batch.envs, wrappers, on_step))
        else:
            yield batch


def _prepare_envs(
    envs: Sequence[Env], wrappers: WrapperState | None, on_step: Callable[[], None]
) -> list[Env]:
    step_limit = _find_episode_limit(envs[0], on_step)
    if wrappers is not None:
        for env in envs:
            prepare_for_evaluation(env, wrappers)
    return [TimeLimit(env, step_limit) if step_limit else env for env in envs]


def _prepare_batch_agent(model: BaseAlgorithm, batch: EnvBatch) -> tuple[Agent, EnvBatch]:
    agent, envs = prepare_agent(model, batch.envs)
    return agent, SerialEnvBatch(envs) if isinstance(batch, SerialEnvBatch) else batch


def _find_episode_limit(env: Env, on_step: Callable[[], None]) -> int | None:
    """Return the step at which to truncate episodes, or None if `env` has a `TimeLimit`."""
    if any(isinstance(wrapper, TimeLimit) for wrapper in iterate_wrappers(env)):
        return None
    return _measure_episode_limit(SerialEnvBatch([env]), on_step)


def _measure_episode_limit(batch: EnvBatch, on_step: Callable[[], None]) -> int:
    policy = create_random_policy(batch.envs[0].action_space, 1)
    (episode,) = collect_episodes(
        policy, batch, [1], max_steps=MAX_EPISODE_STEPS + 1, on_step=on_step
    )
    return ENDLESS_TASK_STEPS if len(episode.rewards) > MAX_EPISODE_STEPS else MAX_EPISODE_STEPS


def derive_evaluation_seeds(seed: int, episodes: int) -> list[int]:
    """Return the reset seed of each of `episodes` evaluation episodes of the run with `seed`."""
    return [derive_episode_seed(seed, index, evaluation=True) for index in range(episodes)]


def evaluate_agent(
    agent: Agent,
    envs: EnvBatch | Sequence[Env],
    seeds: Sequence[int],
    deterministic: bool,
    on_step: Callable[[], None] = lambda: None,
    transform_actions: Callable[[Tensor], Tensor] = lambda action: action,
    use_mean: bool = False,
) -> AgentRollout:
    """Collect one episode for each seed, stepping the environments in parallel.

    Args:
        agent: The trained agent.
        envs: The result of `open_evaluation_batch` or of `open_evaluation_envs`.
        seeds: The reset seed of each episode. The first also seeds the action noise.
        deterministic: Whether to execute the deterministic action, and not a sample.
        on_step: Called after each step.
        transform_actions: Applied to each batch of actions on [−1, 1] before it is executed.
        use_mean: Whether the deterministic action is the mean, and not that of `predict`.
    """
    agent.policy.set_training_mode(False)
    noise = Noise(torch.Generator(agent.policy.device).manual_seed(derive_action_seed(seeds[0])))
    distributions: list[BoundedDistribution] = []
    unit_actions: list[Tensor] = []
    lstm_states = None

    def get_actions(observations: list[Any], active_indices: list[int], step: int) -> Array:
        nonlocal lstm_states
        distribution, lstm_states = agent.get_distribution(
            stack_observations(observations), lstm_states if step else None
        )
        if not deterministic:
            action = agent.sample_action(distribution, step, noise)
        elif use_mean:
            action = distribution.mean
        else:
            action = agent.head.get_deterministic_action(distribution)
        # Indexing with a list costs several times as much as with a slice.
        rows = slice(None) if len(active_indices) == len(observations) else active_indices
        distributions.append(distribution.map(operator.itemgetter(rows)))
        unit_actions.append(action[rows])
        return agent.box.to_env_action(check_not_nan(transform_actions(action).cpu())).numpy()

    episodes = collect_episodes(get_actions, envs, seeds, on_step=on_step)
    return AgentRollout(
        returns=np.array([episode.total_reward for episode in episodes]),
        distribution=distributions[0].concatenate(distributions[1:]).map(Tensor.cpu),
        actions=torch.cat(unit_actions).cpu(),
    )


def stack_observations(observations: Sequence[Any]) -> Any:
    """Return arrays, or dictionaries of arrays, as one batch."""
    if isinstance(observations[0], dict):
        return {key: np.stack([obs[key] for obs in observations]) for key in observations[0]}
    return np.array(observations)


def run_periodic_evaluation(
    run: Run, step: int, model: BaseAlgorithm, log: EpisodeLog, supervisor: Supervisor
) -> None:
    """Evaluate `model` once, and append its mean return to `log` for each evaluation due by `step`.

    The value is None if the model has diverged.
    """
    on_step = supervisor.send_heartbeat
    seeds = derive_evaluation_seeds(run.seed, run.setup.eval_episodes)
    mean_return = None
    with (
        open_evaluation_batch(run.setup.task, len(seeds), log.wrappers, on_step) as batch,
        contextlib.suppress(DivergedError),
    ):
        agent, batch = _prepare_batch_agent(model, batch)
        use_mean = run.setup.curve_statistic == "mean"
        rollout = evaluate_agent(agent, batch, seeds, True, on_step, use_mean=use_mean)
        mean_return = float(rollout.returns.mean())
        supervisor.log_scalars(run, step, {_EVALUATION_TAG: mean_return})
    missing_count = run.count_evaluations_due(step) - len(log.evaluations)
    log.evaluations += [mean_return] * missing_count


def compute_outcome(
    run: Run,
    model: BaseAlgorithm | None,
    logs: Sequence[EpisodeLog],
    engine: str,
    seconds: float,
    supervisor: Supervisor,
) -> Outcome:
    """Save and evaluate a run after training.

    Args:
        run: The run that was trained.
        model: Its model, or None if training diverged.
        logs: The log of each training environment.
        engine: The name of the engine that trained it.
        seconds: The CPU time of its training.
        supervisor: Saves the model, and receives heartbeats.
    """
    if model is not None:
        supervisor.save_model(run, model, logs[0].wrappers)
    on_step = supervisor.send_heartbeat
    seeds = derive_evaluation_seeds(run.seed, run.setup.eval_episodes)
    measures: dict[str, float] = {}
    histograms: Array = np.empty((1, 0))
    with open_evaluation_batch(run.setup.task, len(seeds), logs[0].wrappers, on_step) as batch:
        # One instance suffices, and a serial task may have state that outlasts an episode.
        random_env = batch.envs[0] if isinstance(batch, SerialEnvBatch) else batch
        random_returns = compute_random_returns(random_env, seeds[:_RANDOM_EPISODE_COUNT], on_step)
        if model is not None:
            with contextlib.suppress(DivergedError):
                measures, histograms = _compute_measures(run, model, batch, seeds, on_step)
    random_return = float(random_returns.mean())
    base_measures = dict.fromkeys(("return", "random_return"), random_return)
    if run.setup.evaluates_all_actions:
        base_measures["mean_action_return"] = random_return
    base_measures["seconds"] = seconds
    base_measures["steps"] = run.last_step if model is None else model.num_timesteps
    has_diverged = not measures
    measures = base_measures | measures
    uses_mean = run.setup.curve_statistic == "mean" and run.setup.evaluates_all_actions
    final_key = "mean_action_return" if uses_mean else "return"
    if not has_diverged:
        supervisor.log_scalars(run, int(measures["steps"]), {_EVALUATION_TAG: measures[final_key]})
    evaluations = []
    if run.setup.evaluations > 1:
        evaluations = [random_return if value is None else value for value in logs[0].evaluations]
        evaluation_count = run.count_evaluations_due(run.last_step) + 1
        evaluations += [measures[final_key]] * (evaluation_count - len(evaluations))
        measures["area"] = float(np.mean(evaluations))
    return Outcome(
        status="diverged" if has_diverged else "ok",
        engine=engine,
        measures=measures,
        curve=_compute_training_curve(run, logs),
        histogram=histograms.mean(axis=0).round(4).tolist(),
        versions=get_package_versions(),
        evaluations=evaluations,
        histograms=histograms.round(4).ravel().tolist() if len(histograms) > 1 else [],
    )


def _compute_measures(
    run: Run, model: BaseAlgorithm, batch: EnvBatch, seeds: list[int], on_step: Callable[[], None]
) -> tuple[dict[str, float], Array]:
    agent, batch = _prepare_batch_agent(model, batch)
    deterministic = evaluate_agent(agent, batch, seeds, True, on_step)
    measures = {
        "return": deterministic.returns.mean(),
        "return_std": deterministic.returns.std(),
        "temperature": _get_temperature(model),
    }
    if run.setup.evaluates_all_actions:
        stochastic = evaluate_agent(agent, batch, seeds, False, on_step)
        mean_action = deterministic
        if not _predicts_mean(agent):
            mean_action = evaluate_agent(agent, batch, seeds, True, on_step, use_mean=True)
        measures["mean_action_return"] = mean_action.returns.mean()
        measures["stochastic_return"] = stochastic.returns.mean()
        distribution = stochastic.distribution
        sampled_actions = stochastic.actions
    else:
        distribution = deterministic.distribution
        noise = Noise(torch.Generator().manual_seed(derive_action_seed(seeds[0])))
        sampled_actions = distribution.rsample(noise=noise)
    measures |= {
        name: values.mean() for name, values in compute_bound_measures(distribution).items()
    }
    if not np.isfinite(list(measures.values())).all():
        raise DivergedError
    float_measures = {name: float(value) for name, value in measures.items()}
    return float_measures, compute_action_histogram(sampled_actions)


def _predicts_mean(agent: Agent) -> bool:
    """Whether the deterministic action is the mean in every dimension."""
    head = agent.head
    statistics = {head.deterministic or cls.deterministic_statistic for cls in head.families}
    return statistics == {"mean"}


def _get_temperature(model: BaseAlgorithm) -> float:
    """Return the entropy coefficient, whether learned or fixed. It is 0 if absent, as in TRPO."""
    log_ent_coef = getattr(model, "log_ent_coef", None)
    return float(
        getattr(model, "ent_coef", 0) if log_ent_coef is None else log_ent_coef.detach().exp()
    )


def _compute_training_curve(run: Run, logs: Sequence[EpisodeLog]) -> list[float | None]:
    """Return the mean return of the episodes that ended in each equal interval of the steps."""
    bins: list[list[float]] = [[] for _ in range(_CURVE_POINT_COUNT)]
    for log in logs:
        for step, episode_return in log.finished:
            bin_index = (step * len(logs) - 1) * _CURVE_POINT_COUNT // run.setup.steps
            bins[min(bin_index, _CURVE_POINT_COUNT - 1)].append(episode_return)
    return [float(np.mean(returns)) if returns else None for returns in bins]


@functools.cache
def get_package_versions() -> str:
    """Return the versions of the packages that affect results, as "name version, ..."."""
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGE_NAMES)
