"""Verdicts, seed rounds, onsets and the answer, on simulated results with known costs."""

import re

import numpy as np
import pandas as pd
import pytest

from boundedpolicies.analysis.answer import format_answer
from boundedpolicies.analysis.arms import DETERMINISTIC_STATISTICS
from boundedpolicies.analysis.findings import compute_findings, compute_verdicts
from boundedpolicies.heads.registry import families, family
from boundedpolicies.study.config import SeedRounds

from . import simulation
from .simulation import COSTS, Simulation, make_results


def sample_low_noise(rng, means):
    return rng.normal(means, 0.2)


def count_seeds(results):
    return results.groupby(["distribution", "spread"]).size()


def get_verdicts(results):
    return [arm.verdict for arm in compute_findings(results)[0].compared_arms]


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        (
            make_results([0, 20, 40]),
            r"clipped costs return from spread 0.25 up, by at most 4\d.*, and has no practical "
            r"cost at spread 0.05 \(the cost starts between 0.05 and 0.25\)",
        ),
        (
            make_results([20, 0, 0]),
            r"at spread 0.05, by at most (19|2\d).* \(the cost stops between 0.05 and 0.25\)",
        ),
        (make_results([5, 5, 5]), r"has a lower return at spreads 0.05, 0.25, 1, by at most [67]"),
        (make_results([0, 0, 2], 0.2), "clipped has no practical cost at spreads 0.05, 0.25, 1."),
        (
            make_results([0, 0, -20], 0.2),
            "clipped gains return at spread 1, and has no practical cost at spreads 0.05, 0.25.",
        ),
        (
            make_results([20, 10, 10], 40),
            r"clipped may cost up to \d+.* at spreads 0.05, 0.25, 1\.$",
        ),
        (make_results([0, 20, 40], seed_count=1), "cannot tell"),
        (make_results([0, 20, 40], random_return=110), "no policy did clearly better than a"),
        (make_results([0, 0, 0]).query("distribution == 'tanh'"), "no two policies"),
    ],
)
def test_answer_states_the_true_costs(results, expected):
    assert re.search(expected, format_answer(compute_findings(results)[0]))


@pytest.mark.parametrize(("cost", "noise_std"), [(0, 10), (5, 0.1), (5, 10)])
def test_false_positive_rate_is_below_five_percent(cost, noise_std):
    # The true margin is 5, and each study estimates it from its own five seeds.
    rng = np.random.default_rng(1)
    studies = [make_results([cost] * 3, noise_std, 5, rng=rng) for _ in range(300)]
    results = pd.concat(study.assign(env=str(index)) for index, study in enumerate(studies))
    tasks = compute_verdicts(results.reset_index(drop=True))
    assert np.mean([any(arm.verdict == "worse" for arm in task.arms) for task in tasks]) < 0.05


@pytest.mark.parametrize(
    "sample_return",
    [simulation.sample_heavy_tailed, simulation.sample_skewed, simulation.sample_all_or_nothing],
)
def test_forty_fixed_studies_have_no_more_than_two_wrong_verdicts(sample_return):
    # A regression check: 2 of 40 is consistent with an error rate of up to 17%.
    # benchmarks/verdicts.py estimates the rates themselves.
    errors = Simulation(sample_return, COSTS).count_errors(40, seed=0).sum()
    assert errors["has_wrong_verdict"] <= 2
    assert errors["wrong_onset_count"] <= 0.05 * errors["onset_count"]
    assert errors["onset_count"] > 40  # Reporting no onsets must not pass.


@pytest.mark.parametrize(
    ("seed_count", "expected"),
    [(8, ["undecided", "undecided", "worse"]), (9, ["equivalent", "not worse", "worse"])],
)
def test_ruling_out_a_cost_needs_nine_seeds(seed_count, expected):
    assert get_verdicts(make_results([0, -5, 40], 0.2, seed_count)) == expected


def test_failed_runs_do_not_count_towards_the_nine_seeds():
    results = make_results([0, 0, 0], 0.2, 9)
    results.loc[0, ["status", "return"]] = "failed", np.nan
    assert get_verdicts(results) == ["undecided", "equivalent", "equivalent"]


