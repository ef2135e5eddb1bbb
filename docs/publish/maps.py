"""Tables and quotes from the studies at fixed spreads."""

import math

from boundedpolicies.analysis.answer import format_answer
from boundedpolicies.analysis.arms import group_by_distribution
from boundedpolicies.analysis.statistics import format_number
from boundedpolicies.exact import best_values

from .pages import format_table
from .results import (
    PPO_MAP,
    SAC_MAP,
    VERDICT_FORMATS,
    load_findings,
    load_median_findings,
    load_results,
    load_stochastic_findings,
)

MAPS = {"sac": SAC_MAP, "ppo": PPO_MAP}
DRIFT_OPTIMA = {"Drift-inside": 0.5, "Drift-on-bound": 1.0}


def tabulate_by_spread(tasks, format_cell, distributions=None):
    """Return a table with a row for each task and distribution, and a column for each spread.

    By default, `distributions` is all but the reference.
    """
    spreads = sorted({arm.spread for task in tasks for arm in task.arms})
    rows = []
    for task in tasks:
        for name, arms in group_by_distribution(task.arms).items():
            is_included = name in distributions if distributions else name != task.reference
            if is_included:
                rows.append([task.env, name, *(format_cell(task, arm) for arm in arms)])
    return format_table(["task", "policy", *(f"spread {spread:g}" for spread in spreads)], rows)


def format_difference(task, arm):
    """Format an arm's difference in percent of the best mean's gain over the random policy."""
    percentages = (round(100 * value / task.equivalence_margin.gain) for value in arm.difference)
    text = "{:+} [{:+}, {:+}]".format(*percentages).replace("+0", "0").replace("-", "−")
    text = VERDICT_FORMATS.get(arm.verdict, "{}").format(text)
    if arm.verdict == "undecided" and arm.comparison.max_cost > max(0, -arm.difference.low):
        text += f" ≤{math.ceil(100 * arm.comparison.max_cost / task.equivalence_margin.gain)}"
    return text.replace(" ", "\N{NO-BREAK SPACE}")


def format_difference_and_seed_count(task, arm):
    return f"{format_difference(task, arm)} ({len(arm.returns)})"


def format_escape_rate(_task, arm):
    rate, is_significant = arm.failure_rates["left the box"]
    return f"{rate:.0%} ✱" if is_significant else f"{rate:.0%}"


def format_difference_and_escape_rate(task, arm):
    return f"{format_difference(task, arm)}, {arm.failure_rates['left the box'].rate:.0%} out"


def tabulate_differences(tasks):
    return tabulate_by_spread(tasks, format_difference_and_seed_count)


def tabulate_escapes(study_name):
    return tabulate_by_spread(load_median_findings(study_name), format_difference_and_escape_rate)


def tabulate_stochastic_costs():
    """List each arm of the map that is worse than the reference by the stochastic return."""
    rows = [
        [
            task.algorithm.upper(),
            task.env,
            arm.distribution,
            f"{arm.spread:g}",
            format_difference_and_seed_count(task, arm),
            arm.matched_verdict or "–",
        ]
        for task in load_stochastic_findings(*SAC_MAP, *PPO_MAP)
        for arm in task.arms
        if arm.verdict == "worse"
    ]
    header = ["", "task", "policy", "spread", "difference", "at equal realised spread"]
    return format_table(header, rows)


def tabulate_tasks():
    rows = []
    for task in load_median_findings(*SAC_MAP, *PPO_MAP):
        verdicts = [arm.verdict for arm in task.compared_arms]
        reference_means = [
            arm.returns.mean() for arm in group_by_distribution(task.arms)[task.reference]
        ]
        seed_counts = sorted({len(arm.returns) for arm in task.arms})
        row = [
            task.algorithm.upper(),
            task.env,
            f"{task.runs['steps'].max():,.0f}",
            f"{seed_counts[0]} to {seed_counts[-1]}" if len(seed_counts) > 1 else seed_counts[0],
            format_number(task.equivalence_margin.baseline),
            f"{format_number(min(reference_means))} to {format_number(max(reference_means))}",
            f"{verdicts.count('undecided')} of {len(verdicts)}",
        ]
        rows.append(row)
    header = ["", "task", "steps", "seeds", "random policy", "`tanh`, over spreads", "undecided"]
    return format_table(header, rows)


def tabulate_known_answer():
    def format_cell(task, arm):
        optimum = DRIFT_OPTIMA[task.env]
        best = best_values(optimum, [arm.spread], [arm.distribution], temperature=0.02)
        best_return = best["stochastic_return"].iloc[-1]
        return (
            f"{format_number(arm.compute_mean('stochastic_return'))} / {format_number(best_return)}"
        )

    tasks = [task for task in load_findings("map/sac-classic") if task.env in DRIFT_OPTIMA]
    return tabulate_by_spread(tasks, format_cell, ["tanh", "clipped", "beta"])


TABLES = {
    "map-tasks": tabulate_tasks,
    "sac-map": lambda: tabulate_differences(load_median_findings(*SAC_MAP)),
    "ppo-map": lambda: tabulate_differences(load_median_findings(*PPO_MAP)),
    "sac-escapes": lambda: tabulate_by_spread(
        load_findings(*SAC_MAP), format_escape_rate, ["clipped", "clipped-naive"]
    ),
    "stochastic-costs": tabulate_stochastic_costs,
    "known-answer": tabulate_known_answer,
    "rule": lambda: tabulate_differences(load_median_findings("rule")),
    "temperature": lambda: tabulate_escapes("questions/temperature"),
    "remedies": lambda: tabulate_escapes("questions/remedies"),
}


def build_quotes():
    quotes = {"quickstart-answer": format_answer(*load_findings("quickstart"))}
    for algorithm, study_names in MAPS.items():
        tasks = load_median_findings(*study_names)
        verdicts = [arm.verdict for task in tasks for arm in task.compared_arms]
        quotes[f"{algorithm}-undecided"] = f"{verdicts.count('undecided')} of {len(verdicts)}"
        quotes[f"{algorithm}-runs"] = f"{len(load_results(*study_names)):,}"
    return quotes
