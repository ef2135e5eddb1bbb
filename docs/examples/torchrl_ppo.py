"""TorchRL's PPO with any family.

python docs/examples/torchrl_ppo.py beta
"""

import sys

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Independent
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from boundedpolicies import family
from boundedpolicies.tasks import ENV_ID

BATCH_SIZE = 200
EPOCH_COUNT = 8
INITIAL_LOG_SCALE = -1.0


def make_actor(family_class, observation_size, action_spec):
    """Return an actor whose network gives every output of the family, for each dimension."""
    output_shape = (action_spec.shape[-1], family_class.output_count)
    network = MLP(observation_size, output_shape, num_cells=[32])
    nn.init.zeros_(network[-1].weight)
    nn.init.zeros_(network[-1].bias)

    def make_distribution(outputs):
        location = outputs[..., 0]
        log_scale = (outputs[..., 1] + INITIAL_LOG_SCALE).clamp(*family_class.log_scale_range)
        extra_outputs = [outputs[..., 2:]] if family_class.output_count > 2 else []
        distribution = family_class.from_policy(location, log_scale, *extra_outputs)
        # The family is elementwise. Independent sums log-probabilities and entropies.
        return Independent(distribution.rescaled(action_spec.low, action_spec.high), 1)

    return ProbabilisticActor(
        TensorDictModule(network, in_keys=["observation"], out_keys=["outputs"]),
        in_keys=["outputs"],
        distribution_class=make_distribution,
        return_log_prob=True,
    )


def train(family_name, env_id=ENV_ID, iteration_count=15):
    """Train a policy, and return its actor and the mean reward per step in each iteration."""
    torch.manual_seed(0)
    env = GymEnv(env_id)
    env.set_seed(0)
    observation_size = env.observation_spec["observation"].shape[-1]
    actor = make_actor(family(family_name), observation_size, env.action_spec)
    critic = ValueOperator(MLP(observation_size, 1, num_cells=[32]))
    estimate_advantages = GAE(gamma=0.9, lmbda=0.9, value_network=critic, average_gae=True)
    compute_losses = ClipPPOLoss(actor, critic)
    optimizer = torch.optim.Adam(compute_losses.parameters(), lr=1e-2)

    mean_rewards = []
    collector = Collector(
        env,
        actor,
        frames_per_batch=BATCH_SIZE,
        total_frames=iteration_count * BATCH_SIZE,
        auto_register_policy_transforms=True,
    )
    for batch in collector:
        with torch.no_grad():
            estimate_advantages(batch)
        for _ in range(EPOCH_COUNT):
            losses = compute_losses(batch)
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
            optimizer.step()
        mean_rewards.append(batch["next", "reward"].mean().item())
    return actor, mean_rewards


if __name__ == "__main__":
    _, mean_rewards = train(*sys.argv[1:])
    print(*(f"{reward:.3f}" for reward in mean_rewards))
