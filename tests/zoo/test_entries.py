"""`zoo = true` builds the model that RL Zoo's own `ExperimentManager` builds."""

import argparse

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from stable_baselines3.common.vec_env import VecFrameStack

from boundedpolicies import zoo
from boundedpolicies.engines.algorithms import ALGORITHMS, get_hyperparameter_specs
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.errors import InputError
from boundedpolicies.execution.keys import compute_run_hash
from boundedpolicies.pick import pick
from boundedpolicies.study.config import parse_study
from boundedpolicies.study.plan import plan_runs

GOAL_ID = "ZooGoal-v0"
gym.register(GOAL_ID, "tests.zoo.envs:GoalEnv", max_episode_steps=4)

#: Between them, these have every kind of key that is no argument of the algorithm.
CUSTOM_ENTRIES = {
    "ppo": {
        "Pendulum-v1": {
            "n_timesteps": 1e3,
            "policy": "MlpPolicy",
            "n_envs": 2,
            "gamma": 0.9,
            "frame_stack": 3,
            "normalize": "{'norm_reward': False}",
            "env_kwargs": {"g": 2.0},
            "env_wrapper": [
                {"rl_zoo3.wrappers.FrameSkip": {"skip": 2}},
                "rl_zoo3.wrappers.HistoryWrapper",
            ],
            "learning_rate": "lin_7.3e-4",
            "clip_range": "lin_0.4",
            "policy_kwargs": "dict(activation_fn=nn.Mish, optimizer_class=RMSpropTFLike)",
        }
    },
    "sac": {
        GOAL_ID: {
            "n_timesteps": 1e3,
            "policy": "MultiInputPolicy",
            "buffer_size": 100,
            "normalize": True,
            "train_freq": [1, "episode"],
            "noise_type": "ornstein-uhlenbeck",
            "noise_std": 0.3,
            "replay_buffer_class": "HerReplayBuffer",
            "replay_buffer_kwargs": "dict(goal_selection_strategy='episode', n_sampled_goal=2)",
        }
    },
}


def plan_run(env_id="Pendulum-v1", algorithm="ppo", **settings):
    study = {"envs": env_id, "algorithm": algorithm, "distributions": "stock", "zoo": True}
    return plan_runs(parse_study(study | settings))[0]


def use_entries(monkeypatch, entries):
    monkeypatch.setattr(zoo, "read_zoo_entries", lambda algorithm: entries)


def build_zoo_model(algorithm, env_id, directory, config=None):
    from rl_zoo3.exp_manager import ExperimentManager  # It replaces Gymnasium's TimeLimit.

    manager = ExperimentManager(
        argparse.Namespace(),
        algorithm.replace("recurrent-ppo", "ppo_lstm"),
        env_id,
        str(directory),
        eval_freq=-1,
        verbose=0,
        device="cpu",
        config=config,
    )
    return manager.setup_experiment()[0], manager.n_timesteps


def describe_model(model, algorithm):
    settings = {}
    for name in get_hyperparameter_specs(algorithm).keys() & vars(model).keys():
        value = getattr(model, name)
        if name in ("learning_rate", "clip_range"):
            value = [float(value(x) if callable(value) else value) for x in (1, 0.3, 0)]
            value = np.round(value, 12).tolist()
        settings[name] = repr(value) if name == "action_noise" else value
    settings.pop("buffer_size", None)  # A study allocates no more than its run can fill.
    normalizer = model.get_vec_normalize_env()
    if normalizer:
        names = ("norm_obs", "norm_reward", "gamma", "clip_obs", "observation_space")
        settings["normalize"] = [getattr(normalizer, name) for name in names]
    return settings | {
        "policy_class": model.policy_class,
        "policy_kwargs": model.policy_kwargs,
        "observation_space": model.observation_space,
        "is_stacked": isinstance(model.env, VecFrameStack),
        "env_kwargs": model.env.get_attr("unwrapped")[0].spec.kwargs,
    }


def assert_equal_models(run, expected, expected_steps):
    model = build_model(run, make_envs(run))
    algorithm = run.setup.algorithm
    assert run.setup.steps == expected_steps
    assert describe_model(model, algorithm) == describe_model(expected, algorithm)
    assert run.setup.settings.get("buffer_size") == getattr(expected, "buffer_size", None)
    torch.testing.assert_close(model.policy.state_dict(), expected.policy.state_dict())


@pytest.mark.parametrize(
    ("algorithm", "env_id"),
    [
        ("sac", "MountainCarContinuous-v0"),
        ("tqc", "Pendulum-v1"),
        ("crossq", "Pendulum-v1"),
        ("ppo", "Hopper-v4"),
        ("a2c", "Pendulum-v1"),
        ("trpo", "MountainCarContinuous-v0"),
        ("recurrent-ppo", "PendulumNoVel-v1"),
    ],
)
def test_published_entry_gives_rl_zoos_model(algorithm, env_id, tmp_path):
    assert_equal_models(plan_run(env_id, algorithm), *build_zoo_model(algorithm, env_id, tmp_path))


