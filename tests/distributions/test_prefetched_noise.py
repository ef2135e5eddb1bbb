"""`PrefetchedNoise` against one torch call for each generator and draw."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from boundedpolicies.distributions.noise import Noise, PrefetchedNoise

ROW_SHAPES = [(1, 1), (1, 3), (3, 5), (2, 8), (1, 17), (4, 6), (4, 4, 2), (1, 2048)]
DRAW_SEQUENCES = st.lists(
    st.tuples(
        st.sampled_from(["normal", "uniform", "gamma"]),
        st.sampled_from(ROW_SHAPES),
        st.sampled_from([torch.float32, torch.float64]),
        st.integers(1, 9),
    ),
    min_size=1,
    max_size=3,
)


def make_generators(count):
    return [torch.Generator().manual_seed(seed) for seed in range(count)]


@settings(max_examples=80, derandomize=True, deadline=None)
@given(DRAW_SEQUENCES, st.integers(1, 3), st.integers(0, 20))
@example([("normal", (1, 1), torch.float32, 301)], 1, 301)
@example([("normal", (1, 3), torch.float32, 3), ("gamma", (1, 3), torch.float32, 1)], 2, 9)
@example([("normal", (2, 8), torch.float32, 4)], 2, 9)
@example([("normal", (1, 17), torch.float32, 4)], 2, 4)
def test_any_sequence_of_draws_equals_torch(draws, run_count, expected_draw_count):
    generators = make_generators(run_count)
    reference_generators = make_generators(run_count)
    noise = PrefetchedNoise(generators)
    for _ in range(2):
        noise.start_prefetching(expected_draw_count)
        for method, row_shape, dtype, repeat_count in draws:
            like = torch.ones(run_count, *row_shape, dtype=dtype)
            for _ in range(repeat_count):
                rows = [getattr(Noise(other), method)(like[0]) for other in reference_generators]
                assert torch.equal(getattr(noise, method)(like), torch.stack(rows))
        noise.stop_prefetching()
        for generator, reference in zip(generators, reference_generators, strict=True):
            assert torch.equal(generator.get_state(), reference.get_state())


@pytest.mark.parametrize(
    ("method", "row_size"), [("normal", 1), ("normal", 15), ("normal", 32), ("uniform", 17)]
)
def test_equal_draws_share_one_generator_call(method, row_size):
    (generator,) = make_generators(1)
    noise = PrefetchedNoise([generator])
    noise.start_prefetching(100)
    states = set()
    for _ in range(100):
        getattr(noise, method)(torch.ones(1, 1, row_size))
        states.add(generator.get_state().numpy().tobytes())
    assert len(states) == 2  # The first draw shows what to prefetch.
