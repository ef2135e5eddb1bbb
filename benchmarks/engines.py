"""Environment steps a CPU-second on one core: the lockstep engine against its peers.

SAC makes one update for each step, and PPO has SB3's defaults. Compilation is excluded.
"""

import os
import statistics
import sys

import peers
from cases import CASES, create_lockstep_timer
from common import format_speedup, record, run_interleaved, set_up_torch

from boundedpolicies.engines.lockstep.networks import measure_bfloat16_slowdown

ROUND_COUNT = 5
FAMILIES = ("clipped", "truncated", "beta")


def measure_case(case):
    """Return each implementation's CPU-seconds per step in each round."""
    timers = {"lockstep": create_lockstep_timer(case), **peers.create_peer_timers(case)}
    if case.is_tuned:
        if case.env_id == "Pendulum-v1":  # Its default stack has 64 runs, or 32 in long SAC runs.
            timers["32 runs"] = create_lockstep_timer(case, run_count=32)
        timers["4 runs"] = create_lockstep_timer(case, run_count=4)
        timers["1 run"] = create_lockstep_timer(case, run_count=1)
        timers |= {family: create_lockstep_timer(case, family) for family in FAMILIES}
        if case.algorithm == "sac" and measure_bfloat16_slowdown() < 2:
            timers["bfloat16"] = create_lockstep_timer(case, precision="bfloat16")
    timers["lockstep"]()  # Warm-up.
    seconds = run_interleaved(timers, ROUND_COUNT)
    speeds = {name: round(1 / statistics.median(times)) for name, times in seconds.items()}
    print(case, speeds, file=sys.stderr)
    return seconds


def tabulate_speeds(results, names):
    """Return a header and rows, with a column for each implementation in `names`."""

    def format_cell(seconds, name):
        return f"{1 / statistics.median(seconds[name]):,.0f}" if name in seconds else ""

    rows = [[case, *(format_cell(seconds, name) for name in names)] for case, seconds in results]
    return ["steps a CPU-second", *names], rows


def tabulate_speedups(results, pairs):
    """Return a header and rows, with a column for each measured (name, baseline) in `pairs`."""

    def format_cell(seconds, name, baseline):
        if name in seconds and baseline in seconds:
            return format_speedup(seconds[name], seconds[baseline])
        return ""

    measured_names = {name for _, seconds in results for name in seconds}
    pairs = [(name, baseline) for name, baseline in pairs if name in measured_names]
    rows = [[case, *(format_cell(seconds, *pair) for pair in pairs)] for case, seconds in results]
    return ["", *(f"{name} ÷ {baseline}" for name, baseline in pairs)], rows


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    set_up_torch()
    results = [(case, measure_case(case)) for case in CASES]
    peer_names = ["SBX", "RLtools", "Rejax"]
    record("engine-speeds", *tabulate_speeds(results, ["SB3", *peer_names, "lockstep"]))
    peer_pairs = [("lockstep", name) for name in peer_names]
    record("engine-ratios", *tabulate_speedups(results, peer_pairs))

    tuned_results = [
        (case, seconds | {"tanh": seconds["lockstep"]})
        for case, seconds in results
        if case.is_tuned
    ]
    stack_pairs = [(name, "SBX") for name in ("1 run", "4 runs", "bfloat16")]
    stack_pairs += [("32 runs", "RLtools"), ("32 runs", "Rejax")]
    record("engine-stacks", *tabulate_speedups(tuned_results, stack_pairs))
    family_pairs = [(family, "tanh") for family in FAMILIES]
    record("engine-families", *tabulate_speedups(tuned_results, family_pairs))


if __name__ == "__main__":
    main()
