"""The error rates and the power of verdicts, in simulated studies with known answers.

With no arguments, it measures the error rates on synthetic returns. Given two files of final
HalfCheetah returns, one number a line, it measures the power on studies drawn from those runs.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from common import record
from scipy import stats

from boundedpolicies.analysis.findings import compute_verdicts

sys.path.append(str(Path(__file__).parents[1]))
from tests.analysis import simulation
from tests.analysis.simulation import COSTS, Simulation, run_rounds

STUDY_COUNT = 400
RESAMPLED_STUDY_COUNT = 2000
FIRST_SEED = 2000
HALF_CHEETAH_RANDOM_RETURN = -280.0

SAMPLERS = {
    "normal": simulation.sample_normal,
    "heavy-tailed": simulation.sample_heavy_tailed,
    "skewed": simulation.sample_skewed,
    "two-peaked: one run in five fails": simulation.sample_with_common_failures,
    "two-peaked: the cost is the failure rate": simulation.sample_all_or_nothing,
}
#: Each kind of study, by its sampler and its costs.
KINDS = {name: (sample_return, COSTS) for name, sample_return in SAMPLERS.items()} | {
    "one spread, 30% fail": (simulation.sample_all_or_nothing, {"other": [30]}),
    "one spread, 10% fail": (simulation.sample_all_or_nothing, {"other": [10]}),
    "one spread, normal, no cost": (simulation.sample_normal, {"other": [0]}),
}
#: The kind, and its minimum and maximum seed counts.
SCENARIOS = [
    *((kind, 10, 10) for kind in KINDS),
    *((kind, 5, 80) for kind in KINDS),
    ("one spread, 10% fail", 30, 30),
    ("one spread, 10% fail", 40, 40),
]


def format_rate(count, total):
    if not total:
        return ""
    low, high = stats.binomtest(int(count), int(total)).proportion_ci()
    return f"{count / total:.1%} [{100 * low:.1f}, {100 * high:.1f}]"


def measure_errors(kind, min_seed_count, max_seed_count, seed):
    scenario = Simulation(*KINDS[kind], min_seed_count, max_seed_count)
    errors = scenario.count_errors(STUDY_COUNT, seed)
    onset_count = errors["onset_count"].sum()
    return [
        kind,
        " to ".join(map(str, sorted({min_seed_count, max_seed_count}))),
        format_rate(errors["has_wrong_verdict"].sum(), STUDY_COUNT),
        format_rate(onset_count - errors["wrong_onset_count"].sum(), onset_count),
        f"{errors['undecided_fraction'].mean():.0%}",
    ]


def measure_power(name, reference_runs, other_runs, seed):
    """Draw each study's runs with replacement, so that the files' means are the true means."""
    rng = np.random.default_rng(seed)
    shape = (RESAMPLED_STUDY_COUNT, 1, 25)
    returns = np.stack([rng.choice(runs, shape) for runs in (reference_runs, other_runs)], axis=1)
    results = run_rounds(
        returns, ["tanh", "other"], [1.0], 5, random_return=HALF_CHEETAH_RANDOM_RETURN
    )
    comparisons = [task.compared_arms[0].comparison for task in compute_verdicts(results)]
    true_difference = other_runs.mean() - reference_runs.mean()
    directed_count = sum(comparison.direction is not None for comparison in comparisons)
    covered_count = sum(
        comparison.difference.low <= true_difference <= comparison.difference.high
        for comparison in comparisons
    )
    return [
        name,
        format_rate(directed_count, len(comparisons)),
        format_rate(covered_count, len(comparisons)),
        f"{np.mean([comparison.verdict == 'undecided' for comparison in comparisons]):.0%}",
        f"{np.mean([comparison.seed_count for comparison in comparisons]):.1f}",
    ]


def record_errors():
    header = ["returns", "seeds", "studies with a wrong verdict", "onsets that cover", "undecided"]
    rows = [measure_errors(*scenario, seed) for seed, scenario in enumerate(SCENARIOS, FIRST_SEED)]
    record("verdicts", header, rows)


def record_power(sac_path, td3_path):
    sac_runs = np.loadtxt(sac_path)
    td3_runs = np.loadtxt(td3_path)
    pairs = [
        ("TD3 against SAC", sac_runs, td3_runs),
        ("SAC against SAC", sac_runs, sac_runs),
        ("TD3 against TD3", td3_runs, td3_runs),
    ]
    header = ["runs", "interval excludes 0", "interval covers the truth", "undecided", "mean seeds"]
    rows = [measure_power(*pair, seed) for seed, pair in enumerate(pairs, FIRST_SEED)]
    record("verdict-power", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs=2, type=Path, metavar=("SAC_FILE", "TD3_FILE"))
    arguments = parser.parse_args()
    if arguments.runs:
        record_power(*arguments.runs)
    else:
        record_errors()
