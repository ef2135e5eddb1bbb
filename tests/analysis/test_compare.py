"""`compare`, with its pooled, range and partial comparisons, and the estimate of required seeds."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from boundedpolicies.analysis import compare
from boundedpolicies.analysis.findings import compute_findings, compute_verdicts
from boundedpolicies.analysis.pooling import compute_pooled_comparisons
from boundedpolicies.analysis.power import estimate_seed_requirements
from boundedpolicies.analysis.results import read_results, write_results
from boundedpolicies.analysis.rounds import train_in_rounds
from boundedpolicies.analysis.summary import write_summary
from boundedpolicies.analysis.validation import validate_results
from boundedpolicies.errors import InputError

from .simulation import make_results, run_rounds


def make_table(returns_by_label, env="Task", **columns):
    """Return the fewest columns that `compare` takes. Random play returns 0."""
    rows = [
        {"env": env, "distribution": label, "seed": seed, "return": value}
        for label, returns in returns_by_label.items()
        for seed, value in enumerate(returns)
    ]
    return pd.DataFrame(rows).assign(**{"random_return": 0.0} | columns)


def draw_returns(mean, std, count, seed):
    """Return a symmetric sample with exactly this mean and standard deviation."""
    values = stats.zscore(stats.norm.ppf((np.arange(count) + 0.5) / count), ddof=1)
    return mean + std * np.random.default_rng(seed).permutation(values)


def test_compare_gives_summary_csv_and_leaves_its_input_unchanged(tmp_path):
    write_results(make_results([0, 5, 40]), tmp_path / "results.csv")
    tasks = compute_findings(read_results(tmp_path / "results.csv"))
    write_summary(tasks, [], tmp_path)
    for read_table in (pd.read_csv, read_results):
        results = read_table(tmp_path / "results.csv")
        compare(results).to_csv(tmp_path / "compared.csv", index=False)
        pd.testing.assert_frame_equal(
            pd.read_csv(tmp_path / "compared.csv"), pd.read_csv(tmp_path / "summary.csv")
        )
        pd.testing.assert_frame_equal(results, read_table(tmp_path / "results.csv"))


def test_compare_ignores_row_order_index_and_extension_types():
    results = make_results([0, 5, 40])
    shuffled = results.sample(frac=1, random_state=0).set_axis([7] * len(results))
    shuffled = shuffled.convert_dtypes().astype({"distribution": "category"})
    pd.testing.assert_frame_equal(compare(shuffled), compare(results))


def test_undecided_comparison_states_its_direction_and_largest_cost():
    reference = draw_returns(100, 10, 10, 0)
    table = make_table({"tanh": reference, "other": reference + draw_returns(-6, 3, 10, 1)})
    row = compare(table).iloc[1]
    assert (row["verdict"], row["direction"], row["paired"]) == ("undecided", "lower", True)
    assert row["max_cost"] == -row["difference_low"]
    assert row["max_cost"] == pytest.approx(6 + stats.t.isf(0.025, 9) * 3 / 10**0.5, rel=0.03)


def test_largest_cost_of_five_seeds_allows_for_unobserved_failures():
    row = compare(make_table({"tanh": [100] * 5, "other": [100] * 5})).iloc[1]
    assert row["max_cost"] == pytest.approx(100 * stats.binomtest(0, 5).proportion_ci().high)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("return", "high", "row 3, column return: expected a finite number, but got 'high'"),
        ("return", np.inf, "column return: expected a finite number, but got inf"),
        ("return", np.nan, 'column return: expected a number, since the status is "ok"'),
        ("seed", 1.5, "column seed: expected an integer, but got 1.5"),
        ("seed", 2, "row 3 repeats the run"),
        ("env", None, "column env: expected a value"),
        ("status", "okay", "row 3: Unknown status 'okay'"),
        ("metric", "reward", "Unknown metric 'reward'"),
        ("margin", 5, "expected 0 <= margin <= 1, but got 5"),
        ("round", 0, "expected round > 0"),
        ("learn_spread", "no", "expected True or False, but got 'no'"),
    ],
)
def test_invalid_cell_is_named(column, value, message):
    results = make_results([0, 0, 0]).astype({column: object})
    results.loc[3, column] = value
    with pytest.raises(InputError, match=message):
        compare(results)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ("results.csv", "a pandas DataFrame, but got str"),
        (make_results([0, 0, 0]).head(0), "no rows"),
        (make_results([0, 0, 0]).drop(columns="seed"), "one column 'seed', and has 0"),
        (make_results([0, 0, 0]).drop(columns="return"), "column return: expected a number"),
    ],
)
def test_invalid_table_is_refused(results, message):
    with pytest.raises(InputError, match=message):
        compare(results)


def test_pooled_difference_decides_what_no_task_does():
    tables = []
    for index, scale in enumerate([1, 10, 100, 1000, 5, 50]):
        returns = {
            "tanh": scale * draw_returns(100, 20, 10, 2 * index),
            "other": scale * draw_returns(80, 20, 10, 2 * index + 1),
        }
        tables.append(make_table(returns, f"Task-{index}"))
    tables.append(make_table({"tanh": [0] * 10, "other": [0] * 10}, "Unlearned"))
    rows = compare(pd.concat(tables)).query("distribution == 'other'").set_index("env")
    assert np.isnan(rows.loc["Unlearned", "pooled_difference"])
    rows = rows.drop("Unlearned")
    assert set(rows["verdict"]) == {"undecided"}
    assert set(zip(rows["pooled_tasks"], rows["pooled_verdict"], strict=True)) == {(6, "worse")}
    assert rows["pooled_difference"].to_numpy() == pytest.approx(-0.2)


def test_pooled_interval_covers_even_if_the_tasks_are_copies():
    rng = np.random.default_rng(0)
    returns = np.repeat(rng.normal(100, 10, (200, 2, 1, 10)), 3, axis=0)
    results = run_rounds(returns, ["tanh", "other"], [1.0], 5)
    results["algorithm"] = (results["env"].str[5:].astype(int) // 3).astype(str)
    pooled = compute_pooled_comparisons(compute_verdicts(results))
    assert len(pooled) == 200
    error_count = sum(entry.comparison.direction is not None for entry in pooled)
    assert error_count <= stats.binom.ppf(0.99, 200, 0.05)


@pytest.mark.parametrize("widest_name", ["Task", "Task, range 0.8"])
def test_ranges_are_compared_with_the_widest(widest_name):
    # Random play in the widest box must not set the margin, or a cost of 20 would be within it.
    tables = [make_table({"tanh": draw_returns(100, 1, 10, 0)}, widest_name, random_return=-900)]
    for index, (fraction, mean) in enumerate([(0.5, 100), (0.1, 120), (1e-05, 80)]):
        returns = {"tanh": draw_returns(mean, 1, 10, index + 1)}
        tables.append(make_table(returns, f"Task, range {fraction:g}"))
    rows = compare(pd.concat(tables)).dropna(subset="range_verdict")
    assert dict(zip(rows["range_difference"].round(), rows["range_verdict"], strict=True)) == {
        0: "equivalent",
        20: "better",
        -20: "worse",
    }
    assert set(rows["range_reference"]) == {widest_name}


def make_train_function(envs, labels, means, finished_seed_count=99):
    def train(runs):
        table = pd.DataFrame(
            {
                "env": envs[cell],
                "distribution": labels[cell],
                "seed": seed,
                "return": means[cell] + 0.1 * (-1) ** (seed + cell),
                "status": "ok" if seed < finished_seed_count else "pending",
            }
            for cell, seed in runs
        )
        return validate_results(table.assign(random_return=0))

    return train


def test_undecided_range_comparison_gets_more_seeds():
    envs = ["Task", "Task, range 0.5", "Task, range 0.1"]
    train = make_train_function(envs, ["tanh"] * 3, [100, 100, 50])
    results = train_in_rounds(3, [range(5), range(5, 10), range(10, 20)], train)
    assert results.groupby("cell").size().tolist() == [10, 10, 5]


def test_incomplete_round_changes_no_verdict_and_starts_no_further_round():
    rounds = [range(5), range(5, 12), range(12, 20)]
    train = make_train_function(["Task"] * 2, ["tanh", "other"], [100, 100], 11)
    results = train_in_rounds(2, rounds, train)
    assert results["seed"].max() == 11
    row = compare(results).iloc[1]
    columns = ["verdict", "difference_low", "max_cost", "compared_seeds"]
    assert row[columns].tolist() == compare(results.query("round == 1")).iloc[1][columns].tolist()
    assert (row["partial"], row["runs"], row["compared_seeds"]) == (True, 11, 5)


def test_required_seeds_give_the_stated_power():
    returns = {"tanh": draw_returns(100, 10, 40, 0), "other": draw_returns(100, 10, 40, 1)}
    table = make_table(returns, margin=0.1)
    (row,) = estimate_seed_requirements(table, [range(100)]).to_dict("records")
    # The textbook size for an effect of one standard deviation at 80% power is 17 in each group.
    assert row["required_seeds"] in (17, 18)
    expected_margin = stats.norm.ppf([0.975, 0.8]).sum() * 0.1 * np.sqrt(2 / 100)
    assert row["resolvable_margin"] == pytest.approx(expected_margin, rel=0.05)
    assert (row["seeds"], row["planned_seeds"]) == (40, 100)


def test_seed_requirements_need_two_finished_seeds():
    table = make_table({"tanh": [100, 101, 102], "other": [100, 102, 101]})
    for finished_count, expected_row_count in enumerate([0, 0, 1]):
        statuses = np.where(table["seed"] < finished_count, "ok", "pending")
        requirements = estimate_seed_requirements(table.assign(status=statuses), [range(3)])
        assert len(requirements) == expected_row_count
    assert requirements["required_seeds"].tolist() == [9]


def test_stored_rounds_are_kept_after_the_comparison_is_decided():
    train = make_train_function(["Task"] * 2, ["tanh", "other"], [100, 50])
    rounds = [range(5), range(5, 10), range(10, 20)]
    assert len(train_in_rounds(2, rounds, train)) == 10
    assert len(train_in_rounds(2, rounds, train, lambda _, seed: seed < 12)) == 20
