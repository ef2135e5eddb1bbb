"""A GPU's results against the CPU's. SB3 uses a GPU by default, if there is one."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.distributions import kl_divergence

from boundedpolicies.diagnose import diagnose
from boundedpolicies.engines import Run, Supervisor
from boundedpolicies.engines.algorithms import ALGORITHMS
from boundedpolicies.engines.building import build_model, make_envs
from boundedpolicies.engines.lockstep.networks import create_training_mlp
from boundedpolicies.engines.lockstep.sac import SACLearner
from boundedpolicies.engines.lockstep.stack import RunState, Stack
from boundedpolicies.engines.lockstep.weights import StackedWeights
from boundedpolicies.heads import Head
from boundedpolicies.heads.registry import families
from boundedpolicies.sb3 import BoundaryCallback, convert, export_module
from boundedpolicies.study import run_study

from .engines.runs import make_setup
from .envs import IMAGE, TargetEnv
from .models import BUILT_IN, make_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cuda"
ACTION_BOUNDS = ([0, 2, -0.3], [10, 2, 0.1])  # One dimension is constant.
OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
CONTINUOUS_FAMILIES = [name for name, family in families().items() if not family.is_discrete]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", CONTINUOUS_FAMILIES)
def test_distribution_values_and_gradients_match(name, dtype):
    uniform_samples = torch.rand(3, 200, dtype=dtype)

    def compute_values(device):
        location, log_scale, action = (2 * uniform_samples.to(device) - 1).requires_grad_()
        distribution = families()[name].from_policy(location, log_scale - 1.5)
        differentiated_values = [
            distribution.log_prob(action),
            distribution.cdf(action),
            distribution.icdf(action.abs()),
            distribution.entropy_at(0.01),
        ]
        other_values = [
            distribution.mean,
            distribution.variance,
            distribution.median,
            distribution.mode,
            distribution.boundary_mass(),
            kl_divergence(distribution, distribution.map(lambda parameter: parameter.flip(0))),
        ]
        gradients = torch.autograd.grad(sum(differentiated_values).sum(), [location, log_scale])
        assert distribution.rescaled(0, 3).rsample().device.type == device
        return [x.detach().cpu() for x in (*differentiated_values, *other_values, *gradients)]

    tolerance = 1e-3 if dtype == torch.float32 else 1e-7
    actual = compute_values(GPU)
    expected = compute_values("cpu")
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("use_sde", [False, True])
@pytest.mark.parametrize("distribution", [*BUILT_IN, ["beta", "tanh", "clipped"]], ids=str)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_loaded_and_exported_models_give_equal_actions(algorithm, distribution, use_sde, tmp_path):
    settings = {"device": GPU, "use_sde": use_sde, "learning_rate": 1e-3}
    model = make_model(algorithm, TargetEnv(*ACTION_BOUNDS), settings, distribution=distribution)
    model.learn(40, BoundaryCallback(16)).save(tmp_path / "model")
    actions, lstm_states = model.predict(OBSERVATIONS, deterministic=True)
    loaded = type(model).load(tmp_path / "model", device="cpu")
    loaded_actions, _ = loaded.predict(OBSERVATIONS, deterministic=True)
    np.testing.assert_allclose(loaded_actions, actions, atol=2e-3)

    module = export_module(model)
    observations = torch.tensor(OBSERVATIONS)
    if lstm_states:
        hidden_state, cell_state = torch.zeros(2, *lstm_states[0].shape)
        exported_actions = module(observations, hidden_state, cell_state)[0]
    else:
        exported_actions = module(observations)
    np.testing.assert_allclose(exported_actions, actions, atol=2e-3)


@pytest.mark.parametrize("algorithm", ["sac", "ppo", "recurrent-ppo"])
def test_an_image_policy_exports(algorithm):
    """A GPU computes convolutions and LSTMs in lower precision, which must not fail the export."""
    model = make_model(
        algorithm, TargetEnv(observations=IMAGE), {"device": GPU}, distribution="tanh"
    )
    network = getattr(model.policy, "actor", model.policy)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.orthogonal_(layer.weight, 3)
    assert all(x.is_cpu for x in export_module(model).state_dict().values())
    assert model.policy.device.type == GPU


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_diagnosis_matches_and_a_converted_model_trains(algorithm, tmp_path):
    env = VecNormalize(make_vec_env(lambda: TargetEnv(*ACTION_BOUNDS)))
    model = make_model(algorithm, env, {"device": GPU, "learning_rate": 1e-3}, distribution="tanh")
    model.learn(40).save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", device="cpu")
    gpu_returns = diagnose(model, TargetEnv(*ACTION_BOUNDS), vec_normalize=env).returns
    cpu_returns = diagnose(loaded, TargetEnv(*ACTION_BOUNDS), vec_normalize=env).returns
    assert gpu_returns["deterministic"] == pytest.approx(cpu_returns["deterministic"], 1e-2)
    converted = convert(model, "beta-wide", quiet=True)
    assert converted.conversion["action_gap"] < 0.02
    assert converted.learn(40, reset_num_timesteps=False).policy.device.type == GPU


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("use_tanh", [False, True])
def test_stacked_networks_match(dtype, tolerance, use_tanh):
    flat = 0.1 * torch.randn(4, 19 * 64 + 65 * 64 + 65)
    inputs = torch.randn(4, 18, 128)

    def compute_outputs_and_gradient(device):
        weights = StackedWeights(4, [18, 64, 64, 1], torch.device(device), dtype)
        weights.flat.copy_(flat)
        weights.layers[-1][..., -1] = 1000  # Consecutive bfloat16 numbers here differ by 4.
        weights.sync_compute_weights()
        mlp = create_training_mlp(weights, 128, use_tanh)
        mlp.input.copy_(inputs)
        outputs = mlp.forward(weights) - 1000
        gradient = mlp.compute_grad_weight(weights, torch.ones_like(outputs))
        return outputs.cpu(), gradient.cpu()

    outputs, gradient = compute_outputs_and_gradient(GPU)
    expected, expected_gradient = compute_outputs_and_gradient("cpu")
    assert (outputs - expected).abs().max() < max(tolerance, 2e-4)
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


def create_sac_learner(name, device):
    """Return a learner of two runs whose buffers hold 50 equal random transitions on any device."""
    runs = [Run(make_setup(), Head(name), seed) for seed in range(2)]
    states = [
        RunState(run, build_model(run, make_envs(run)), torch.Generator(device)) for run in runs
    ]
    learner = SACLearner(Stack(states, Supervisor(device)), [None, None])
    rows = learner.replay_buffer.rows[:, :50]
    rows.copy_(torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)))
    learner.transition_count = 50
    return learner


def test_lockstep_sac_steps_match(monkeypatch):
    # The devices' generators have different streams, so both get the same fixed noise.
    def draw_fixed_noise(_, like):
        return torch.linspace(-2, 2, like.numel()).view(like.shape).to(like)

    monkeypatch.setattr("boundedpolicies.distributions.StackedNoise.normal", draw_fixed_noise)

    def compute_weights(device):
        learner = create_sac_learner("tanh", device)
        for _ in range(5):
            learner.update(50, compute_scalars=False)
        sac = learner.sac
        tensors = [sac.actor.flat, sac.critic.flat, sac.critic_target.flat, sac.log_temperature]
        return [tensor.cpu() for tensor in tensors]

    torch.testing.assert_close(compute_weights(GPU), compute_weights("cpu"), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", CONTINUOUS_FAMILIES)
def test_a_lockstep_sac_step_never_synchronizes(name):
    learner = create_sac_learner(name, GPU)
    learner.update(50, compute_scalars=False)
    weights = learner.sac.actor.flat.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.take_gradient_step(update_target=True, losses=None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (learner.sac.actor.flat - weights).abs().max() > 1e-4


@pytest.mark.parametrize("engine", ["lockstep", "sb3"])
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_a_study_saves_models_that_load_on_a_cpu(algorithm, engine, tmp_path):
    distributions = ["stock", *BUILT_IN, "mixture" if algorithm == "sac" else "discretized"]
    study = {"envs": "Pendulum-v1", "distributions": distributions, "seeds": 1}
    study |= {"algorithm": algorithm, "steps": 128, "eval_episodes": 1, "save_models": True}
    study |= {"normalize_observations": True, "normalize_rewards": True}
    results = run_study(study, tmp_path, engine=engine, device=GPU, quiet=True)
    assert set(results["status"]) == {"ok"}
    actual = diagnose(tmp_path, distribution="beta", episodes=1).returns["deterministic"]
    expected = results.set_index("distribution")["return"]["beta"]
    assert actual == pytest.approx(expected, 1e-3)
