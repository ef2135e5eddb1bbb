"""Conformance tests for families. Call `check_family(MyFamily)` from a test.

Each check compares one member of the interface with an independent estimate, obtained by numerical
integration of the density, by summation over a discrete family's actions, or by sampling.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from ..distributions import ACTION_RESOLUTION, BoundedDistribution, Noise, StackedNoise
from .cases import Cases, Family
from .grid import Grid

_SAMPLE_COUNT = 20_000
_MAX_STANDARD_ERRORS = 5
_FINITE_DIFFERENCE_STEP = 1e-5
#: With more outputs than this, gradients are checked along random directions of the extra ones.
_MAX_DIRECTION_COUNT = 12
_SMALL_SCALE = 0.04
#: Above this σ, the bounds reduce the standard deviation by more than `check_spread` allows.
_MAX_UNBOUNDED_SCALE = 0.35


def _make_noise(seed: int = 0) -> Noise:
    return Noise(torch.Generator().manual_seed(seed))


def check_total_mass(family: Family) -> None:
    """Check that the probabilities sum to 1, and agree with `cdf` and `boundary_mass`."""
    cases = Cases.create_typical(family)
    distribution = cases.make_distribution()
    grid = Grid(distribution)
    cases.assert_close(grid.compute_expectation(1.0), 1, 1e-3, "The total probability")
    actions, expected_cdf = grid.compute_cdf()
    cases.assert_close(distribution.cdf(actions), expected_cdf, 2e-3, "cdf")
    expected_mass = grid.compute_expectation((grid.actions.abs() > 0.9 - 1e-9).double())
    cases.assert_close(distribution.boundary_mass(0.05), expected_mass, 0.01, "boundary_mass")
    if family.is_discrete:
        min_gap = grid.actions.diff(dim=0).min()
        name = "get_bin_width(), the smallest gap in enumerate_support(),"
        cases.assert_close(min_gap, family.get_bin_width(), 1e-9, name)


def check_samples(family: Family) -> None:
    """Check that samples follow `cdf`, and that their log-probabilities agree with `log_prob`."""
    cases = Cases.create_typical(family)
    distribution = cases.make_distribution()
    actions, log_probs = distribution.rsample_and_log_prob([_SAMPLE_COUNT], _make_noise())
    cases.assert_all(actions.abs() <= 1, "A sample lies outside [-1, 1]")

    points = torch.linspace(-1, 1, 101, dtype=torch.float64)
    if family.is_discrete:
        points = distribution.enumerate_support(expand=False).flatten()
    expected_cdf = distribution.cdf(points.unsqueeze(1))
    repeated = distribution.expand(actions.shape)
    for method_name, samples in (
        ("rsample_and_log_prob", actions),
        ("rsample", distribution.rsample([_SAMPLE_COUNT], _make_noise())),
        # A treatment stores its sample before clipping.
        ("sample_to_store", repeated.sample_to_store(_make_noise()).clamp(-1, 1)),
    ):
        if family.is_discrete:
            message = f"A sample from {method_name} is not in enumerate_support()"
            cases.assert_all(torch.isin(samples, points), message)
        empirical_cdf = torch.stack([(samples <= point).double().mean(0) for point in points])
        name = f"The samples' cdf, from {method_name},"
        cases.assert_close(empirical_cdf, expected_cdf, 2.5 / math.sqrt(_SAMPLE_COUNT), name)

    is_unrounded = (actions.abs() < 1 - 1e-9) | (family.scores_atoms or family.is_discrete)
    errors = (log_probs - distribution.log_prob(actions)).where(is_unrounded, 0)
    cases.assert_close(errors, 0, 1e-5, "A sample's log-probability")


def check_summaries(family: Family) -> None:
    """Check the moments, the entropies, the mode and the quantiles."""
    cases = Cases.create_typical(family)
    distribution = cases.make_distribution()
    grid = Grid(distribution)
    cases.assert_close(distribution.mean, grid.compute_expectation(grid.actions), 1e-3, "mean")
    expected_variance = grid.compute_expectation((grid.actions - distribution.mean).square())
    variance_ratio = distribution.variance / expected_variance
    cases.assert_close(variance_ratio, 1, 2e-3, "variance / expected variance")

    for resolution in (1.0, ACTION_RESOLUTION):
        expected_entropy = grid.compute_entropy(resolution)
        name = f"entropy_at({resolution})"
        cases.assert_close(distribution.entropy_at(resolution), expected_entropy, 2e-3, name)
    name = "entropy(), which must equal entropy_at() to be safe to train on,"
    cases.assert_close(distribution.entropy(), grid.compute_entropy(ACTION_RESOLUTION), 2e-3, name)

    is_maximum = distribution.log_prob(distribution.mode) >= grid.log_probs.amax(0) - 1e-6
    cases.assert_all(is_maximum, "mode does not maximise log_prob")

    quantiles = {
        0.5: distribution.median,
        0.03: distribution.icdf(0.03),
        0.9: distribution.icdf(0.9),
    }
    step = 1e-5 if family.is_discrete else 1e-7  # A discrete cdf may allow for rounding.
    for probability, action in quantiles.items():
        cdf_below = distribution.cdf(action - step)
        cdf_above = distribution.cdf(action + step)
        is_bracketed = (cdf_below - 1e-12 <= probability) & (probability <= cdf_above + 1e-12)
        cases.assert_all(is_bracketed, f"The quantile at {probability} does not invert cdf")
    cases.assert_all(distribution.deterministic.abs() <= 1, "deterministic lies outside [-1, 1]")
    if family.is_discrete:
        is_supported = torch.isin(distribution.deterministic, grid.actions)
        cases.assert_all(is_supported, "deterministic is not in enumerate_support()")


def check_kl(family: Family) -> None:
    """Check the KL divergence between two members of the family."""
    cases = Cases.create_typical(family)
    p = cases.make_distribution()
    other_outputs = cases.outputs + 0.1
    other_outputs[:, 2:] *= 0.8  # A shift alone would leave a softmax unchanged.
    q = cases.make_distribution(other_outputs)
    grid = Grid(p)
    expected = grid.compute_expectation(grid.log_probs - q.log_prob(grid.actions))
    cases.assert_close(kl_divergence(p, q), expected, 0.01 * expected + 1e-4, "KL(p, q)")
    cases.assert_close(kl_divergence(p, p), 0, 1e-9, "KL(p, p)")


def _make_directions(output_count: int) -> Tensor:
    """Return unit vectors with shape (direction_count, output_count), to differentiate along."""
    directions = torch.eye(min(output_count, _MAX_DIRECTION_COUNT), output_count).double()
    if output_count > _MAX_DIRECTION_COUNT:
        directions[2:, 2:] = _make_noise().normal(directions[2:, 2:])
    return directions / directions.norm(dim=1, keepdim=True)  # type: ignore[no-any-return]


def _differentiate_numerically(
    cases: Cases, compute_quantity: Callable[[BoundedDistribution], Tensor]
) -> Tensor:
    """Differentiate a quantity by central differences, with the direction as a new first axis."""
    gradients = []
    for step in _FINITE_DIFFERENCE_STEP * _make_directions(cases.family.output_count):
        upper_value = compute_quantity(cases.make_distribution(cases.outputs + step))
        lower_value = compute_quantity(cases.make_distribution(cases.outputs - step))
        gradients.append((upper_value - lower_value) / (2 * _FINITE_DIFFERENCE_STEP))
    return torch.stack(gradients)


def _differentiate(cases: Cases, values: Tensor, outputs: Tensor, name: str) -> Tensor:
    """Differentiate each of `values` in its own `outputs`, in the shape of the function above."""
    cases.assert_all(values.requires_grad, f"{name} does not exist")
    (gradient,) = torch.autograd.grad(values.sum(), outputs, retain_graph=True)
    return (gradient @ _make_directions(cases.family.output_count).T).movedim(-1, 0)


def _compute_reward(action: Tensor) -> Tensor:
    return (action - 0.3).square()


def _compute_expected_reward(distribution: BoundedDistribution) -> Tensor:
    grid = Grid(distribution)
    return grid.compute_expectation(_compute_reward(grid.actions))


def check_gradients(family: Family) -> None:
    """Check the gradients that PPO and SAC train on, in every output, by finite differences."""
    cases = Cases.create_typical(family)
    # Extra outputs far above σ can separate peaks. A gradient that depends on samples between
    # those cannot be estimated from `_SAMPLE_COUNT` of them.
    cases.outputs[:, 2:] *= cases.outputs[:, 1:2].exp()

    entropy_gradient = _differentiate_numerically(cases, lambda member: member.entropy_at())
    outputs = cases.outputs.clone().requires_grad_()
    name = "The entropy's gradient"
    gradient = _differentiate(cases, cases.make_distribution(outputs).entropy_at(), outputs, name)
    cases.assert_close(gradient, entropy_gradient, 1e-3, name)

    outputs = cases.outputs.repeat(16, 1, 1)
    actions = cases.make_distribution(outputs).sample_to_store(_make_noise())
    expected = _differentiate_numerically(cases, lambda member: member.log_likelihood(actions))
    log_likelihood = cases.make_distribution(outputs.requires_grad_()).log_likelihood(actions)
    name = "The gradient of log_likelihood"
    gradient = _differentiate(cases, log_likelihood, outputs, name)
    cases.assert_close(gradient, expected, 1e-3 * (1 + expected.abs()), name)

    if family.has_rsample:
        _check_sampled_gradients(cases, entropy_gradient)


def _check_sampled_gradients(cases: Cases, entropy_gradient: Tensor) -> None:
    reward_gradient = _differentiate_numerically(cases, _compute_expected_reward)
    for path_only in (False, True):
        # Each sample has its own copy of the outputs, so one backward pass gives every gradient.
        outputs = cases.outputs.repeat(_SAMPLE_COUNT, 1, 1).requires_grad_()
        distribution = cases.make_distribution(outputs)
        action, log_prob = distribution.soft_sample(_make_noise(), ACTION_RESOLUTION, path_only)
        for estimate, expected, name in (
            (_compute_reward(action), reward_gradient, "The reparameterised gradient"),
            (-log_prob, entropy_gradient, "The sampled entropy's gradient"),
        ):
            gradients = _differentiate(cases, estimate, outputs, name)
            standard_error = gradients.std(1) / math.sqrt(_SAMPLE_COUNT)
            tolerance = _MAX_STANDARD_ERRORS * standard_error + 1e-3
            cases.assert_close(gradients.mean(1), expected, tolerance, name)


def check_symmetry(family: Family) -> None:
    """Check that no two extra outputs start with equal gradients, which would keep them equal."""
    if family.output_count < 4:
        return
    cases = Cases.create_initial(family, location=0.1, scale=0.5)
    actions = Grid(cases.make_distribution()).actions
    if not family.is_discrete:
        actions = torch.linspace(-0.9, 0.9, 19, dtype=torch.float64).unsqueeze(1)
    outputs = cases.outputs.repeat(len(actions), 1, 1).requires_grad_()
    log_likelihood = cases.make_distribution(outputs).log_likelihood(actions)
    (gradient,) = torch.autograd.grad(log_likelihood.sum(), outputs)
    extra_gradients = gradient[:, 0, 2:].T
    is_active = extra_gradients.abs().amax(1, keepdim=True) > 1e-6
    is_equal = torch.cdist(extra_gradients, extra_gradients, p=math.inf) < 1e-9
    for first, second in (is_equal.triu(1) & is_active).nonzero().tolist():
        message = (
            f"Extra outputs {first} and {second} have equal gradients for every action, so they "
            "never separate in training. Add different constants to them in from_policy"
        )
        cases.assert_all(False, message)


def check_spread(family: Family) -> None:
    """Check that the standard deviation is close to σ, at location 0 and a small σ.

    With `has_fixed_spread`, that must hold for any extra outputs.
    """
    # Coarse bins may have no member as narrow as `_SMALL_SCALE`.
    scale = max(_SMALL_SCALE, family.get_bin_width())
    if scale > _MAX_UNBOUNDED_SCALE:
        return
    cases = Cases.create_initial(family, location=0.0, scale=scale)
    if family.has_fixed_spread:
        outputs = Cases.create_typical(family).outputs
        outputs[:, :2] = cases.outputs[:, :2]
        cases = cases.with_outputs(outputs)
    distribution = cases.make_distribution(cases.outputs.float())
    name = f"realised spread / spread, at spread {scale / 2:g},"
    cases.assert_close(distribution.stddev / scale, 1, 0.05, name)


def _compute_sampled_results(distribution: BoundedDistribution, noise: Noise) -> dict[str, Tensor]:
    """Return what the algorithms compute from samples, by name. The first is the action."""
    if distribution.has_rsample:
        action, log_prob = distribution.rsample_and_log_prob(noise=noise)
        results = {
            "a sample": action,
            "a sample's log-probability": log_prob,
            "soft_sample()": distribution.soft_sample(noise, 0.01)[1],
            "soft_sample(path_only=True)": distribution.soft_sample(noise, 0.01, path_only=True)[1],
        }
    else:
        action = distribution.sample_to_store(noise)
        results = {"a sample": action}
    return results | {
        "log_prob of a sample": distribution.log_prob(action.detach()),
        "log_likelihood of a sample": distribution.log_likelihood(action.detach(), 1e-6),
    }


def _assert_finite(cases: Cases, results: dict[str, Tensor], outputs: Tensor) -> None:
    for name, value in results.items():
        cases.assert_all(
            value.dtype == torch.float32, f"{name} has dtype {value.dtype}, not float32"
        )
        cases.assert_all(value.isfinite(), f"At extreme outputs, {name} is not finite")
        if name == "a sample" and not cases.family.has_rsample:
            continue
        (gradient,) = torch.autograd.grad(value.sum(), outputs, retain_graph=True)
        message = f"At extreme outputs, the gradient of {name} is not finite"
        cases.assert_all(gradient.isfinite().all(-1), message)


def check_extremes(family: Family, samples: int = _SAMPLE_COUNT) -> None:
    """Check that results are finite in float32, at the most extreme outputs of a policy.

    Args:
        family: The class to check.
        samples: The minimum number of samples to draw, over all of those outputs.
    """
    cases = Cases.create_extreme(family)
    outputs = cases.outputs.repeat(_SAMPLE_COUNT // len(cases.outputs) + 1, 1, 1).requires_grad_()
    noise = _make_noise()
    for _ in range(math.ceil(samples / _SAMPLE_COUNT)):
        results = _compute_sampled_results(cases.make_distribution(outputs), noise)
        _assert_finite(cases, results, outputs)
        is_in_bounds = results["a sample"].abs() <= 1
        cases.assert_all(is_in_bounds, "At extreme outputs, a sample lies outside [-1, 1]")

    distribution = cases.make_distribution()
    for name in ("mean", "median", "mode", "deterministic"):
        is_in_bounds = getattr(distribution, name).abs() <= 1
        cases.assert_all(is_in_bounds, f"At extreme outputs, {name} is not in [-1, 1]")
    for is_valid, problem in (
        (distribution.variance >= 0, "variance is negative or NaN"),
        (distribution.entropy().isfinite(), "entropy is not finite"),
        (distribution.boundary_mass() <= 1, "boundary_mass exceeds 1"),
    ):
        cases.assert_all(is_valid, f"At extreme outputs, {problem}")
    if family.is_discrete:
        demonstrations = torch.tensor([[-1.0], [-0.987], [0.0123], [1.0]])
        message = "log_likelihood is not finite for a demonstration on a bound or between bins"
        cases.assert_all(distribution.log_likelihood(demonstrations).isfinite(), message)

    diverged = Cases.create_initial(family, location=math.nan, scale=1.0)
    sample = diverged.make_distribution(diverged.outputs.float()).rsample(noise=_make_noise())
    diverged.assert_all(sample.isnan(), "A NaN location gives no NaN sample")


def check_streams(family: Family) -> None:
    """Check that a batch of runs can be sampled in one call, each from its own generator."""
    cases = Cases.create_typical(family)
    distribution = cases.make_distribution(cases.outputs.repeat(3, 1, 1))
    global_rng_state = torch.get_rng_state()
    generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
    batched_samples = distribution.rsample(noise=StackedNoise(generators))
    last_row = distribution.map(lambda parameter: parameter[2])
    expected = last_row.rsample(noise=_make_noise(seed=2))
    cases.assert_all(
        torch.equal(global_rng_state, torch.get_rng_state()),
        "Sampling uses torch's global generator instead of `noise`",
    )
    name = "A sample from StackedNoise, which needs tensors whose shape starts with batch_shape,"
    cases.assert_close(batched_samples[2], expected, 1e-9, name)


CHECKS: tuple[Callable[[Family], None], ...] = (
    check_total_mass,
    check_samples,
    check_summaries,
    check_kl,
    check_gradients,
    check_symmetry,
    check_spread,
    check_extremes,
    check_streams,
)


def check_family(family: Family, **distribution_kwargs: Any) -> None:
    """Run every conformance check, and raise one `AssertionError` that lists all failures.

    Each failure gives the network outputs and the parameters at which it occurred. If the family
    has another class for a fixed spread, that is checked too.

    Args:
        family: A subclass of `BoundedDistribution`.
        distribution_kwargs: The family's options, such as `n_bins=11`.
    """
    family = family.configure(**distribution_kwargs)
    labels = {family.with_fixed_spread(): " with learn_spread=False", family: ""}
    failures = []
    for variant, label in reversed(labels.items()):
        for check in CHECKS:
            try:
                check(variant)
            except Exception as error:
                failures.append(f"{check.__name__}{label}: {str(error) or type(error).__name__}")
    if failures:
        raise AssertionError("\n".join([f"{family.__name__} does not conform.", *failures]))
