"""Printed source evaluates to the value that was printed."""

import functools
import importlib
import math

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule

from boundedpolicies.codegen import CodePrinter

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
VALUES = st.recursive(
    SCALARS,
    lambda items: (
        st.lists(items)
        | st.lists(items).map(tuple)
        | st.dictionaries(st.sampled_from(["a", "class", "b c", 1]), items)
    ),
    max_leaves=8,
)


def print_and_evaluate(value):
    printer = CodePrinter()
    source = printer.format_value(value)
    scope = {}
    exec("\n".join(printer.imports), scope)
    return source, eval(source, scope)


@given(VALUES)
def test_builtin_values_round_trip(value):
    assert repr(print_and_evaluate(value)[1]) == repr(value)


@given(hnp.arrays(st.sampled_from(["float32", "float64", "int8", "bool"]), hnp.array_shapes()))
def test_arrays_and_their_scalars_round_trip(array):
    for value in (array, array.flat[0]):
        np.testing.assert_array_equal(print_and_evaluate(value)[1], value, strict=True)


def test_spaces_and_other_objects_round_trip():
    for value in (gym.spaces.Box(-np.inf, 0.1, (2,)), gym.spaces.Discrete(3), {1, math.inf}):
        assert print_and_evaluate(value)[1] == value


def create_linear_schedule(initial_value):
    def get_value(progress_remaining: float) -> float:
        """As in SB3's guide."""
        return progress_remaining * initial_value

    return get_value


def create_step_schedule(threshold):
    def get_value(remaining):
        if remaining > threshold:
            return 1e-3
        return 1e-5

    return get_value


def compute_decay(remaining, base):
    return base**remaining


def create_power_schedule(base):
    return lambda remaining: base ** round(4 * remaining) * math.cos(remaining) * np.e


SAME_LINE = [lambda remaining: remaining / 3, lambda remaining: remaining / 7]


@pytest.mark.parametrize(
    ("schedule", "expected_text"),
    [
        (create_linear_schedule(1 / 3), "lambda progress_remaining: progress_remaining * 0.33"),
        (create_power_schedule(-2), "(-2) ** round(4 * remaining) * math.cos"),
        (SAME_LINE[0], "remaining / 3"),
        (SAME_LINE[1], "remaining / 7"),
        (FloatSchedule(LinearSchedule(1, 0.1, 0.52)), "end_fraction=0.52"),
        (functools.partial(compute_decay, base=0.01), "partial(compute_decay, base=0.01)"),
        (create_step_schedule(0.52), "loads("),
        (eval("lambda remaining: remaining > 0.52"), "loads("),
    ],
    ids=range(8),
)
def test_schedules_are_exact_at_every_point(schedule, expected_text):
    source, printed_schedule = print_and_evaluate(schedule)
    assert expected_text in source
    points = np.linspace(0, 1, 1001).tolist()
    assert list(map(printed_schedule, points)) == list(map(schedule, points))


def test_a_lambda_is_not_read_from_a_file_that_was_edited(tmp_path, monkeypatch):
    path = tmp_path / "edited_schedule.py"
    path.write_text("schedule = lambda remaining: 2 * remaining\n")
    monkeypatch.syspath_prepend(tmp_path)
    schedule = importlib.import_module("edited_schedule").schedule
    path.write_text("schedule = lambda remaining: 3 * remaining\n")
    assert print_and_evaluate(schedule)[1](1) == 2


def test_imports_with_the_same_name_do_not_shadow_each_other():
    classes = [gym.wrappers.ClipReward, gym.wrappers.vector.ClipReward]
    assert print_and_evaluate(classes)[1] == classes
