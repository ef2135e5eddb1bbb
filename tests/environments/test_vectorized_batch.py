"""The vectorised tasks against Gymnasium's own, bit for bit."""

import contextlib
import functools
import pkgutil
import subprocess
import sys
import weakref
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boundedpolicies.engines.run import Failure
from boundedpolicies.environments import ActionRange, Task
from boundedpolicies.environments.batch import open_env_batch
from boundedpolicies.environments.batch.vectorized import VectorizedEnvBatch
from boundedpolicies.errors import DivergedError, TaskError

DRIFT = "boundedpolicies/Drift-v0"
ENV_COUNT = 3
LOCOMOTION_KWARGS = {
    "frame_skip": 3,
    "ctrl_cost_weight": 0.37,
    "reset_noise_scale": 0.03,
    "exclude_current_positions_from_observation": False,
}
FORWARD_KWARGS = LOCOMOTION_KWARGS | {"forward_reward_weight": 1.7}
HEALTH_KWARGS = FORWARD_KWARGS | {"healthy_reward": 0.3}
#: Every argument that affects a step has another value than its default in some entry.
NON_DEFAULT_KWARGS = [
    ("Pendulum-v1", {"g": 31.7}),
    (DRIFT, {"optimum": -1.3}),
    ("HalfCheetah-v5", FORWARD_KWARGS),
    ("Swimmer-v5", FORWARD_KWARGS),
    ("Hopper-v5", HEALTH_KWARGS | {"healthy_state_range": (-2, 2), "healthy_z_range": (1.22, 2)}),
    ("Hopper-v5", {"terminate_when_unhealthy": False, "healthy_angle_range": [-0.02, 0.02]}),
    (
        "Walker2d-v5",
        HEALTH_KWARGS | {"healthy_z_range": (1.2, 2), "healthy_angle_range": (-0.3, 1)},
    ),
    ("Walker2d-v5", {"terminate_when_unhealthy": False, "xml_file": "walker2d.xml"}),
    ("Ant-v5", HEALTH_KWARGS | {"healthy_z_range": (0.6, 0.9), "contact_force_range": (-2, 30)}),
    ("Ant-v5", {"main_body": "aux_1", "include_cfrc_ext_in_observation": False}),
    ("Ant-v5", {"terminate_when_unhealthy": False, "contact_cost_weight": 0.1, "main_body": 3}),
    ("Humanoid-v5", HEALTH_KWARGS | {"contact_cost_weight": 1e-4, "contact_cost_range": (0.1, 2)}),
    ("Humanoid-v5", {"include_cinert_in_observation": False, "healthy_z_range": (1.3, 2)}),
    ("Humanoid-v5", {"include_cvel_in_observation": False, "terminate_when_unhealthy": False}),
    ("HumanoidStandup-v5", LOCOMOTION_KWARGS | {"include_qfrc_actuator_in_observation": False}),
    ("HumanoidStandup-v5", {"uph_cost_weight": 2, "include_cfrc_ext_in_observation": False}),
    ("HumanoidStandup-v5", {"impact_cost_weight": 1e-5, "impact_cost_range": (0.1, 2)}),
    ("InvertedPendulum-v5", {"frame_skip": 1, "reset_noise_scale": 0.1}),
    ("InvertedDoublePendulum-v5", {"frame_skip": 2, "healthy_reward": 3}),
    ("Reacher-v5", {"reward_dist_weight": 0.3, "reward_control_weight": 0.7}),
    ("Pusher-v5", {"reward_near_weight": 3, "reward_dist_weight": 0.3, "reward_control_weight": 2}),
]
ENV_IDS = list(dict(NON_DEFAULT_KWARGS))


