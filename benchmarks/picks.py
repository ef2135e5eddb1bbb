"""Compares `pick`'s answers, from five minutes on two cores, with full-length runs.

Run it from the repository's root, as `python -m benchmarks.picks [TASK ...]`. Each answer is kept
under results/picks/, and each study resumes, so no finished work is repeated. The tables cover
every task that has an answer, whichever tasks are named.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from boundedpolicies.analysis import compare
from boundedpolicies.analysis.results import RESULTS_FILE_NAME, STOCK, read_results
from boundedpolicies.analysis.statistics import Interval, format_interval
from boundedpolicies.pick import pick
from boundedpolicies.study import run_study
from tests.pick.simulation import NOISE_SAMPLERS, NULL_BUDGETS, count_false_claims

from .common import record
from .pick_tasks import TASKS

ANSWER_DIRECTORY = Path(__file__).parent / "results/picks"
BUDGET_SECONDS = 300
WORKER_COUNT = 2
LARGE_GAIN = 0.3
SIMULATED_RACE_COUNT = 300
STAGES = ("answer", "truth", "advice", "simulation")


class Score(NamedTuple):
    """Gains over stock, as fractions of the gap between the random and the best mean return."""

    best_gain: float
    advice_gain: Interval


def get_answer_path(task):
    return ANSWER_DIRECTORY / f"{task.name}.json"


def read_answer(task):
    path = get_answer_path(task)
    return json.loads(path.read_text("utf-8")) if path.exists() else None


def store_answer(task):
    start_time = time.monotonic()
    choice = pick(budget=BUDGET_SECONDS, workers=WORKER_COUNT, **task.get_pick_arguments())
    seconds = time.monotonic() - start_time
    print(f"{task.name}, {seconds:.0f} s: {choice}\n", flush=True)
    answer = json.loads(choice.to_json()) | {"seconds": round(seconds, 1)}
    ANSWER_DIRECTORY.mkdir(exist_ok=True)
    get_answer_path(task).write_text(json.dumps(answer, indent=2) + "\n", "utf-8")


def format_toml_value(value):
    if isinstance(value, dict):
        pairs = (f"{key} = {format_toml_value(entry)}" for key, entry in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_toml_value, value))}]"
    return json.dumps(value)


def write_advice_study(task, answer):
    """Write the study whose one arm is `answer`, with the task's settings and seeds."""
    study = task.read_study()
    for key in ("ranges", "reference", "variants"):
        study.pop(key, None)
    variant = {"distribution": answer["distribution"], **answer["options"]}
    if answer["spread"]:
        variant["spread"] = answer["spread"]
    study |= {"distributions": ["advice"], "variants": {"advice": variant}}
    if answer["action_range"]:
        low, high = answer["action_range"]
        wrapper = {
            "name": "boundedpolicies.environments:ActionRange",
            "kwargs": {"low": low, "high": high},
        }
        study["wrappers"] = [*study.get("wrappers", []), wrapper]
    lines = [f"{key} = {format_toml_value(value)}\n" for key, value in study.items()]
    task.advice_directory.mkdir(exist_ok=True)
    (task.advice_directory / "study.toml").write_text("".join(lines), "utf-8")


def complete_study(directory):
    if not (directory / RESULTS_FILE_NAME).exists():
        run_study(directory / "study.toml", directory)


def complete_task(task, stages):
    if "answer" in stages and not read_answer(task):
        store_answer(task)
    if "truth" in stages:
        complete_study(task.directory)
    answer = read_answer(task)
    if "advice" in stages and answer and answer["answer"] == "change":
        write_advice_study(task, answer)
        complete_study(task.advice_directory)


def read_arms(task, answer):
    """Return the runs, labelled "stock", "alternative" or "advice", or None if any is missing."""
    paths = [task.directory / RESULTS_FILE_NAME]
    if answer["answer"] == "change":
        paths.append(task.advice_directory / RESULTS_FILE_NAME)
    if not all(path.exists() for path in paths):
        return None
    truth, *advice = map(read_results, paths)
    is_stock = (truth["distribution"] == STOCK) & (truth["env"] == task.read_study()["envs"][0])
    tables = [truth.assign(distribution=np.where(is_stock, STOCK, "alternative"))]
    tables += [table.assign(distribution="advice") for table in advice]
    runs = pd.concat(tables, ignore_index=True)
    return runs[["distribution", "seed", "return", "random_return"]].assign(env=task.name)


