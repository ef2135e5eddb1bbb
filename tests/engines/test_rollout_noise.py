"""The compiled Gamma sampler against torch's, number for number."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from boundedpolicies.distributions import StackedNoise
from boundedpolicies.engines.lockstep.rollout_noise import RolloutNoise

DRAW_SEQUENCES = st.lists(
    st.tuples(
        st.sampled_from(["gamma", "gamma", "gamma", "normal", "uniform"]),
        st.sampled_from([1, 2, 3, 24, 25]),
        st.sampled_from([0, 0.05, 0.9, 1, 1e6]),
        st.integers(1, 50),
    ),
    min_size=1,
    max_size=3,
)


def make_generators():
    return [torch.Generator().manual_seed(seed) for seed in range(3)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(DRAW_SEQUENCES, st.sampled_from([torch.float32, torch.float64]), st.integers(31, 99))
def test_any_sequence_of_draws_equals_torch(draws, dtype, expected_draw_count):
    generators = make_generators()
    reference_generators = make_generators()
    noise = RolloutNoise(generators)
    reference = StackedNoise(reference_generators)
    for _ in range(2):
        noise.start_prefetching(expected_draw_count)
        for method, size, scale, repeat_count in draws:
            argument = scale * torch.linspace(1, 2, 3 * size, dtype=dtype).view(3, 1, size)
            actual, expected = (
                torch.stack([getattr(source, method)(argument) for _ in range(repeat_count)])
                for source in (noise, reference)
            )
            torch.testing.assert_close(actual, expected, atol=0, rtol=1e-6)
        noise.stop_prefetching()
        for generator, other in zip(generators, reference_generators, strict=True):
            assert torch.equal(generator.get_state(), other.get_state())


@pytest.mark.parametrize("invalid", [math.nan, math.inf])
def test_a_diverged_run_gets_nan_and_changes_no_other_run(invalid, monkeypatch):
    concentration = torch.tensor([[2.0, 3.0], [invalid, invalid], [1.0, 9.0]])
    reference = StackedNoise(make_generators())
    expected = torch.stack([reference.gamma(concentration) for _ in range(20)])
    noise = RolloutNoise(make_generators())
    noise.start_prefetching(100)
    samples = [noise.gamma(concentration)]
    monkeypatch.setattr(torch, "_standard_gamma", None)  # The kernel must draw the rest.
    samples += [noise.gamma(concentration) for _ in range(19)]
    assert expected[:, 1].isnan().all()
    torch.testing.assert_close(torch.stack(samples), expected, equal_nan=True)
