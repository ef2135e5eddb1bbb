"""A family's options select a subclass."""

import copy
import pickle

import numpy as np
import pytest
import torch

from boundedpolicies import Discretized, TanhGaussian, TanhMixture, family
from boundedpolicies.errors import InputError
from boundedpolicies.heads.registry import configure_families


def test_equal_options_give_one_class_with_its_own_output_count():
    configured = Discretized.configure(n_bins=5)
    assert configured is Discretized.configure(n_bins=np.int64(5))
    assert configured.configure(n_bins=41) is Discretized
    assert (configured.output_count, Discretized.output_count) == (7, 43)
    assert configured.with_fixed_spread() is Discretized.with_fixed_spread().configure(n_bins=5)


def test_each_family_of_a_list_takes_its_own_options():
    options = {"n_bins": 3, "n_components": 2}
    classes = configure_families(["tanh", "discretized", "mixture"], options)
    assert [cls.get_options() for cls in classes] == [{}, {"n_bins": 3}, {"n_components": 2}]
    assert configure_families(["tanh"], learn_spread=False) == [TanhGaussian]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        *(
            ("discretized", {"n_bins": value}, f"n_bins must be .* but is {value!r}")
            for value in (1, -3, 10**9, 41.0, 2.5, "41", True, None)
        ),
        ("discretized", {"n_bins": {}}, "n_bins must be .* but is {}"),
        ("mixture", {"n_components": 0}, "n_components must be an integer from 1 to 32, but is 0"),
        ("discretized", {"bins": 5}, "bins=5, which 'discretized' .* Did you mean 'n_bins'"),
        ("tanh", {"n_bins": 5}, "n_bins=5, which 'tanh' does not take"),
        ("mixture", 3, "must be a dict .* but is 3"),
    ],
)
def test_an_invalid_option_is_reported_with_its_value(name, options, message):
    with pytest.raises(InputError, match=message):
        configure_families([name], options)


def test_a_configured_class_is_refused_as_a_policy_option():
    with pytest.raises(InputError, match=r"distribution_kwargs=\{'n_bins': 5\}"):
        family(Discretized.configure(n_bins=5))


def test_an_instance_of_a_configured_class_can_be_pickled_and_copied():
    configured = TanhMixture.configure(n_components=2).with_fixed_spread()
    distribution = configured.from_policy(torch.ones(3), torch.zeros(3))
    for restored in (pickle.loads(pickle.dumps(distribution)), copy.deepcopy(distribution)):
        assert type(restored) is configured
        assert torch.equal(restored.log_prob(0.3), distribution.log_prob(0.3))


def test_a_declared_output_count_overrides_an_inherited_formula():
    class TwoOutputs(Discretized):
        output_count = 2

    assert TwoOutputs.configure(n_bins=5).output_count == 2
