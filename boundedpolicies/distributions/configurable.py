"""A family's options, which `distribution_kwargs` sets by deriving a subclass."""

import functools
import operator
import re
from typing import Any, ClassVar, Self, SupportsIndex


class Configurable:
    """The class-level members of a family that depend on its options.

    An option is a class attribute whose name is in `option_names`, and its value in the class body
    is the default. `configure` derives a subclass with other values, so every method of the family
    reads an option as `cls.name`.
    """

    #: The names of the class attributes that `distribution_kwargs` may set.
    option_names: ClassVar[tuple[str, ...]] = ()
    #: The number of network outputs for each action dimension, at least 2: the location, log σ,
    #: and then unconstrained outputs that start at zero. Set it, or override `count_outputs`.
    output_count: ClassVar[int] = 2
    #: Whether a policy with `learn_spread=False` uses a subclass with `has_fixed_spread` set. A
    #: family sets it if its extra outputs could otherwise change the spread.
    constrains_fixed_spread: ClassVar[bool] = False
    #: Whether this is that subclass.
    has_fixed_spread: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.check_options()
        if "output_count" in vars(cls):
            # A declared count takes precedence over an inherited `count_outputs`.
            cls.count_outputs = vars(Configurable)["count_outputs"]  # type: ignore[method-assign]
        else:
            cls.output_count = cls.count_outputs()

    @classmethod
    def check_options(cls) -> None:
        """Raise `ValueError`, with the option's name and value, if an option is invalid."""

    @classmethod
    def count_outputs(cls) -> int:
        """Compute `output_count` from the options."""
        return cls.output_count

    @classmethod
    def get_options(cls) -> dict[str, Any]:
        """Return the value of each option by name."""
        return {name: getattr(cls, name) for name in cls.option_names}

    @classmethod
    def configure(cls, **options: Any) -> type[Self]:
        """Return this family with other options. Equal options give the same class.

        Args:
            options: Values for any of `option_names`: numbers, strings, None, or lists of those.
        """
        for name, value in options.items():
            if name not in cls.option_names:
                raise ValueError(
                    f"{cls.__name__} has the options {list(cls.option_names)}, "
                    f"but got {name}={value!r}."
                )
        return cls._derive({name: _freeze_option(name, value) for name, value in options.items()})

    @classmethod
    def with_fixed_spread(cls) -> type[Self]:
        """Return the class that a policy with `learn_spread=False` uses."""
        return cls._derive({"has_fixed_spread": True}) if cls.constrains_fixed_spread else cls

    @classmethod
    def get_unconfigured(cls) -> type[Self]:
        """Return the class that `configure` or `with_fixed_spread` derived this one from."""
        return vars(cls).get("_unconfigured", cls)  # type: ignore[no-any-return]

    @classmethod
    def get_variant_label(cls) -> str:
        """Return a suffix for a state-dict key that identifies the options, or "" without any."""
        labels = [f"_{name}={value}" for name, value in cls.get_options().items()]
        if cls.has_fixed_spread:
            labels.append("_with_fixed_spread")
        return re.sub(r"[.\s]", "_", "".join(labels))

    @classmethod
    def _derive(cls, attributes: dict[str, Any]) -> type[Self]:
        unconfigured: Any = cls.get_unconfigured()
        attributes = vars(cls).get("_overrides", {}) | attributes
        overrides = {}
        for name, value in sorted(attributes.items()):
            default = getattr(unconfigured, name)
            # 41.0 == 41 and True == 1, but `check_options` must see such a value.
            if value != default or type(value) is not type(default):
                overrides[name] = value
        derived: type[Self] = unconfigured
        if overrides:
            derived = _create_subclass(unconfigured, **overrides)
        return derived

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Pickle cannot find a derived class by its name, so store how to derive it again.
        if overrides := vars(type(self)).get("_overrides"):
            return _create_instance, (self.get_unconfigured(), overrides), vars(self)
        return super().__reduce_ex__(protocol)


@functools.lru_cache(maxsize=None, typed=True)
def _create_subclass(family: Any, /, **overrides: Any) -> Any:
    namespace = {
        "__module__": family.__module__,
        "__qualname__": family.__qualname__,
        "__doc__": family.__doc__,
        "_unconfigured": family,
        "_overrides": overrides,
    }
    return type(family)(family.__name__, (family,), namespace | overrides)


def _create_instance(family: type[Configurable], overrides: dict[str, Any]) -> Configurable:
    return object.__new__(family._derive(overrides))


def _freeze_option(name: str, value: Any) -> Any:
    """Convert `value` to a hashable built-in value, which a saved model can store."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_freeze_option(name, item) for item in value)
    if not isinstance(value, int | float | str | None):
        raise ValueError(
            f"{name} must be a number, a string, None or a list of those, but is {value!r}."
        )
    return value


def check_integer_option(name: str, value: Any, minimum: int, maximum: int) -> None:
    """Raise `ValueError` unless `value` is an integer in [minimum, maximum]."""
    is_integer = isinstance(value, SupportsIndex) and not isinstance(value, bool)
    if not (is_integer and minimum <= operator.index(value) <= maximum):
        raise ValueError(
            f"{name} must be an integer from {minimum} to {maximum}, but is {value!r}."
        )
