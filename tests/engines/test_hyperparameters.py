"""Hyperparameters that are Python objects: action noise, optimisers and activations."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from stable_baselines3.common.noise import (
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    VectorizedActionNoise,
)
from stable_baselines3.common.torch_layers import FlattenExtractor

from boundedpolicies.engines import Run
from boundedpolicies.engines.action_noise import describe_action_noise
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.engines.checks import apply_hyperparameters, validate_run
from boundedpolicies.errors import InputError
from boundedpolicies.execution.batches import choose_engine
from boundedpolicies.heads import Head
from tests.engines.runs import make_setup, make_supervisor
from tests.models import train_runs


def make_run(algorithm="sac", **hyperparameters):
    setup = make_setup(algorithm=algorithm)
    return Run(apply_hyperparameters(setup, hyperparameters, learn_spread=True), Head("tanh"), 0)


def make_ou_noise(sigma=0.5, theta=0.15):
    return OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, sigma), theta, dt=1)


class CustomExtractor(FlattenExtractor):
    pass


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("action_noise", make_ou_noise()),
        ("optimizer_class", torch.optim.SGD),
        ("features_extractor_class", CustomExtractor),
        ("activation_fn", torch.nn.LeakyReLU),
    ],
)
def test_object_hyperparameters_select_the_sb3_engine_with_a_reason(name, value):
    run = make_run(**{name: value})
    validate_run(run)
    engine, (reason,) = choose_engine(run, None)
    assert engine.name == "sb3"
    assert name in reason


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_class_hyperparameters_reach_the_policy(algorithm):
    classes = {
        "optimizer_class": torch.optim.SGD,
        "features_extractor_class": CustomExtractor,
        "activation_fn": torch.nn.LeakyReLU,
    }
    run = make_run(algorithm, **classes)
    policy = build_model(run, make_envs(run)).policy
    assert {name: getattr(policy, name) for name in classes} == classes


def test_a_named_activation_class_is_stored_by_name():
    assert make_run(activation_fn=torch.nn.Tanh).setup.hyperparameters["activation_fn"] == "tanh"


@pytest.mark.parametrize("n_envs", [1, 2])
def test_action_noise_is_copied_for_each_run_and_resumes_exactly(n_envs, tmp_path):
    run = make_run(action_noise=make_ou_noise(), n_envs=n_envs)
    (expected,) = train_runs([run], "sb3")
    assert not run.setup.hyperparameters["action_noise"].noise_prev.any()
    (without_noise,) = train_runs([make_run(n_envs=n_envs)], "sb3")
    assert without_noise.curve != expected.curve

    list(train_runs([dataclasses.replace(run, pause_at=46)], "sb3", make_supervisor(tmp_path)))
    (resumed,) = train_runs([run], "sb3", make_supervisor(tmp_path))
    assert resumed.curve == expected.curve
    assert resumed.measures["return"] == expected.measures["return"]


def test_action_noise_description_has_its_parameters_and_not_its_state():
    def serialize(noise):
        return json.dumps(describe_action_noise(noise), default=str)

    expected = serialize(make_ou_noise())
    sampled_noise = make_ou_noise()
    sampled_noise()
    assert serialize(sampled_noise) == expected
    assert serialize(VectorizedActionNoise(sampled_noise, 3)) == expected
    assert serialize(make_ou_noise(theta=0.2)) != expected
    assert serialize(make_ou_noise(sigma=0.5 + 1e-12)) != expected


@pytest.mark.parametrize(
    ("action_noise", "message"),
    [
        ("normal", "action_noise must be .* but got 'normal'"),
        (NormalActionNoise(np.zeros(3), np.ones(3)), r"shape \(3,\), but actions .* \(2,\)"),
    ],
)
def test_invalid_action_noise_is_rejected_before_training(action_noise, message):
    with pytest.raises(InputError, match=message):
        validate_run(make_run(action_noise=action_noise))
