"""Lockstep's SAC: head options against SB3, and the gradient step that a GPU would take."""

import dataclasses

import pytest
import torch

from boundedpolicies import families
from boundedpolicies.engines import ENGINES, Run, Supervisor
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.engines.lockstep import buffer, networks
from boundedpolicies.engines.lockstep.adam import StackedAdam
from boundedpolicies.engines.lockstep.sac import SACLearner
from boundedpolicies.engines.lockstep.stack import RunState, Stack
from boundedpolicies.environments import Task
from boundedpolicies.heads import Head, StockHead
from tests.devices import META, forbid_host_transfers
from tests.engines.reference import assert_lockstep_matches_sb3, train_and_load_models
from tests.engines.runs import make_setup
from tests.envs import TargetEnv

REMEDY_HEADS = [
    Head("clipped", 0.4, inward_gradient=True),
    Head("clipped-naive", 0.4, bounds_penalty=1.0),
    Head(["truncated", "clipped"], 0.4, inward_gradient=True, bounds_penalty=0.1),
]
SAC_HEADS = [Head(name) for name, family in families().items() if family.has_rsample]


def create_runs(setup, heads):
    return [Run(setup, head, seed) for seed, head in enumerate(heads)]


def create_meta_learner(runs):
    states = [RunState(run, build_model(run, make_envs(run)), torch.Generator()) for run in runs]
    return SACLearner(Stack(states, Supervisor(str(META))), [None] * len(runs))


def assert_step_has_no_host_transfer(runs):
    learner = create_meta_learner(runs)
    learner.transition_count = 50
    learner.update(50, compute_scalars=False)  # This allocates buffers, and stages the inputs.
    losses = []
    with forbid_host_transfers():
        learner.take_gradient_step(update_target=True, losses=losses)
    assert [loss.shape for loss in losses[0]] == [(len(runs),)] * 4


@pytest.mark.parametrize(
    "head",
    [
        *SAC_HEADS,
        *REMEDY_HEADS,
        StockHead.from_algorithm_type(on_policy=False),
        Head(["beta", "clipped"], bounded_location=True, straight_through=True),
        Head("truncated", entropy_gradient="path", learn_spread=False),
    ],
    ids=lambda head: ",".join(map(str, head.options.values())),
)
def test_gradient_step_has_no_host_transfer(head):
    assert_step_has_no_host_transfer(create_runs(make_setup(), [head]))


@pytest.mark.filterwarnings("ignore:The bounds of action dimensions")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_per_run_settings_and_normalization_need_no_host_transfer(precision):
    task = Task("constant", TargetEnv, {"low": [0, 2, -1], "high": [10, 2, 1]})
    task = dataclasses.replace(task, normalize_observations=True, normalize_rewards=True)
    runs = [
        Run(make_setup(task, precision=precision, n_envs=2, **overrides), Head(name), 0)
        for name, overrides in [("tanh", {"ent_coef": 0.1}), ("beta", {"learning_rate": 0.1})]
    ]
    assert_step_has_no_host_transfer(runs)


def test_remedies_match_sb3_where_they_change_the_weights(tmp_path):
    # A high learning rate and a low temperature move the location out of the box.
    setup = make_setup(ent_coef=0.001, learning_rate=1e-2, steps=70)
    runs = create_runs(setup, REMEDY_HEADS)
    assert_lockstep_matches_sb3(runs, tmp_path / "sb3")

    plain_runs = create_runs(setup, [Head(head.distribution, 0.4) for head in REMEDY_HEADS])
    models = train_and_load_models([*runs, *plain_runs], tmp_path)
    for model, plain_model in zip(models[: len(runs)], models[len(runs) :], strict=True):
        assert (model.actor.mu.weight - plain_model.actor.mu.weight).abs().max() > 1e-3


def test_mixtures_match_sb3(tmp_path):
    heads = [Head("mixture"), Head(["mixture", "beta"], 0.2)]
    assert_lockstep_matches_sb3(create_runs(make_setup(), heads), tmp_path)


def test_different_output_counts_have_different_batch_keys():
    runs = create_runs(make_setup(), [Head("tanh"), Head("beta"), Head("mixture")])
    tanh_key, beta_key, mixture_key = map(ENGINES["lockstep"].get_batch_key, runs)
    assert tanh_key == beta_key != mixture_key


def test_the_implementations_that_a_gpu_selects_match_sb3(monkeypatch, tmp_path):
    monkeypatch.setattr(StackedAdam, "_step_with_kernel", StackedAdam._step_with_torch)
    monkeypatch.setattr(buffer, "_gather_with_kernel", buffer._gather_with_torch)
    monkeypatch.setattr(networks, "_MAX_FUSED_WIDTH", 0)
    runs = [
        Run(make_setup(n_critics=3), Head("tanh"), 0),
        Run(make_setup(n_critics=3, ent_coef=0.1, learning_rate=2e-3), Head("clipped"), 1),
    ]
    assert_lockstep_matches_sb3(runs, tmp_path)


@pytest.mark.parametrize(
    ("steps", "overrides", "expected_size"),
    [
        (20_000, {}, 64),
        (10**6, {"buffer_size": 20_000}, 64),
        (10**6, {}, 32),
        (20_000, {"n_envs": 8}, 16),
        (20_000, {"net_arch": [256, 256]}, 8),
    ],
)
def test_only_small_networks_with_small_buffers_get_the_largest_stack(
    steps, overrides, expected_size
):
    overrides = {"net_arch": [64, 64], "batch_size": 256} | overrides
    setup = make_setup(Task.from_env("Pendulum-v1"), steps, **overrides)
    assert ENGINES["lockstep"].get_stack_size(setup, "cpu") == expected_size
