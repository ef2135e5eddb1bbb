import re
from functools import partial

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from gymnasium.spaces import Box
from scipy import stats
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from typer.testing import CliRunner

from boundedpolicies.cli import app
from boundedpolicies.diagnose import diagnose
from boundedpolicies.engines.evaluation import derive_evaluation_seeds, evaluate_agent
from boundedpolicies.pick import pick
from boundedpolicies.sb3 import BoundaryCallback, SACv1, export_module
from boundedpolicies.sb3.agent import Agent
from tests.envs import TargetEnv, WideRangeEnv
from tests.models import SETTINGS, make_model

SMALL_MODEL_OPTIONS = {"seed": 0, "gamma": 0.0, "policy_kwargs": {"net_arch": [16]}}


class OptimumOnBound(TargetEnv):
    def compute_error(self, action, cue):
        return float(-action[0] + (action[1] - 0.6 * cue) ** 2)


def test_saturation_is_detected_in_stock_ppo():
    make_env = partial(OptimumOnBound, [-1, -1], [1, 1])
    model = PPO("MlpPolicy", make_env(), **SETTINGS["ppo"], **SMALL_MODEL_OPTIONS).learn(2000)
    (problem,) = diagnose(model, make_env).problems
    assert (problem.kind, problem.dimensions) == ("saturated", [0])
    assert "rewards actions on the bounds" in problem.advice
    assert problem.call is None  # The optimum is on a bound, so no other family would help.


def make_rover_model(weights, biases):
    """Return stock SAC with a linear policy and log σ = −6."""
    model = SAC("MlpPolicy", WideRangeEnv(), buffer_size=1, policy_kwargs={"net_arch": []})
    model.actor.mu.weight.data = torch.tensor([weights]).T
    model.actor.mu.bias.data = torch.tensor(biases)
    model.actor.log_std.weight.data.zero_()
    model.actor.log_std.bias.data.fill_(-6)
    return model


def test_a_box_is_oversized_where_feedback_uses_a_small_fraction_of_it():
    diagnosis = diagnose(make_rover_model([0.03, 0.01], [1.2, 0.0]), WideRangeEnv)
    assert (diagnosis.dimensions["box_in_use"] < 0.02).all()
    (problem,) = diagnosis.problems
    assert (problem.kind, problem.dimensions) == ("oversized-box", [1])
    low, high = map(float, re.search(r"\[(.*?), (.*?)\]", problem.advice).groups())
    assert -3 < low < -1 < 1 < high < 3
    assert f"it returns {diagnosis.returns['deterministic']:,.4g}" in problem.advice

    def pick_without_budget(env, _budget, **options):
        return pick(env, **options)

    code = eval(problem.call, {"env": WideRangeEnv, "pick": pick_without_budget}).code
    assert code.endswith("SAC('MlpPolicy', env, buffer_size=1, policy_kwargs=dict(net_arch=[]))")
    assert "naive_log_density" not in diagnosis.dimensions  # Stock SAC applies the Jacobian.


@pytest.mark.parametrize("biases", [[-2.0, 2.0], [-9.0, 9.0]], ids=["inside", "saturated"])
def test_an_agent_no_better_than_random_suggests_no_bounds(biases):
    (problem,) = diagnose(make_rover_model([0.0, 0.02], biases), WideRangeEnv).problems
    assert (problem.kind, problem.dimensions) == ("unlearned", [1])


@pytest.mark.parametrize("episodes", [1, 10])
@pytest.mark.parametrize("env", ["Reacher-v5", "InvertedPendulum-v5"])
def test_an_untrained_agent_is_unlearned_where_the_zero_action_beats_a_random_policy(env, episodes):
    diagnosis = diagnose(SAC("MlpPolicy", env, buffer_size=1, seed=0), env, episodes=episodes)
    assert diagnosis.returns["deterministic"] > diagnosis.returns["random"]
    assert [problem.kind for problem in diagnosis.problems] == ["unlearned"]


@pytest.mark.parametrize(("frequency", "period"), [(-1, 6), (3, 3)])
@pytest.mark.parametrize(("algorithm", "rollout_option"), [(SAC, "train_freq"), (PPO, "n_steps")])
def test_gsde_resamples_with_the_training_period(algorithm, rollout_option, frequency, period):
    env = TargetEnv(length=12)
    env._sample_observation = lambda: np.float32([0.5])
    env.cue = np.float32(0.5)
    options = {"use_sde": True, "sde_sample_freq": frequency, rollout_option: 6, "batch_size": 6}
    model = algorithm(
        "MlpPolicy", TargetEnv(), seed=0, policy_kwargs={"log_std_init": -4}, **options
    )
    agent = Agent.from_model(model)
    rollout = evaluate_agent(agent, [env], list(range(300)), deterministic=False)
    actions = rollout.actions.reshape(-1, period)
    assert (actions == actions[:, :1]).all()
    assert (actions[1:, 0] != actions[:-1, 0]).all()
    distribution, _ = agent.get_distribution(np.float32([[0.5]]))
    assert actions.std() == pytest.approx(distribution.stddev.item(), rel=0.1)


def test_a_trained_agent_is_healthy(tmp_path):
    SAC("MlpPolicy", TargetEnv(), **SETTINGS["sac"], **SMALL_MODEL_OPTIONS).learn(400).save(
        tmp_path / "model"
    )
    result = CliRunner().invoke(app, ["diagnose", str(tmp_path / "model.zip"), "--env", "Aim-v0"])
    assert result.exit_code == 0
    assert "SAC, acting as tanh" in result.output
    assert "Verdict: healthy" in result.output


