"""Takes an action range from a trained agent, and finds the ranges that would cost it return."""

import copy
import dataclasses
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from ..analysis.results import DEFAULT_MARGIN
from ..diagnose.envs import open_envs
from ..diagnose.evaluator import PolicyEvaluator
from ..diagnose.sources import LoadedModel, load_with_preprocessing
from ..engines.evaluation import AgentRollout, derive_evaluation_seeds, evaluate_agent
from ..environments import Task
from ..environments.task import Bounds
from ..errors import InputError
from ..evaluation import compute_random_returns
from ..execution.messages import pickle_for_worker
from ..heads import ActionBox
from ..sb3.agent import Agent
from ..sb3.preprocessing import Statistics
from ..sb3.stages import FrameStack
from .probe import Dimension, round_bounds
from .ranges import create_range, get_unsaturated_range, suggest_narrow_ranges

_EPISODE_COUNT = 6
_TAIL_PROBABILITY = 0.005
#: A range is this many times as wide as the agent's actions, and the box at least as much wider.
_WIDTH_FACTOR = 2
_MIN_WIDTH_FRACTION = 1e-3


@dataclass(frozen=True)
class AgentFindings:
    """What rollouts of a trained agent have shown.

    Attributes:
        has_learned: Whether it beats a random policy. If not, it says nothing about any range.
        mean_return: Its deterministic return in the task's own box.
        ranges: Each narrower range that costs it no return, with its return on the same episodes
            when clamped to that range. The first is the one to suggest.
    """

    has_learned: bool
    mean_return: float
    ranges: dict[Bounds, float]


def load_agent(
    model: BaseAlgorithm | str | Path, vec_normalize: Statistics | None, task: Task
) -> LoadedModel:
    """Return `model` with its preprocessing for `task`, in a form that a worker can receive."""
    if not isinstance(model, BaseAlgorithm | str | Path):
        raise InputError(f"model must be an SB3 model or its path, but is {model!r}.")
    source = model if isinstance(model, BaseAlgorithm) else Path(model)
    loaded = load_with_preprocessing(source, task.make, (), vec_normalize)
    preprocessing = loaded.preprocessing
    if task.normalize_observations and not preprocessing.has_normalization:
        raise InputError(
            "normalize_observations is set, but model has no observation statistics. Pass its "
            "VecNormalize, or that wrapper's saved file, as vec_normalize."
        )
    if task.frame_stack > 1 and not preprocessing.has_frame_stack:
        vec_stages = [*preprocessing.vec_stages, FrameStack(task.frame_stack)]
        preprocessing = dataclasses.replace(preprocessing, vec_stages=vec_stages)
    # Environments, loggers and buffers may be large or unpicklable, and rollouts do not use them.
    detached_model: Any = copy.copy(loaded.model)
    for name in detached_model._excluded_save_params():
        if name != "policy" and name in vars(detached_model):
            setattr(detached_model, name, None)
    detached_model.policy = pickle.loads(pickle_for_worker(loaded.model.policy, "model")).cpu()
    named_task = dataclasses.replace(loaded.task, name=task.name)
    return LoadedModel(detached_model, preprocessing, named_task)


def inspect_agent(loaded: LoadedModel, dimensions: Sequence[Dimension], seed: int) -> AgentFindings:
    """Take a range from one set of episodes, and test it and the probe's ranges on another."""
    agent = Agent.from_model(loaded.model)  # The environments apply the preprocessing.
    all_seeds = derive_evaluation_seeds(seed, 2 * _EPISODE_COUNT)
    fitting_seeds = all_seeds[:_EPISODE_COUNT]
    test_seeds = all_seeds[_EPISODE_COUNT:]
    with open_envs(loaded, _EPISODE_COUNT, None) as envs:
        stochastic = evaluate_agent(agent, envs, fitting_seeds, deterministic=False)
        deterministic = evaluate_agent(agent, envs, test_seeds, deterministic=True)
        random_returns = compute_random_returns(envs[0], test_seeds)
        evaluator = PolicyEvaluator(
            agent, envs, test_seeds, deterministic, stochastic.returns, random_returns
        )
        mean_return = float(deterministic.returns.mean())
        # In a very wide box, even a constant action is far better than a random policy.
        baseline_returns = max(random_returns, evaluator.center_returns, key=np.mean)
        if not evaluator.has_learned_over(baseline_returns):
            return AgentFindings(False, mean_return, {})
        min_return = mean_return - DEFAULT_MARGIN * (mean_return - baseline_returns.mean())

        def select_harmless_ranges(ranges: Iterable[Bounds | None]) -> dict[Bounds, float]:
            returns = {}
            for action_range in filter(None, ranges):
                limits = agent.box.to_unit(torch.tensor(action_range, dtype=agent.box.low.dtype))
                returns[action_range], _ = evaluator.evaluate_clamped(*limits.numpy())
            return {key: value for key, value in returns.items() if value >= min_return}

        own_range = _fit_range(stochastic, agent.box, dimensions)
        # An agent's actions may lie far beyond where the actuators saturate.
        ranges = select_harmless_ranges([get_unsaturated_range(dimensions), own_range])
        if not ranges:
            ranges = select_harmless_ranges(reversed(suggest_narrow_ranges(dimensions)))
    return AgentFindings(True, mean_return, ranges)


def _fit_range(
    rollout: AgentRollout, box: ActionBox, dimensions: Sequence[Dimension]
) -> Bounds | None:
    """Return a range with room around the sampled actions, or None if they fill the box."""
    probabilities = [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY]
    unit_limits = np.quantile(rollout.actions.numpy(), probabilities, axis=0)
    limits = box.to_env_action(torch.tensor(unit_limits)).reshape(2, -1).T.tolist()
    intervals = []
    for dimension, (lowest, highest) in zip(dimensions, limits, strict=True):
        low, high = dimension.bounds
        width = max(_WIDTH_FACTOR * (highest - lowest), _MIN_WIDTH_FRACTION * (high - low))
        if _WIDTH_FACTOR * width >= high - low:
            intervals.append(dimension.bounds)
            continue
        centre = (lowest + highest) / 2
        rounded_low, rounded_high = round_bounds(centre - width / 2, centre + width / 2)
        intervals.append((max(low, rounded_low), min(high, rounded_high)))
    return create_range(dimensions, intervals)
