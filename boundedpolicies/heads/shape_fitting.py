"""Fits a head's extra outputs so that its distribution has the shape of another head's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..distributions import BoundedDistribution, Noise
from .action_head import ActionHead
from .fitting import MAX_TARGET_ACTION

_STEP_COUNT = 400
_BATCH_SIZE = 128
_SAMPLES_PER_STATE = 4
_LEARNING_RATE = 0.05
#: The ridge in the features' whitening, relative to their mean square. It limits the weights.
_RIDGE = 1e-2
#: A discrete action is spread over its bin, up to this width, so that no density collapses onto it.
_MAX_DEQUANTISATION_WIDTH = 0.05


def get_bin_widths(head: ActionHead, like: Tensor) -> Tensor:
    """Return each variable dimension's bin width on [−1, 1], which is 0 unless it is discrete."""
    widths = like.new_tensor([family.get_bin_width() for family in head.options.families])
    return head.box.select_variable_dimensions(widths.expand(head.box.size))


@torch.enable_grad()
def fit_extra_outputs(
    source: ActionHead,
    source_outputs: Sequence[Tensor],
    target: ActionHead,
    target_outputs: Sequence[Tensor],
    features: Tensor,
) -> Tensor:
    """Maximise the likelihood of the source's samples, while keeping its deterministic action.

    Args:
        source: The head to match.
        source_outputs: Its float32 outputs, each with the leading shape (state_count, box.size).
        target: A head with extra outputs.
        target_outputs: Its location, log σ and extra outputs, likewise.
        features: The extra output layer's float64 input, with shape (state_count, feature_count).

    Returns:
        The change to that layer's transposed weight, with the change to its bias as the last row.
    """
    inputs = nn.functional.pad(features, (0, 1), value=1)
    whitening = _compute_whitening(inputs)
    inputs = (inputs @ whitening).float()
    source_action = source.options.get_deterministic_action(source.get_distribution(source_outputs))
    jitter_widths = get_bin_widths(source, inputs).clamp_max(_MAX_DEQUANTISATION_WIDTH)
    is_discrete = get_bin_widths(target, inputs) > 0
    max_action = torch.where(is_discrete, 1, MAX_TARGET_ACTION)

    def compute_action_loss(distribution: BoundedDistribution, expected: Tensor) -> Tensor:
        action = target.options.get_deterministic_action(distribution)
        # A mode has no gradient, so penalise the margin by which another bin is more probable.
        log_probs = distribution.log_likelihood(torch.stack([action.detach(), expected]))
        margin = (log_probs[0] - log_probs[1]).clamp_min(0)
        return margin.where(is_discrete, (action - expected).abs())

    weights = inputs.new_zeros(inputs.shape[1], target_outputs[2][0].numel(), requires_grad=True)
    optimizer = torch.optim.Adam([weights])
    generator = torch.Generator(features.device).manual_seed(0)
    noise = Noise(generator)
    for step in range(_STEP_COUNT):
        indices = torch.randint(
            len(inputs), [_BATCH_SIZE], generator=generator, device=inputs.device
        )
        expected = source.get_distribution([output[indices] for output in source_outputs])
        samples = expected.rsample([_SAMPLES_PER_STATE], noise)
        samples = samples + jitter_widths * (noise.uniform(samples) - 0.5)

        location, log_scale, extra_outputs = (output[indices] for output in target_outputs)
        extra_outputs = extra_outputs + (inputs[indices] @ weights).view_as(extra_outputs)
        actual = target.get_distribution([location, log_scale, extra_outputs])
        log_likelihood = actual.log_likelihood(samples.clamp(-max_action, max_action))
        expected_action = source_action[indices].clamp(-max_action, max_action)
        loss = compute_action_loss(actual, expected_action).mean() - log_likelihood.mean()

        decay = (1 + math.cos(math.pi * step / _STEP_COUNT)) / 2
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * decay
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return whitening @ weights.detach().double()


def _compute_whitening(inputs: Tensor) -> Tensor:
    """Return a matrix that decorrelates `inputs`, and shrinks directions with little variance."""
    variances, directions = torch.linalg.eigh(inputs.T @ inputs / len(inputs))
    return directions * (variances + _RIDGE * variances.mean()).rsqrt()  # type: ignore[no-any-return]
