"""gSDE and `log_std_init`, against stock SB3."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
import rl_zoo3
import torch
import yaml
from scipy import stats
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from boundedpolicies import families
from boundedpolicies.diagnose import diagnose
from boundedpolicies.engines.algorithms import ALGORITHMS, get_algorithm_classes
from boundedpolicies.sb3 import export_module
from tests.envs import TargetEnv
from tests.models import SETTINGS, make_model

SDE = {"use_sde": True, "sde_sample_freq": 4}
OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


@pytest.mark.parametrize(
    ("stock", "distribution", "settings", "options"),
    [
        (SAC, "tanh", SDE, {"log_std_init": -2, "use_expln": True, "clip_mean": 0.2}),
        (PPO, "clipped-naive", SDE, {"log_std_init": -1, "full_std": False}),
        (PPO, "clipped-naive", {}, {"log_std_init": -1.5}),
    ],
)
def test_training_matches_stock_for_equivalent_families(stock, distribution, settings, options):
    name = stock.__name__.lower()
    box = ([-1, -3], [1, 3])
    settings = SETTINGS[name] | settings | {"learning_rate": 1e-3, "gamma": 0.0, "seed": 0}
    stock_model = stock(
        "MlpPolicy", TargetEnv(*box), policy_kwargs={"net_arch": [16], **options}, **settings
    )
    expected = stock_model.learn(50).policy.state_dict()
    bounded = make_model(
        name, TargetEnv(*box), settings, distribution=distribution, **options
    ).learn(50)
    weights = bounded.policy.state_dict()
    torch.testing.assert_close({key: weights[key] for key in expected}, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, SDE])
def test_log_std_init_is_in_the_tasks_units_on_any_box(settings):
    box = ([-0.4, -50, 0], [0.4, 50, 1])
    options = {"log_std_init": -4, "net_arch": [16]}
    stock = PPO(
        "MlpPolicy", TargetEnv(*box), policy_kwargs=dict(options), seed=0, **settings
    ).policy
    bounded = make_model("ppo", TargetEnv(*box), settings, distribution="tanh", **options).policy
    state = torch.ones(1, 1)
    std = bounded.get_unit_distribution(state).stddev * torch.tensor([0.4, 50, 0.5])
    expected = stock.get_distribution(state).distribution.scale
    torch.testing.assert_close(std, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
@pytest.mark.parametrize(
    "distribution", [name for name, cls in families().items() if not cls.no_sde_reason]
)
def test_noise_persists_until_reset_and_matches_the_cdf(algorithm, distribution):
    policy = make_model(algorithm, settings=SDE, distribution=distribution, log_std_init=-1).policy
    policy.reset_noise(3000)
    states = np.ones((3000, 1), np.float32)
    actions = policy.predict(states)[0]
    np.testing.assert_array_equal(policy.predict(states)[0], actions)
    action_distribution = getattr(policy, "actor", policy).get_unit_distribution(torch.ones(1, 1))
    points = np.linspace(-0.99, 0.99, 21)
    observed = stats.ecdf(actions.ravel()).cdf.evaluate(points)
    np.testing.assert_allclose(
        observed, action_distribution.cdf(torch.tensor(points)).detach()[0], atol=0.035
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_trains_saves_exports_and_is_diagnosed(algorithm):
    def make_env():
        return TargetEnv([0, 3, -5], [10, 3, -3])

    model = make_model(
        algorithm, make_env(), SDE, distribution=["beta", "tanh", "truncated"], log_std_init=-2
    )
    before = getattr(model.policy, "actor", model.policy).log_std.detach().clone()
    file = io.BytesIO()
    model.learn(40).save(file)
    loaded = type(model).load(file)
    assert not torch.equal(getattr(loaded.policy, "actor", loaded.policy).log_std, before)
    np.testing.assert_array_equal(
        *(m.predict(OBSERVATIONS, deterministic=True)[0] for m in (model, loaded))
    )
    export_module(model)  # It checks itself against `predict`.
    assert diagnose(model, make_env, episodes=2).dimensions.index.tolist() == [0, 2]


def test_sac_warns_that_log_std_init_needs_gsde():
    with pytest.warns(UserWarning, match="no effect without use_sde"):
        actor = make_model("sac", distribution="tanh", log_std_init=-3).actor
    assert actor.get_unit_distribution(torch.zeros(1, 1)).scale == 1


@pytest.mark.parametrize("name", ["sac", "tqc", "crossq", "ppo", "a2c", "trpo", "ppo_lstm"])
def test_rl_zoos_policy_settings_construct_and_act(name):
    file = Path(rl_zoo3.__file__).with_name("hyperparams") / f"{name}.yml"
    setups = {
        (re.sub(r"\d{3,}", "8", str(entry.get("policy_kwargs", "{}"))), entry.get("use_sde", False))
        for entry in yaml.safe_load(file.read_text()).values()
        if "Cnn" not in entry["policy"]
    }
    algorithm, policy = get_algorithm_classes(name.replace("ppo_lstm", "recurrent-ppo"))
    for text, use_sde in setups:
        for distribution in ("tanh", "clipped", "beta"):
            options = eval(text, {"nn": torch.nn, "RMSpropTFLike": RMSpropTFLike})
            options["distribution"] = distribution
            env = TargetEnv(-2, 2)
            model = algorithm(policy, env, use_sde=use_sde, policy_kwargs=options)
            assert model.predict(OBSERVATIONS[0])[0] in env.action_space
