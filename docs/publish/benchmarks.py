"""Tables and quotes from what the benchmarks last recorded."""

from functools import partial

import pandas as pd

from .pages import ROOT, format_table

RESULTS_DIRECTORY = ROOT / "benchmarks/results"


def read_cells(name):
    return pd.read_csv(
        RESULTS_DIRECTORY / f"{name}.csv", header=None, dtype=str, keep_default_na=False
    )


def tabulate_result(name):
    header, *rows = read_cells(name).to_numpy().tolist()
    return format_table(header, rows)


def read_numbers(name, label_column_count=1):
    """Return the first number in each cell, by its row's and its column's titles."""
    cells = pd.read_csv(
        RESULTS_DIRECTORY / f"{name}.csv", index_col=list(range(label_column_count)), dtype=str
    )
    leading = cells.apply(lambda column: column.str.extract(r"^([\d,.]+)")[0].str.replace(",", ""))
    return leading.astype(float)


TABLES = {
    path.stem: partial(tabulate_result, path.stem) for path in RESULTS_DIRECTORY.glob("*.csv")
}


def build_quotes():
    speeds = read_numbers("engine-speeds")
    ratios = read_numbers("engine-ratios")
    narrow_speedup, wide_speedup, _, ppo_speedup = ratios["lockstep ÷ SBX"].iloc[:4]
    policies = read_numbers("policies")[["tanh", "clipped", "truncated", "beta", "beta-wide"]]
    sac_speeds = policies.filter(like="SAC", axis=0)
    ppo_speeds = policies.filter(like="PPO", axis=0)
    pass_counts = read_numbers("accuracy", label_column_count=2).xs("log_prob", level="quantity")
    totals = read_cells("accuracy").set_index([0, 1])[2].xs("log_prob", level=1)
    pass_rates = pass_counts.div(totals.str.extract(r"/ (\d+)")[0].astype(float), axis=0)
    return {
        "sb3-accuracy": f"{pass_rates.loc['tanh', 'SB3']:.0%}",
        "torch-accuracy": f"{pass_rates.loc['beta', 'torch']:.0%}",
        "narrow-over-sbx": f"{narrow_speedup:.1f}",
        "narrow-over-sb3": f"{speeds['lockstep'].iloc[0] / speeds['SB3'].iloc[0]:.1f}",
        "wide-over-sbx": f"{wide_speedup:.1f}",
        "ppo-over-sbx": f"{ppo_speedup:.1f}",
        "sac-speeds": f"{sac_speeds.min(axis=None):.2f}× to {sac_speeds.max(axis=None):.2f}×",
        "ppo-speeds": f"{ppo_speeds.min(axis=None):.2f}× to {ppo_speeds.max(axis=None):.2f}×",
    }
