"""The schema of a study file, and its parser."""

import math
import re
import sys
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from ..errors import InputError, format_unknown_name
from ..settings import MAX_FRAME_STACK, check_is_supported, format_trpo_penalty_error

MAX_CELL_COUNT = 100_000
MAX_STEP_COUNT = 10**10
_MAX_FILE_BYTES = 2**20
_DEFAULT_SEED_COUNT = 10


def _convert_to_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _drop_duplicates(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, but is {str(value).lower()}")
    return value


def _normalize_name(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _normalize_column_name(value: Any) -> Any:
    return re.sub(r"[ -]", "_", _normalize_name(value)) if isinstance(value, str) else value


def _expand_seeds(value: Any) -> Any:
    if not isinstance(value, list | tuple | range):
        value = range(pydantic.TypeAdapter(Count).validate_python(value))
    if value[MAX_CELL_COUNT:]:
        raise ValueError(f"gives too many cells: the limit is {MAX_CELL_COUNT:,}")
    return list(value)


def _check_step_count(steps: int) -> int:
    if steps > MAX_STEP_COUNT:
        raise ValueError(f"is {steps:,}, and the limit is {MAX_STEP_COUNT:,}")
    return steps


def _check_zoo_setting(value: Any) -> Any:
    if not isinstance(value, bool | str):
        raise ValueError(f"should be true, false or the name of an entry, but is {value!r}")
    return value


def _reject_env_instance(value: Any) -> Any:
    if not callable(value) and hasattr(value, "reset") and hasattr(value, "step"):
        raise ValueError(
            f"has an instance of {type(value).__name__}, but each run needs its own. Pass a "
            "Gymnasium id, or a function that creates the environment."
        )
    return value


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_reject_boolean)]
StepCount = Annotated[Count, AfterValidator(_check_step_count)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_reject_boolean)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_reject_boolean)]
Seed = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_reject_boolean)]
FrameCount = Annotated[Count, Field(le=MAX_FRAME_STACK)]
#: Whether to use the task's own entry in RL Zoo, or the name of another entry.
ZooSetting = Annotated[bool | str, pydantic.PlainValidator(_check_zoo_setting)]
EnvSource = Annotated[Name | Callable[..., Any], BeforeValidator(_reject_env_instance)]
_AXIS_VALIDATORS = (
    Field(min_length=1),
    BeforeValidator(_convert_to_list),
    AfterValidator(_drop_duplicates),
)


class _Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        for key in table:
            check_is_supported(key, table[key])
            if key not in cls.model_fields:
                raise ValueError(format_unknown_name("key", key, cls.model_fields))
        return table


class Wrapper(_Table):
    """A Gymnasium wrapper, as `module:Class`, with its keyword arguments."""

    name: Name
    kwargs: dict[str, Any] = {}


def _expand_wrapper_name(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


Wrappers = Annotated[
    list[Annotated[Wrapper, BeforeValidator(_expand_wrapper_name)]],
    BeforeValidator(_convert_to_list),
]


class Override(_Table):
    """Settings for one of `envs`. Tables are merged over the study's; the rest replace them."""

    id: Name | None = None
    steps: StepCount | None = None
    env_kwargs: dict[str, Any] = {}
    wrappers: Wrappers | None = None
    normalize_observations: bool | None = None
    normalize_rewards: bool | None = None
    frame_stack: FrameCount | None = None
    zoo: ZooSetting | None = None
    hyperparameters: dict[str, Any] = {}


#: For each of these, a list has an entry for each action dimension.
Families = Name | type | tuple[Name | type, ...]
Spreads = Annotated[
    Annotated[PositiveFloat, pydantic.Tag("range")]
    | Annotated[tuple[PositiveFloat, ...], pydantic.Tag("list")],
    pydantic.Discriminator(lambda value: "list" if isinstance(value, list | tuple) else "range"),
]


class Variant(_Table):
    """A family with policy options of its own, under a name for `distributions`."""

    distribution: Families
    distribution_kwargs: dict[str, Any] | None = None
    spread: Spreads | None = None
    bounded_location: bool | None = None
    straight_through: bool | None = None
    inward_gradient: bool | None = None
    bounds_penalty: Weight | None = None
    deterministic: str | None = None
    action_resolution: PositiveFloat | None = None
    entropy_gradient: str | None = None


class Range(_Table):
    """An interval to search. It holds integers if both ends are integers."""

    low: pydantic.StrictInt | pydantic.FiniteFloat
    high: pydantic.StrictInt | pydantic.FiniteFloat
    log: bool = False

    @pydantic.model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"needs low < high, but low = {self.low} and high = {self.high}")
        if self.log and self.low <= 0:
            raise ValueError(f"needs low > 0 with log = true, but low = {self.low}")
        return self


