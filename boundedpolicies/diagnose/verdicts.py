"""The rules that detect problems in an agent's rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from ..analysis.comparisons import OVERSHOOT_THRESHOLD
from ..analysis.differences import Sample, estimate_difference, has_learned
from ..analysis.statistics import format_interval
from ..sb3.agent import Agent
from .evaluator import AMPLIFICATION_FACTOR, PolicyEvaluator
from .remedies import choose_overshoot_remedy

#: A dimension is saturated above this boundary mass.
_SATURATION_THRESHOLD = 0.3
#: A dimension's box is oversized below this fraction in use.
_MIN_FRACTION_IN_USE = 0.1

_RECENT_EPISODE_COUNT = 10
#: A mismatch replaces every other finding, so its test has a tenth of the significance level.
_MISMATCH_LEVEL_DIVISOR = 10
#: Saturated actions are clamped to this half-width on [−1, 1], to measure what the bounds gain.
_INNER_HALF_WIDTH = 0.8
#: Above this realised spread, saturation is attributed to the noise.
_LARGE_SPREAD = 0.25
#: The fraction of a trivial policy's gain over the box's centre that an agent must reach.
_MIN_GAIN_FRACTION = 0.5
#: The same for the verdict "healthy", if the model has had no gradient update.
_MIN_GAIN_FRACTION_WITHOUT_UPDATES = 0.99


@dataclass(frozen=True)
class Problem:
    """A problem that `diagnose` detected.

    Attributes:
        kind: "mismatch", "unlearned", "saturated" or "oversized-box".
        dimensions: The indices of the affected action dimensions.
        finding: A description of the evidence.
        advice: A description of the recommended remedy.
        call: Python source for the next step, in the variables `model` and `env`, or None.
    """

    kind: str
    dimensions: list[int]
    finding: str
    advice: str
    call: str | None = None


def detect_mismatch(
    model: BaseAlgorithm,
    returns_by_depth: Sequence[Sequence[float]],
    random_returns_by_depth: Sequence[Sequence[float]],
) -> Problem | None:
    """Detect a significant loss of over half of the gain in the agent's last training episodes.

    Args:
        model: Its `ep_info_buffer` holds the training returns.
        returns_by_depth: The stochastic policy's returns, at each depth of the wrapper stack where
            the training returns may have been measured. The loss must show at all of them.
        random_returns_by_depth: The same for a random policy.
    """
    training_returns = [episode["r"] for episode in model.ep_info_buffer or ()]
    training = Sample.from_returns(training_returns[-_RECENT_EPISODE_COUNT:])

    def is_significantly_lower(returns: Sequence[float], random_returns: Sequence[float]) -> bool:
        if not (returns and random_returns):  # No episode passed through this depth.
            return True
        if not has_learned(training, Sample.from_returns(random_returns)):
            return False
        current = Sample.from_returns(returns)
        change = estimate_difference(current, training, _MISMATCH_LEVEL_DIVISOR).interval
        training_gain = training.returns.mean() - np.mean(random_returns)
        return bool(change.high < 0 and change.mean < -training_gain / 2)

    if not any(returns_by_depth):
        return None
    if not all(map(is_significantly_lower, returns_by_depth, random_returns_by_depth, strict=True)):
        return None
    return Problem(
        "mismatch",
        [],
        f"the environment may differ from training. The last training episodes returned "
        f"{training.returns.mean():,.4g}, and these {np.mean(returns_by_depth[0]):,.4g}.",
        "the VecNormalize statistics, wrappers and arguments that it was trained with.",
    )


def find_problems(
    model: BaseAlgorithm,
    evaluator: PolicyEvaluator,
    dimensions: pd.DataFrame,
    pick_call: str | None,
) -> list[Problem]:
    """Return the problems of an agent whose environment matches that of its training.

    Args:
        model: The diagnosed model.
        evaluator: Its agent, and that agent's rollouts.
        dimensions: One row of measures for each action dimension.
        pick_call: The call of `pick` to suggest, if the algorithm has one.
    """
    has_updates = model._n_updates > 0
    wide_dimensions = evaluator.agent.box.placeholder_dimensions
    reason = _get_unlearned_reason(evaluator)
    problems: list[Problem | None] = []
    if not (reason and wide_dimensions):  # No other family would fix a box that is far too wide.
        problems.append(_detect_saturation(model, evaluator, dimensions, pick_call, reason is None))
    if reason is None:
        problems.append(_detect_oversized_box(evaluator, dimensions, pick_call))
    if not (reason or has_updates or any(problems)):
        reason = _get_untrained_reason(evaluator)
    if reason:
        problems.insert(0, _create_unlearned_problem(reason, wide_dimensions, pick_call))
    return [problem for problem in problems if problem]


def _get_unlearned_reason(evaluator: PolicyEvaluator) -> str | None:
    """Return why the agent's returns are no evidence of learning, or None if they are.

    On paired episodes, any small offset in a useful direction significantly beats the centre of the
    box, and half of all untrained networks have one. So the size of the gain is tested too.
    """
    if not evaluator.has_learned_over(evaluator.random_returns):
        return "it does not clearly beat a random policy"
    is_noise_dominated = _is_noise_dominated(evaluator)
    if is_noise_dominated and evaluator.agent.box.placeholder_dimensions:
        return "its noise costs over half of its gain over a random policy"
    center_returns = evaluator.center_returns
    if not evaluator.has_learned_over(center_returns):
        return (
            "it does not clearly beat the box's centre as a constant action, which returns "
            f"{center_returns.mean():,.4g}"
        )
    if reason := _compare_with_trivial_policies(evaluator, _MIN_GAIN_FRACTION):
        return reason
    if not is_noise_dominated:
        return None
    if not evaluator.has_learned_over(evaluator.best_constant_returns):
        return (
            "it does not clearly beat a constant action, and its noise costs over half of its gain "
            "over a random policy"
        )
    return None


def _get_untrained_reason(evaluator: PolicyEvaluator) -> str | None:
    """Apply stricter tests to weights that may be initial ones, which can do well by chance."""
    reason = _compare_with_trivial_policies(evaluator, _MIN_GAIN_FRACTION_WITHOUT_UPDATES)
    if reason is None and _is_noise_dominated(evaluator):
        reason = "its noise costs over half of its gain over a random policy"
    if reason is None:
        return None
    return f"it has had no gradient update, and {reason}"


def _is_noise_dominated(evaluator: PolicyEvaluator) -> bool:
    random_mean = evaluator.random_returns.mean()
    deterministic_gain = evaluator.deterministic.returns.mean() - random_mean
    return bool(evaluator.stochastic_returns.mean() - random_mean < deterministic_gain / 2)


def _compare_with_trivial_policies(evaluator: PolicyEvaluator, min_fraction: float) -> str | None:
    center_mean = evaluator.center_returns.mean()
    gain = evaluator.deterministic.returns.mean() - center_mean
    baselines = {
        "a constant action": evaluator.best_constant_returns.mean(),
        f"{AMPLIFICATION_FACTOR} times its own action": evaluator.amplified_returns.mean(),
    }
    name = max(baselines, key=baselines.__getitem__)
    if gain >= min_fraction * (baselines[name] - center_mean):
        return None
    return (
        f"{name} returns {baselines[name]:,.4g}, and it has only "
        f"{gain / (baselines[name] - center_mean):.0%} of that gain over the box's centre"
    )


def _create_unlearned_problem(
    reason: str, wide_dimensions: list[int], pick_call: str | None
) -> Problem:
    finding = f"{reason}, so it cannot show what the task needs."
    advice = (
        "longer training or other hyperparameters; or more episodes, if its returns vary widely."
    )
    if not wide_dimensions:
        return Problem("unlearned", [], finding, advice)
    advice = f"the bounds that the task really needs in dimensions {wide_dimensions}; or {advice}"
    return Problem("unlearned", wide_dimensions, finding, advice, pick_call)


def _format_dimensions(rows: pd.DataFrame) -> str:
    noun = "dimensions" if len(rows) > 1 else "dimension"
    return f"{noun} {', '.join(map(str, rows.index))}"


def _find_saturated(agent: Agent, dimensions: pd.DataFrame) -> pd.Series[bool]:
    """Return whether each dimension is saturated.

    In a discrete family both bounds are among the actions, so even a uniform policy has boundary
    mass. There the threshold applies to the probability that a uniform policy puts inside.
    """
    uniform_masses = []
    for family in agent.head.select_variable_dimensions(agent.box).families:
        bin_width = family.get_bin_width()
        uniform_masses.append(2 * bin_width / (2 + bin_width))  # 2 ÷ the number of bins.
    uniform_mass = np.array(uniform_masses)
    threshold = uniform_mass + _SATURATION_THRESHOLD * (1 - uniform_mass)
    return dimensions["boundary_mass"] > np.broadcast_to(threshold, len(dimensions))


def _detect_saturation(
    model: BaseAlgorithm,
    evaluator: PolicyEvaluator,
    dimensions: pd.DataFrame,
    pick_call: str | None,
    is_learned: bool,
) -> Problem | None:
    """Detect dimensions whose actions are often on a bound.

    A remedy is recommended only if the location is outside the box and that gains no return.
    """
    is_saturated = _find_saturated(evaluator.agent, dimensions)
    rows = dimensions[is_saturated]
    if rows.empty:
        return None
    mass = rows["boundary_mass"].mean()
    finding = f"saturated. In {_format_dimensions(rows)}, {mass:.0%} of actions are on a bound."
    has_overshoot = "overshoot" in rows and rows["overshoot"].mean() > OVERSHOOT_THRESHOLD
    if has_overshoot:
        finding += f" The location lies {rows['overshoot'].mean():.2g} ranges outside the box."
    half_widths = np.where(is_saturated, _INNER_HALF_WIDTH, 1)
    clamped_return, change = evaluator.evaluate_clamped(-half_widths, half_widths)
    finding += (
        f" Clamped to a tenth of the range from the bounds, it returns {clamped_return:,.4g}."
    )

    call = pick_call
    if is_learned and change.high < 0:
        advice = "wider bounds, if the task allows them: it rewards actions on the bounds."
        call = None
    elif has_overshoot:
        outside_indices = rows.index[rows["overshoot"] > OVERSHOOT_THRESHOLD].tolist()
        advice, call = choose_overshoot_remedy(model, evaluator.agent, outside_indices)
    elif rows["realised_spread"].mean() > _LARGE_SPREAD:
        advice = "a smaller spread, as the noise alone reaches the bounds."
    else:
        advice = "a search for another range or spread: actions on the bounds give no clear gain."
    return Problem("saturated", rows.index.tolist(), finding, advice, call)


def _detect_oversized_box(
    evaluator: PolicyEvaluator, dimensions: pd.DataFrame, pick_call: str | None
) -> Problem | None:
    """Detect dimensions in which the agent controls the task within a small part of the box.

    One whose best action is constant has the same measures, but loses no return if it is fixed.
    """
    median_action = evaluator.deterministic.actions.median(dim=0).values.numpy()

    def needs_feedback(dimension: int) -> bool:
        is_fixed = dimensions.index == dimension
        low = np.where(is_fixed, median_action, -1)
        high = np.where(is_fixed, median_action, 1)
        _, change = evaluator.evaluate_clamped(low, high)
        return change.high < 0

    is_narrow = dimensions["box_in_use"] < _MIN_FRACTION_IN_USE
    is_unsaturated = ~_find_saturated(evaluator.agent, dimensions)
    candidate_indices = dimensions.index[is_narrow & is_unsaturated]
    rows = dimensions.loc[[index for index in candidate_indices if needs_feedback(index)]]
    if rows.empty:
        return None
    used_bounds = dimensions[["lowest_in_use", "highest_in_use"]].to_numpy().T
    doubled_bounds = used_bounds + np.diff(used_bounds, axis=0) * [[-0.5], [0.5]]
    bounds = np.where(dimensions.index.isin(rows.index), doubled_bounds, [[-1], [1]])
    clamped_return, change = evaluator.evaluate_clamped(*bounds)
    if change.high < 0:
        return None  # The rare actions outside the doubled bounds contribute to the return.
    low, high = evaluator.agent.box.to_env_action(torch.tensor(bounds)).reshape(2, -1)
    intervals = ", ".join(f"[{low[index]:.4g}, {high[index]:.4g}]" for index in rows.index)
    return Problem(
        "oversized-box",
        rows.index.tolist(),
        f"the box is oversized. In {_format_dimensions(rows)}, the agent uses "
        f"{rows['box_in_use'].mean():.1%} of it.",
        f"an ActionRange of {intervals}, which is twice what it uses. Within that it returns "
        f"{clamped_return:,.4g}, a change of {format_interval(change, '+')}.",
        pick_call,
    )
