"""Environment steps a second with one GPU and one process, against one core without the GPU."""

import dataclasses
import os
import statistics
import sys
import time
from unittest import mock

import peers
import sbx
import stable_baselines3
import torch
from cases import CASES, create_lockstep_timer, create_sb3_timer
from common import format_speedup, record, run_interleaved, set_up_torch

ROUND_COUNT = 3
STACK_SIZE = 64
SCALING_STACK_SIZES = (1, 16, 64, 256)
PRECISIONS = ("float32", "bfloat16")
COLUMNS = ("SB3", "SBX", "Rejax", "lockstep", "lockstep, no GPU")


def measure_case(case):
    timers = {
        "SB3": create_sb3_timer(stable_baselines3, case, "cuda"),
        "SBX": create_sb3_timer(sbx, case),  # JAX selects the GPU by default.
        "lockstep": create_lockstep_timer(case, run_count=STACK_SIZE, device="cuda"),
        "lockstep, no GPU": create_lockstep_timer(case),
    }
    if case.env_id == "Pendulum-v1":  # Rejax runs only JAX environments, and has this one.
        timers["Rejax"] = peers.create_rejax_timer(case, STACK_SIZE)
    seconds = measure_seconds(timers)
    speeds = [format_speed(seconds[name]) if name in seconds else "" for name in COLUMNS]
    print(case, speeds, file=sys.stderr)
    return [case, *speeds, format_speedup(seconds["lockstep"], seconds["SBX"])]


def measure_scaling(case, run_count):
    """Time a stack of `run_count` runs in each precision, environment steps included."""
    timers = {
        precision: create_lockstep_timer(case, "tanh", run_count, precision, "cuda")
        for precision in PRECISIONS
    }
    return [run_count, *map(format_speed, measure_seconds(timers).values())]


def measure_seconds(timers):
    run_interleaved(timers, 1)  # Warm-up.
    return run_interleaved(timers, ROUND_COUNT)


def format_speed(seconds):
    return f"{1 / statistics.median(seconds):,.0f}"


def main():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leaves GPU memory for torch.
    set_up_torch()
    print(torch.cuda.get_device_name())
    cases = [case for case in CASES if case.is_tuned or "Humanoid" in case.env_id]
    scaling_case = next(
        case for case in cases if (case.algorithm, case.env_id) == ("sac", "HalfCheetah-v5")
    )
    scaling_case = dataclasses.replace(scaling_case, steps=200)
    with mock.patch("time.process_time", time.perf_counter):  # Includes GPU wait time.
        rows = [measure_scaling(scaling_case, run_count) for run_count in SCALING_STACK_SIZES]
        record("gpu-stacks", [f"{scaling_case}: runs", *PRECISIONS], rows)
        rows = [measure_case(case) for case in cases]
        record("gpu", ["steps a second", *COLUMNS, "lockstep ÷ SBX"], rows)


if __name__ == "__main__":
    main()