Choices = Annotated[list[Any], Field(min_length=1), BeforeValidator(_convert_to_list)]
Dimension = Annotated[
    Annotated[Range, pydantic.Tag("range")] | Annotated[Choices, pydantic.Tag("choices")],
    pydantic.Discriminator(lambda value: "range" if isinstance(value, dict | Range) else "choices"),
]


class Tuning(_Table):
    """A search over `space` for each family, with the steps of `budget` full runs to spend."""

    budget: Annotated[Count, Field(le=MAX_CELL_COUNT)]
    space: Annotated[dict[str, Dimension], Field(min_length=1)]


class SeedRounds(_Table):
    """`min` seeds for every cell, doubled up to `max` where a comparison is undecided."""

    min: Annotated[Count, Field(ge=2)]
    max: Count

    @pydantic.model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"needs min <= max, but min = {self.min} and max = {self.max}")
        return self

    @property
    def rounds(self) -> list[range]:
        """The seeds that each round adds."""
        rounds = [range(self.min)]
        while rounds[-1].stop < self.max:
            seed_count = rounds[-1].stop
            rounds.append(range(seed_count, min(2 * seed_count, self.max)))
        return rounds


Seeds = Annotated[
    Annotated[SeedRounds, pydantic.Tag("range")]
    | Annotated[
        list[Seed], *_AXIS_VALIDATORS, BeforeValidator(_expand_seeds), pydantic.Tag("list")
    ],
    pydantic.Discriminator(
        lambda value: "range" if isinstance(value, dict | SeedRounds) else "list"
    ),
]


