"""The hand-written forward and backward passes, against torch's autograd in float64."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boundedpolicies.engines.lockstep.critics import TorchCritics
from boundedpolicies.engines.lockstep.fused import FusedCritics, FusedMLP
from boundedpolicies.engines.lockstep.kernels.compiler import compile_kernel
from boundedpolicies.engines.lockstep.networks import Bfloat16MLP, TorchMLP
from boundedpolicies.engines.lockstep.weights import StackedWeights
from tests.studies import ROOT

CPU = torch.device("cpu")
parametrize_mlp_class = pytest.mark.parametrize("mlp_class", [FusedMLP, TorchMLP])
parametrize_critics_class = pytest.mark.parametrize("critics_class", [FusedCritics, TorchCritics])


def apply_layers(layers, values, use_tanh):
    for index, layer in enumerate(layers):
        if index > 0:
            values = values.tanh() if use_tanh else values.relu()
        values = layer[..., :-1] @ values + layer[..., -1:]
    return values


def compute_reference(weights, inputs, grad_output, use_tanh):
    """Return the outputs, and autograd's gradient in the flat weights."""
    flat = weights.flat.double().requires_grad_()
    outputs = apply_layers(weights.split_layers(flat), inputs.double(), use_tanh)
    (grad_weight,) = torch.autograd.grad(outputs, flat, grad_output.double())
    return outputs.detach(), grad_weight


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_dtype=False)


@parametrize_mlp_class
@given(st.lists(st.integers(1, 80), min_size=3, max_size=5), st.integers(1, 150), st.booleans())
def test_any_shape_matches_autograd(mlp_class, widths, batch_size, use_tanh):
    torch.manual_seed(batch_size)
    weights = StackedWeights(3, widths, CPU)
    weights.flat.normal_(0, 0.2)
    inputs = torch.randn(3, widths[0], batch_size)
    grad_output = torch.randn(3, widths[-1], batch_size)
    outputs, grad_weight = compute_reference(weights, inputs, grad_output, use_tanh)

    mlp = mlp_class(weights, batch_size, use_tanh)
    mlp.input.copy_(inputs)
    assert_close(mlp.forward(weights, save_for_backward=False), outputs)
    for _ in range(2):  # A backward pass must leave the buffers valid for the next forward pass.
        assert_close(mlp.forward(weights), outputs)
        assert_close(mlp.compute_grad_weight(weights, grad_output), grad_weight)


@parametrize_critics_class
@given(
    hidden_widths=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    n_critics=st.integers(1, 4),
    action_size=st.integers(1, 9),
    batch_size=st.integers(1, 150),
    use_tanh=st.booleans(),
)
def test_critics_match_autograd(
    critics_class, hidden_widths, n_critics, action_size, batch_size, use_tanh
):
    torch.manual_seed(batch_size)
    weights = StackedWeights(2 * n_critics, [3 + action_size, *hidden_widths, 1], CPU)
    weights.flat.normal_(0, 0.2)
    observations = torch.randn(2, 3, batch_size)
    actions = torch.randn(2, action_size, batch_size, requires_grad=True)
    targets = torch.randn(2, 1, batch_size)

    flat = weights.flat.double().requires_grad_()
    inputs = torch.cat([observations, actions], dim=1).repeat_interleave(n_critics, dim=0)
    q_values = apply_layers(weights.split_layers(flat), inputs.double(), use_tanh)
    q_values = q_values.view(2, n_critics, batch_size)
    min_q_values = q_values.min(dim=1, keepdim=True).values
    (grad_actions,) = torch.autograd.grad(min_q_values.sum(), actions, retain_graph=True)
    td_errors = q_values - targets
    (grad_weight,) = torch.autograd.grad(td_errors.square().mean(dim=2).sum() / 2, flat)

    critics = critics_class(weights, n_critics, action_size, batch_size, use_tanh)
    critics.set_input(observations, -actions.detach())
    critics.set_input(None, actions.detach())
    assert_close(critics.compute_min_q_gradient(weights), (min_q_values, grad_actions))
    assert_close(critics.compute_td_gradient(weights, targets), (td_errors, grad_weight))
    assert_close(critics.compute_min_q(weights), min_q_values)


