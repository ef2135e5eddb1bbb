"""Chooses the remedy for a location outside the box, and formats the call that applies it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm

from ..codegen import CodePrinter, Expression
from ..heads.bounds_penalty import SUGGESTED_PENALTY_WEIGHT
from ..sb3.agent import Agent
from ..sb3.options import BoundedPolicy
from .next_call import format_head_option

#: `convert` resets these options, unless they are passed again.
_REPEATED_OPTIONS = (
    "distribution",
    "distribution_kwargs",
    "deterministic",
    "inward_gradient",
    "bounds_penalty",
)


class Remedy(NamedTuple):
    """Advice, and Python source in the variables `convert` and `model`, or None."""

    advice: str
    call: str | None


def choose_overshoot_remedy(
    model: BaseAlgorithm, agent: Agent, dimensions: Sequence[int]
) -> Remedy:
    """Return the smallest change that lets training bring the location back into the box.

    An option that keeps the family comes first, because `convert` then keeps the weights.

    Args:
        model: The diagnosed model.
        agent: Its policy.
        dimensions: The indices of the action dimensions whose location is outside the box.
    """
    head = agent.head
    families = head.families
    if len(families) > 1:
        families = [families[index] for index in dimensions]
    is_clipped = all(family.clips for family in families)

    if not agent.on_policy and is_clipped and not head.inward_gradient:
        advice = "inward_gradient=True, as the clip blocks the gradient back into the box"
        call = _format_conversion(agent, inward_gradient=True)
    elif head.bounds_penalty < SUGGESTED_PENALTY_WEIGHT and _supports_bounds_penalty(model, agent):
        advice = (
            f"bounds_penalty={SUGGESTED_PENALTY_WEIGHT}, which pulls the location back towards "
            "the box"
        )
        call = _format_conversion(agent, bounds_penalty=SUGGESTED_PENALTY_WEIGHT)
    else:
        advice = "a family whose location cannot leave the box"
        call = 'model = convert(model, distribution="beta")'

    is_stock_class = type(agent.policy) in model.policy_aliases.values()
    is_convertible = is_stock_class or isinstance(agent.policy, BoundedPolicy)
    return Remedy(f"{advice}, and more training.", call if is_convertible else None)


def _supports_bounds_penalty(model: BaseAlgorithm, agent: Agent) -> bool:
    if any(cls.__name__ == "TRPO" for cls in type(model).__mro__):  # sb3-contrib is optional.
        return False
    is_bounded_recurrent = agent.recurrent and isinstance(agent.policy, BoundedPolicy)
    return not (is_bounded_recurrent and agent.policy.can_store_zero_action())


def _format_conversion(agent: Agent, **new_options: Any) -> str:
    """Return a call of `convert` that adds `new_options` to the policy's own."""
    own_options = agent.head.options
    options = {
        name: format_head_option(name, getattr(agent.head, name))
        for name in _REPEATED_OPTIONS
        if name in own_options
    }
    call = CodePrinter().format_call(
        Expression("convert"), Expression("model"), **options | new_options
    )
    return f"model = {call}"