def assert_matches_gymnasium(tasks, step_count, is_vectorized=True, seed=0, action_scale=1.2):
    """Step one environment per task beside the task's own, and return the episode count."""
    rng = np.random.default_rng(seed)
    envs = [task.make() for task in tasks]
    indices = range(len(envs))
    high = action_scale * envs[0].unwrapped.action_space.high
    episode_count = 0
    with open_env_batch(tasks, 1) as batch:
        assert isinstance(batch, VectorizedEnvBatch) == is_vectorized
        assert [env.action_space for env in batch.envs] == [env.action_space for env in envs]
        ended_indices = indices
        for _ in range(step_count):
            seeds = {index: int(rng.integers(2**31)) for index in ended_indices}
            observations, _ = batch.reset(seeds)
            for index, episode_seed in seeds.items():
                assert_identical(observations[index], envs[index].reset(seed=episode_seed)[0])
            actions = rng.uniform(-high, high, (len(envs), len(high))).astype(np.float32)
            result = batch.step(actions, indices)
            assert not result.errors
            for index, env in enumerate(envs):
                observation, reward, terminated, truncated, _ = env.step(actions[index])
                assert_identical(result.observations[index], observation)
                assert result.rewards[index] == reward
                assert result.terminated[index] == terminated
                assert result.truncated[index] == truncated
            ended_indices = [i for i in indices if result.terminated[i] or result.truncated[i]]
            episode_count += len(ended_indices)
    return episode_count


def assert_identical(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.tolist() == expected.tolist()


def create_edited_task(env_id, edit):
    def make_env():
        env = gym.make(env_id, max_episode_steps=6)
        return edit(env) or env

    return Task(env_id, make_env)


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_whole_episodes_match_gymnasium(env_id):
    is_slow = env_id in ("Ant-v5", "Humanoid-v5", "HumanoidStandup-v5", "Swimmer-v5")
    kwargs = {"max_episode_steps": 100} if is_slow else {}
    episode_length = kwargs.get("max_episode_steps", gym.spec(env_id).max_episode_steps)
    step_count = episode_length + 5 if env_id == "HalfCheetah-v5" else min(episode_length + 5, 205)
    tasks = [Task(env_id, env_id, kwargs)] * ENV_COUNT
    assert assert_matches_gymnasium(tasks, step_count) >= ENV_COUNT


@pytest.mark.parametrize(("env_id", "kwargs"), NON_DEFAULT_KWARGS)
def test_non_default_kwargs_match_gymnasium(env_id, kwargs):
    tasks = [Task(env_id, env_id, kwargs | {"max_episode_steps": 30})] * ENV_COUNT
    assert assert_matches_gymnasium(tasks, 33) >= ENV_COUNT


@pytest.mark.parametrize("env_id", ["Pendulum-v1", DRIFT])
def test_squares_round_as_those_of_scalars(env_id):
    """Multiplication differs from `pow` in one case of 1,300."""
    assert_matches_gymnasium([Task(env_id, env_id)] * 16, 400, action_scale=1)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    st.sampled_from(["Pendulum-v1", "InvertedPendulum-v5"]),
    st.lists(st.lists(st.floats(-1, 1), min_size=2, max_size=2), min_size=2, max_size=4),
    st.integers(1, 9),
)
def test_action_ranges_and_time_limits_stay_vectorized(env_id, ranges, max_episode_steps):
    wrappers = (
        (ActionRange, {"low": -1, "high": 1.5}),
        (gym.wrappers.TimeLimit, {"max_episode_steps": max_episode_steps}),
    )
    task = Task(env_id, env_id, wrappers=wrappers)
    tasks = [task.narrow_actions(((min(bounds),), (max(bounds),))) for bounds in ranges]
    assert_matches_gymnasium([Task(env_id, env_id), *tasks], 12)


def edit_model(env):
    env.unwrapped.model.opt.gravity[2] = -3
    env.unwrapped.model.actuator_gear[0] *= 2


@pytest.mark.parametrize(
    ("env_id", "edit"),
    [
        ("Hopper-v5", edit_model),
        ("Ant-v5", edit_model),
        ("Hopper-v5", lambda env: setattr(env.unwrapped, "_ctrl_cost_weight", 7)),
        ("Hopper-v5", lambda env: env.unwrapped.init_qvel.fill(1)),
        ("Pendulum-v1", lambda env: vars(env.unwrapped).update(m=2, l=0.7, max_speed=1, dt=0.1)),
    ],
)
def test_edited_constants_keep_their_effect(env_id, edit):
    assert_matches_gymnasium([create_edited_task(env_id, edit)] * ENV_COUNT, 8)


class Schedule(float):
    """A number whose value changes after more steps than the check at the start takes."""

    call_count = 0

    def __mul__(self, other):
        self.call_count += 1
        return other * (float(self) if self.call_count < 20 else 5.0)


