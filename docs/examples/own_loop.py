"""PPO in one file, in CleanRL's style, with any family and without Stable-Baselines3.

python docs/examples/own_loop.py clipped
"""

import sys

import gymnasium as gym
import torch
from torch import nn

from boundedpolicies import family

ENV_ID = "boundedpolicies.tasks:boundedpolicies/Drift-v0"
ENV_COUNT = 16
ROLLOUT_LENGTH = 20
EPOCH_COUNT = 8
GAMMA = 0.9
GAE_LAMBDA = 0.9
CLIP_RANGE = 0.2
ENTROPY_COEFFICIENT = 0.01


def make_network(input_size, output_size):
    return nn.Sequential(nn.Linear(input_size, 32), nn.Tanh(), nn.Linear(32, output_size))


class Actor(nn.Module):
    """Maps observations to a distribution on [−1, 1], with a state-independent log σ."""

    def __init__(self, family_name, observation_size, action_size):
        super().__init__()
        self.family_class = family(family_name)
        self.network = make_network(observation_size, action_size)
        self.log_scale = nn.Parameter(torch.full((action_size,), -1.0))

    def forward(self, observations):
        location = self.network(observations)
        log_scale = self.log_scale.clamp(*self.family_class.log_scale_range)
        return self.family_class.from_policy(location, log_scale.expand_as(location))


def collect_rollout(envs, actor, observation):
    """Return observations, actions, rewards and dones, with leading shape (steps, envs).

    The observations have one more step than the others: the last starts the next rollout.
    """
    low = torch.tensor(envs.single_action_space.low)
    high = torch.tensor(envs.single_action_space.high)
    observations = [observation]
    actions = []
    rewards = []
    dones = []
    for _ in range(ROLLOUT_LENGTH):
        action = actor(observations[-1]).sample_to_store()
        env_action = torch.lerp(low, high, (action.clamp(-1, 1) + 1) / 2)
        next_observation, reward, terminated, truncated, _ = envs.step(env_action.numpy())
        observations.append(torch.tensor(next_observation).float())
        actions.append(action)
        rewards.append(torch.tensor(reward).float())
        dones.append(torch.tensor(terminated | truncated).float())
    return torch.stack(observations), torch.stack(actions), torch.stack(rewards), torch.stack(dones)


def compute_advantages(rewards, values, dones):
    """Generalised advantage estimation. `values` has one more step than `rewards`."""
    not_dones = 1 - dones
    advantages = rewards + GAMMA * not_dones * values[1:] - values[:-1]
    for step in reversed(range(ROLLOUT_LENGTH - 1)):
        advantages[step] += GAMMA * GAE_LAMBDA * not_dones[step] * advantages[step + 1]
    return advantages


def train(family_name, env_id=ENV_ID, iteration_count=30):
    """Train a policy, and return the mean reward per step in each iteration."""
    torch.manual_seed(0)
    vector_kwargs = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = gym.make_vec(env_id, ENV_COUNT, "sync", vector_kwargs)
    observation_size = envs.single_observation_space.shape[0]
    actor = Actor(family_name, observation_size, envs.single_action_space.shape[0])
    critic = make_network(observation_size, 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-2)

    initial_observation, _ = envs.reset(seed=0)
    observation = torch.tensor(initial_observation).float()
    mean_rewards = []
    for _ in range(iteration_count):
        with torch.no_grad():
            observations, actions, rewards, dones = collect_rollout(envs, actor, observation)
            values = critic(observations).squeeze(-1)
            observation = observations[-1]
            observations = observations[:-1]
            old_log_probs = actor(observations).log_likelihood(actions).sum(-1)
            advantages = compute_advantages(rewards, values, dones)
            returns = advantages + values[:-1]
            advantages = (advantages - advantages.mean()) / advantages.std()

        for _ in range(EPOCH_COUNT):
            distribution = actor(observations)
            ratio = (distribution.log_likelihood(actions).sum(-1) - old_log_probs).exp()
            clipped_ratio = ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
            policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
            value_loss = (critic(observations).squeeze(-1) - returns).square().mean()
            entropy = distribution.entropy().sum(-1).mean()
            loss = policy_loss + value_loss - ENTROPY_COEFFICIENT * entropy
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        mean_rewards.append(rewards.mean().item())
    return mean_rewards


if __name__ == "__main__":
    print(*(f"{reward:.3f}" for reward in train(*sys.argv[1:])))
