"""Loads the published studies' results and findings."""

import dataclasses
from functools import cache

import pandas as pd

from boundedpolicies.analysis.findings import compute_findings
from boundedpolicies.analysis.results import read_results

from .pages import ROOT

STUDIES = ROOT / "studies"
SAC_MAP = ("map/sac-classic", "map/sac-arms", "map/sac-cartpole", "map/sac-cheetah")
PPO_MAP = ("map/ppo-classic", "map/ppo-reacher", "map/ppo-cheetah")
VERDICT_FORMATS = {"worse": "**{}**", "better": "**{}**", "undecided": "{} ?", "unlearned": "{} †"}
#: At larger spreads, a difference between median actions is mostly the skew of the distributions.
MAX_MEDIAN_SPREAD = 0.3


@cache
def load_results(*study_names):
    tables = [read_results(STUDIES / name / "results.csv") for name in study_names]
    return pd.concat(tables, ignore_index=True)


@cache
def _load_study_findings(study_name, metric):
    results = load_results(study_name)
    return compute_findings(results.assign(metric=metric) if metric else results)


def load_findings(*study_names, metric=None):
    """Return each task's findings by `metric`, or else by its study's own."""
    return [task for name in study_names for task in _load_study_findings(name, metric)]


def load_stochastic_findings(*study_names):
    """Return findings by the stochastic return, which involves no choice of evaluation action."""
    return load_findings(*study_names, metric="stochastic_return")


def load_median_findings(*study_names):
    """Return findings by `return`, without the arms that the evaluation action confounds.

    The intervals keep the correction for all of the study's comparisons.
    """
    tasks = []
    for task in load_findings(*study_names, metric="return"):
        arms = [
            arm
            for arm in task.arms
            if arm.deterministic_statistic == "median" and arm.spread <= MAX_MEDIAN_SPREAD
        ]
        tasks.append(dataclasses.replace(task, arms=arms))
    return tasks
