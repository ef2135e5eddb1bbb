"""Tasks from other packages."""

import sys

import pytest

from boundedpolicies.environments import Task
from boundedpolicies.errors import InputError


@pytest.mark.filterwarnings("ignore:.*DISPLAY")
def test_a_dm_control_task_needs_only_its_id():
    pytest.importorskip("dm_control")
    observations, actions = Task.from_env("dm_control/cartpole-swingup-v0").spaces
    assert (set(observations), actions.shape) == ({"position", "velocity"}, (1,))


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "shimmy", None)
    with pytest.raises(InputError, match=r"boundedpolicies\[dm-control\]"):
        Task.from_env("dm_control/cartpole-swingup-v0").spaces  # noqa: B018
