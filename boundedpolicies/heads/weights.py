"""State-dict markers, which stop weights from being loaded as another family or in other units."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .action_head import ActionHead
from .options import Head

_FAMILY_PREFIX = "read_as_"
_TASK_UNITS_SUFFIX = "_in_task_units"
#: Present where `ActionHead.get_log_std_offset` is not zero. 0.2.0 and earlier had no such
#: offset without gSDE, so they stored `log_std` in half-ranges there.
_LOG_STD_MARKER = "log_std_in_task_units"


class MarkedNetwork(nn.Module):
    """A network whose location layer has buffers that name its family and units.

    The buffers' values mean nothing, so a whole `state_dict` can be averaged or perturbed. A
    subclass may wrap the location layer, which moves the markers into a submodule.
    """

    #: The name of the attribute that holds the location layer.
    location_layer: ClassVar[str]
    #: The families that interpret a stock policy's weights as that policy does.
    stock_families: ClassVar[tuple[str, ...]] = ()

    head: Head
    action_head: ActionHead
    #: Whether the weights came from elsewhere than this model's own training.
    weights_loaded = False

    def set_units(self, in_task_units: bool) -> None:
        """Set the units of the location output, and register the markers that record them."""
        self.action_head.set_units(in_task_units)
        self._adopt_action_head()

    def _adopt_action_head(self) -> None:
        """Move `action_head` to the weights' device, and update `head` and the markers from it."""
        parameter = next(self.parameters())
        self.action_head.to(parameter)
        self.head = self.action_head.options

        layer = self.get_submodule(self._find_marked_layer() or self.location_layer)
        for name, _ in list(layer.named_buffers(recurse=False)):
            if name.startswith(_FAMILY_PREFIX) or name == _LOG_STD_MARKER:
                delattr(layer, name)
        family_marker = _FAMILY_PREFIX + self._get_family_label()
        if self.action_head.in_task_units:
            family_marker += _TASK_UNITS_SUFFIX
        layer.register_buffer(family_marker, torch.zeros(1, device=parameter.device))
        if self._needs_log_std_marker():
            layer.register_buffer(_LOG_STD_MARKER, torch.zeros(1, device=parameter.device))

    def _get_family_label(self) -> str:
        variant_labels = dict.fromkeys(cls.get_variant_label() for cls in self.head.families)
        label = _format_family_label(*self.head.names) + "".join(variant_labels)
        return f"{label}_with_bounded_location" if self.head.bounded_location else label

    def _needs_log_std_marker(self) -> bool:
        return not self.action_head.use_sde and bool(self.action_head.get_log_std_offset().any())

    def _find_marked_layer(self) -> str | None:
        """Return the path of the submodule with the family marker, or None if there is none."""
        layer = self.get_submodule(self.location_layer)
        for key, _ in layer.named_buffers(prefix=self.location_layer):
            path, _, name = key.rpartition(".")
            if name.startswith(_FAMILY_PREFIX):
                return path
        return None

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # A subclass that replaced the location layer has no marker to compare.
        if (layer_path := self._find_marked_layer()) is not None:
            self._load_markers(state, prefix, layer_path)
        self.weights_loaded = True
        super()._load_from_state_dict(state, prefix, *args)

    def _load_markers(self, state: dict[str, Tensor], prefix: str, layer_path: str) -> None:
        """Check the family of `state`, adopt its units, and migrate older formats in place."""
        layer_prefix = f"{prefix}{layer_path}."
        marker_prefix = layer_prefix + _FAMILY_PREFIX
        encoded_name = state.pop(f"{prefix}_extra_state", None)  # The marker of 0.1.0.
        if encoded_name is not None:
            name = bytes(encoded_name.tolist()).decode()
            state[marker_prefix + _format_family_label(name)] = torch.zeros(1)

        marker = next((key for key in state if key.startswith(marker_prefix)), None)
        if marker is None:
            self._check_unmarked_weights(state, prefix, marker_prefix)
            return
        saved_label = marker.removeprefix(marker_prefix).removesuffix(_TASK_UNITS_SUFFIX)
        expected_label = self._get_family_label()
        if saved_label != expected_label:
            raise RuntimeError(
                f"These weights belong to a {saved_label!r} policy, not a {expected_label!r} one."
            )
        in_task_units = marker.endswith(_TASK_UNITS_SUFFIX)
        if in_task_units != self.action_head.in_task_units:
            self.set_units(in_task_units)
        self._migrate_log_std(state, f"{prefix}log_std", layer_prefix + _LOG_STD_MARKER)

    def _migrate_log_std(self, state: dict[str, Tensor], key: str, marker_key: str) -> None:
        """Convert `state[key]` from half-ranges to the task's units, unless it is marked."""
        if not self._needs_log_std_marker():
            state.pop(marker_key, None)
        elif marker_key not in state:
            state[marker_key] = torch.zeros(1)
            offset = self.action_head.get_log_std_offset()
            if key in state and state[key].shape == offset.shape:  # Torch reports a mismatch.
                state[key] = state[key] - offset.to(state[key])

    def _check_unmarked_weights(
        self, state: dict[str, Tensor], prefix: str, marker_prefix: str
    ) -> None:
        """Raise if `state` has a stock location layer that this family interprets differently."""
        layer_prefix = f"{prefix}{self.location_layer}."
        saved_keys = {key for key in state if key.startswith(layer_prefix)}
        own_keys = self.get_submodule(self.location_layer).state_dict(prefix=layer_prefix).keys()
        label = self._get_family_label()
        if saved_keys and not (saved_keys <= own_keys and label in self.stock_families):
            raise RuntimeError(
                f"These weights have no {marker_prefix}{label} entry, so they seem to be "
                f"a stock policy's, and a {label!r} policy would act differently with them. "
                "Use boundedpolicies.sb3.convert."
            )


def _format_family_label(*family_names: str) -> str:
    """Join the names without a class's module, which may move, or dots, which delimit keys."""
    return "+".join(name.rpartition(":")[2].replace(".", "_") for name in family_names)
