"""The lockstep engine against SB3's own `learn`, weight for weight."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

from boundedpolicies import families
from boundedpolicies.distributions import TanhGaussian
from boundedpolicies.engines import ENGINES, Run
from boundedpolicies.engines.algorithms import get_hyperparameter_specs
from boundedpolicies.engines.building import build_model
from boundedpolicies.engines.lockstep import LEARNERS
from boundedpolicies.environments import Task
from boundedpolicies.execution.supervisor import get_model_path
from boundedpolicies.heads import Head, StockHead
from boundedpolicies.sb3.agent import Agent
from boundedpolicies.sb3.normalization import get_statistics_by_key, has_vec_normalize_trace
from tests.engines.reference import assert_lockstep_matches_sb3, load_model, train_and_load_models
from tests.engines.runs import TERMINATING_TASK, make_setup, make_supervisor
from tests.envs import DICT, TargetEnv, TerminatingEnv, WideRangeEnv
from tests.models import train_runs
from tests.studies import ROOT

parametrize_algorithm = pytest.mark.parametrize("algorithm", LEARNERS)


@pytest.mark.parametrize(
    ("algorithm", "ent_coef"), [("sac", 0.2), ("sac", "auto_0.5"), ("ppo", 0), ("ppo", 0.1)]
)
def test_every_family_and_the_stock_policy_match_sb3(algorithm, ent_coef, tmp_path):
    mixed_options = {"bounded_location": True, "straight_through": algorithm == "sac"}
    heads = [Head(name, spread=0.3) for name in families() if Head(name).output_count == 2]
    heads += [
        Head("tanh", entropy_gradient="path"),
        Head("clipped", action_resolution=0.1),
        Head(["beta", "clipped"], [0.1, 0.4], **mixed_options),
        StockHead.from_algorithm_type(algorithm == "ppo"),
    ]
    if ent_coef != "auto_0.5":
        heads += [Head("beta", 0.1, learn_spread=False), Head("beta", 0.4), Head("beta")]
    setup = make_setup(algorithm=algorithm, ent_coef=ent_coef)
    runs = [Run(setup, head, seed) for seed, head in enumerate(heads)]
    reference_model = assert_lockstep_matches_sb3(runs, tmp_path)
    if algorithm == "sac":
        assert reference_model._n_updates == 20
        buffer = reference_model.replay_buffer
        assert 0 < buffer.timeouts.sum() < buffer.dones.sum()  # Truncations and terminations.


def make_linear_schedule(scale):
    return lambda progress_remaining: scale * (0.1 + progress_remaining)


# A non-default value of each type that a hyperparameter takes. Tests fail if a name is missing.
COMMON_TEST_VALUES = {
    "learning_rate": [0.01, make_linear_schedule(0.01)],
    "batch_size": [7, 19],
    "gamma": [0.5],
    "activation_fn": ["relu", "tanh"],
    "n_envs": [3],
}
TEST_VALUES = {
    "sac": COMMON_TEST_VALUES | {
        "buffer_size": [25],
        "learning_starts": [45],
        "tau": [0.3],
        "train_freq": [7],
        "gradient_steps": [3, -1],
        "target_update_interval": [2],
        "ent_coef": [0.2, "auto_0.5", 0],
        "target_entropy": [1.0],
        "net_arch": [[8], {"pi": [8], "qf": [8, 12, 8]}],
        "n_critics": [1, 3],
    },
    "ppo": COMMON_TEST_VALUES | {
        "n_steps": [30],
        "n_epochs": [1, 5],
        "gae_lambda": [0.3],
        "clip_range": [0.01, make_linear_schedule(0.02)],
        "clip_range_vf": [0.01, make_linear_schedule(0.02)],
        "normalize_advantage": [False],
        "ent_coef": [0.3],
        "vf_coef": [0.01],
        "max_grad_norm": [0.01, 100],
        "target_kl": [1e-5],
        "ortho_init": [False],
        "log_std_init": [-1],
        "net_arch": [[8], {"pi": [8], "vf": [8, 12, 8]}],
    },
}  # fmt: skip


def make_runs_for_hyperparameter(algorithm, name):
    """Yield a run for each of the hyperparameter's test values."""
    values = TEST_VALUES[algorithm][name]
    accepts_schedule = "Callable" in str(get_hyperparameter_specs(algorithm)[name].annotation)
    assert any(map(callable, values)) == accepts_schedule
    base_overrides = {"train_freq": 4, "gradient_steps": 2} if algorithm == "sac" else {}
    for value in values:
        overrides = base_overrides | {name: value}
        yield Run(make_setup(algorithm=algorithm, **overrides), Head("tanh"), 1)


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        (algorithm, name)
        for algorithm, learner_class in LEARNERS.items()
        for name in sorted(learner_class.shared_hyperparameters)
    ],
)
def test_every_shared_hyperparameter_matches_sb3(algorithm, name, tmp_path):
    for run in make_runs_for_hyperparameter(algorithm, name):
        assert_lockstep_matches_sb3([run], tmp_path)