@pytest.mark.parametrize("algorithm", CUSTOM_ENTRIES)
def test_every_kind_of_key_gives_rl_zoos_model(algorithm, tmp_path, monkeypatch):
    entries = CUSTOM_ENTRIES[algorithm]
    (env_id,) = entries
    config = tmp_path / "config.yml"
    config.write_text(yaml.safe_dump(entries))
    use_entries(monkeypatch, entries)
    expected = build_zoo_model(algorithm, env_id, tmp_path, str(config))
    assert_equal_models(plan_run(env_id, algorithm), *expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_published_entry_has_only_known_hyperparameters(algorithm):
    for name in zoo.read_zoo_entries(algorithm):
        entry = zoo.load_zoo_entry(algorithm, name, True)
        assert entry.hyperparameters.keys() <= get_hyperparameter_specs(algorithm).keys(), name


def test_the_files_own_keys_take_precedence(monkeypatch):
    use_entries(monkeypatch, CUSTOM_ENTRIES["ppo"])
    setup = plan_run(
        steps=50,
        wrappers=[],
        normalize_observations=False,
        env_kwargs={"max_episode_steps": 5},
        hyperparameters={"gamma": 0.5},
        overrides={"Pendulum-v1": {"frame_stack": 1}},
    ).setup
    task = setup.task
    assert (setup.steps, setup.settings["gamma"], setup.settings["n_envs"]) == (50, 0.5, 2)
    assert (task.wrappers, task.normalize_observations, task.frame_stack) == ((), False, 1)
    assert task.kwargs == {"g": 2.0, "max_episode_steps": 5}


@pytest.mark.parametrize(
    "settings",
    [
        {"spreads": 0.2},
        {"learn_spread": False},
        {"hyperparameters": {"use_sde": False}},
        {"variants": {"beta": {"distribution": "beta", "spread": 0.2}}},
    ],
)
def test_a_spread_replaces_the_entrys_noise(settings, monkeypatch):
    entry = {"n_timesteps": 100, "use_sde": True, "ent_coef": "auto", "tau": 0.02}
    use_entries(monkeypatch, {"Pendulum-v1": entry | {"policy_kwargs": "dict(log_std_init=-3)"}})
    assert plan_run(algorithm="sac", distributions="beta").setup.settings["use_sde"]
    setup = plan_run(algorithm="sac", distributions="beta", **settings).setup
    assert "log_std_init" not in setup.hyperparameters
    assert (setup.settings["use_sde"], setup.settings["tau"]) == (False, 0.02)


def test_an_entry_is_selected_by_version_or_by_name(monkeypatch):
    steps = {"Pendulum-v0": 100, "Pendulum-v10": 200, "Pendulum-v9": 300, "PendulumNoVel-v11": 400}
    use_entries(monkeypatch, {name: {"n_timesteps": count} for name, count in steps.items()})
    assert plan_run("gymnasium:Pendulum-v1").setup.steps == 200
    assert zoo.load_zoo_entry("ppo", "Pendulum-v9", True).steps == 300
    assert plan_run(zoo="Pendulum-v0").setup.steps == 100


def test_keys_hash_the_resolved_settings(monkeypatch):
    entries = {"Pendulum-v1": {"n_timesteps": 100, "learning_rate": "lin_1e-3"}}
    use_entries(monkeypatch, entries)
    key = compute_run_hash(plan_run())
    by_hand = plan_run(zoo=False, steps=100, hyperparameters={"learning_rate": "lin_0.001"})
    assert compute_run_hash(by_hand) == key
    for change in ({"learning_rate": "lin_2e-3"}, {"frame_stack": 2}, {"normalize": True}):
        use_entries(monkeypatch, {"Pendulum-v1": entries["Pendulum-v1"] | change})
        assert compute_run_hash(plan_run()) != key


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_id": "boundedpolicies/Drift-v0"}, "Unknown ppo entry 'boundedpolicies/Drift-v0'"),
        ({"zoo": "Pendulun-v1"}, "Did you mean 'Pendulum-v1'"),
        ({"zoo": 1}, "zoo: should be true, false or the name of an entry, but is 1"),
        ({"overrides": {"Pendulum-v1": {"zoo": False}}}, "steps: is required for Pendulum-v1"),
        ({"zoo": False}, "steps: is required"),
    ],
)
def test_invalid_zoo_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        plan_run(**settings)


@pytest.mark.parametrize(
    "setting",
    [{"callback": "a.B"}, {"vec_env_wrapper": "a.B"}, {"policy": "a.B"}, {"normalize": {"x": 1}}],
)
def test_an_entry_that_cannot_be_reproduced_is_refused(setting, monkeypatch):
    use_entries(monkeypatch, {"Pendulum-v1": {"n_timesteps": 100} | setting})
    with pytest.raises(InputError, match=f"has {next(iter(setting))} = .* cannot be reproduced"):
        plan_run()


def test_picks_code_builds_rl_zoos_model(tmp_path, monkeypatch):
    monkeypatch.setattr("boundedpolicies.pick._MAX_PROBE_SECONDS", 0)
    entries = CUSTOM_ENTRIES["ppo"]
    use_entries(monkeypatch, entries)
    scope = {}
    exec(pick("Pendulum-v1", algorithm="ppo", zoo=True, hyperparameters={"gamma": 0.5}).code, scope)
    config = tmp_path / "config.yml"
    config.write_text(yaml.safe_dump({"Pendulum-v1": entries["Pendulum-v1"] | {"gamma": 0.5}}))
    expected, _ = build_zoo_model("ppo", "Pendulum-v1", tmp_path, str(config))
    assert describe_model(scope["model"], "ppo") == describe_model(expected, "ppo")
