"""Timing and recording that the benchmarks share."""

import csv
import platform
import statistics
import time
from pathlib import Path

import torch


def set_up_torch():
    """Limit torch to one thread, and print the CPU type and torch's version."""
    torch.set_num_threads(1)
    cpu = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    print(f"{cpu}, torch {torch.__version__}\n")


def run_interleaved(functions, round_count):
    """Return each function's result in each round. Interleaving spreads load changes evenly."""
    results = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            results[name].append(function())
    return results


def create_timer(function, step_count=1):
    """Warm `function` up, and return a timer: it calls it and returns CPU-seconds per step."""

    def measure_seconds_per_step():
        start_time = time.process_time()
        function()
        return (time.process_time() - start_time) / step_count

    measure_seconds_per_step()
    return measure_seconds_per_step


def time_interleaved(functions, round_count):
    """Return each function's CPU-seconds in each round."""
    timers = {name: create_timer(function) for name, function in functions.items()}
    return run_interleaved(timers, round_count)


def format_speedup(seconds, baseline_seconds):
    """Format the median over rounds of `baseline_seconds` / `seconds`, with its range."""
    pairs = zip(seconds, baseline_seconds, strict=True)
    ratios = sorted(baseline / measured for measured, baseline in pairs)
    return f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f}–{ratios[-1]:.2f})"


def record(name, header, rows):
    """Print a table and write it to results/`name`.csv, which docs/publish reads."""
    lines = [header, *rows]
    print(*(" | ".join(map(str, line)) for line in lines), "", sep="\n", flush=True)
    with (Path(__file__).parent / f"results/{name}.csv").open("w", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(lines)