class Study(_Table):
    """A grid of environments × distributions × spreads × seeds. docs/studies.md has each key.

    From Python, an entry of `envs` may be a function that returns an environment or a vector
    environment.
    """

    envs: Annotated[list[EnvSource], *_AXIS_VALIDATORS]
    distributions: Annotated[list[Families], *_AXIS_VALIDATORS]
    steps: StepCount | None = None
    algorithm: Annotated[str, BeforeValidator(_normalize_name)] = "sac"
    spreads: Annotated[list[Spreads | None], *_AXIS_VALIDATORS] = [None]
    ranges: Annotated[list[Annotated[PositiveFloat, Field(le=1)]], *_AXIS_VALIDATORS] = [1.0]
    learn_spread: bool = True
    seeds: Seeds = list(range(_DEFAULT_SEED_COUNT))
    hyperparameters: dict[str, Any] = {}

    env_kwargs: dict[str, Any] = {}
    wrappers: Wrappers = []
    normalize_observations: bool = False
    normalize_rewards: bool = False
    frame_stack: FrameCount = 1
    zoo: ZooSetting = False
    overrides: dict[str, Override] = {}
    variants: dict[str, Variant] = {}
    tune: Tuning | None = None

    eval_episodes: Annotated[Count, Field(le=10_000)] = 10
    evaluations: Annotated[Count, Field(le=1000)] | None = None
    metric: Annotated[
        Literal["mean_action_return", "return", "stochastic_return", "area"],
        BeforeValidator(_normalize_column_name),
    ] = "mean_action_return"
    reference: Name | None = None
    margin: Annotated[PositiveFloat, Field(lt=1)] = 0.05
    precision: Annotated[Literal["float32", "bfloat16"], BeforeValidator(_normalize_name)] = (
        "float32"
    )
    stack_size: Count | None = None
    save_models: bool = False
    keep_checkpoints: bool = False
    tensorboard: bool = False
    checkpoint_seconds: PositiveFloat = 120
    timeout_seconds: Annotated[PositiveFloat, Field(le=10**7)] = 600
    name: Name | None = None

    @property
    def rounds(self) -> Sequence[Sequence[int]]:
        """The seeds that each round adds."""
        return self.seeds.rounds if isinstance(self.seeds, SeedRounds) else [self.seeds]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_variant_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        for settings in (table, table.get("hyperparameters")):
            if not isinstance(settings, dict):
                continue
            for key, value in settings.items():
                if key in Variant.model_fields and key not in ("distribution", "spread"):
                    raise ValueError(
                        f"{key} = {value!r} is an option of one policy. Put it in an "
                        "entry of [variants], and name that entry in `distributions`."
                    )
        return table

    @pydantic.model_validator(mode="after")
    def _check_steps(self) -> Self:
        uses_zoo = self.zoo or any(override.zoo for override in self.overrides.values())
        if self.steps is None and not uses_zoo:
            raise ValueError("steps: is required")
        return self

    @pydantic.model_validator(mode="after")
    def _check_bounds_penalties(self) -> Self:
        # A policy detects TRPO only in its first update, which is too late for a study.
        for name, variant in self.variants.items():
            if variant.bounds_penalty and self.algorithm == "trpo":
                message = format_trpo_penalty_error(variant.bounds_penalty)
                raise ValueError(f"variants.{name}: {message}")
        return self

    @pydantic.model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.metric == "area" and self.evaluations == 1:
            raise ValueError('metric = "area" needs at least 2 evaluations, but evaluations = 1')
        task_count = len(self.envs) * len(self.ranges)
        seed_count = self.seeds.max if isinstance(self.seeds, SeedRounds) else len(self.seeds)
        sizes = (task_count, len(self.distributions), len(self.spreads), seed_count)
        cell_count = math.prod(sizes)
        if cell_count > MAX_CELL_COUNT:
            raise ValueError(
                f"envs × distributions × spreads × seeds is {' × '.join(map(str, sizes))} = "
                f"{cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}"
            )
        return self


def parse_study(settings: dict[str, Any]) -> Study:
    """Return the study with these `settings`, or raise an `InputError` naming each invalid key."""
    try:
        return Study.model_validate(settings)
    except pydantic.ValidationError as error:
        problems = {
            detail["loc"][:2]: _describe_error(detail) for detail in reversed(error.errors())
        }
        raise InputError("\n".join(reversed(problems.values()))) from None


def _describe_error(detail: Any) -> str:
    path = [
        part
        for part in detail["loc"]
        if isinstance(part, str) and part not in ("constrained-str", "range", "list")
    ]
    if detail["type"] == "missing":
        message = "is required"
    elif detail["type"] == "too_short":
        message = "cannot be empty"
    elif detail["type"] == "value_error":
        message = str(detail["ctx"]["error"])
    else:
        message = f"{detail['msg'].removeprefix('Input ')}, but is {detail['input']!r}"
    return f"{'.'.join(path)}: {message}" if path else message


def load_study(path: str | Path) -> Study:
    """Read a study file, and add its directory to `sys.path`.

    Args:
        path: A UTF-8 TOML file of at most 1 MiB.

    Raises:
        InputError: If the file cannot be read, or a key is unknown or has an invalid value.
    """
    path = Path(path)
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than a study file's limit of 1 MiB.")
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    sys.path.extend({str(path.resolve().parent)} - set(sys.path))
    return parse_study(settings)