@pytest.mark.parametrize("costs", [[0, 0, 40], [-20, -20, 40], [0, 0, -20], [0, 0, 0]])
def test_five_seeds_show_no_spread_to_be_free_of_cost(costs):
    results = make_results(costs, 0.2, 5)
    results["stochastic_return"] = results["return"]
    (task,) = compute_findings(results)
    assert task.onsets["clipped"] == []
    assert "no practical cost" not in format_answer(task)
    assert ("ruling out a cost needs at least 9 seeds" in format_answer(task)) == (0 in costs)
    secondary_verdicts = {arm.matched_verdict for arm in task.arms}
    secondary_verdicts |= {arm.stochastic_verdict for arm in task.arms}
    assert not secondary_verdicts & {"equivalent", "not worse"}


def test_policy_that_fails_three_runs_in_ten_is_not_cleared_by_five_successes():
    study = Simulation(simulation.sample_all_or_nothing, {"other": [30]}, 5, 5)
    assert not study.count_errors(30, seed=0)["has_wrong_verdict"].any()


def test_rounds_double_up_to_the_maximum():
    assert [list(seeds) for seeds in SeedRounds(min=2, max=7).rounds] == [[0, 1], [2, 3], [4, 5, 6]]
    assert SeedRounds(min=5, max=5).rounds == [range(5)]


def test_only_undecided_comparisons_get_more_seeds():
    results = Simulation(sample_low_noise, {"other": [0, 5, 15]}, 5, 40, 0).simulate_results()
    seed_counts = count_seeds(results)
    assert seed_counts["other"].tolist() == seed_counts["tanh"].tolist() == [10, 40, 5]


def test_rounds_from_two_seeds_continue_until_equivalence_is_allowed():
    results = Simulation(sample_low_noise, {"other": [0]}, 2, 64, 0).simulate_results()
    assert count_seeds(results).tolist() == [16, 16]
    assert get_verdicts(results) == ["equivalent"]


def test_margin_is_estimated_from_the_first_round():
    results = Simulation(simulation.sample_normal, {"other": [5, 5]}).simulate_results()
    means = results.query("seed < 5").groupby(["distribution", "spread"])["return"].mean()
    assert len(results) > 20
    assert compute_findings(results)[0].equivalence_margin.margin == pytest.approx(
        0.05 * means.max()
    )


def test_failure_at_another_spread_raises_the_required_seed_count():
    costs = {"fails": [0, 0, 90], "degrades": [0, 0, 20]}
    seed_counts = count_seeds(Simulation(sample_low_noise, costs, 5, 80, 0).simulate_results())
    assert (seed_counts["fails", 0.02], seed_counts["degrades", 0.02]) == (80, 10)


def test_onsets_bracket_a_cost_that_starts_and_stops():
    study = Simulation(simulation.sample_normal, {"other": [0, 30, 30, 5, 0]})
    (task,) = compute_findings(study.simulate_results())
    assert task.onsets["other"] == [("starts", 0.02, 0.05), ("stops", 0.15, 1.0)]
    assert "the cost starts between 0.02 and 0.05, and stops between 0.15 and 1" in format_answer(
        task
    )


def test_pooled_spreads_show_a_cost_that_no_single_spread_shows():
    results = Simulation(lambda _, mean: mean, {"other": [12] * 4}, 6, 6, 0).simulate_results()
    cancelling_noise = np.tile([20, -20], 12) * np.repeat([1, -1, 1, -1], 6)
    results.loc[results["distribution"] == "other", "return"] += cancelling_noise
    (task,) = compute_findings(results)
    assert {arm.verdict for arm in task.compared_arms} == {"undecided"}
    assert task.onsets["other"] == [("lies", 0.02, 0.05)]


def test_cost_of_extra_noise_vanishes_at_equal_realised_spread():
    results = Simulation(simulation.sample_normal, {"other": [0] * 5}, 20, 20, 0).simulate_results()
    noise_factor = np.where(results["distribution"] == "other", 0.5, 0.25)
    results["realised_spread"] = results["spread"] * noise_factor
    results["return"] -= 100 * results["realised_spread"]
    arm = compute_findings(results)[0].arms[8]
    assert (arm.spread, arm.verdict, arm.matched_verdict) == (0.4, "worse", "equivalent")


def test_reference_column_selects_the_reference():
    (task,) = compute_findings(make_results([20, 20, 20]).assign(reference="clipped"))
    assert format_answer(task).endswith(
        "against clipped, tanh gains return at spreads 0.05, 0.25, 1."
    )