@parametrize_algorithm
def test_per_run_hyperparameters_match_sb3_in_one_stack(algorithm, tmp_path):
    runs = []
    for name in sorted(LEARNERS[algorithm].per_run_hyperparameters):
        runs += make_runs_for_hyperparameter(algorithm, name)
    runs.sort(key=lambda run: "target_kl" in run.setup.hyperparameters)
    last_model = assert_lockstep_matches_sb3(runs, tmp_path)
    if algorithm == "ppo":
        assert last_model._n_updates < 9  # target_kl stopped it early.


@parametrize_algorithm
def test_per_run_action_ranges_match_sb3_in_one_stack(algorithm, tmp_path):
    ranges = [None, ((1, -5), (9, -4)), ((2, -4), (3, -3)), ((0, -4), (6, -4)), ((5, -5), (5, -3))]
    tasks = [dataclasses.replace(TERMINATING_TASK, action_range=bounds) for bounds in ranges]
    setups = [make_setup(task, algorithm=algorithm) for task in tasks]
    runs = [Run(setup, Head("beta"), 2) for setup in setups]
    runs += [Run(setup, Head(["tanh", "truncated"], 0.2), 2) for setup in setups[2:]]
    runs += [
        Run(setup, StockHead.from_algorithm_type(algorithm == "ppo"), 2) for setup in setups[:3]
    ]
    assert_lockstep_matches_sb3(runs, tmp_path)


@pytest.mark.filterwarnings("ignore:The bounds of action dimensions")
def test_runs_that_share_an_action_space_object_have_their_own_warmup_actions(tmp_path):
    task = Task.from_env(WideRangeEnv)
    assert task.make().action_space is task.make().action_space
    runs = [Run(make_setup(task, steps=45), Head("tanh"), seed) for seed in range(2)]
    assert_lockstep_matches_sb3(runs, tmp_path)


class DictObservationEnv(TargetEnv):
    """Returns a Dict's keys in another order than its space has. Its actions are a matrix."""

    def __init__(self):
        super().__init__([[-1, 0], [2, -3]], [[1, 1], [4, 3]], np.float64)
        matrix_space = spaces.Box(-500, 500, (2, 2), np.float64)
        self.observation_space = spaces.Dict({"cue": spaces.Box(-1, 1), "matrix": matrix_space})

    def _sample_observation(self):
        self.cue = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return {"matrix": self.np_random.normal(2, [[1, 2], [0.1, 0.5]]), "cue": self.cue}

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, bool(self.cue.item() > 0.6), truncated, info


def assert_statistics_match(actual_rms, expected_rms):
    for name, expected in vars(expected_rms).items():
        actual = getattr(actual_rms, name)
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@parametrize_algorithm
@pytest.mark.parametrize(
    ("env_class", "norm_obs", "norm_reward", "n_envs"),
    [
        (DictObservationEnv, False, False, 1),
        (DictObservationEnv, True, True, 3),
        (TerminatingEnv, True, False, 1),
        (TerminatingEnv, False, True, 1),
    ],
)
def test_dict_observations_and_normalization_match_sb3(
    algorithm, env_class, norm_obs, norm_reward, n_envs, tmp_path
):
    task = Task("task", env_class, normalize_observations=norm_obs, normalize_rewards=norm_reward)
    runs = [
        Run(
            make_setup(task, algorithm=algorithm, n_envs=n_envs, gamma=gamma), Head("clipped"), seed
        )
        for seed, gamma in enumerate([0.99, 0.6])
    ]
    reference_model = assert_lockstep_matches_sb3(runs, tmp_path)
    if not (norm_obs or norm_reward):
        return
    path = tmp_path / get_model_path(runs[-1])
    saved_model = type(reference_model).load(path)
    assert has_vec_normalize_trace(saved_model) == has_vec_normalize_trace(reference_model)
    actual = pickle.loads(path.with_suffix(".vecnormalize.pkl").read_bytes())
    expected = reference_model.get_vec_normalize_env()
    if norm_reward:
        assert_statistics_match(actual.ret_rms, expected.ret_rms)
    if norm_obs:
        assert get_statistics_by_key(actual).keys() == get_statistics_by_key(expected).keys()
        for key, expected_rms in get_statistics_by_key(expected).items():
            assert_statistics_match(get_statistics_by_key(actual)[key], expected_rms)


