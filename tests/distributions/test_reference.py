import os

from boundedpolicies import family
from tests.reference.cases import evaluate_case, generate_cases


def find_failures(reference_cases, family_name=None):
    failures = []
    for case in reference_cases:
        value = evaluate_case(case, family(family_name or case.family))
        if not case.is_met_by(value):
            failures.append((case, value))
    return failures


def test_float32_results_match_every_reference_value():
    reference_cases = generate_cases(seed=int(os.environ.get("REFERENCE_SEED", "1")))
    assert len(reference_cases) > 6000
    assert find_failures(reference_cases) == []
    # The Beta cases have concentrations down to 0.1, so they also cover beta-wide.
    beta_cases = [case for case in reference_cases if case.family == "beta"]
    assert find_failures(beta_cases, "beta-wide") == []
