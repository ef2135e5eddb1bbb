"""The plugin in rsl_rl's own runner, and against rsl_rl's own Gaussian."""

import numpy as np
import onnxruntime
import pytest
import torch
from boundedpolicies_rsl_rl import BoundedActionDistribution
from rsl_rl.env import VecEnv
from rsl_rl.modules import GaussianDistribution
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from boundedpolicies import families
from boundedpolicies.errors import InputError

LOW = torch.tensor([0.0, -2.2])
HIGH = torch.tensor([10.0, 2.9])
ACTION_RANGE = (LOW.tolist(), HIGH.tolist())
TARGET = torch.tensor([8.0, -1.0])
PROBE = TensorDict(policy=torch.tensor([[0.3]]), batch_size=[1])


class TargetEnv(VecEnv):
    """One-step episodes, whose reward is highest at the action `TARGET`."""

    num_envs = 64
    num_actions = 2
    max_episode_length = 1
    device = "cpu"
    cfg = None

    def __init__(self):
        self.actions = []

    def get_observations(self):
        return TensorDict(policy=torch.rand(self.num_envs, 1), batch_size=[self.num_envs])

    def step(self, actions):
        self.actions.append(actions)
        rewards = -compute_distance(actions.clamp(LOW, HIGH))
        return self.get_observations(), rewards, torch.ones(self.num_envs), {}


def compute_distance(actions):
    return ((actions - TARGET) / (HIGH - LOW)).abs().sum(-1)


def make_runner(model_name="MLPModel", **options):
    torch.manual_seed(0)
    distribution_cfg = {
        "class_name": "boundedpolicies_rsl_rl:BoundedActionDistribution",
        "action_range": ACTION_RANGE,
        **options,
    }
    model_cfg = {"class_name": model_name, "hidden_dims": [8]}
    if model_name == "RNNModel":
        model_cfg["rnn_hidden_dim"] = 8
    train_cfg = {
        "num_steps_per_env": 2,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {
            "class_name": "PPO",
            "learning_rate": 1e-2,
            "num_learning_epochs": 4,
            "num_mini_batches": 1,
            "desired_kl": 0.1,
        },
        "actor": model_cfg | {"distribution_cfg": distribution_cfg},
        "critic": model_cfg,
    }
    return OnPolicyRunner(TargetEnv(), train_cfg)


@pytest.mark.parametrize("distribution", [*families(), ["beta", "clipped"]], ids=str)
def test_ppo_moves_every_family_towards_the_target(distribution):
    runner = make_runner(distribution=distribution, spread=0.2)
    runner.learn(6)
    actions = torch.stack(runner.env.actions)
    assert compute_distance(actions[-2:]).mean() < 0.8 * compute_distance(actions[:2]).mean()
    if distribution != "clipped-naive":  # Like the stock Gaussian, it leaves clipping to the task.
        assert ((actions >= LOW) & (actions <= HIGH)).all()


def test_clipped_naive_equals_the_stock_gaussian():
    stock = GaussianDistribution(2)
    bounded = BoundedActionDistribution(2, "clipped-naive", (-100, 100))
    results = []
    for distribution, shape in ((stock, (5, 2)), (bounded, (5, 1, 2))):
        torch.manual_seed(0)
        old_outputs, new_outputs = torch.randn(2, *shape)
        distribution.update(old_outputs)
        old_params = distribution.params
        actions = distribution.sample()
        old_log_probs = distribution.log_prob(actions)
        distribution.update(new_outputs)
        log_ratios = distribution.log_prob(actions) - old_log_probs
        kl = distribution.kl_divergence(old_params, distribution.params)
        deterministic_actions = distribution.deterministic_output(new_outputs)
        statistics = [distribution.mean, distribution.std]
        results.append([actions, log_ratios, kl, deterministic_actions, *statistics])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_recurrent_actor_trains():
    runner = make_runner("RNNModel", distribution="mixture")
    log_std = runner.alg.actor.distribution.output_head.log_std
    initial_log_std = log_std.detach().clone()
    runner.learn(2)
    assert log_std.isfinite().all()
    assert (log_std != initial_log_std).all()


def test_a_fixed_spread_is_the_realised_one_after_training():
    runner = make_runner(distribution="clipped", spread=0.02, learn_spread=False)
    runner.learn(2)
    # Clipping lowers the standard deviation in the states whose location is near a bound.
    torch.testing.assert_close(runner.alg.actor.output_std.amax(0), 0.02 * (HIGH - LOW))


def test_bounds_penalty_adds_the_gradient_of_its_formula():
    distribution = BoundedActionDistribution(2, "clipped-naive", bounds_penalty=0.5)
    mlp_output = torch.linspace(-3, 3, 12).view(2, 3, 1, 2).requires_grad_()
    distribution.update(mlp_output)
    loss = 0 * distribution.log_prob(distribution.sample()).sum()
    explicit_loss = 0.5 * (mlp_output.abs() - 1.1).relu().square().sum(-1).mean()
    torch.testing.assert_close(
        torch.autograd.grad(loss, mlp_output), torch.autograd.grad(explicit_loss, mlp_output)
    )


def test_a_checkpoint_and_onnx_give_the_trained_action(tmp_path):
    distribution = ["discretized", "beta"]
    runner = make_runner(distribution=distribution)
    runner.learn(2)
    expected_action = runner.get_inference_policy()(PROBE).detach()

    runner.save(tmp_path / "model.pt")
    loaded_runner = make_runner(distribution=distribution)
    loaded_runner.load(tmp_path / "model.pt")
    assert torch.equal(loaded_runner.get_inference_policy()(PROBE), expected_action)

    runner.export_policy_to_onnx(tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (action,) = session.run(None, {"obs": PROBE["policy"].numpy()})
    np.testing.assert_allclose(action, expected_action, atol=1e-5)


def test_a_checkpoint_of_another_family_is_refused(tmp_path):
    make_runner(distribution="tanh").save(tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match="a 'tanh' policy, not a 'beta' one"):
        make_runner(distribution="beta").load(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_range": (1, -1)}, r"action_range .* \(1, -1\)"),
        ({"action_range": ([0, 0, 0], 1)}, r"list of 2, but is \(\[0, 0, 0\], 1\)"),
        ({"action_range": 1.0}, "action_range .* is 1.0"),
        ({"action_range": (-np.inf, 1)}, "no finite range"),
        ({"distribution": "betta"}, "betta"),
        ({"init_std": 1.0}, "init_std"),
        ({"inward_gradient": True}, "inward_gradient"),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        BoundedActionDistribution(2, **{"distribution": "clipped"} | options)
