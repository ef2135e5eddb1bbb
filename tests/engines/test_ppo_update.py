"""The parts of lockstep's PPO that the comparisons with SB3's `learn` are too short to reach."""

import contextlib
import dataclasses
import types

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from boundedpolicies import families
from boundedpolicies.engines import Run
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.engines.lockstep.ppo import PPOLearner
from boundedpolicies.engines.lockstep.rollout_buffer import StackedRolloutBuffer
from boundedpolicies.engines.lockstep.stack import RunState, Stack
from boundedpolicies.heads import Head, StockHead
from tests.devices import META, forbid_host_transfers
from tests.engines.reference import assert_lockstep_matches_sb3
from tests.engines.runs import TERMINATING_TASK, make_setup


def make_stack(runs, device="cpu"):
    states = [RunState(run, build_model(run, make_envs(run)), torch.Generator()) for run in runs]
    return Stack(states, types.SimpleNamespace(device=device, send_heartbeat=lambda: None))


@pytest.mark.parametrize("length", [1, 2, 33, 700])
def test_advantages_match_sb3(length):
    setup = make_setup(algorithm="ppo", n_envs=2)
    stack = make_stack([Run(setup, Head("tanh"), seed) for seed in range(2)])
    buffer = StackedRolloutBuffer(stack, length, output_size=2)
    rng = np.random.default_rng(0)
    buffer.rewards[:] = rng.normal(size=buffer.rewards.shape)
    buffer.dones[:] = rng.random(buffer.dones.shape) < 0.005
    buffer.dones[-1] = True
    buffer.samples.old_values[:] = torch.from_numpy(rng.normal(size=(2, 1, buffer.size)))
    gammas = [1.0, 0.9]
    lambdas = [0.999, 0.5]
    buffer.compute_advantages(stack.to_column(gammas), stack.to_column(lambdas))

    box = spaces.Box(-1, 1)
    for index in range(2):
        expected = RolloutBuffer(length, box, box, "cpu", lambdas[index], gammas[index], n_envs=2)
        expected.rewards[:] = buffer.rewards[:, index, :, 0]
        expected.episode_starts[1:] = buffer.dones[:-1, index, :, 0]
        expected.values[:] = buffer.samples.old_values[index].view(2, length).T.numpy()
        expected.compute_returns_and_advantage(torch.zeros(2), np.ones(2))
        actual = buffer.samples.advantages[index].view(2, length).T
        np.testing.assert_allclose(actual, expected.advantages, atol=2e-4)


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
def test_a_rollout_of_several_chunks_matches_sb3(tmp_path, monkeypatch):
    # A chunk then has two minibatches, and a rollout has chunks of 12, 12, 6 and 3 samples.
    monkeypatch.setattr(
        "boundedpolicies.engines.lockstep.rollout_buffer._MAX_CHUNK_ELEMENT_COUNT", 100
    )
    setup = make_setup(steps=66, algorithm="ppo", n_steps=11, n_envs=3, batch_size=6, n_epochs=2)
    runs = [Run(setup, Head("tanh"), 0)]
    chunks = StackedRolloutBuffer(make_stack(runs), 11, output_size=2).get_chunks()
    assert [chunk.actions.shape[2] for chunk in chunks] == [12, 12, 6, 3]
    assert_lockstep_matches_sb3(runs, tmp_path)


@pytest.mark.parametrize(
    "shared", [{"net_arch": [513]}, {"net_arch": [32, 145], "n_envs": 8}, {"n_envs": 9}]
)
def test_each_implementation_of_the_networks_matches_sb3(shared, tmp_path):
    """A width above 512 selects `SeparateActorCritic`, and more than 8 envs `ColumnActor`."""
    sample_count = 4 * shared.get("n_envs", 1)
    options = {"n_steps": 4, "batch_size": sample_count, "vf_coef": 0.8, **shared}
    setups = [
        make_setup(steps=2 * sample_count, algorithm="ppo", **options, **overrides)
        for overrides in ({"target_kl": 1e-6}, {"clip_range_vf": 0.01})
    ]
    assert_lockstep_matches_sb3([Run(setup, Head("tanh"), 0) for setup in setups], tmp_path)


HEADS_BY_NAME = {
    **{name: Head(name) for name in families() if name not in ("kumaraswamy", "student")},
    "stock": StockHead.from_algorithm_type(on_policy=True),
    "list": Head(["beta", "clipped"], bounds_penalty=0.1, learn_spread=False),
}


@pytest.mark.parametrize("name", HEADS_BY_NAME)
def test_update_reads_no_tensor_value_on_the_host(name, monkeypatch):
    task = dataclasses.replace(TERMINATING_TASK, normalize_observations=True)
    options = {"n_steps": 4, "batch_size": 4, "ent_coef": 0.1, "clip_range_vf": 0.1}
    setups = [
        make_setup(task, algorithm="ppo", n_epochs=1, target_kl=0.1, **options),
        make_setup(task, algorithm="ppo", n_epochs=2, learning_rate=0.1, **options),
    ]
    stack = make_stack([Run(setup, HEADS_BY_NAME[name], 0) for setup in setups], META)
    learner = PPOLearner(stack, [None, None])
    take_gradient_step = learner.ppo.update
    masks = []

    def take_step_without_transfers(*arguments):
        # The first step copies the families' constant tables to the device.
        with forbid_host_transfers() if masks else contextlib.nullcontext():
            masks.append(take_gradient_step(*arguments))
        return masks[-1]

    monkeypatch.setattr(learner.ppo, "update", take_step_without_transfers)
    learner.update(learner.start_rollout(0), compute_scalars=False)  # A read of META would raise.
    assert [mask.device for mask in masks] == [META, META]


def test_beta_matches_sb3_with_the_compiled_gamma_sampler(tmp_path):
    setup = make_setup(steps=80, algorithm="ppo", n_steps=40, batch_size=40, n_epochs=1)
    assert_lockstep_matches_sb3([Run(setup, Head("beta"), seed) for seed in range(2)], tmp_path)
