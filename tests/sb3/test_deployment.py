"""`export_module` with `torch.export` and ONNX, and training through RL Zoo."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize, VecTransposeImage

from boundedpolicies.heads import Head
from boundedpolicies.sb3 import BoundedActorCriticPolicy, export_module
from tests.envs import DICT, TargetEnv
from tests.models import BUILT_IN, make_model

OBSERVATIONS = np.linspace(-3, 3, 7, dtype=np.float32)[:, None]


def make_normalized_env(*box):
    return VecNormalize(make_vec_env(lambda: TargetEnv(*box)), clip_obs=2)


def run_onnx(module, example, inputs, **options):
    program = torch.onnx.export(module, example, verbose=False, **options)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [node.name for node in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


@pytest.mark.parametrize(
    ("algorithm", "distribution"),
    [
        *(("sac", name) for name in (*BUILT_IN, "student", "kumaraswamy")),
        *(("ppo", "beta"), ("crossq", "tanh"), ("tqc", "clipped")),
    ],
)
def test_exported_actions_match_predict(algorithm, distribution):
    env = make_normalized_env([[-2.2, 3], [0, -5]], [[2.9, 3], [10, -3]])
    model = make_model(algorithm, env, distribution=distribution).learn(64)
    expected, _ = model.predict(env.normalize_obs(OBSERVATIONS), deterministic=True)
    module = export_module(model)
    example = (torch.zeros(2, 1),)
    dynamic_shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(module, example, dynamic_shapes=dynamic_shapes)
    np.testing.assert_allclose(exported.module()(torch.tensor(OBSERVATIONS)), expected, atol=1e-5)
    np.testing.assert_allclose(run_onnx(exported, (), [OBSERVATIONS])[0], expected, atol=1e-5)
    assert torch.equal(pickle.loads(pickle.dumps(module))(example[0]), module(example[0]))
    assert all(parameter.requires_grad for parameter in model.policy.parameters())


def test_a_recurrent_export_returns_its_lstm_state():
    env = make_normalized_env(0.1, 0.7, np.float64)
    model = make_model("recurrent-ppo", env, distribution="tanh").learn(64)
    state = tuple(np.random.default_rng(0).normal(size=(2, 1, 7, 8)).astype(np.float32))
    action, next_state = model.predict(env.normalize_obs(OBSERVATIONS), state, deterministic=True)
    inputs = [OBSERVATIONS, *state]
    outputs = run_onnx(export_module(model), tuple(map(torch.tensor, inputs)), inputs)
    for output, expected in zip(outputs, [action, *next_state], strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-5)


def test_export_supports_dict_observations():
    env = VecTransposeImage(make_vec_env(lambda: TargetEnv(observations=DICT)))
    env = VecNormalize(env, norm_obs_keys=["cue"])
    model = make_model("sac", env, distribution="beta").learn(34)
    expected, _ = model.predict(model.env.reset(), deterministic=True)
    raw = {key: torch.tensor(value) for key, value in env.get_original_obs().items()}
    exported = torch.export.export(export_module(model), (raw,))
    np.testing.assert_allclose(exported.module()(raw), expected, atol=1e-5)


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_a_loaded_model_requires_vec_normalize(algorithm, tmp_path):
    env = make_normalized_env()
    model = make_model(algorithm, env, distribution="tanh").learn(64)
    model.save(tmp_path / "model")
    path = tmp_path / "statistics.pkl"
    env.save(path)
    for attached in (None, TargetEnv(), make_normalized_env()):
        loaded = type(model).load(tmp_path / "model", attached)
        with pytest.raises(ValueError, match=r"VecNormalize.*vec_normalize=False"):
            export_module(loaded)
    for vec_normalize, policy_inputs in [
        (env, env.normalize_obs(OBSERVATIONS)),
        (path, env.normalize_obs(OBSERVATIONS)),
        (False, OBSERVATIONS),
    ]:
        actions = export_module(loaded, vec_normalize)(torch.tensor(OBSERVATIONS))
        np.testing.assert_allclose(
            actions, model.predict(policy_inputs, deterministic=True)[0], atol=1e-6
        )


@pytest.mark.parametrize("inner_norm_obs", [True, False])
@pytest.mark.parametrize("outer_norm_obs", [True, False])
def test_export_includes_nested_and_reward_only_normalisation(inner_norm_obs, outer_norm_obs):
    inner_env = VecNormalize(make_vec_env(TargetEnv), norm_obs=inner_norm_obs)
    env = VecNormalize(VecMonitor(inner_env), norm_obs=outer_norm_obs, clip_obs=1.5)
    model = make_model("ppo", env, distribution="beta").learn(64)
    expected, _ = model.predict(
        env.normalize_obs(inner_env.normalize_obs(OBSERVATIONS)), deterministic=True
    )
    for module in (export_module(model), export_module(model, env)):
        np.testing.assert_allclose(module(torch.tensor(OBSERVATIONS)), expected, atol=1e-5)


def test_a_subclass_is_exported_or_rejected():
    class ResidualExtractor(MlpExtractor):
        def forward_actor(self, features):
            return features + self.policy_net(features)

    class ResidualPolicy(BoundedActorCriticPolicy):
        def _build_mlp_extractor(self):
            self.mlp_extractor = ResidualExtractor(1, [1], torch.nn.Tanh)

    class HalvedActionPolicy(BoundedActorCriticPolicy):
        def _predict(self, observation, deterministic=False):
            return super()._predict(observation, deterministic) / 2

    options = {"policy_kwargs": {"distribution": "tanh", "ortho_init": False}, "seed": 0}
    model = PPO(ResidualPolicy, TargetEnv(), **options)
    expected, _ = model.predict(OBSERVATIONS, deterministic=True)
    np.testing.assert_allclose(
        export_module(model)(torch.tensor(OBSERVATIONS)), expected, atol=1e-6
    )
    with pytest.raises(ValueError, match="differ from `predict`"):
        export_module(PPO(HalvedActionPolicy, TargetEnv(), **options))


def test_rl_zoo_trains_the_documented_configuration(tmp_path):
    command = "rl_zoo3.train --algo sac --env Pendulum-v1 --conf-file docs/examples/zoo.yml -n 110"
    subprocess.run(
        [sys.executable, "-m", *command.split(), "--eval-freq", "-1", "-f", tmp_path],
        cwd=Path(__file__).parents[2],
        check=True,
        capture_output=True,
    )
    model = SAC.load(tmp_path / "sac/Pendulum-v1_1/Pendulum-v1.zip")
    assert model.policy.head == Head("beta", spread=0.25)
