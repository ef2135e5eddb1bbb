"""Synthetic studies with known costs. Random play returns 0, and the reference 100 on average."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from boundedpolicies.analysis.findings import compute_verdicts
from boundedpolicies.analysis.results import COLUMNS
from boundedpolicies.analysis.rounds import train_in_rounds
from boundedpolicies.study.config import SeedRounds

SPREADS = [0.02, 0.05, 0.15, 0.4, 1.0]
MARGIN = 5
#: Costs within 0.01 of the margin are the most likely to get a wrong verdict.
COSTS = {"rising": [0, 4.99, 5.01, 20, 60], "dipping": [30, 5.01, 0, 4.99, 30]}
#: The other columns that verdicts read.
_CONSTANT_COLUMNS = {
    "algorithm": "sac",
    "learn_spread": False,
    "status": "ok",
    "random_return": 0.0,
    "clips": False,
    "margin": MARGIN / 100,
    "metric": "return",
    "reference": "",
}


def make_results(costs, noise_std=1.0, seed_count=10, random_return=0.0, rng=None):
    """Results of tanh and clipped at three spreads, at which clipped returns `costs` less.

    The effect of a seed on both is far larger than `noise_std`, so only paired tests see the costs.
    """
    rng = rng or np.random.default_rng(0)
    seed_effects = rng.normal(0, 15, seed_count)
    cells = zip([0.05, 0.25, 1.0], costs, strict=True)
    rows = []
    for label, (spread, cost), seed in itertools.product(
        ["tanh", "clipped"], cells, range(seed_count)
    ):
        expected_return = 100 - cost if label == "clipped" else 100
        row = {
            "env": "Task-v0",
            "algorithm": "sac",
            "distribution": label,
            "spread": spread,
            "learn_spread": False,
            "seed": seed,
            "status": "ok",
            "random_return": random_return,
            "return": expected_return + seed_effects[seed] + rng.normal(0, noise_std),
            "realised_spread": spread / 4,
            "boundary_mass": 0.125,
            "family": label,
            "clips": label == "clipped",
            "reference": "",
        }
        rows.append(row)
    return pd.DataFrame(rows).reindex(columns=COLUMNS)


# Each sampler takes a generator and an array of expected returns, and gives a return for each.


def sample_normal(rng, means):
    return rng.normal(means, 2)


def sample_heavy_tailed(rng, means):
    return means + 2 * rng.standard_t(2.5, means.shape)


def sample_skewed(rng, means):
    """Only policies with a cost have the long lower tail, so pairing does not cancel it."""
    centred_tails = 2 * (rng.lognormal(size=means.shape) - np.exp(0.5))
    return rng.normal(means, 0.5) - np.where(means < 100, centred_tails, 0)


def sample_with_common_failures(rng, means):
    """One run in five fails, whatever the policy."""
    return rng.normal(np.where(rng.random(means.shape) > 0.2, means / 0.8, 0), 1)


def sample_all_or_nothing(rng, means):
    """The cost is the percentage of runs that fail."""
    return rng.normal(np.where(rng.random(means.shape) < means / 100, 100, 0), 0.5)


def run_rounds(returns, labels, spreads, min_seed_count, **columns):
    """Run many studies as the tasks of one, so that each round is analysed in one call.

    Args:
        returns: Shape (study, label, spread, seed). The last axis has the maximum seed count.
        columns: Constant columns of the results, besides the usual ones.
    """
    *cell_shape, max_seed_count = returns.shape

    def train(pending_runs):
        cells, seeds = np.array(pending_runs).T
        studies, label_indices, spread_indices = np.unravel_index(cells, cell_shape)
        table = {
            "env": np.strings.add("Task-", studies.astype(str)),
            "distribution": np.array(labels)[label_indices],
            "family": np.array(labels)[label_indices],
            "spread": np.array(spreads)[spread_indices],
            "seed": seeds,
            "return": returns[studies, label_indices, spread_indices, seeds],
        }
        return pd.DataFrame(table | _CONSTANT_COLUMNS | columns)

    rounds = SeedRounds(min=min_seed_count, max=max_seed_count).rounds
    return train_in_rounds(math.prod(cell_shape), rounds, train)


@dataclass
class Simulation:
    """A study in seed rounds.

    Attributes:
        sample_return: One of the samplers above.
        costs: For each distribution but the reference, its cost at each of the first `SPREADS`.
        seed_effect_std: Of a seed's effect on all policies, which cancels in paired differences.
    """

    sample_return: object
    costs: dict
    min_seed_count: int = 5
    max_seed_count: int = 80
    seed_effect_std: float = 10

    def simulate_results(self, seed=0):
        return self._run_studies(1, seed).reindex(columns=COLUMNS)

    def count_errors(self, study_count, seed):
        """Return a row for each study, which compares its findings with the true costs."""
        tasks = compute_verdicts(self._run_studies(study_count, seed))
        return pd.DataFrame(map(self._count_task_errors, tasks))

    def _count_task_errors(self, task):
        arms = task.compared_arms
        onset_validity = [
            all(self._is_onset_true(label, *onset) for onset in task.onsets[label])
            for label in self.costs
            if task.onsets[label]
        ]
        return {
            "has_wrong_verdict": any(self._is_verdict_wrong(arm) for arm in arms),
            "undecided_fraction": np.mean([arm.verdict == "undecided" for arm in arms]),
            "mean_seed_count": np.mean([len(arm.returns) for arm in arms]),
            "onset_count": len(onset_validity),
            "wrong_onset_count": onset_validity.count(False),
        }

    def _run_studies(self, study_count, seed):
        rng = np.random.default_rng(seed)
        costs = np.array(list(self.costs.values()), float)
        means = 100 - np.vstack([np.zeros_like(costs[0]), costs])
        shape = (study_count, *means.shape, self.max_seed_count)
        returns = self.sample_return(rng, np.broadcast_to(means[..., None], shape))
        seed_effects = rng.normal(0, self.seed_effect_std, (study_count, 1, 1, self.max_seed_count))
        labels = ["tanh", *self.costs]
        return run_rounds(returns + seed_effects, labels, SPREADS, self.min_seed_count)

    def _is_onset_true(self, label, event, low, high):
        costs = self.costs[label][SPREADS.index(low) : SPREADS.index(high) + 1]
        signs = "".join("+" if cost > MARGIN else "-" for cost in costs)
        return {"starts": "-+", "stops": "+-", "lies": "+"}[event] in signs

    def _is_verdict_wrong(self, arm):
        cost = self.costs[arm.distribution][SPREADS.index(arm.spread)]
        return {
            "worse": cost <= MARGIN,
            "better": cost >= -MARGIN,
            "equivalent": abs(cost) > MARGIN,
            "not worse": cost > MARGIN,
            "undecided": False,
            "unlearned": True,
        }[arm.verdict]
