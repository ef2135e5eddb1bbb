"""How many reference values each library matches in float32. Run it from the repository's root."""

import collections
import sys
import warnings
from pathlib import Path

import torch
from common import record, set_up_torch
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from torch import distributions as td
from torchrl.modules import TanhNormal, TruncatedNormal

from boundedpolicies import family

sys.path.append(str(Path(__file__).parents[1]))
from tests.reference.cases import evaluate_case, generate_cases

SEEDS = (1, 2, 3)
QUANTITY_GROUPS = {
    "mean": "moments",
    "variance": "moments",
    "icdf": "cdf, icdf",
    "cdf": "cdf, icdf",
}


def create_sb3_tanh(loc, scale):
    distribution = SquashedDiagGaussianDistribution(1).proba_distribution(loc[None], scale.log())
    compute_batch_log_prob = distribution.log_prob
    distribution.log_prob = lambda action: compute_batch_log_prob(action[None])
    return distribution


td.register_kl(SquashedDiagGaussianDistribution, SquashedDiagGaussianDistribution)(
    lambda p, q: td.kl_divergence(p.distribution, q.distribution)
)


class RescaledDistribution(td.TransformedDistribution):
    """A torch distribution mapped from [0, 1] to [−1, 1], with its moments and entropy."""

    def __init__(self, base):
        super().__init__(base, td.AffineTransform(-1, 2))

    @property
    def mean(self):
        return 2 * self.base_dist.mean - 1

    @property
    def variance(self):
        return 4 * self.base_dist.variance

    def entropy(self):
        return self.base_dist.entropy() + torch.tensor(2.0).log()


LIBRARIES = {
    "boundedpolicies": {
        name: family(name) for name in ("tanh", "clipped", "truncated", "beta", "kumaraswamy")
    },
    "SB3": {"tanh": create_sb3_tanh},
    "torch": {
        "tanh": lambda *parameters: td.TransformedDistribution(
            td.Normal(*parameters), td.TanhTransform()
        ),
        "beta": lambda *parameters: RescaledDistribution(td.Beta(*parameters)),
        "kumaraswamy": lambda *parameters: RescaledDistribution(td.Kumaraswamy(*parameters)),
    },
    "TorchRL": {"tanh": TanhNormal, "truncated": TruncatedNormal},
}


def format_pass_count(counts):
    return f"{counts[True]:,} / {counts.total():,}" if counts[True] else "–"


def main():
    set_up_torch()
    warnings.simplefilter("ignore")
    counts = collections.defaultdict(lambda: collections.defaultdict(collections.Counter))
    for case in (case for seed in SEEDS for case in generate_cases(seed)):
        name, _, gradient = case.quantity.partition("/")
        quantity = QUANTITY_GROUPS.get(name, name)
        if gradient:
            quantity += " gradient"
        row = counts[case.family, quantity]
        for library, factories in LIBRARIES.items():
            try:
                row[library][case.is_met_by(evaluate_case(case, factories[case.family]))] += 1
            except KeyError, NotImplementedError, AttributeError:
                pass  # The library does not implement this family or quantity.
            except ValueError, RuntimeError:
                row[library][False] += 1

    rows = [
        [*key, *(format_pass_count(row[library]) for library in LIBRARIES)]
        for key, row in counts.items()
    ]
    record("accuracy", ["family", "quantity", *LIBRARIES], rows)


if __name__ == "__main__":
    main()