def create_subclass_instance(env):
    env.unwrapped.__class__ = type("HopperEnv", (type(env.unwrapped),), {})


@pytest.mark.parametrize(
    "edit",
    [
        create_subclass_instance,
        lambda env: gym.wrappers.ClipReward(env, -100, 100),
        lambda env: type("TimeLimit", (gym.wrappers.TimeLimit,), {})(env, 5),
        lambda env: setattr(env.unwrapped, "control_cost", env.unwrapped.control_cost),
        lambda env: setattr(env, "step", env.step),
        lambda env: setattr(env.unwrapped, "_ctrl_cost_weight", Schedule(0.1)),
        lambda env: setattr(env.unwrapped.model.opt, "enableflags", 1),
        lambda env: env.unwrapped,  # It has no time limit.
    ],
)
def test_an_instance_with_other_code_is_stepped_serially(edit):
    assert_matches_gymnasium([create_edited_task("Hopper-v5", edit)] * ENV_COUNT, 4, False)


def test_a_constant_that_rounds_differently_is_stepped_serially():
    task = Task(DRIFT, DRIFT, {"optimum": np.float32(0.3)})
    assert_matches_gymnasium([task] * ENV_COUNT, 4, False)


@pytest.mark.parametrize("source", ["factory", "entry point", "wrapper"])
def test_instances_that_differ_keep_their_own_models(source, monkeypatch):
    masses = iter([5, 5, 6])

    def set_mass(env):
        env.unwrapped.model.body_mass[1] = next(masses)
        return env

    def make_env():
        return set_mass(gym.make("Hopper-v5").unwrapped)

    spec = gym.envs.registration.EnvSpec("Varied-v0", make_env, max_episode_steps=5)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    task = {
        "factory": create_edited_task("Hopper-v5", set_mass),
        "entry point": Task(spec.id, spec.id),
        "wrapper": Task("Hopper-v5", "Hopper-v5", wrappers=((set_mass, {}),)),
    }[source]
    with open_env_batch([task], ENV_COUNT) as batch:
        assert [env.unwrapped.model.body_mass[1] for env in batch.envs] == [5, 5, 6]


@pytest.mark.parametrize(
    ("env_id", "target"),
    [
        ("Hopper-v5", "gymnasium.envs.mujoco.hopper_v5.HopperEnv.reset_model"),
        ("Hopper-v5", "gymnasium.envs.mujoco.mujoco_env.MujocoEnv.do_simulation"),
        ("Hopper-v5", "gymnasium.wrappers.TimeLimit.step"),
        ("Hopper-v5", "mujoco.mj_step"),
        ("Pendulum-v1", "gymnasium.envs.classic_control.pendulum.angle_normalize"),
        (DRIFT, "boundedpolicies.tasks.Drift.compute_transition"),
    ],
)
def test_a_monkeypatched_function_is_stepped_serially(env_id, target, monkeypatch):
    """The patch changes no result, as one that takes effect late in an episode would not."""
    original = pkgutil.resolve_name(target)
    monkeypatch.setattr(target, functools.wraps(original)(lambda *a, **k: original(*a, **k)))
    assert_matches_gymnasium([Task(env_id, env_id)] * ENV_COUNT, 2, False)


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("gymnasium.envs.mujoco.hopper_v5.HopperEnv.is_healthy", True),
        ("gymnasium.__version__", "1.5.0"),
        ("boundedpolicies.environments.batch.recognition.compute_gymnasium_digest", lambda: "0"),
    ],
)
def test_another_gymnasium_is_stepped_serially(target, value, monkeypatch):
    monkeypatch.setattr(target, value)
    assert_matches_gymnasium([Task("Hopper-v5", "Hopper-v5")] * ENV_COUNT, 2, False)


def test_a_mujoco_callback_is_stepped_serially():
    envs = [gym.make("Ant-v5") for _ in range(ENV_COUNT)]
    mujoco.set_mjcb_passive(lambda model, data: None)
    try:
        with open_env_batch([Task("Ant-v5", envs.pop)], ENV_COUNT) as batch:
            assert not isinstance(batch, VectorizedEnvBatch)
    finally:
        mujoco.set_mjcb_passive(None)


