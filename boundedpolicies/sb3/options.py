"""The base class of bounded policies, which validates, saves and restores their options."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule

from ..errors import InputError, format_unknown_name
from ..heads import ActionBox, Head

HEAD_OPTIONS = tuple(field.name for field in dataclasses.fields(Head))
_REQUIRED_ARGUMENTS = ("self", "observation_space", "action_space", "lr_schedule")
_SUPPLIED_BY_SB3 = (*_REQUIRED_ARGUMENTS, "use_sde")


def _get_stock_signature(policy_class: type[BasePolicy]) -> inspect.Signature:
    """Return the signature of `__init__` in the stock policy that a bounded one extends."""
    policy_classes = (cls for cls in policy_class.__mro__ if issubclass(cls, BasePolicy))
    stock_class = next(cls for cls in policy_classes if not issubclass(cls, BoundedPolicy))
    return inspect.signature(stock_class.__init__)


def get_stock_options(policy_class: type[BasePolicy]) -> dict[str, inspect.Parameter]:
    """Return the `policy_kwargs` of the stock policy that a bounded one extends."""
    return {
        name: parameter
        for name, parameter in _get_stock_signature(policy_class).parameters.items()
        if name not in _SUPPLIED_BY_SB3
    }


def _name_positional_options(
    policy_class: type[BasePolicy], args: Sequence[Any], keyword_options: dict[str, Any]
) -> dict[str, Any]:
    """Return `args`, the stock policy's arguments after `lr_schedule`, by name."""
    signature = _get_stock_signature(policy_class)
    names = [name for name in signature.parameters if name not in _REQUIRED_ARGUMENTS]
    if len(args) > len(names):
        raise TypeError(
            f"{policy_class.__name__} takes at most {len(names)} positional arguments after "
            f"lr_schedule, but got {len(args)}."
        )
    options = dict(zip(names, args, strict=False))
    if duplicates := sorted(options.keys() & keyword_options.keys()):
        raise TypeError(f"{policy_class.__name__} got multiple values for {duplicates}.")
    # A positional caller cannot skip log_std_init, so its default value must not override spread.
    parameter = signature.parameters.get("log_std_init")
    if parameter and options.get("log_std_init") == parameter.default:
        del options["log_std_init"]
    return options


def _get_extractor_option(
    space: spaces.Space[Any], normalize_images: bool = True
) -> dict[str, Any]:
    """Return the features extractor that SB3's `MultiInputPolicy` or `CnnPolicy` would use."""
    if isinstance(space, spaces.Dict):
        return {"features_extractor_class": CombinedExtractor}
    if is_image_space(space, normalized_image=not normalize_images):
        return {"features_extractor_class": NatureCNN}
    return {}


class BoundedPolicy(BasePolicy):
    """A mixin that precedes a stock policy class.

    It takes the stock policy's arguments, and those of `boundedpolicies.heads.Head` by keyword. A
    subclass may fix the family with a class attribute, `distribution = "beta"`.
    """

    distribution: Any = None

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        *args: Any,
        **options: Any,
    ) -> None:
        options |= _name_positional_options(type(self), args, options)
        self._check_option_names(options)
        self.box = ActionBox(action_space)
        self.head = self._make_head(options)
        self.distribution = self.head.distribution
        self._options = {name: options[name] for name in options if name not in HEAD_OPTIONS}
        self._check_noise_options(self.head, self._options)
        extractor = _get_extractor_option(observation_space, options.get("normalize_images", True))
        # The family does any squashing, and on-policy actions stay in the task's units.
        stock_kwargs = extractor | self._options
        stock_kwargs.pop("squash_output", None)
        super().__init__(observation_space, action_space, lr_schedule, **stock_kwargs)

    def _check_option_names(self, options: dict[str, Any]) -> None:
        valid_names = ["use_sde", *HEAD_OPTIONS, *get_stock_options(type(self))]
        for name in options:
            if name not in valid_names:
                self._reject_family_option(name, options)
                raise InputError(format_unknown_name("policy option", name, valid_names))

    def _reject_family_option(self, name: str, options: dict[str, Any]) -> None:
        """Raise if `name` is an option of the family, which belongs in `distribution_kwargs`."""
        distribution = options.get("distribution", self.distribution)
        families = [] if distribution is None else Head(distribution).families
        if any(name in family.option_names for family in families):
            argument = f"{name}={options[name]!r}"
            raise InputError(f"Give {argument} as distribution_kwargs=dict({argument}).")

    def _check_noise_options(self, head: Head, options: dict[str, Any]) -> None:
        for name, family in head.families_by_name.items():
            if options.get("use_sde") and family.no_sde_reason:
                raise InputError(
                    f"use_sde=True cannot be used with the distribution {name!r}, because "
                    f"{family.no_sde_reason}. Set use_sde=False; in a study, also if RL Zoo's "
                    "entry enables it, set use_sde = false among the hyperparameters."
                )
        if options.get("use_sde") and (head.spread is not None or not head.learn_spread):
            raise InputError(
                f"With use_sde=True the spread depends on the state, so spread={head.spread!r} "
                f"and learn_spread={head.learn_spread!r} cannot set it. Use log_std_init."
            )
        value = options.get("log_std_init", 0)
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise InputError(f"log_std_init must be a finite number, but is {value!r}.")
        if "log_std_init" in options and head.spread is not None:
            raise InputError(
                "log_std_init and spread both set the initial noise, but got "
                f"log_std_init={value!r} and spread={head.spread!r}. Give only one."
            )

    def _make_head(self, options: dict[str, Any]) -> Head:
        head_options = {name: options[name] for name in HEAD_OPTIONS if name in options}
        if head_options.setdefault("distribution", self.distribution) is None:
            raise InputError(
                f"{type(self).__name__} needs a distribution, such as "
                "policy_kwargs=dict(distribution='tanh'). `boundedpolicies list` shows them all."
            )
        head = Head(**head_options)
        head.select_variable_dimensions(self.box)  # This checks the lists' lengths.
        return head

    def _build(self, lr_schedule: Schedule) -> None:
        if self.optimizer_class is torch.optim.Adam and "optimizer_kwargs" not in self._options:
            # fused=True computes the same Adam update in one kernel call.
            self.optimizer_kwargs = self.optimizer_kwargs | {"fused": True}
        super()._build(lr_schedule)  # type: ignore[misc]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            **self._options,
            **self.head.policy_kwargs,
        }
