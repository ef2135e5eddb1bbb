"""The mapping from a network's outputs to an action distribution."""

import copy
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..distributions import BoundedDistribution
from ..errors import InputError
from .bounds_penalty import add_to_loss, compute_squared_excess
from .box import ActionBox
from .options import Head
from .task_units import (
    UnitTransform,
    compute_boundary_epsilon,
    compute_log_unit_length,
    compute_task_unit_transform,
)


class ActionHead(nn.Module):
    """Maps a network's outputs to a distribution over an action box. It has no trained weights.

    The outputs are a sequence of tensors. The first two, the location and log σ, broadcast to
    (..., box.size). If `output_count` exceeds 2, a third of shape (..., box.size, output_count − 2)
    holds the family's extra outputs, which start at zero.
    Distributions have the shape (..., len(box.variable_dimensions)), and are on [−1, 1].

    Args:
        options: The policy's options, with any lists covering every dimension of `box`.
        box: The action space.
        on_policy: Whether the policy follows stock PPO, whose σ is in the task's units.
        use_sde: Whether gSDE supplies σ.
        in_task_units: Whether the location is in the task's units, and not in half-ranges from
            the centre of the box.
    """

    #: The fields of a `UnitTransform`. None stands for the identity, and skips the operation.
    location_offset: Tensor | None
    location_gain: Tensor | None
    log_scale_shift: Tensor | None
    #: `options.bounds_penalty` in each variable dimension whose location can leave the box, and 0
    #: in the others. It is set only if that option is.
    penalty_weights: Tensor

    def __init__(
        self,
        options: Head,
        box: ActionBox,
        *,
        on_policy: bool = False,
        use_sde: bool = False,
        in_task_units: bool = False,
    ) -> None:
        super().__init__()
        for name in ("straight_through", "inward_gradient"):
            if on_policy and getattr(options, name):
                raise InputError(
                    f"{name}=True has no effect in on-policy algorithms, which take no gradient "
                    "through the action. It is for SAC and its relatives. To keep the location "
                    "near the box, set bounds_penalty."
                )
        self.box = box
        self.on_policy = on_policy
        self.use_sde = use_sde
        self.output_count = options.output_count
        #: A stored action within this distance of a bound has the interval's probability.
        self.boundary_epsilon = compute_boundary_epsilon(box) if on_policy else 0.0
        self._requested_options = options
        for name in (*UnitTransform._fields, "penalty_weights"):
            self.register_buffer(name, None, persistent=False)
        self.set_units(in_task_units)

    def set_units(self, in_task_units: bool) -> None:
        """Set the units of the location output. The new buffers are on the CPU, in float32."""
        self.in_task_units = in_task_units
        self.options = self._resolve_options()
        self._variable_options = self.options.select_variable_dimensions(self.box)
        self._derive_classes()
        if weight := self.options.bounds_penalty:
            has_free_location = [cls.free_location for cls in self._variable_options.families]
            self.penalty_weights = weight * torch.tensor(has_free_location, device="cpu").float()

        log_std_offset = self.box.select_variable_dimensions(self.get_log_std_offset())
        if in_task_units:
            transform = compute_task_unit_transform(self._variable_options, self.box)
            self.location_offset = transform.location_offset
            self.location_gain = transform.location_gain
            self.log_scale_shift = (transform.log_scale_shift + log_std_offset).float()
        else:
            self.location_offset = None
            self.location_gain = None
            self.log_scale_shift = log_std_offset.float() if log_std_offset.any() else None

    def _derive_classes(self) -> None:
        """Fill the options' cache of classes, which `torch.compile` cannot create in a graph."""
        self._variable_options.dimensions_by_class  # noqa: B018

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._derive_classes()

    def _resolve_options(self) -> Head:
        """Default to stock PPO's deterministic action, the location, in a wide box's own units.

        There a Beta's mean lies far from its location.
        """
        options = self._requested_options
        location_differs = any(family.location_statistic for family in options.families)
        is_wide = self.in_task_units and self.box.has_wide_dimension
        if options.deterministic is None and location_differs and is_wide:
            return dataclasses.replace(options, deterministic="location")
        return options

    def get_log_std_offset(self) -> Tensor:
        """Return the term that converts log σ from the task's units, with shape (box.size,).

        It is zero where log σ is not in the task's units, or where `compute_task_unit_transform`
        already converts it.
        """
        log_unit_length = compute_log_unit_length(self.box)
        if self.in_task_units:
            return log_unit_length.clamp_min(0)
        if self.on_policy and not self.use_sde:
            return log_unit_length
        return torch.zeros_like(log_unit_length)

    def get_initial_log_std(self, log_std_init: float | None = None) -> Tensor:
        """Return the initial log σ output, with shape (box.size,).

        Args:
            log_std_init: log σ in the task's units. By default, `options.spread` sets σ.
        """
        offset = self.get_log_std_offset()
        if log_std_init is None:
            return self.options.log_scale - offset
        return log_std_init + (compute_log_unit_length(self.box).clamp_min(0) - offset)

    def get_distribution(self, outputs: Sequence[Tensor]) -> BoundedDistribution:
        """Return the distribution of the box's variable dimensions, on [−1, 1]."""
        box = self.box
        location = self._convert_location(box.select_variable_dimensions(outputs[0]))
        log_scale = box.select_variable_dimensions(outputs[1])
        extra_outputs = None
        if self.output_count > 2:
            extra_outputs = outputs[2]
            if box.constant_dimension_count:
                # The TorchScript-based ONNX exporter does not support `mT`.
                extra_outputs = box.select_variable_dimensions(extra_outputs.transpose(-1, -2))
                extra_outputs = extra_outputs.transpose(-1, -2)
        shift = self._buffers["log_scale_shift"]
        if shift is not None:
            log_scale = log_scale + shift
        return self._variable_options.create_distribution(location, log_scale, extra_outputs)

    def _convert_location(self, location: Tensor) -> Tensor:
        """Convert the variable dimensions' location output to half-ranges from the centre."""
        buffers = self._buffers  # nn.Module.__getattr__ is slow for a call in every step.
        offset = buffers["location_offset"]
        gain = buffers["location_gain"]
        if offset is None or gain is None:
            return location
        return torch.addcmul(offset, gain, location)

    def compute_bounds_penalties(self, location_output: Tensor) -> Tensor:
        """Return each sample's penalty, multiplied by the weight `options.bounds_penalty`.

        Args:
            location_output: The network's first output, with shape (..., box.size). The result
                lacks the last axis.
        """
        location = self._convert_location(self.box.select_variable_dimensions(location_output))
        return (self.penalty_weights * compute_squared_excess(location)).sum(dim=-1)

    def get_training_distribution(self, outputs: Sequence[Tensor]) -> BoundedDistribution:
        """Return the distribution that the algorithm samples and evaluates in training.

        Backpropagation through it adds the gradient of the bounds penalty, so call it once for
        each loss.

        Args:
            outputs: The location has shape (..., batch_size, box.size). The penalty is averaged
                over the batch, and summed over any leading axes, which hold independent runs.
        """
        if self.options.bounds_penalty and outputs[0].requires_grad:
            penalty = self.compute_bounds_penalties(outputs[0]).mean(dim=-1)
            outputs = [*add_to_loss(penalty, outputs[0]), *outputs[1:]]
        return self.get_distribution(outputs)

    @property
    def trains_in_task_units(self) -> bool:
        """Whether the actions of `get_training_distribution` are in the task's units."""
        return self.box.is_unit

    def get_unit_transform(self) -> UnitTransform:
        """Return the transform that `get_distribution` applies, with explicit identity values.

        Each field is a float64 CPU tensor of shape (len(box.variable_dimensions),).
        """
        identity = UnitTransform.create_identity(len(self.box.variable_dimensions))
        fields = []
        for name, default in identity._asdict().items():
            buffer = getattr(self, name)
            fields.append(default if buffer is None else buffer.to(default))
        return UnitTransform(*fields)

    def get_batch_key(self) -> Hashable:
        """Return a value that is equal for heads that `stack` can combine."""
        options = dataclasses.replace(
            self._variable_options, spread=None, learn_spread=True, deterministic=None
        )
        classes = tuple(self._variable_options.dimensions_by_class)  # learn_spread can select one.
        return options, classes, tuple(self.box.variable_dimensions), self.boundary_epsilon

    @classmethod
    def stack(cls, heads: Sequence[Self]) -> Self:
        """Return one head for outputs of shape (len(heads), sample_count, box.size).

        Args:
            heads: Heads with equal batch keys. The result has the first one's box.
        """
        stacked = copy.deepcopy(heads[0])
        transforms = [head.get_unit_transform() for head in heads]
        for name in UnitTransform._fields:
            if any(getattr(head, name) is not None for head in heads):
                rows = torch.stack([getattr(transform, name) for transform in transforms])
                setattr(stacked, name, rows.unsqueeze(1).float())
        return stacked
