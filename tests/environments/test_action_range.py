import numpy as np
import pytest
from gymnasium.spaces import Box

from boundedpolicies.environments import ActionRange
from tests.envs import TargetEnv, WideRangeEnv
from tests.models import make_model


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_agent_acts_within_the_narrower_box_in_the_tasks_units():
    env = ActionRange(TargetEnv([-100, 0], [100, 1]), low=[0.3, 1], high=[2, 1])
    assert env.action_space == Box(np.float32([0.3, 1]), np.float32([2, 1]))
    make_model("sac", env, distribution="clipped").learn(100)
    for outside in (-50, 50):
        env.step(np.float32([outside, 0]))
    actions = np.array(env.unwrapped.actions)
    np.testing.assert_allclose([actions.min(0), actions.max(0)], [[0.3, 1], [2, 1]])


@pytest.mark.parametrize(
    ("low", "high", "message"),
    [
        ([0, 2], [1, 1], r"dimension 1 has \[2, 1\]"),
        (-1, 1, r"dimension 0 has \[-1, 1\] in \[0, 1\]"),
        ([0, np.nan], 1, "dimension 1"),
        ([0, 0, 0], 1, "low needs one number, or one for each of the 2"),
        (0, "wide", "high needs"),
    ],
)
def test_invalid_bounds_are_reported_with_their_values(low, high, message):
    with pytest.raises(ValueError, match=message):
        ActionRange(WideRangeEnv(), low, high)