@parametrize_critics_class
@pytest.mark.parametrize("use_tanh", [False, True])
@pytest.mark.parametrize("critic_index", [0, 1])
def test_nan_in_one_critic_propagates_only_within_its_run(critics_class, use_tanh, critic_index):
    weights = StackedWeights(4, [3, 7, 7, 1], CPU)
    weights.flat.normal_()
    weights.layers[1][critic_index, 3, 0] = torch.nan
    critics = critics_class(weights, 2, 1, 21, use_tanh)
    critics.set_input(torch.randn(2, 2, 21), torch.randn(2, 1, 21))
    min_q_values, grad_actions = critics.compute_min_q_gradient(weights)
    assert min_q_values.isnan().sum(dim=(1, 2)).tolist() == [21, 0]
    assert grad_actions[1].isfinite().all()
    _, grad_weight = critics.compute_td_gradient(weights, torch.zeros(2, 1, 21))
    assert grad_weight.isnan().any(dim=1).nonzero().flatten().tolist() == [critic_index]


@parametrize_mlp_class
@pytest.mark.parametrize("use_tanh", [False, True])
def test_nan_propagates_only_within_its_network(mlp_class, use_tanh):
    weights = StackedWeights(3, [2, 7, 7, 1], CPU)
    weights.flat.normal_()
    weights.layers[0][1, 3, 0] = torch.nan
    mlp = mlp_class(weights, 5, use_tanh)
    mlp.input.normal_()
    outputs = mlp.forward(weights, save_for_backward=False)
    assert outputs.isnan().sum(dim=(1, 2)).tolist() == [0, 5, 0]
    grad_weight = mlp.compute_grad_weight(weights, mlp.forward(weights))
    assert grad_weight.isnan().any(dim=1).tolist() == [False, True, False]


def test_tanh_has_float32_accuracy():
    magnitudes = [np.geomspace(1e-30, 1e30, 1000), np.linspace(0, 12, 10**5), [np.inf]]
    magnitudes = np.concatenate(magnitudes)
    values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    weights = StackedWeights(1, [1, 1, 1], CPU)
    weights.flat.copy_(torch.tensor([1, 0, 1, 0]))  # Both layers are the identity.
    mlp = FusedMLP(weights, len(values), use_tanh=True)
    mlp.input.copy_(torch.from_numpy(values))
    expected = np.tanh(values.astype(float))
    np.testing.assert_allclose(mlp.forward(weights).flatten(), expected, rtol=5e-7)


def test_kernels_compile_without_a_writable_cache_directory(monkeypatch, tmp_path):
    # Permissions do not bind root, but nobody can create a directory inside a regular file.
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")

    def add_one(value):
        return value + 1

    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(add_one)
    assert compile_kernel(add_one)(2) == 3


def test_kernels_support_a_cpu_with_four_vector_lanes():
    """LLVM's generic CPU has four lanes, as Arm has, and gets the tile shapes of AVX2."""
    script = f"""
import pytest
from boundedpolicies.engines.lockstep.kernels import tiles
assert tiles.LANE_COUNT == 4
raise SystemExit(pytest.main([{__file__!r}, "-k", "Fused or accuracy"]))
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, check=True)


def test_bfloat16_approximates_float32_at_large_outputs():
    weights = StackedWeights(4, [2, 32, 32, 1], CPU, torch.bfloat16)
    weights.flat.copy_(0.3 * torch.randn_like(weights.flat).bfloat16())
    weights.layers[-1][..., -1] = 1000  # Consecutive bfloat16 numbers here differ by 4.
    weights.sync_compute_weights()
    inputs = torch.randn(4, 2, 64)
    grad_output = torch.ones(4, 1, 64)
    outputs, grad_weight = compute_reference(weights, inputs, grad_output, use_tanh=False)

    mlp = Bfloat16MLP(weights, 64)
    mlp.input.copy_(inputs)
    assert (mlp.forward(weights) - outputs).abs().max() < 0.05
    error = mlp.compute_grad_weight(weights, grad_output) - grad_weight
    assert error.norm() < 0.02 * grad_weight.norm()


def test_bfloat16_distinguishes_inputs_near_one():
    weights = StackedWeights(4, [2, 32, 32, 1], CPU, torch.bfloat16)
    weights.layers[0][:, 0] = torch.tensor([-1.0, 0, 1])  # 1 − the first input
    weights.layers[1][:, 0, 0] = 1
    weights.layers[2][:, 0, 0] = 1
    weights.sync_compute_weights()
    mlp = Bfloat16MLP(weights, 64)
    mlp.input.fill_(0.999)
    assert mlp.forward(weights).mean() == pytest.approx(1e-3, 0.01)