def compute_score(runs):
    """The random policy counts in the box where it does best, as in a report."""
    means = runs.groupby("distribution")[["return", "random_return"]].mean()
    gap = means["return"].max() - means["random_return"].max()
    best_gain = (means["return"].max() - means["return"][STOCK]) / gap
    if "advice" not in means.index:
        return Score(best_gain, Interval(0, 0, 0))
    pair = runs[runs["distribution"] != "alternative"].assign(reference=STOCK)
    row = compare(pair).set_index("distribution").loc["advice"]
    limits = row[["difference", "difference_low", "difference_high"]]
    return Score(best_gain, Interval(*(limits / gap)))


def record_tasks(answers, scores):
    rows = []
    for task, answer in answers.items():
        name = f"{task.name} (unseen)" if task.is_unseen else task.name
        row = [name, answer["answer"], answer["evidence"], math.ceil(answer["seconds"]), "", ""]
        if task in scores:
            row[-2] = f"{100 * scores[task].best_gain:.0f}"
        if task in scores and answer["answer"] == "change":
            percentages = Interval(*(100 * value for value in scores[task].advice_gain))
            row[-1] = format_interval(percentages, "+")
        rows.append(row)
    header = ["task", "answer", "evidence", "seconds", "best known gain, %", "advice's gain, %"]
    record("picks", header, rows)


def format_count(flags):
    return f"{sum(flags)} of {len(flags)}"


def record_summary(answers, scores):
    rows = []
    for title, is_unseen in (("seen", False), ("unseen", True)):
        group = [answer for task, answer in answers.items() if task.is_unseen == is_unseen]
        group_scores = [score for task, score in scores.items() if task.is_unseen == is_unseen]
        fractions = [
            score.advice_gain.mean / score.best_gain
            for score in group_scores
            if score.best_gain >= LARGE_GAIN
        ]
        row = [
            title,
            format_count([answer["answer"] in ("change", "keep") for answer in group]),
            format_count([answer["seconds"] <= BUDGET_SECONDS for answer in group]),
            format_count([score.advice_gain.high < 0 for score in group_scores]),
            f"{np.mean(fractions):.0%} over {len(fractions)}" if fractions else "",
        ]
        rows.append(row)
    header = ["tasks", "change or keep", "within the deadline", "clearly worse than stock"]
    record("pick-summary", [*header, f"obtained of gains from {LARGE_GAIN:.0%}"], rows)


def record_false_claims():
    """Simulate races among identical candidates, unless their table exists."""
    if (ANSWER_DIRECTORY.parent / "pick-false-claims.csv").exists():
        return
    rows = []
    for evidence in NULL_BUDGETS:
        counts = [count_false_claims(evidence, key, SIMULATED_RACE_COUNT) for key in NOISE_SAMPLERS]
        rows.append([evidence, *(f"{count} of {SIMULATED_RACE_COUNT}" for count in counts)])
    record("pick-false-claims", ["evidence", *(f"{key} noise" for key in NOISE_SAMPLERS)], rows)


def main():
    tasks_by_name = {task.name: task for task in TASKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=tasks_by_name, help="by default all")
    parser.add_argument(
        "--stages", nargs="*", choices=STAGES, default=STAGES, help="none only writes the tables"
    )
    arguments = parser.parse_args()
    for name in arguments.tasks or tasks_by_name:
        complete_task(tasks_by_name[name], arguments.stages)
    if "simulation" in arguments.stages:
        record_false_claims()
    answers = {task: answer for task in TASKS if (answer := read_answer(task))}
    arms = {task: read_arms(task, answer) for task, answer in answers.items()}
    scores = {task: compute_score(runs) for task, runs in arms.items() if runs is not None}
    if answers:
        record_tasks(answers, scores)
        record_summary(answers, scores)


if __name__ == "__main__":
    main()
