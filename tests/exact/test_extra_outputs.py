"""The exact map of `discretized` and `mixture`."""

import numpy as np
import pytest
from scipy import special

from boundedpolicies.exact import best_values, bias_map


def test_discretized_gradient_matches_a_sum_over_its_bins():
    exact = bias_map(
        [0.6], [0.15], distributions=["discretized"], distribution_kwargs={"n_bins": 11}
    )
    actions = np.linspace(-1, 1, 11)
    probabilities = special.softmax(-((actions - 0.6) ** 2) / (2 * 0.3**2))
    scores = (actions - probabilities @ actions) / 0.3**2
    table = exact.estimators.query("parameter == 'loc'").set_index("estimator")
    expected = probabilities @ (-((actions - 0.5) ** 2) * scores)
    assert table.loc["score", "gradient"] == pytest.approx(expected)
    assert list(table.index) == ["score", "importance", "naive"]
    assert exact.effects["boundary_mass"].item() == pytest.approx(probabilities[[0, -1]].sum())


def test_mixture_estimators_are_unbiased_and_one_component_is_tanh():
    unbiased = bias_map([0.0, 1.5], [0.05, 0.8], distributions=["mixture"]).unbiased()
    for estimator in ("reward: pathwise", "entropy: pathwise-total", "entropy: pathwise-path"):
        assert unbiased[estimator] == ["mixture"]
    values = best_values(
        spreads=[0.2], distributions=["mixture", "tanh"], distribution_kwargs={"n_components": 1}
    )
    assert values["soft_value"][1] == pytest.approx(values["soft_value"][2])
