import numpy as np
import pytest
import torch
from boundedpolicies_student import SquashedStudentT
from scipy import stats

from boundedpolicies import family
from boundedpolicies.testing import check_extremes, check_family


def test_passes_conformance_checks():
    assert family("student") is SquashedStudentT
    check_family(SquashedStudentT)
    check_extremes(SquashedStudentT, samples=1_000_000)


def test_latent_matches_scipy_in_both_tails():
    distribution = SquashedStudentT(torch.tensor(0.3).double(), 0.5)
    reference = stats.t(4, 0.3, 0.5)
    probabilities = np.array([1e-12, 0.01, 0.5, 0.7, 1 - 1e-6])
    latent = distribution.quantile(torch.tensor(probabilities))
    log_lower_tail, log_upper_tail = distribution.log_tails(latent)
    assert latent.numpy() == pytest.approx(reference.ppf(probabilities))
    assert log_lower_tail.numpy() == pytest.approx(reference.logcdf(latent))
    assert log_upper_tail.numpy() == pytest.approx(reference.logsf(latent))
