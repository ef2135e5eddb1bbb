"""Tables from the published studies outside the map."""

import numpy as np
import pandas as pd

from boundedpolicies.analysis.comparisons import OVERSHOOT_THRESHOLD
from boundedpolicies.analysis.statistics import (
    compute_bootstrap_interval,
    compute_paired_interval,
    format_interval,
    format_number,
)

from .maps import format_difference, tabulate_by_spread
from .pages import format_table
from .results import (
    STUDIES,
    VERDICT_FORMATS,
    load_findings,
    load_median_findings,
    load_results,
    load_stochastic_findings,
)


def tabulate_everyday():
    def format_cell(arm):
        mean_return = VERDICT_FORMATS.get(arm.verdict, "{}").format(
            format_interval(arm.mean_return)
        )
        return f"{mean_return}, {arm.compute_mean('boundary_mass'):.0%}"

    tasks = load_stochastic_findings("everyday-small")
    arms_by_distribution = zip(*(task.arms for task in tasks), strict=True)
    rows = [[arms[0].distribution, *map(format_cell, arms)] for arms in arms_by_distribution]
    rows.append(
        ["random policy", *(format_number(task.equivalence_margin.baseline) for task in tasks)]
    )
    return format_table(["", *(task.env for task in tasks)], rows)


def tabulate_against_stock(tasks, metric_title):
    rows = [
        [
            task.env,
            arm.distribution,
            format_interval(arm.mean_return).replace(" ", "\N{NO-BREAK SPACE}"),
            format_difference(task, arm) if arm.verdict else "",
            f"{arm.compute_mean('boundary_mass'):.0%}",
        ]
        for task in tasks
        for arm in task.arms
    ]
    header = ["task", "policy", metric_title, "against stock", "boundary mass"]
    return format_table(header, rows)


def tabulate_overshoots(tasks):
    """Tabulate each arm's difference, its fraction of runs that left the box, and its overshoot."""

    def format_cell(task, arm):
        difference = format_difference(task, arm) if arm.verdict else "reference"
        overshoots = arm.table["overshoot"]
        escape_rate = np.mean(overshoots > OVERSHOOT_THRESHOLD)
        return f"{difference}, {escape_rate:.0%} out, overshoot {np.mean(overshoots):.2f}"

    names = {arm.distribution for task in tasks for arm in task.arms}
    return tabulate_by_spread(tasks, format_cell, names - {"tanh"})


def tabulate_engines():
    rows = []
    for task_name in ("pendulum", "reacher", "ppo"):
        sb3_results = load_results(f"engines/{task_name}-sb3")
        sb3_returns = sb3_results["return"]
        first_run = sb3_results.iloc[0]
        title = (
            f"{first_run['algorithm'].upper()}, {first_run['env']}, "
            f"{first_run['steps']:,.0f} steps, {len(sb3_results)} seeds"
        )
        rows.append([title, "sb3", format_interval(compute_bootstrap_interval(sb3_returns)), ""])
        precisions = ["float32"] if task_name == "ppo" else ["float32", "bfloat16"]
        for precision in precisions:
            returns = load_results(f"engines/{task_name}-{precision}")["return"]
            mean_return = format_interval(compute_bootstrap_interval(returns))
            difference = format_interval(compute_paired_interval(returns - sb3_returns), "+")
            rows.append(["", f"lockstep, {precision}", mean_return, difference])
    return format_table(["", "engine", "return", "paired difference from sb3"], rows)


def tabulate_thresholds():
    table = pd.read_csv(STUDIES / "exact/thresholds.csv").query("distribution == 'clipped'")
    table = table.pivot_table("spread", ["effect", "tolerance"], "loc", sort=False)
    rows = []
    for (effect, tolerance), spreads in table.iterrows():
        cells = [f"{spread:g}".replace("inf", "never") for spread in spreads]
        rows.append([effect.replace("_", " "), tolerance, *cells])
    location_titles = [f"loc {location:g}" for location in table]
    return format_table(["effect, or estimator's bias", "tolerance", *location_titles], rows)


TABLES = {
    "everyday": tabulate_everyday,
    "zoo": lambda: tabulate_against_stock(load_stochastic_findings("ppo-zoo"), "stochastic return"),
    "discretized": lambda: tabulate_against_stock(
        load_findings("questions/discretized"), "mean-action return"
    ),
    "inward": lambda: tabulate_overshoots(load_median_findings("questions/inward")),
    "penalty": lambda: tabulate_overshoots(load_stochastic_findings("questions/penalty")),
    "engines": tabulate_engines,
    "thresholds": tabulate_thresholds,
}
