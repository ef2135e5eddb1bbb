"""On-policy `log_std` is in the task's units, as in a stock policy."""

import io
import math

import numpy as np
import pytest
import torch

from tests.envs import TargetEnv
from tests.models import BUILT_IN, ON_POLICY, make_model

NARROW_BOX = ([-0.4, 0], [0.4, 1])
MIXED_BOX = ([-0.4, -50], [0.4, 50])
BOXES_AND_SPREADS = [(NARROW_BOX, None), (NARROW_BOX, 0.1), (MIXED_BOX, None), (MIXED_BOX, 0.1)]


def measure_action_std(model):
    return model.predict(np.zeros((10_000, 1), np.float32))[0].std(0)


@pytest.mark.parametrize("distribution", BUILT_IN)
@pytest.mark.parametrize(("box", "spread"), BOXES_AND_SPREADS)
def test_an_assigned_log_std_is_the_log_of_the_action_std(distribution, box, spread):
    model = make_model("ppo", TargetEnv(*box), distribution=distribution, spread=spread)
    model.policy.log_std.data.fill_(-3)
    np.testing.assert_allclose(measure_action_std(model), math.exp(-3), rtol=0.04)


@pytest.mark.parametrize("algorithm", ON_POLICY)
@pytest.mark.parametrize("learn_spread", [True, False])
def test_the_logged_std_is_the_action_std(algorithm, learn_spread):
    options = {"distribution": "clipped", "spread": 0.05, "learn_spread": learn_spread}
    model = make_model(algorithm, TargetEnv(*NARROW_BOX), {"learning_rate": 1e-4}, **options).learn(
        16
    )
    logged_std = model.logger.name_to_value["train/std"]
    assert logged_std == pytest.approx(measure_action_std(model).mean(), rel=0.04)


@pytest.mark.parametrize(
    ("box", "spread", "expected_std"),
    [
        (NARROW_BOX, None, [0.04, 0.05]),
        (MIXED_BOX, 0.1, [0.04, 5]),
        (MIXED_BOX, None, [0.04, 0.1]),  # Its wide dimension was already in the task's units.
    ],
)
def test_weights_of_version_0_2_keep_their_std(box, spread, expected_std):
    model = make_model("ppo", TargetEnv(*box), distribution="clipped", spread=spread)
    state = model.policy.state_dict()
    del state["action_net.log_std_in_task_units"]
    state["log_std"] = torch.full([2], math.log(0.1))
    for _ in range(2):  # The migration must not modify the caller's tensors.
        model.policy.load_state_dict(state)
    np.testing.assert_allclose(measure_action_std(model), expected_std, rtol=0.04)

    file = io.BytesIO()
    model.save(file)
    assert torch.equal(type(model).load(file).policy.log_std, model.policy.log_std)
