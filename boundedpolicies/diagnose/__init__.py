"""Measures the effect of the action bounds on a trained agent, and recommends a remedy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped

from ..analysis.results import RESULTS_FILE_NAME
from ..engines.evaluation import AgentRollout, derive_evaluation_seeds, evaluate_agent
from ..environments import Env, EnvFactory
from ..errors import InputError
from ..evaluation import compute_random_returns
from ..sb3.agent import Agent
from ..sb3.measures import compute_action_histogram, compute_diagnostic_measures
from ..sb3.preprocessing import Statistics
from .diagnosis import Diagnosis
from .envs import open_envs
from .evaluator import PolicyEvaluator
from .monitor_returns import record_monitor_returns
from .next_call import format_pick_call
from .sources import LoadedModel, find_cell_model, load_cell, load_with_preprocessing
from .verdicts import Problem, detect_mismatch, find_problems

__all__ = ["Diagnosis", "Problem", "diagnose", "load_cell"]


def diagnose(
    model: BaseAlgorithm | str | Path,
    env: str | Env | EnvFactory | None = None,
    *,
    wrappers: Sequence[Any] = (),
    vec_normalize: Statistics | None = None,
    episodes: int = 10,
    seed: int = 0,
    distribution: str | None = None,
    spread: float | None = None,
) -> Diagnosis:
    """Roll out any SB3 model with a Box action space, and report problems with its bounds.

    Loading a file runs its pickled code.

    Args:
        model: A model or its file, or the directory of an RL Zoo run or of a study. In a study,
            `env`, `distribution`, `spread` and `seed` select the cell.
        env: A Gymnasium id, an environment, or a function that returns one. By default, the task
            that a study or RL Zoo saved with the model.
        wrappers: Each a class or "module:Class", alone or paired with its keyword arguments.
        vec_normalize: The `VecNormalize` that the model was trained under, with any
            `VecFrameStack` around it; its saved file; or False for none. By default, that of the
            model's environment, or the one that a study or RL Zoo saved beside its file.
        episodes: The number of episodes for each return.
        seed: The seed from which the episodes' seeds are derived.
        distribution: In a study, the cell's family.
        spread: In a study, the cell's spread, as σ ÷ action range.

    Returns:
        The measures of each action dimension, the mean returns and the detected problems.
    """
    if episodes < 1 or seed < 0:
        raise InputError(f"Expected episodes >= 1 and seed >= 0, but got {episodes=} and {seed=}.")
    source = model if isinstance(model, BaseAlgorithm) else Path(model)
    if isinstance(source, Path) and (source / RESULTS_FILE_NAME).exists():
        env_name = None if env is None else str(env)
        source = find_cell_model(source, env_name, distribution, seed, spread)
        env = None
    elif distribution or spread:
        raise InputError(
            f"{distribution=} and {spread=} select a cell of a study, but {model=} is not a "
            "study's output directory."
        )
    loaded = load_with_preprocessing(source, env, wrappers, vec_normalize)
    agent = Agent.from_model(loaded.model)  # The environments apply the preprocessing.
    seeds = derive_evaluation_seeds(seed, episodes)

    with open_envs(loaded, episodes, env if isinstance(env, gym.Env) else None) as envs:
        with record_monitor_returns(envs) as monitor_returns:
            stochastic = evaluate_agent(agent, envs, seeds, deterministic=False)
        with record_monitor_returns(envs[:1]) as random_monitor_returns:
            random_returns = compute_random_returns(envs[0], seeds)
        deterministic = evaluate_agent(agent, envs, seeds, deterministic=True)
        dimensions = _measure_dimensions(agent, stochastic)
        # If the environment differs from training, the actions are no evidence about the bounds.
        if mismatch := detect_mismatch(loaded.model, monitor_returns, random_monitor_returns):
            problems = [mismatch]
        else:
            evaluator = PolicyEvaluator(
                agent, envs, seeds, deterministic, stochastic.returns, random_returns
            )
            problems = find_problems(loaded.model, evaluator, dimensions, _format_pick_call(loaded))
        has_normalize_wrapper = is_wrapped(envs[0], gym.wrappers.NormalizeObservation)
    return Diagnosis(
        algorithm=type(loaded.model).__name__,
        distribution=agent.head.name if agent.stochastic else "a deterministic policy",
        episodes=episodes,
        normalised=loaded.preprocessing.has_normalization or has_normalize_wrapper,
        dimensions=dimensions,
        returns={
            "deterministic": float(deterministic.returns.mean()),
            "stochastic": float(stochastic.returns.mean()),
            "random": float(random_returns.mean()),
        },
        problems=problems,
    )


def _measure_dimensions(agent: Agent, stochastic: AgentRollout) -> pd.DataFrame:
    """Return one row of measures for each action dimension with low < high."""
    measures = compute_diagnostic_measures(stochastic.distribution, agent.head)
    dimensions = pd.DataFrame(measures, index=agent.box.variable_dimensions)
    dimensions["low"] = agent.box.select_variable_dimensions(agent.box.low).numpy()
    dimensions["high"] = agent.box.select_variable_dimensions(agent.box.high).numpy()
    dimensions["histogram"] = list(compute_action_histogram(stochastic.actions))
    return dimensions if agent.stochastic else dimensions.drop(columns=["log_density", "overshoot"])


def _format_pick_call(loaded: LoadedModel) -> str | None:
    agent = Agent.from_model(loaded.model, loaded.preprocessing.vec_normalizers)
    return format_pick_call(loaded.model, agent, loaded.task, loaded.preprocessing.vec_stages)
