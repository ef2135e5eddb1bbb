"""The stacked optimiser and minibatches, in the CPU's and in a GPU's implementation."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boundedpolicies.engines.lockstep import buffer
from boundedpolicies.engines.lockstep.adam import StackedAdam
from boundedpolicies.engines.lockstep.replay_sampler import ReplaySampler

ADAM_OPTIONS = {"betas": (0.8, 0.99), "eps": 1e-5}


@pytest.mark.parametrize("method", ["_step_with_kernel", "_step_with_torch"])
@pytest.mark.parametrize("max_grad_norm", [None, torch.tensor([0.5, 1e3, torch.inf])])
def test_adam_matches_torch_in_each_run(method, max_grad_norm):
    learning_rates = [1e-3, 1e-1, 1e-2]
    parameters = [torch.randn(3, 70), torch.randn(3, 1, 1), torch.randn(3, 2, 5)]
    run_parameters = [[tensor[run].clone() for tensor in parameters] for run in range(3)]
    references = [
        torch.optim.Adam(tensors, learning_rate, **ADAM_OPTIONS)
        for tensors, learning_rate in zip(run_parameters, learning_rates, strict=True)
    ]
    adam = StackedAdam(3, parameters, ADAM_OPTIONS)
    adam.learning_rates = learning_rates

    masks = torch.tensor([[1, 0, 1], [1, 1, 1], [0, 1, 1], [0, 0, 0], [1, 1, 1]], dtype=torch.bool)
    for active in masks:
        gradients = [torch.randn_like(tensor) for tensor in parameters]
        for gradient in gradients:
            gradient[~active] = torch.nan
        for run in active.nonzero().flatten():
            for tensor, gradient in zip(run_parameters[run], gradients, strict=True):
                tensor.grad = gradient[run].clone()
            if max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(run_parameters[run], max_grad_norm[run])
            references[run].step()
        getattr(adam, method)(gradients, active, max_grad_norm)

    for run, reference in enumerate(references):
        for index, tensor in enumerate(run_parameters[run]):
            torch.testing.assert_close(parameters[index][run], tensor)
            state = {name: moments[index][run] for name, moments in adam.moments.items()}
            state["step"] = adam.step_counts[run]
            torch.testing.assert_close(state, reference.state[tensor])


@pytest.mark.parametrize("gather", [buffer._gather_with_kernel, buffer._gather_with_torch])
@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 40))
def test_gather_matches_indexing(gather, n_runs, row_size, batch_size):
    rows = torch.randn(n_runs, 9, row_size)
    indices = torch.randint(9, (n_runs, 2 * batch_size))[:, :batch_size]
    columns = torch.empty(n_runs, row_size, batch_size)
    gather(rows, indices, columns)
    for run in range(n_runs):
        assert torch.equal(columns[run], rows[run, indices[run]].T)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_replay_indices_match_numpy_after_a_restore(n_envs):
    seeds = [0, 2**32 - 1]
    references = list(map(np.random.RandomState, seeds))
    sampler = ReplaySampler(seeds, n_envs, 200, torch.device("cpu"))
    for steps_per_env in [1, 2, 3, 1, 64, 65, 10**6, 2**31 + 1, 2**32]:
        sampler.stage_indices(steps_per_env)
        for indices, reference in zip(sampler.indices, references, strict=True):
            steps = reference.randint(0, steps_per_env, size=200)
            expected = steps * n_envs + reference.randint(0, n_envs, size=200)
            np.testing.assert_array_equal(indices, expected)

        saved_rngs = pickle.loads(pickle.dumps(sampler.rngs))
        sampler = ReplaySampler([5, 6], n_envs, 200, torch.device("cpu"))
        for rng, saved_rng in zip(sampler.rngs, saved_rngs, strict=True):
            rng.set_state(saved_rng.get_state())
    with pytest.raises(ValueError, match="but got 0"):
        sampler.stage_indices(0)