def test_a_vectorized_batch_keeps_one_instance():
    references = []
    task = create_edited_task("Hopper-v5", lambda env: references.append(weakref.ref(env)))
    with open_env_batch([task], 5):
        assert [reference() is not None for reference in references] == [True] + [False] * 4


@contextlib.contextmanager
def open_both_batches(task):
    """Yield a vectorised and a serial batch, after the same reset."""
    with (
        open_env_batch([task], ENV_COUNT) as vectorized_batch,
        open_env_batch([task], ENV_COUNT, vectorize=False) as serial_batch,
    ):
        assert isinstance(vectorized_batch, VectorizedEnvBatch)
        for batch in (vectorized_batch, serial_batch):
            batch.reset({index: index for index in range(ENV_COUNT)})
        yield vectorized_batch, serial_batch


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "Ant-v5"])
@pytest.mark.parametrize(("action", "error_class"), [(np.nan, DivergedError), (1e30, TaskError)])
def test_a_non_finite_value_fails_one_environment(env_id, action, error_class):
    with open_both_batches(Task(env_id, env_id)) as batches:
        actions = np.full((ENV_COUNT, *batches[0].envs[0].action_space.shape), 0.1, np.float32)
        actions[1] = action
        actual, expected = (batch.step(actions, range(ENV_COUNT)) for batch in batches)
        assert list(actual.errors) == [1]
        assert type(actual.errors[1]) is error_class
        assert str(actual.errors[1]) == str(expected.errors[1])
        assert actual.rewards.tolist() == expected.rewards
        actual, expected = (batch.step(actions, [0, 2]) for batch in batches)
        assert not actual.errors
        assert actual.rewards.tolist() == expected.rewards


@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "Ant-v5"])
def test_an_unstable_simulation_restarts_as_in_gymnasium(env_id):
    def remove_control_limits(env):
        env.unwrapped.model.actuator_ctrllimited[:] = False

    with open_both_batches(create_edited_task(env_id, remove_control_limits)) as batches:
        actions = np.full((ENV_COUNT, *batches[0].envs[0].action_space.shape), 0.1, np.float32)
        for action in (0.1, 9e9, 0.1):
            actions[1] = action
            actual, expected = (batch.step(actions, range(ENV_COUNT)) for batch in batches)
            assert_identical(actual.observations, np.array(expected.observations))
            assert actual.rewards.tolist() == expected.rewards
        bad_acceleration = mujoco.mjtWarning.mjWARN_BADQACC
        assert batches[1].envs[1].unwrapped.data.warning[bad_acceleration].number > 0


@pytest.mark.parametrize(("env_id", "memory"), [("Hopper-v5", "4K"), ("Ant-v5", "12K")])
def test_a_mujoco_error_fails_one_environment(env_id, memory, tmp_path):
    """The solver runs out of memory once a robot lies on the floor. The others keep restarting."""
    xml = Path(gym.make(env_id).unwrapped.fullpath).read_text()
    xml_path = tmp_path / "model.xml"
    xml_path.write_text(xml.replace("<worldbody>", f'<size memory="{memory}"/><worldbody>'))
    kwargs = {"xml_file": str(xml_path), "terminate_when_unhealthy": False}
    with open_both_batches(Task(env_id, env_id, kwargs)) as batches:
        actions = np.full((ENV_COUNT, *batches[0].envs[0].action_space.shape), 0.5, np.float32)
        for _ in range(200):
            for batch in batches:
                batch.reset({0: 0, 2: 0})
            actual, expected = (batch.step(actions, range(ENV_COUNT)) for batch in batches)
            assert actual.rewards.tolist() == expected.rewards
            if actual.errors:
                break
    assert list(actual.errors) == list(expected.errors) == [1]
    assert type(actual.errors[1]) is type(expected.errors[1]) is mujoco.FatalError
    assert "out of memory" in Failure.from_exception(actual.errors[1]).error


def test_the_time_limit_of_rl_zoo_is_stepped_serially():
    """rl_zoo3 replaces `TimeLimit` on import, here before any module of this package is loaded."""
    script = """
import rl_zoo3
import boundedpolicies.execution.timing
from boundedpolicies.environments import Task
from boundedpolicies.environments.batch import open_env_batch

with open_env_batch([Task.from_env("Pendulum-v1")], 3) as batch:
    print(type(batch).__name__)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == "SerialEnvBatch"