@pytest.mark.parametrize("steps", [7, 49, 51, 73])
def test_last_rollout_is_resized_as_in_the_sb3_engine(steps, tmp_path):
    setup = make_setup(steps=steps, algorithm="ppo", learning_rate=make_linear_schedule(1e-3))
    run = Run(setup, Head("tanh"), 0)
    (actual,) = train_and_load_models([run], tmp_path / "lockstep", "lockstep")
    (expected,) = train_and_load_models([run], tmp_path / "sb3", "sb3")
    assert actual.num_timesteps == expected.num_timesteps
    assert actual.n_steps == 20
    torch.testing.assert_close(
        actual.policy.state_dict(), expected.policy.state_dict(), atol=2e-5, rtol=0
    )


@parametrize_algorithm
@pytest.mark.parametrize("family", ["tanh", "beta", "truncated"])
def test_results_are_independent_of_batch_composition(algorithm, family, tmp_path):
    setup = make_setup(steps=100, algorithm=algorithm)
    run = Run(setup, Head(family), 7, pause_at=80)
    other_runs = [Run(setup, Head(name), 1, pause_at=80) for name in ("clipped", family)]

    def train_to_checkpoint(runs, output_directory):
        supervisor = make_supervisor(output_directory)
        list(train_runs(runs, "lockstep", supervisor))
        return supervisor.load_checkpoint(run, "lockstep")

    single = train_to_checkpoint([run], tmp_path / "single")
    stacked = train_to_checkpoint([*other_runs, run], tmp_path / "stacked")
    assert torch.equal(single["generator"][1], stacked["generator"][1])
    torch.testing.assert_close(
        single["learner"]["parameters"]["policy"], stacked["learner"]["parameters"]["policy"]
    )


@pytest.mark.parametrize(
    ("algorithm", "steps", "precision"),
    [("sac", 400, "float32"), ("sac", 400, "bfloat16"), ("ppo", 1000, "float32")],
)
def test_lockstep_learns_and_its_model_continues_in_sb3(algorithm, steps, precision, tmp_path):
    overrides = {"gamma": 0.0, "ent_coef": 0.01, "learning_rate": 1e-2}
    if algorithm == "ppo":
        overrides |= {"learning_rate": 3e-3, "n_steps": 100, "batch_size": 50, "n_epochs": 10}
    setup = make_setup(Task.from_env(TargetEnv), steps, precision, algorithm, **overrides)
    (model,) = train_and_load_models([Run(setup, Head("beta", 0.2), 0)], tmp_path)

    def assert_actions_are_near_optimal():
        actions, _ = model.predict(np.float32([[-1], [0], [1]]), deterministic=True)
        np.testing.assert_allclose(actions.ravel(), [-0.2, 0.3, 0.8], atol=0.15)

    assert_actions_are_near_optimal()
    model.set_env(TargetEnv())
    model.set_random_seed(0)
    model.learn(60)
    assert_actions_are_near_optimal()


@pytest.mark.parametrize(
    ("setup", "expected_reason"),
    [
        (make_setup(activation_fn="elu"), "activation_fn"),
        (make_setup(n_steps=3), "n_steps"),
        (make_setup(train_freq=(1, "episode")), "train_freq"),
        (make_setup(net_arch=[]), "no hidden layer"),
        (make_setup(algorithm="ppo", net_arch={"pi": [8]}), "no hidden layer"),
        (make_setup(algorithm="ppo", use_sde=True), "use_sde"),
        (make_setup(Task("dict", TargetEnv, {"observations": DICT})), "image"),
    ],
)
def test_unsupported_settings_are_reported_and_train_in_sb3(setup, expected_reason):
    run = Run(dataclasses.replace(setup, steps=42), Head("tanh"), 0)
    assert expected_reason in ENGINES["lockstep"].get_unsupported_reason(run)
    (outcome,) = train_runs([run], "sb3")
    assert outcome.status == "ok"