def test_two_policies_at_the_random_return_are_unlearned():
    results = make_results([0, 0, 0], 0.1)
    results.loc[results["spread"] == 1, "return"] = 0.5
    assert get_verdicts(results) == ["equivalent", "equivalent", "unlearned"]
    assert format_answer(compute_findings(results)[0]).endswith("is unlearned at spread 1.")


def test_failure_rates_are_counted_and_tested():
    results = make_results([0, 0, 0], seed_count=20).assign(overshoot=0.0)
    for spread, count in ((0.25, 3), (1.0, 9)):
        runs = results.query(f"distribution == 'clipped' and spread == {spread} and seed < {count}")
        results.loc[runs.index, ["return", "overshoot"]] = 5, 2
    arms = compute_findings(results)[0].compared_arms
    for name in ("fell short", "left the box"):
        assert [arm.failure_rates[name] for arm in arms] == [
            (0, False),
            (0.15, False),
            (0.45, True),
        ]


@pytest.mark.parametrize("metric", ["return", "mean_action_return", "stochastic_return"])
def test_verdicts_follow_the_metric_and_record_the_other_returns(metric):
    results = make_results([0, 20, 40], 0.2).assign(
        metric=metric,
        mean_action_return=make_results([0, 0, 40], 0.2)["return"],
        stochastic_return=make_results([-5, -20, 40], 0.2)["return"],
    )
    (task,) = compute_findings(results)
    expected = {"return": "worse", "mean_action_return": "equivalent"}
    expected["stochastic_return"] = "better"
    assert task.arms[4].verdicts_by_return == expected
    assert task.arms[4].verdict == expected[metric]
    # At the first spread, "equivalent" agrees with "not worse".
    assert [arm.depends_on_evaluation_action for arm in task.compared_arms] == [False, True, False]
    assert format_answer(task).endswith(
        "depends on the evaluation action for clipped at spread 0.25."
    )


def test_return_that_some_runs_lack_gives_no_verdict():
    results = make_results([0, 0, 0], 0.2)
    results["mean_action_return"] = results["return"].where(results["distribution"] == "tanh")
    (task,) = compute_findings(results)
    assert task.arms[3].verdicts_by_return == {"return": "equivalent"}


@pytest.mark.parametrize("metric", ["return", "mean_action_return", "stochastic_return"])
@pytest.mark.parametrize("stored_value", [np.nan, 100])
def test_diverged_run_counts_as_its_own_random_return(metric, stored_value):
    results = make_results([0, 0, 0]).assign(metric=metric)
    results[metric] = results["return"]
    results.loc[30, ["status", metric, "random_return"]] = "diverged", stored_value, -7
    assert compute_findings(results)[0].arms[3].returns[0] == -7


@pytest.mark.parametrize(
    ("metric", "family_name", "options", "expected"),
    [
        ("return", "beta-wide", "", "the median for tanh; the mean for other"),
        ("area", "truncated", "", "the median for tanh; the mode for other"),
        ("return", "beta+tanh", "", "the median for tanh; the mean+median for other"),
        ("return", "tanh", '{"deterministic": "mean"}', "the median for tanh; the mean for other"),
        ("return", "beta-wide", '{"deterministic": "median"}', None),
        ("return", "clipped", "", None),
        ("mean_action_return", "beta-wide", "", None),
        ("stochastic_return", "beta-wide", "", None),
    ],
)
def test_answer_names_differing_deterministic_statistics(metric, family_name, options, expected):
    results = make_results([0, 0, 0]).assign(metric=metric, options="")
    results[metric] = results["return"]
    columns = ["distribution", "family", "options"]
    results.loc[results["distribution"] == "clipped", columns] = "other", family_name, options
    sentence = format_answer(compute_findings(results)[0])
    if expected:
        assert sentence.endswith(f"different statistics ({expected}).")
    else:
        assert "statistics" not in sentence


def test_area_uses_the_mean_action_in_results_that_record_its_return():
    results = make_results([0, 0, 0]).replace({"clipped": "beta"}).assign(metric="area")
    results["area"] = results["return"]
    results["mean_action_return"] = results["return"]
    assert "statistics" not in format_answer(compute_findings(results)[0])


def test_deterministic_statistics_match_the_built_in_families():
    built_in_names = [name for name in families() if ".distributions." in family(name).__module__]
    expected = {name: family(name).deterministic_statistic for name in built_in_names}
    assert expected == DETERMINISTIC_STATISTICS
