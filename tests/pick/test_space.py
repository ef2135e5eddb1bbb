"""The candidates, the rule for proxies, and the proxies' setups."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boundedpolicies.engines.extension import is_regular_step
from boundedpolicies.heads import Head
from boundedpolicies.pick.agent import AgentFindings
from boundedpolicies.pick.probe import Dimension
from boundedpolicies.pick.proxy import create_fidelities
from boundedpolicies.pick.selection import _is_applicable
from tests.pick.simulation import CLAMPED, DEADBAND, UNCLAMPED, UNIT, create_search

TORQUE = Dimension((-24, 24), (-24, 24), (-20, 0, 20))
LARGE_TORQUE = Dimension((-120, 120), (-120, 120), (-100, 0, 100))
JOINT = Dimension((-2.7, -0.8), (-2.7, -0.8), (-2.5, -1))


def get_allowed_labels(dimensions, algorithm, **options):
    """Return the candidates of the user's own family that a proxy may advise."""
    control, rule, candidates = create_search(dimensions, algorithm, **options)
    masses = np.zeros((2, len(dimensions)))
    allowed = [candidate for candidate in candidates if rule.allows(candidate, masses)]
    own_allowed = [entry for entry in allowed if entry.head.name == control.head.name]
    return [str(entry) for entry in own_allowed if not entry.head.bounds_penalty]


@pytest.mark.parametrize(
    ("dimension", "algorithm", "expected_labels"),
    [
        (UNIT, "sac", []),
        (UNIT, "ppo", []),
        (DEADBAND, "sac", []),
        (DEADBAND, "ppo", []),
        (CLAMPED, "sac", ["tanh within [-1, 1]"]),
        (CLAMPED, "ppo", []),  # Stock PPO starts at 0 ± 1 whatever the box.
        (TORQUE, "sac", []),
        (TORQUE, "ppo", []),  # Stock PPO catches up at full length.
        (LARGE_TORQUE, "ppo", ["clipped-naive from spread 0.25", "clipped-naive from spread 0.5"]),
        (JOINT, "sac", []),
        (
            JOINT,
            "ppo",
            ["clipped-naive", "clipped-naive from spread 0.25", "clipped-naive from spread 0.5"],
        ),
    ],
)
def test_a_proxy_may_only_correct_the_scale(dimension, algorithm, expected_labels):
    assert get_allowed_labels([dimension], algorithm) == expected_labels


def test_a_deadband_is_kept_while_another_dimension_is_narrowed():
    labels = get_allowed_labels([DEADBAND, CLAMPED], "sac")
    assert labels == ["tanh within [-1, 1] in every dimension"]


def test_a_trained_agents_ranges_replace_the_probes():
    narrow_range = ((-0.3,), (0.3,))
    agent = AgentFindings(True, 1.0, {narrow_range: 1.0})
    _, _, candidates = create_search([UNCLAMPED], "sac", agent=agent)
    assert {candidate.action_range for candidate in candidates} == {narrow_range}
    assert get_allowed_labels([UNCLAMPED], "sac", agent=agent) == ["tanh within [-0.3, 0.3]"]
    _, _, candidates = create_search([CLAMPED], "sac", agent=AgentFindings(True, 1.0, {}))
    assert {candidate.action_range for candidate in candidates} == {None}


@pytest.mark.parametrize(
    ("algorithm", "use_sde", "expected_names"),
    [
        ("sac", False, {"mixture", "inward_gradient", "bounds_penalty"}),
        ("ppo", False, {"discretized", "mixture", "bounds_penalty"}),
        ("ppo", True, {"bounds_penalty"}),
        ("trpo", False, {"discretized", "mixture"}),
    ],
)
def test_families_and_remedies_are_tried_where_they_apply(algorithm, use_sde, expected_names):
    control, _, candidates = create_search([UNIT], algorithm, use_sde=use_sde, net_arch=[4])
    labels = [str(candidate) for candidate in candidates if _is_applicable(candidate, control)]
    names = ("discretized", "mixture", "inward_gradient", "bounds_penalty")
    assert {name for name in names if name in " ".join(labels)} == expected_names
    assert len(set(labels)) == len(labels)


def test_named_families_are_the_only_ones_tried():
    _, _, candidates = create_search([CLAMPED], "sac", heads=[Head("beta"), Head("clipped", 0.3)])
    heads = {(candidate.head.name, candidate.head.spread) for candidate in candidates}
    assert heads == {("beta", None), ("beta", 0.15), ("clipped", 0.3)}


def test_only_a_large_off_policy_setup_is_reduced():
    def get_changes(algorithm, **hyperparameters):
        control, _, _ = create_search([UNIT], algorithm, **hyperparameters)
        return create_fidelities(control.setup)[-1].changes

    assert get_changes("ppo", net_arch=[256]) == {}
    assert get_changes("sac", net_arch=[64], batch_size=32) == {}
    assert get_changes("sac", net_arch={"pi": [32], "qf": [400, 300]}, learning_starts=10_000) == {
        "net_arch": {"pi": [32], "qf": [64, 64]},
        "batch_size": 64,
        "buffer_size": 200_000,
        "learning_starts": 1000,
    }


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(100, 10**7), st.integers(2, 3000), st.integers(1, 16))
def test_every_length_is_a_step_at_which_ppo_can_pause(steps, n_steps, n_envs):
    control, _, _ = create_search([UNIT], "ppo", n_steps=n_steps, n_envs=n_envs)
    setup = dataclasses.replace(control.setup, steps=steps)
    (fidelity,) = create_fidelities(setup)
    assert fidelity.lengths[-1] == fidelity.rungs[-1] == steps
    assert all(is_regular_step(setup, length) for length in fidelity.lengths[:-1])
    assert set(fidelity.rungs) <= set(fidelity.lengths)
