"""The wall time that `--dry-run` prints, against that of the study. Run it on an idle machine.

Each command is a new process, as a user starts it. The estimator was developed on other studies.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import record

QUICKSTART = (Path(__file__).parents[1] / "studies/quickstart/study.toml").read_text("utf-8")
SAC_STUDY = """
envs = ["Reacher-v5"]
distributions = ["tanh", "clipped", "beta"]
seeds = 6
steps = 3_000

[hyperparameters]
net_arch = [64, 64]
batch_size = 128
learning_starts = 500
"""
PPO_STUDY = """
envs = ["HalfCheetah-v5"]
algorithm = "ppo"
distributions = ["clipped", "truncated"]
seeds = 4
steps = 16_000
eval_episodes = 3
"""
STUDIES = {
    "quickstart": QUICKSTART,
    "SAC, Reacher-v5": SAC_STUDY,
    "PPO, HalfCheetah-v5": PPO_STUDY,
}
ONE_STEP_STUDY = 'envs = "Pendulum-v1"\ndistributions = "tanh"\nseeds = 1\nsteps = 1'
SECONDS_BY_UNIT = {"s": 1, "min": 60, "h": 3600}


def run_command(*arguments):
    """Return the standard output and the wall seconds of `boundedpolicies run`."""
    command = [sys.executable, "-m", "boundedpolicies", "run", *map(str, arguments)]
    start_time = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return output, time.perf_counter() - start_time


def parse_estimate(output):
    """Return the printed run counts and wall seconds. Each has two items if it is a range."""
    fields = {line[:12].strip(): line[12:] for line in output.splitlines()}
    run_counts = [int(count) for count in re.findall(r"\d+", fields["Runs"])]
    durations = re.findall(r"([\d.]+) (s|min|h)\b", fields["Wall time"])
    return run_counts, [float(number) * SECONDS_BY_UNIT[unit] for number, unit in durations]


def compare_times(name, study_text):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "study.toml")
        path.write_text(study_text, "utf-8")
        output, dry_run_seconds = run_command(path, "--dry-run")
        _, actual_seconds = run_command(path, "--out", directory)
        run_count = len(pd.read_csv(Path(directory, "results.csv")))
    print(output, flush=True)
    run_counts, seconds = parse_estimate(output)
    # Where seeds come in rounds, the range is interpolated at the runs that were trained.
    expected_seconds = np.interp(
        run_count, [run_counts[0], run_counts[-1]], [seconds[0], seconds[-1]]
    )
    return (
        name,
        f"{' to '.join(map(str, run_counts))}",
        f"{' to '.join(f'{value:.0f}' for value in seconds)} s",
        run_count,
        f"{expected_seconds:.0f} s",
        f"{actual_seconds:.0f} s",
        f"{expected_seconds / actual_seconds - 1:+.0%}".replace("-", "−"),
        f"{dry_run_seconds:.0f} s",
    )


if __name__ == "__main__":
    compare_times("", ONE_STEP_STUDY)  # Fills the caches of the kernels, the fonts and the disk.
    header = ["study", "runs planned", "printed estimate", "runs trained", "estimate for those"]
    header += ["wall time", "error", "dry run"]
    record("estimates", header, [compare_times(name, text) for name, text in STUDIES.items()])
