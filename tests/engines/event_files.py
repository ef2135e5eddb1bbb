"""Reads event files with TensorBoard's own reader."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_scalars(directory):
    """Return each tag's pairs of a step and a value."""
    accumulator = EventAccumulator(str(directory)).Reload()
    return {
        tag: [(event.step, event.value) for event in accumulator.Scalars(tag)]
        for tag in accumulator.Tags()["scalars"]
    }
