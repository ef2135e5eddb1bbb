"""`export_module`, `convert` and `diagnose` include a model's preprocessing, or raise."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from boundedpolicies.diagnose import diagnose
from boundedpolicies.engines.evaluation import derive_evaluation_seeds
from boundedpolicies.sb3 import conversion, convert, export_module
from tests.envs import DICT, IMAGE, TargetEnv
from tests.models import make_model

RAW_OBSERVATIONS = np.linspace(-20, 120, 15, dtype=np.float32)[:, None]
UNBOUNDED = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)


@pytest.fixture(autouse=True)
def _reduce_fit_states(monkeypatch):
    monkeypatch.setattr(conversion, "_FIT_STATE_COUNT", 256)


def make_offset_env():
    """Observations lie in [40, 60], so an unnormalised one saturates a network."""
    return wrappers.TransformObservation(TargetEnv(), lambda cue: 50 + 10 * cue, UNBOUNDED)


def make_normalized_env():
    return wrappers.NormalizeObservation(make_offset_env())


class SubtractRunningMean(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.total = 0.0
        self.count = 0

    def subtract_mean(self, observation):
        self.total += observation.item()
        self.count += 1
        return observation - self.total / self.count

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return self.subtract_mean(observation), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return self.subtract_mean(observation), *rest


class AddStepCount(gym.Wrapper):
    """Its state is reset in each episode, so it has no learned state."""

    def reset(self, **kwargs):
        self.step_count = 0
        return self.env.reset(**kwargs)

    def step(self, action):
        self.step_count += 1
        observation, *rest = self.env.step(action)
        return observation + self.step_count, *rest


def train_model(env, algorithm="ppo"):
    return make_model(algorithm, env, distribution="tanh", net_arch=[4]).learn(64)


def reload_model(model, env=None):
    file = io.BytesIO()
    model.save(file)
    return type(model).load(file, env)


def evaluate_in_vec_env(model, env):
    """Return the total reward under SB3's own wrappers, on the first episode seed of `diagnose`."""
    env.seed(derive_evaluation_seeds(0, 1)[0])
    observation = env.reset()
    total_reward = 0.0
    done = False
    while not done:
        observation, reward, done, _ = env.step(model.predict(observation, deterministic=True)[0])
        total_reward += reward.item()
    return total_reward


def get_diagnosed_return(model, env, **options):
    return diagnose(model, env, episodes=1, **options).returns["deterministic"]


@pytest.mark.parametrize("limit", [np.inf, 1.5])
def test_export_includes_normalize_observation_with_its_clip(limit):
    inner = make_normalized_env()
    clipped = wrappers.TransformObservation(inner, lambda x: np.clip(x, -limit, limit), UNBOUNDED)
    env = VecNormalize(DummyVecEnv([lambda: wrappers.NormalizeReward(clipped)]))
    model = train_model(env)
    inner.update_running_mean = False
    normalized = np.clip(inner.observation(RAW_OBSERVATIONS), -limit, limit)
    expected, _ = model.predict(env.normalize_obs(normalized), deterministic=True)
    loaded = reload_model(model)
    for module in (export_module(model), export_module(loaded, env)):
        np.testing.assert_allclose(module(torch.tensor(RAW_OBSERVATIONS)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: SubtractRunningMean(make_offset_env()), "SubtractRunningMean transforms"),
        (lambda: AddStepCount(make_normalized_env()), "AddStepCount comes after NormalizeObs"),
        (
            lambda: VecFrameStack(VecNormalize(make_vec_env(TargetEnv)), 2),
            "VecFrameStack comes after",
        ),
    ],
)
def test_export_rejects_unsupported_stages(make_env, message):
    model = train_model(make_env())
    with pytest.raises(ValueError, match=f"{message}.*preprocess=False"):
        export_module(model)
    observations = model.env.reset()
    actions = export_module(model, preprocess=False)(torch.tensor(observations))
    np.testing.assert_allclose(actions, model.predict(observations, None, None, True)[0], atol=1e-6)


