"""Compares an engine's trained models with those of SB3's own `learn`."""

import numpy as np
import torch

from boundedpolicies.engines.algorithms import get_algorithm_classes
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.execution.batches import create_batches
from boundedpolicies.execution.messages import Options
from boundedpolicies.execution.supervisor import get_model_path
from tests.engines.runs import make_supervisor
from tests.models import train_runs


def load_model(run, output_directory):
    algorithm_class, _ = get_algorithm_classes(run.setup.algorithm)
    return algorithm_class.load(output_directory / get_model_path(run))


def train_and_load_models(runs, output_directory, engine="lockstep"):
    list(train_runs(runs, engine, make_supervisor(output_directory, save_models=True)))
    return [load_model(run, output_directory) for run in runs]


def assert_lockstep_matches_sb3(runs, output_directory):
    """Train the runs as one stack, and one by one in SB3. Return the last of SB3's models."""
    assert len(create_batches(runs, [], Options(output_directory, stack_size=99), 2**40)) == 1
    for run, actual in zip(runs, train_and_load_models(runs, output_directory), strict=True):
        expected = build_model(run, make_envs(run))
        initial_parameters = expected.policy.parameters_to_vector()
        expected.learn(actual.num_timesteps)
        assert np.abs(expected.policy.parameters_to_vector() - initial_parameters).max() > 1e-3
        assert actual.num_timesteps <= run.setup.steps
        assert_models_match(actual, expected)
    return expected


def assert_models_match(actual, expected):
    """Compare the weights, any learned temperature and the optimisers' state."""
    assert type(actual.policy) is type(expected.policy)
    assert actual._n_updates == expected._n_updates
    actual_states = actual.get_parameters()
    expected_states = expected.get_parameters()
    torch.testing.assert_close(
        actual_states.pop("policy"), expected_states.pop("policy"), atol=2e-5, rtol=0
    )
    torch.testing.assert_close(vars(actual).get("log_ent_coef"), vars(expected).get("log_ent_coef"))
    for optimizer_name, expected_state in expected_states.items():
        torch.testing.assert_close(
            actual_states[optimizer_name]["state"], expected_state["state"], atol=1e-5, rtol=1e-3
        )
