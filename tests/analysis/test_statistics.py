"""Intervals, tests and aggregates, against SciPy or their definitions."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from boundedpolicies.analysis.aggregates import compute_aggregates
from boundedpolicies.analysis.differences import (
    Sample,
    combine_samples,
    compute_selection_level,
    estimate_difference,
)
from boundedpolicies.analysis.findings import compute_findings
from boundedpolicies.analysis.sequential import compute_nominal_level
from boundedpolicies.analysis.statistics import (
    compute_bootstrap_interval,
    compute_mcnemar_p_value,
    compute_paired_interval,
)
from boundedpolicies.analysis.verdicts import MIN_SEED_COUNT, compute_max_unobserved_rate

from .simulation import make_results


@given(st.lists(st.integers(-1000, 1000), min_size=3, max_size=20, unique=True))
def test_paired_interval_is_students_with_bonferronis_correction(values):
    expected = stats.ttest_1samp(values, 0).confidence_interval(1 - 0.05 / 4)
    assert compute_paired_interval(values, comparisons=4)[1:] == pytest.approx(
        tuple(expected), abs=1e-6
    )


def test_bootstrap_interval_approaches_the_normal_one_and_ignores_order_and_nan():
    values = np.random.default_rng(0).normal(5, 2, 400)
    interval = compute_bootstrap_interval(values)
    expected = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    assert interval[1:] == pytest.approx(expected, abs=0.02)
    assert compute_bootstrap_interval([np.nan, *values[::-1]]) == interval


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=40))
def test_mcnemar_p_value_is_the_binomial_tail_of_discordant_pairs(pairs):
    counts = [pairs.count((True, False)), pairs.count((False, True))]
    tail = sum(math.comb(sum(counts), count) for count in range(min(counts) + 1))
    expected = min(1, 2 * tail / 2 ** sum(counts))
    assert compute_mcnemar_p_value(*zip(*pairs, strict=True)) == pytest.approx(expected)


@pytest.mark.parametrize("sample_size", [2, 5, 80])
def test_max_unobserved_rate_gives_no_event_a_probability_of_2_5_percent(sample_size):
    assert (1 - compute_max_unobserved_rate(sample_size)) ** sample_size == pytest.approx(0.025)


def test_min_seed_count_is_the_first_to_observe_a_failure_rate_of_30_percent():
    assert stats.binom.pmf(0, MIN_SEED_COUNT, 0.3) <= 0.05
    assert stats.binom.pmf(0, MIN_SEED_COUNT - 1, 0.3) > 0.05


@pytest.mark.parametrize("sizes", [(5, 10, 20, 25), (5, 10, 20, 40, 80), (2, 4), (40, 80, 81)])
@pytest.mark.parametrize("level", [0.05, 0.002])
def test_boundaries_spend_the_planned_level_under_scipys_multivariate_normal(sizes, level):
    times = tuple(np.arange(1, len(sizes) + 1) / len(sizes))
    boundaries = []
    for count in range(1, len(sizes) + 1):
        nominal_level = compute_nominal_level(sizes[:count], times[:count], level)
        boundaries.append(stats.norm.isf(nominal_level / 2))
        past_sizes = sizes[:count]
        covariance = np.sqrt(
            np.minimum.outer(past_sizes, past_sizes) / np.maximum.outer(past_sizes, past_sizes)
        )
        distribution = stats.multivariate_normal(cov=covariance, seed=0, abseps=level / 1000)
        coverage = distribution.cdf(boundaries, lower_limit=-np.array(boundaries))
        assert 1 - coverage == pytest.approx(level * times[count - 1] ** 2, abs=level / 200)


@pytest.mark.parametrize(("seed_count", "level"), [(3, 0.05), (5, 0.01), (25, 0.05)])
@pytest.mark.parametrize(("correlation", "std"), [(0, 1), (0, 3), (0.3, 1), (0.9, 1)])
def test_choosing_the_narrower_interval_keeps_the_level(seed_count, level, correlation, std):
    covariance = [[1, correlation * std], [correlation * std, std**2]]
    draws = np.random.default_rng(0).multivariate_normal([0, 0], covariance, (seed_count, 40_000))
    first, second = draws.transpose(2, 0, 1)
    p_values = np.minimum(
        stats.ttest_rel(first, second).pvalue,
        stats.ttest_ind(first, second, equal_var=False).pvalue,
    )
    error_rate = np.mean(p_values < compute_selection_level(level, seed_count))
    assert error_rate < level + 3 * math.sqrt(level / 40_000)
    assert error_rate > level / 2


@pytest.mark.parametrize(
    ("second", "is_paired"), [([1, 4, 5, 6, 9], True), ([9, 4, 5, 6, 1], False)]
)
def test_symmetric_samples_get_the_narrower_of_scipys_intervals(second, is_paired):
    first = [2, 4, 7, 10, 12]
    tests = stats.ttest_rel(first, second), stats.ttest_ind(first, second, equal_var=False)
    confidence = 1 - compute_selection_level(0.05 / 3, 5)
    expected = min((tuple(test.confidence_interval(confidence)) for test in tests), key=np.ptp)
    difference = estimate_difference(Sample.from_returns(first), Sample.from_returns(second), 3)
    assert difference.interval[1:] == pytest.approx(expected)
    assert difference.is_paired == is_paired


def test_samples_without_common_seeds_get_welchs_interval():
    first = Sample.from_returns([2, 4, 6])
    second = Sample(np.array([0.0, 1, 3, 4]), np.arange(10, 14), np.ones(4, int))
    expected = stats.ttest_ind(first.returns, second.returns, equal_var=False).confidence_interval()
    assert estimate_difference(first, second).interval[1:] == pytest.approx(tuple(expected))
    assert len(combine_samples([first, second], [1, 1])) == 0


def test_skewness_extends_the_interval_only_towards_the_longer_tail():
    values = np.array([-9, 0, 1, 1, 2, 2, 3.0])
    level = compute_selection_level(0.05, 7)
    student_low, student_high = stats.ttest_1samp(values, 0).confidence_interval(1 - level)
    skewness = stats.moment(values, 3) / values.std(ddof=1) ** 3
    term = skewness * (2 * stats.norm.ppf(level / 2) ** 2 + 1) / (6 * math.sqrt(7))
    offsets = 100.0 * np.arange(7)
    difference = estimate_difference(
        Sample.from_returns(values + offsets), Sample.from_returns(offsets)
    )
    expected = (student_low + term * stats.sem(values), student_high)
    assert difference.interval[1:] == pytest.approx(expected)


def test_difference_ignores_rounds_that_only_one_sample_has():
    rounds = np.repeat([1, 2], 4)
    sample = Sample(np.array([1.0, 2, 4, 7, 50, 60, 70, 80]), np.arange(8), rounds)
    reference = Sample.from_returns([0, 2, 1, 3])
    expected = estimate_difference(sample.select(rounds == 1), reference, round_count=2)
    assert estimate_difference(sample, reference, round_count=2) == expected


def test_aggregates_match_their_definitions():
    tables = [
        make_results([0, 20, 40], 10, 8, rng=np.random.default_rng(seed)).assign(env=str(seed))
        for seed in range(3)
    ]
    aggregate = compute_aggregates(compute_findings(pd.concat(tables, ignore_index=True)))[4]
    scores = []
    win_rates = []
    for table in tables:
        cells = table.groupby(["distribution", "spread"])["return"]
        returns = cells.get_group(("clipped", 0.25)).to_numpy()
        reference_returns = cells.get_group(("tanh", 0.25)).to_numpy()
        scores.extend(returns / cells.mean().max())
        win_rates.append(np.greater.outer(returns, reference_returns).mean())
    assert (aggregate.distribution, aggregate.spread, aggregate.task_count) == ("clipped", 0.25, 3)
    assert aggregate.score.mean == pytest.approx(np.sort(scores)[6:18].mean())
    assert aggregate.improvement.mean == pytest.approx(np.mean(win_rates))
    assert aggregate.improvement.low < aggregate.improvement.mean < aggregate.improvement.high