def test_export_omits_a_wrapper_without_learned_state():
    model = train_model(AddStepCount(TargetEnv()))
    expected, _ = model.predict(RAW_OBSERVATIONS, deterministic=True)
    actions = export_module(model)(torch.tensor(RAW_OBSERVATIONS))
    np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_statistics_in_a_subprocess_are_rejected_and_a_local_copy_is_accepted():
    env = SubprocVecEnv([make_normalized_env], start_method="fork")
    try:
        model = train_model(env)
        with pytest.raises(ValueError, match="inside SubprocVecEnv"):
            export_module(model)
        with pytest.raises(ValueError, match="inside SubprocVecEnv"):
            diagnose(model, make_normalized_env)
        local_env = make_normalized_env()
        local_env.set_wrapper_attr("obs_rms", model.env.get_attr("obs_rms")[0])
        assert convert(model, "beta", quiet=True).conversion["action_gap"] < 0.01
    finally:
        env.close()
    local_env.update_running_mean = False
    model.env = None
    expected, _ = model.predict(local_env.observation(RAW_OBSERVATIONS), deterministic=True)
    actions = export_module(model, local_env)(torch.tensor(RAW_OBSERVATIONS))
    np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_a_custom_wrapper_in_a_subprocess_requires_explicit_vec_normalize():
    env = SubprocVecEnv([lambda: AddStepCount(gym.make("Aim-v0"))], start_method="fork")
    try:
        model = train_model(env)
        with pytest.raises(ValueError, match=r"^AddStepCount cannot be inspected"):
            export_module(model)
        assert export_module(model, False)(torch.zeros(2, 1)).shape == (2, 1)
    finally:
        env.close()


@pytest.mark.parametrize("is_stack_outside", [True, False])
def test_diagnose_stacks_frames_in_the_order_of_training(is_stack_outside, tmp_path):
    env = make_vec_env(make_offset_env)
    if is_stack_outside:
        normalizer = VecNormalize(env, norm_reward=False)
        env = VecFrameStack(normalizer, 3)
    else:
        normalizer = VecNormalize(VecFrameStack(env, 3), norm_reward=False)
        env = normalizer
    model = train_model(env)
    normalizer.training = False
    normalizer.save(tmp_path / "statistics.pkl")
    expected = pytest.approx(evaluate_in_vec_env(model, env), rel=1e-5)
    for vec_normalize in (None, normalizer, tmp_path / "statistics.pkl"):
        assert get_diagnosed_return(model, make_offset_env, vec_normalize=vec_normalize) == expected
    assert get_diagnosed_return(reload_model(model), make_offset_env, vec_normalize=env) == expected

    def make_stacked_env():
        stacked = wrappers.FrameStackObservation(make_offset_env(), 3, padding_type="zero")
        return wrappers.FlattenObservation(stacked)

    if is_stack_outside:
        with pytest.raises(ValueError, match="inside VecFrameStack"):
            diagnose(model, make_stacked_env)
    else:
        assert get_diagnosed_return(model, make_stacked_env) == expected


@pytest.mark.parametrize("observations", [IMAGE, DICT], ids=["image", "dict"])
def test_diagnose_transposes_images_as_in_training(observations):
    def make_env():
        return TargetEnv(observations=observations)

    keys = ["cue", "picture"] if observations is DICT else None
    env = VecTransposeImage(make_vec_env(make_env))
    env = VecNormalize(env, norm_reward=False, norm_obs_keys=keys)
    policy = "MultiInputPolicy" if observations is DICT else "MlpPolicy"
    model = PPO(policy, env, n_steps=8, batch_size=8, policy_kwargs={"net_arch": []}).learn(8)
    env.training = False
    expected = evaluate_in_vec_env(model, env)
    assert get_diagnosed_return(model, make_env) == pytest.approx(expected, rel=1e-4)