def test_measures_are_fractions_of_the_action_range():
    make_env = partial(TargetEnv, [0, 2, -1], [10, 2, 1])
    model = PPO("MlpPolicy", make_env(), seed=0)
    torch.nn.init.zeros_(model.policy.action_net.weight)
    model.policy.action_net.bias.data = torch.tensor([11.0, 0, 0])
    table = diagnose(model, make_env).dimensions
    assert table.index.tolist() == [0, 2]
    assert table["overshoot"].tolist() == pytest.approx([0.1, 0])
    assert table["boundary_mass"].tolist() == pytest.approx(
        stats.norm.sf([-1.05, 0.99]) * [1, 2], abs=1e-5
    )
    assert table["naive_log_density"].tolist() == pytest.approx(-stats.norm(0, [0.2, 1]).entropy())


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *((getattr(stable_baselines3, name), {}) for name in ("SAC", "TD3", "DDPG", "PPO", "A2C")),
        *(
            (getattr(sb3_contrib, name), {})
            for name in ("TQC", "CrossQ", "TRPO", "RecurrentPPO", "ARS")
        ),
        (SACv1, {}),
        (
            SAC,
            {
                "optimize_memory_usage": True,
                "replay_buffer_kwargs": {"handle_timeout_termination": False},
            },
        ),
        (SAC, {"use_sde": True}),
        (PPO, {"use_sde": True}),
        (PPO, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    ],
)
def test_the_algorithm_is_detected_and_returns_match_predict(algorithm, options, tmp_path):
    env = TargetEnv(0, 3)
    policy = "MlpLstmPolicy" if algorithm is sb3_contrib.RecurrentPPO else "MlpPolicy"
    model = algorithm(
        policy, TargetEnv(0, 3), **{"seed": 0, "policy_kwargs": {"net_arch": [8]}} | options
    )
    model.save(tmp_path / "model")
    diagnosis = diagnose(tmp_path / "model", lambda: env, episodes=1)
    assert diagnosis.algorithm == algorithm.__name__

    observation, _ = env.reset(seed=derive_evaluation_seeds(0, 1)[0])
    state = None
    total_reward = 0
    for _ in range(env.length):
        action, state = model.predict(observation, state, deterministic=True)
        observation, reward, *_ = env.step(np.clip(action, 0, 3))
        total_reward += reward
    assert diagnosis.returns["deterministic"] == pytest.approx(total_reward, rel=1e-4)


def test_vec_normalize_statistics_are_applied_or_required(tmp_path):
    env = VecNormalize(make_vec_env(TargetEnv), norm_reward=False)
    model = make_model("ppo", env, distribution="beta").learn(256)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="VecNormalize"):
        diagnose(tmp_path / "model.zip", TargetEnv)
    env.save(tmp_path / "statistics.pkl")
    loaded = diagnose(tmp_path / "model.zip", TargetEnv, vec_normalize=tmp_path / "statistics.pkl")
    assert loaded.returns == diagnose(model, TargetEnv).returns
    env.obs_rms.mean += 1
    assert loaded.returns != diagnose(model, TargetEnv).returns


class OffsetObservations(TargetEnv):
    """Observations lie in [4, 6], so an agent trained on normalised ones needs its statistics."""

    def __init__(self, dtype):
        super().__init__()
        self.observation_space = Box(4, 6, (1,), dtype)

    def _sample_observation(self):
        self.cue = self.np_random.uniform(-1, 1, 1)
        return (self.cue + 5).astype(self.observation_space.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_off_policy_model_without_its_statistics_gets_no_false_verdict(dtype, tmp_path):
    make_env = partial(OffsetObservations, dtype)
    env = VecNormalize(make_vec_env(make_env), norm_reward=False)
    make_model("sac", env, distribution="tanh").learn(400).save(tmp_path / "model")
    assert diagnose(tmp_path / "model", make_env, vec_normalize=env).healthy
    if dtype == np.float32:
        (problem,) = diagnose(tmp_path / "model", make_env).problems
        assert problem.kind == "mismatch"
        return
    for function in (export_module, partial(diagnose, env=make_env)):
        with pytest.raises(ValueError, match="VecNormalize"):
            function(SAC.load(tmp_path / "model"))
    assert not diagnose(
        make_model("sac", make_env(), distribution="tanh").learn(40), make_env
    ).normalised


def test_invalid_inputs_raise_an_error_with_the_cause(tmp_path):
    (tmp_path / "notes.zip").write_text("hello")
    for model, env, message in [
        (tmp_path / "missing.zip", "Aim-v0", "No such file"),
        (tmp_path / "notes.zip", "Aim-v0", "not a model"),
        (make_model("sac", distribution="tanh"), "Pendulum-v1", "Pendulum-v1 has"),
        (PPO("MlpPolicy", "CartPole-v1"), "CartPole-v1", "Box action space"),
    ]:
        with pytest.raises(ValueError, match=message):
            diagnose(model, env)


@pytest.mark.parametrize("algorithm", ["sac", "crossq", "ppo", "recurrent-ppo"])
def test_the_callback_logs_without_changing_training(algorithm):
    def train_model(callback):
        options = {"distribution": "clipped-naive", "spread": 0.5, "learn_spread": False}
        model = make_model(algorithm, settings={"learning_rate": 1e-5}, **options)
        return model.learn(64, callback, log_interval=None)

    reference = train_model(None)
    model = train_model(BoundaryCallback(log_freq=64))
    torch.testing.assert_close(
        model.policy.state_dict(), reference.policy.state_dict(), atol=0, rtol=0
    )
    logged = model.logger.name_to_value
    assert logged["bounds/boundary_mass"] == pytest.approx(2 * stats.norm.sf(0.99), abs=0.06)
    assert logged["bounds/naive_log_density"] == pytest.approx(-stats.norm.entropy())
