"""The SAC plugin against stock SB3, and its guards."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import SAC, TD3

from boundedpolicies.errors import DivergedError
from boundedpolicies.heads import ActionBox, Head
from boundedpolicies.sb3 import BoundedSACPolicy, convert
from tests.envs import DICT, TargetEnv, WideRangeEnv
from tests.models import make_model


def test_tanh_is_stock_sac_given_the_same_weights_and_noise():
    stock = SAC("MlpPolicy", "Pendulum-v1", seed=0)
    bounded = SAC(BoundedSACPolicy, "Pendulum-v1", policy_kwargs={"distribution": "tanh"})
    bounded.policy.load_state_dict(stock.policy.state_dict(), strict=False)
    observations = 3 * torch.randn(2000, 3)
    samples = []
    for model in (stock, bounded):
        torch.manual_seed(1)
        samples.append(
            [*model.actor.action_log_prob(observations), model.predict(observations.numpy())[0]]
        )
    action, log_prob, executed = samples[0]
    bounded_action, bounded_log_prob, bounded_executed = samples[1]
    torch.testing.assert_close(bounded_action, action)
    np.testing.assert_allclose(bounded_executed, executed, atol=1e-6)
    unsaturated = action.squeeze().abs() < 0.99
    torch.testing.assert_close(
        bounded_log_prob[unsaturated], log_prob[unsaturated], atol=1e-4, rtol=0
    )


def test_path_only_gradient_vanishes_at_the_optimum():
    # With a Gaussian target equal to the policy, only the score term has any variance.
    variances = {}
    for entropy_gradient in ("total", "path"):
        head = Head("tanh", entropy_gradient=entropy_gradient)
        outputs = torch.zeros(2, 500).double()
        target = head.create_distribution(*outputs.clone())
        action, log_prob = head.soft_sample(head.create_distribution(*outputs.requires_grad_()))
        (gradient,) = torch.autograd.grad((log_prob - target.log_prob(action)).sum(), outputs)
        variances[entropy_gradient] = gradient.var().item()
    assert variances["path"] < 1e-12
    assert variances["total"] > 0.5


def test_a_saturated_clipped_policy_is_below_the_target_entropy():
    actor = make_model("sac", distribution="clipped", spread=0.05).actor
    torch.nn.init.constant_(actor.mu.bias, 5)
    assert actor.action_log_prob(torch.zeros(1, 1))[1].item() == pytest.approx(-np.log(0.01))


def test_a_learned_spread_starts_at_its_option_and_is_trained():
    model = make_model("sac", settings={"ent_coef": "auto_0.01"}, distribution="tanh", spread=0.4)
    states = torch.linspace(-1, 1, 9).unsqueeze(1)
    torch.testing.assert_close(
        model.actor.get_unit_distribution(states).scale, torch.full((9, 1), 0.8)
    )
    assert model.learn(300).actor.get_unit_distribution(states).scale.max() < 0.3


def test_a_constant_dimension_does_not_lower_the_target_entropy():
    actor = make_model("sac", TargetEnv([-1, 2, 2], [1, 2, 2]), distribution="clipped").actor
    entropy = actor.get_unit_distribution(torch.zeros(1, 1)).entropy_at(0.01).item()
    assert -actor.action_log_prob(torch.zeros(1, 1))[1].item() + 3 == pytest.approx(entropy + 1)


def test_a_diverging_temperature_warns_and_then_raises():
    options = {"distribution": "tanh", "spread": 0.01, "learn_spread": False}
    model = make_model("sac", settings={"ent_coef": "auto", "learning_rate": 0.05}, **options)
    with (
        pytest.warns(RuntimeWarning, match="ent_coef"),
        pytest.raises(DivergedError, match="temperature has diverged"),
    ):
        model.learn(1000)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_fixed_temperature_does_not_warn():
    model = make_model("sac", distribution="tanh", spread=0.01, learn_spread=False)
    assert model.learn(100).num_timesteps == 100


@given(st.integers(-99, 99), st.integers(1, 99))
def test_unscaling_never_leaves_the_box(start, width):
    for low, high in ((-2.2, 2.9), (start / 10, (start + width) / 10)):
        space = spaces.Box(np.float32(low), np.float32(high), (3,))
        assert ActionBox(space).to_env_action(torch.tensor([-1, 0.3, 1]))[0].numpy() in space


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_a_nan_action_never_reaches_the_environment(algorithm):
    with pytest.raises(DivergedError, match="NaN"):
        make_model(algorithm, distribution="beta").predict(np.float32([np.nan]))


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
@pytest.mark.parametrize(
    ("box", "message"),
    [
        (([0, -3e38], [1, 3e38]), "dimension 1.*no finite range.*limits"),
        (([0], [5], np.int64), "dimension 0.*integers.*float dtype"),
        (([2], [2]), "low == high"),
    ],
)
def test_an_unusable_box_is_rejected(algorithm, box, message):
    with pytest.raises(ValueError, match=message):
        make_model(algorithm, TargetEnv(*box), distribution="tanh")


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distribution": None}, "needs a distribution"),
        ({"distribution": "gauss"}, "beta, beta-wide, clipped"),
        ({"sprad": 0.1}, "Did you mean 'spread'.*net_arch"),
        ({"log_std_init": -2, "spread": 0.1}, "log_std_init and spread"),
        ({"log_std_init": "low"}, "log_std_init must be"),
        ({"spread": 0}, "spread must be"),
        ({"spread": float("nan")}, "spread must be"),
        ({"spread": 1e-5}, "between 0.00046 and 3.69 for 'beta'"),
        ({"learn_spread": "no"}, "True or False"),
        ({"deterministic": "average"}, "mean, median, mode"),
        ({"entropy_gradient": "stl"}, "path, total"),
        ({"action_resolution": 0}, "action_resolution"),
        ({"settings": {"use_sde": True}, "spread": 0.1}, "use_sde.*log_std_init"),
    ],
)
def test_bad_options_are_rejected_at_construction(algorithm, options, message):
    with pytest.raises(ValueError, match=message):
        make_model(algorithm, **{"distribution": "beta"} | options)


def test_there_is_no_default_family_but_a_subclass_may_fix_one():
    class BetaPolicy(BoundedSACPolicy):
        distribution = "beta"

    with pytest.raises(ValueError, match="needs a distribution"):
        SAC(BoundedSACPolicy, TargetEnv())
    assert SAC(BetaPolicy, TargetEnv()).policy.head == Head("beta")


def test_divergence_raises_a_value_error():
    with pytest.raises(ValueError, match="diverged"):
        make_model("sac", settings={"learning_rate": 1e25}, distribution="tanh").learn(100)


def test_unsupported_algorithms_raise_descriptive_errors():
    with pytest.raises(ValueError, match=r"CrossQ.*Dict.*FlattenObservation"):
        make_model("crossq", TargetEnv(observations=DICT), distribution="tanh")
    with pytest.raises(AttributeError, match="TD3 and DDPG have no action distribution"):
        TD3(BoundedSACPolicy, TargetEnv(), policy_kwargs={"distribution": "tanh"})


def test_a_placeholder_box_gets_one_warning():
    with pytest.warns(UserWarning, match=r"dimensions \[1\].*-100, 100.*placeholders") as caught:
        make_model("sac", WideRangeEnv(), distribution="tanh")
    assert len(caught) == 1


def test_actor_action_dist_log_prob_matches_stock():
    stock = SAC("MlpPolicy", TargetEnv([0, -5], [10, -3]), seed=0, policy_kwargs={"net_arch": [16]})
    states = torch.randn(50, 1)
    actions = 1.8 * torch.rand(50, 2) - 0.9
    log_probs = []
    for actor in (stock.actor, convert(stock, "tanh").actor):
        mean, log_std, _ = actor.get_action_dist_params(states)
        log_probs.append(actor.action_dist.proba_distribution(mean, log_std).log_prob(actions))
    torch.testing.assert_close(*log_probs, atol=1e-4, rtol=0)