def test_diagnose_uses_trained_wrapper_statistics_and_leaves_them_unchanged():
    env = make_normalized_env()
    model = train_model(env)
    loaded = reload_model(model)
    statistics = copy.deepcopy(vars(env.obs_rms))
    returns = [
        get_diagnosed_return(model, env),
        get_diagnosed_return(loaded, env),
        get_diagnosed_return(model, make_normalized_env),
        get_diagnosed_return(model, make_offset_env),
    ]
    np.testing.assert_equal(vars(env.obs_rms), statistics)
    assert env.update_running_mean
    env.update_running_mean = False
    assert returns == pytest.approx([evaluate_in_vec_env(model, model.env)] * 4, rel=1e-5)
    with pytest.raises(ValueError, match="NormalizeObservation in env is new"):
        diagnose(loaded, make_normalized_env)
    with pytest.raises(ValueError, match="statistics from 0 observations"):
        export_module(reload_model(model, make_normalized_env()), False)


def test_diagnose_rejects_a_custom_wrapper_without_its_state():
    env = SubtractRunningMean(make_offset_env())
    model = train_model(env)
    with pytest.raises(ValueError, match="pass through SubtractRunningMean"):
        diagnose(model, make_offset_env)
    with pytest.raises(ValueError, match="SubtractRunningMean in env is new"):
        diagnose(reload_model(model), make_offset_env, wrappers=[SubtractRunningMean])
    count = env.count
    diagnose(model, env, episodes=1)
    assert env.count == count


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_convert_fits_a_loaded_model_only_on_normalized_states(algorithm, tmp_path):
    env = VecNormalize(make_vec_env(make_offset_env))
    options = {"n_steps": 64} if algorithm is PPO else {"buffer_size": 64}
    model = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]}, **options)
    model.learn(64)
    env.save(tmp_path / "statistics.pkl")
    for attached in (make_offset_env(), VecNormalize(make_vec_env(make_offset_env))):
        with pytest.raises(ValueError, match=r"VecNormalize.*vec_normalize=False"):
            convert(reload_model(model, attached), "beta")

    loaded = reload_model(model, make_offset_env())
    converted = convert(loaded, "beta", vec_normalize=tmp_path / "statistics.pkl", quiet=True)
    states = env.normalize_obs(np.linspace(40, 60, 21, dtype=np.float32)[:, None])
    expected, _ = model.predict(states, deterministic=True)
    actions, _ = converted.predict(states, deterministic=True)
    assert np.abs(actions - expected).mean() / 2 < 0.005
    assert converted.get_vec_normalize_env().obs_rms.mean == env.obs_rms.mean
    assert loaded.get_vec_normalize_env() is None

    loaded.learn(0)
    exact = convert(loaded, "clipped" if algorithm is PPO else "tanh", quiet=True)
    with pytest.raises(ValueError, match="vec_normalize"):
        export_module(exact)


def test_convert_leaves_wrapper_statistics_unchanged():
    env = make_normalized_env()
    model = train_model(env)
    count = env.obs_rms.count
    assert convert(model, "beta", quiet=True).conversion["action_gap"] < 0.01
    assert (env.obs_rms.count, env.update_running_mean) == (count, True)


@pytest.mark.parametrize(
    ("algorithm", "compiled_module"), [("ppo", ""), ("sac", ""), ("sac", "actor")]
)
def test_a_compiled_policy_gives_the_same_results(algorithm, compiled_module):
    model = make_model(algorithm, distribution="clipped", net_arch=[4]).learn(40)
    observations = torch.linspace(-1, 1, 5)[:, None]
    expected_actions = export_module(model)(observations)
    expected = diagnose(model, TargetEnv, episodes=1)
    if compiled_module:
        model.policy.actor = torch.compile(model.policy.actor, backend="eager")
    else:
        model.policy = torch.compile(model.policy, backend="eager")
    diagnosis = diagnose(model, TargetEnv, episodes=1)
    assert (diagnosis.distribution, diagnosis.returns) == ("clipped", expected.returns)
    torch.testing.assert_close(export_module(model)(observations), expected_actions)
    converted = convert(model, "clipped-naive", quiet=True)
    torch.testing.assert_close(export_module(converted)(observations), expected_actions)