class FourOutputGaussian(TanhGaussian):
    output_count = 4

    @classmethod
    def from_policy(cls, location, log_scale, extra_outputs):
        location_offset, log_scale_offset = extra_outputs.unbind(-1)
        return super().from_policy(location - 2 * location_offset, log_scale + log_scale_offset)


@parametrize_algorithm
def test_a_users_family_with_extra_outputs_matches_sb3(algorithm, tmp_path):
    setup = make_setup(algorithm=algorithm)
    heads = [Head(FourOutputGaussian, 0.3), Head(["beta", FourOutputGaussian])]
    runs = [Run(setup, head, seed) for seed, head in enumerate(heads)]
    assert_lockstep_matches_sb3(runs, tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "family", "options"),
    [
        ("sac", "mixture", {"n_components": 2}),
        ("ppo", "mixture", {"n_components": 2}),
        ("ppo", "discretized", {"n_bins": 5}),
    ],
)
def test_mixture_and_discretized_match_sb3(algorithm, family, options, tmp_path):
    setup = make_setup(algorithm=algorithm, ent_coef=0.1)
    heads = [
        Head(family, distribution_kwargs=options),
        Head(family, 0.2, distribution_kwargs=options),
        Head(["clipped", family], 0.3, distribution_kwargs=options),
    ]
    runs = [Run(setup, head, seed) for seed, head in enumerate(heads)]
    assert_lockstep_matches_sb3(runs, tmp_path)
    fixed_spread_head = Head(family, 0.2, learn_spread=False, distribution_kwargs=options)
    assert_lockstep_matches_sb3([Run(setup, fixed_spread_head, 0)], tmp_path)


def test_heads_with_different_output_counts_have_different_batch_keys():
    heads = [Head("discretized", distribution_kwargs={"n_bins": count}) for count in (3, 4)]
    runs = [Run(make_setup(algorithm="ppo"), head, 0) for head in (*heads, Head("tanh"))]
    keys = [repr(ENGINES["lockstep"].get_batch_key(run)) for run in runs]
    assert len(set(keys)) == 3


@pytest.mark.parametrize(
    ("algorithm", "remedy"),
    [
        ("sac", {"inward_gradient": True}),
        ("sac", {"bounds_penalty": 0.5}),
        ("ppo", {"bounds_penalty": 0.5}),
    ],
)
def test_remedies_match_sb3_where_the_location_is_outside_the_box(
    algorithm, remedy, tmp_path, monkeypatch
):
    def build_model_outside_box(run, envs):
        model = build_model(run, envs)
        Agent(model.policy).location_layer.bias.data.copy_(torch.tensor([1.3, -1.5]))
        return model

    for module in ("boundedpolicies.engines.lockstep.collector", "tests.engines.reference"):
        monkeypatch.setattr(f"{module}.build_model", build_model_outside_box)
    setup = make_setup(algorithm=algorithm)
    runs = [
        Run(setup, Head("clipped", 0.2), 0),
        Run(setup, Head("clipped", 0.2, **remedy), 0),
        Run(setup, Head("clipped", 0.3, **remedy), 1),
        Run(setup, Head(["clipped-naive", "tanh"], 0.2, **remedy), 2),
    ]
    assert_lockstep_matches_sb3(runs, tmp_path)
    plain, remedied = (load_model(run, tmp_path).policy.parameters_to_vector() for run in runs[:2])
    assert np.abs(plain - remedied).max() > 2e-4  # Ten times the tolerance of that match.


def test_a_log_std_beyond_its_clamp_matches_sb3(tmp_path):
    run = Run(make_setup(algorithm="ppo", log_std_init=5), Head("clipped"), 0)
    assert_lockstep_matches_sb3([run], tmp_path)


def test_lockstep_never_imports_dynamo_and_defers_numba(tmp_path):
    script = f"""
import pathlib, sys
from boundedpolicies.engines import Run
from boundedpolicies.heads import Head
from tests.engines.runs import make_setup, make_supervisor
from tests.models import train_runs

supervisor = make_supervisor(pathlib.Path({str(tmp_path)!r}), save_models=True)
list(train_runs([Run(make_setup(), Head("tanh"), 0, pause_at=1)], "lockstep", supervisor))
assert "numba" not in sys.modules
for algorithm in ("sac", "ppo"):
    run = Run(make_setup(algorithm=algorithm), Head("tanh"), 0)
    list(train_runs([run], "lockstep", supervisor))
assert "numba" in sys.modules
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
