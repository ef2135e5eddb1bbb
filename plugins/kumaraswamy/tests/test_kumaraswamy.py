import pytest
from boundedpolicies_kumaraswamy import Kumaraswamy

from boundedpolicies import family
from boundedpolicies.testing import check_extremes, check_family


def test_passes_conformance_checks():
    assert family("kumaraswamy") is Kumaraswamy
    check_family(Kumaraswamy)
    check_extremes(Kumaraswamy, samples=1_000_000)


def test_mode_log_prob_and_variance_are_accurate_where_torch_is_not():
    assert Kumaraswamy(2, 3).rescaled(0, 1).mode.item() == pytest.approx(5**-0.5)
    log_prob = Kumaraswamy(5, 5).rescaled(0, 1).log_prob(0.02)
    assert log_prob.item() == pytest.approx(-12.43, abs=0.005)
    assert Kumaraswamy(1e6, 1e6).variance.item() == pytest.approx(6.58e-12, rel=0.01, abs=0)
