"""The tanh-Gaussian's rsample, log_prob and backward against SB3 and TorchRL, on one thread."""

import statistics

import torch
from common import format_speedup, record, set_up_torch, time_interleaved
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from torchrl.modules import TanhNormal

from boundedpolicies import TanhGaussian

ROUND_COUNT = 15


def sample_tanh_gaussian(loc, log_scale):
    action, log_prob = TanhGaussian(loc, log_scale.exp()).rsample_and_log_prob()
    return action, log_prob.sum(1)


def sample_from_policy_outputs(loc, log_scale):
    action, log_prob = TanhGaussian.from_policy(loc, log_scale).rsample_and_log_prob()
    return action, log_prob.sum(1)


def sample_sb3(loc, log_scale):
    return SquashedDiagGaussianDistribution(loc.shape[1]).log_prob_from_params(loc, log_scale)


def sample_torchrl(loc, log_scale):
    distribution = TanhNormal(loc, log_scale.exp())
    if hasattr(distribution, "rsample_and_log_prob"):
        return distribution.rsample_and_log_prob()
    action = distribution.rsample()
    return action, distribution.log_prob(action)


def create_workload(sampler, shape, repeat_count):
    outputs = [torch.randn(shape).mul(0.5).requires_grad_() for _ in range(2)]
    gradients = torch.ones(shape), torch.ones(shape[0])

    def run_workload():
        for _ in range(repeat_count):
            torch.autograd.grad(sampler(*outputs), outputs, gradients)

    return run_workload


def main():
    set_up_torch()
    rows = []
    for shape, repeat_count in (((1, 1), 200), ((256, 6), 200), ((4096, 3), 50), ((65_536, 17), 1)):
        samplers = (sample_tanh_gaussian, sample_from_policy_outputs, sample_sb3, sample_torchrl)
        workloads = {sampler: create_workload(sampler, shape, repeat_count) for sampler in samplers}
        validated, unvalidated, *baselines = time_interleaved(workloads, ROUND_COUNT).values()
        speedups = [
            format_speedup(seconds, baseline)
            for seconds in (validated, unvalidated)
            for baseline in baselines
        ]
        microseconds = statistics.median(validated) / repeat_count * 1e6
        rows.append(["{:,}×{}".format(*shape), f"{microseconds:,.0f}", *speedups])
    record(
        "sampling",
        ["shape", "µs", "÷ SB3", "÷ TorchRL", "in a policy ÷ SB3", "in a policy ÷ TorchRL"],
        rows,
    )


if __name__ == "__main__":
    main()
