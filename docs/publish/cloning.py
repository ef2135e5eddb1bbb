"""The figure of `tanh` and `mixture` cloning an expert with two peaks."""

import gymnasium as gym
import torch

from boundedpolicies.analysis import style
from boundedpolicies.sb3 import BoundedActorCriticPolicy

SEEDS = range(5)
STEP_COUNT = 500
BATCH_SIZE = 256
EXPERT_STD = 0.05
PLOTTED_OBSERVATION = 0.5


def get_expert(observations):
    """Return the expert's action distribution, for observations of shape (batch_size, 1)."""
    peaks = 0.2 * observations + torch.tensor([-0.5, 0.5])
    return torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(logits=torch.zeros_like(peaks)),
        torch.distributions.Normal(peaks, EXPERT_STD),
    )


def clone_expert(distribution, seed):
    torch.manual_seed(seed)
    box = gym.spaces.Box(-1, 1, (1,))
    policy = BoundedActorCriticPolicy(box, box, lambda _: 0.01, distribution=distribution)
    for _ in range(STEP_COUNT):
        observations = 2 * torch.rand(BATCH_SIZE, 1) - 1
        actions = get_expert(observations).sample().clamp(-1, 1)
        loss = -policy.get_distribution(observations).log_prob(actions).mean()
        policy.optimizer.zero_grad()
        loss.backward()
        policy.optimizer.step()
    return policy.requires_grad_(False)


def draw_cloning(path, colours):
    observation = torch.tensor([[PLOTTED_OBSERVATION]])
    actions = torch.linspace(-0.999, 0.999, 999).unsqueeze(1)
    expert_density = get_expert(observation).log_prob(actions).exp()
    with style.create_figure(path, 1, 2, 3.6, 1.8, sharey=True) as (row,):
        for axes, name in zip(row, ("tanh", "mixture"), strict=True):
            for seed in SEEDS:
                distribution = clone_expert(name, seed).get_unit_distribution(observation)
                density = distribution.log_prob(actions).exp()
                axes.plot(actions, density, color=colours[name], alpha=0.6, label=name)
            axes.plot(actions, expert_density, "k:", label="expert")
            axes.set(title=name, xlabel="action", ylabel="density", xticks=[-1, 0, 1])
            axes.label_outer()
