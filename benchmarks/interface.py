"""The time of every command and public function, on a small input and a large one."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import record, set_up_torch
from scipy import stats
from stable_baselines3 import PPO, SAC
from torch.distributions import kl_divergence

from boundedpolicies.diagnose import diagnose, load_cell
from boundedpolicies.environments import ActionRange, Task
from boundedpolicies.exact import best_values, bias_map
from boundedpolicies.heads.registry import get_exact_families
from boundedpolicies.sb3 import BoundedSACPolicy, convert, export_module
from boundedpolicies.study import read_results, run_study
from boundedpolicies.testing import check_family

STUDIES = Path(__file__).parents[1] / "studies"
LARGE_STUDY = STUDIES / "map/sac-classic"
SMALL_SIZE = 6
LARGE_SIZE = 100_000
MEMBERS = {
    "rsample_and_log_prob": lambda distribution, _: distribution.rsample_and_log_prob(),
    "log_prob": lambda distribution, point: distribution.log_prob(point),
    "entropy": lambda distribution, _: distribution.entropy(),
    "kl_divergence": lambda distribution, _: kl_divergence(distribution, distribution),
    "mean": lambda distribution, _: distribution.mean,
    "variance": lambda distribution, _: distribution.variance,
    "median": lambda distribution, _: distribution.median,
    "mode": lambda distribution, _: distribution.mode,
    "cdf": lambda distribution, point: distribution.cdf(point),
    "icdf": lambda distribution, point: distribution.icdf(point.abs()),
    "boundary_mass": lambda distribution, _: distribution.boundary_mass(),
    "rescaled": lambda distribution, _: distribution.rescaled(0, 3).rsample(),
}
SCIPY_MEMBERS = {
    "log_prob": lambda distribution, point: distribution.logpdf(point),
    "median": lambda distribution, _: distribution.median(),
    "cdf": lambda distribution, point: distribution.cdf(point),
    "icdf": lambda distribution, point: distribution.ppf(point.abs()),
}


def measure_cpu_seconds(call, *arguments):
    """Return the median over as many calls as take 50 ms in total."""
    times = []
    while sum(times) < 0.05:
        start_time = time.process_time()
        call(*arguments)
        times.append(time.process_time() - start_time)
    return statistics.median(times)


def create_random_distribution(family, size):
    """Return a distribution and a sample of it. Some locations lie far outside the box."""
    torch.manual_seed(7)
    log_scale = torch.empty(size).uniform_(-6, 1).clamp(*family.log_scale_range)
    distribution = family.from_policy(1.5 * torch.randn(size), log_scale)
    return distribution, distribution.sample()


def record_member_times():
    def format_times(call, cases):
        small_seconds, large_seconds = (measure_cpu_seconds(call, *case) for case in cases)
        return f"{small_seconds * 1e6:,.0f} / {large_seconds / LARGE_SIZE * 1e9:,.0f}"

    distributions = {
        name: [create_random_distribution(family, size) for size in (SMALL_SIZE, LARGE_SIZE)]
        for name, family in get_exact_families().items()
    }
    scipy_cases = [
        (stats.beta(*distribution.double().parameters, -1, 2), point)
        for distribution, point in distributions["beta"]
    ]
    rows = [
        [
            f"`{name}`",
            *(format_times(call, cases) for cases in distributions.values()),
            format_times(SCIPY_MEMBERS[name], scipy_cases) if name in SCIPY_MEMBERS else "",
        ]
        for name, call in MEMBERS.items()
    ]
    record("members", ["µs / ns", *distributions, "SciPy's beta"], rows)


def create_untrained_model(env, width):
    options = {"distribution": "beta", "net_arch": [width] * 2}
    return SAC(
        BoundedSACPolicy, Task.from_env(env).make(), buffer_size=1, policy_kwargs=options, seed=0
    )


def create_model_cases(directory):
    """Return the cases of the functions that take a user's own model or task."""
    ppo = PPO("MlpPolicy", "Pendulum-v1", seed=0)
    sac = SAC("MlpPolicy", "Humanoid-v5", buffer_size=10_000, learning_starts=10_000, seed=0)
    sac.learn(10_000)
    unwrapped_env = Task.from_env("Pendulum-v1").make()
    zero_action = np.zeros(1, np.float32)
    unwrapped_env.reset(seed=0)
    study = {"envs": "Pendulum-v1", "distributions": "beta", "seeds": 1, "steps": 1}
    run_study(study | {"save_models": True}, directory, workers=1, quiet=True)

    def bind_convert(model, family):
        return partial(convert, model, family, quiet=True)

    def bind_steps(env):
        return lambda: [env.step(zero_action) for _ in range(1000)]

    return {
        ("convert", "PPO on Pendulum, exactly"): bind_convert(ppo, "clipped-naive"),
        ("convert", "the same, fitted to beta on rollouts"): bind_convert(ppo, "beta"),
        ("convert", "SAC on Humanoid, 10,000 in replay, exactly"): bind_convert(sac, "tanh"),
        ("convert", "the same, fitted to beta"): bind_convert(sac, "beta"),
        ("diagnose", "PPO on Pendulum"): lambda: diagnose(ppo, "Pendulum-v1"),
        ("diagnose", "SAC on Humanoid"): lambda: diagnose(sac, "Humanoid-v5"),
        ("load_cell", "Pendulum, 256×256"): lambda: load_cell(directory),
        ("step", "Pendulum, 1,000 times"): bind_steps(unwrapped_env),
        ("step", "the same, in an `ActionRange`"): bind_steps(ActionRange(unwrapped_env, -1, 1)),
    }


def record_function_times(small_model, large_model, directory):
    spreads = np.geomspace(0.003, 3, 12)
    batch = np.zeros((4096, *large_model.observation_space.shape))
    cases = {
        ("predict", "Pendulum, 1 observation"): lambda: small_model.predict(np.zeros(3)),
        ("predict", "Humanoid, 4,096 observations"): lambda: large_model.predict(batch),
        ("export_module", "Pendulum, 64×64"): lambda: export_module(small_model),
        ("export_module", "Humanoid, 512×512"): lambda: export_module(large_model),
        ("bias_map", "1 point, every family"): lambda: bias_map([0.3], [0.1]),
        ("bias_map", "100 × 12 points, beta"): lambda: bias_map(
            np.linspace(-3, 3, 100), spreads, distributions=["beta"]
        ),
        ("best_values", "1 spread, tanh"): lambda: best_values(0.2, [0.1], ["tanh"]),
        ("best_values", "12 spreads, beta"): lambda: best_values(0.9, spreads, ["beta"]),
        ("check_family", "tanh"): lambda: check_family(get_exact_families()["tanh"]),
        ("check_family", "beta"): lambda: check_family(get_exact_families()["beta"]),
        ("read_results", "sac-classic"): lambda: read_results(LARGE_STUDY / "results.csv"),
    } | create_model_cases(directory)
    rows = [
        [f"`{name}`", description, f"{measure_cpu_seconds(call) * 1e3:,.2f}"]
        for (name, description), call in cases.items()
    ]
    record("functions", ["function", "input", "ms"], rows)


def record_command_times(small_model, large_model):
    def time_python(label, *arguments):
        start_time = time.perf_counter()
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([sys.executable, *arguments], cwd=directory, check=True, **streams)
        return f"`{label}`", f"{time.perf_counter() - start_time:.1f}"

    with tempfile.TemporaryDirectory() as directory:
        small_model.save(f"{directory}/pendulum.zip")
        large_model.save(f"{directory}/humanoid.zip")
        for study in (STUDIES / "quickstart", LARGE_STUDY):
            shutil.copytree(study, f"{directory}/{study.name}")
        one_step = 'envs = "Pendulum-v1"\ndistributions = "tanh"\nseeds = 1\nsteps = 1'
        Path(directory, "one-step.toml").write_text(one_step)
        commands = [
            *("--help", "list", "pick Pendulum-v1", "pick Humanoid-v5"),
            *("bias --loc 0.3 --spread 0.1", "bias", "report quickstart", "report sac-classic"),
            "diagnose pendulum.zip --env Pendulum-v1",
            "diagnose humanoid.zip --env Humanoid-v5 --episodes 200",
            "run one-step.toml --out one-step",
        ]
        rows = [time_python(text, "-m", "boundedpolicies", *text.split()) for text in commands]
        rows.append(time_python("import stable_baselines3", "-c", "import stable_baselines3"))
        record("commands", ["command", "seconds"], rows)


if __name__ == "__main__":
    set_up_torch()
    models = [create_untrained_model("Pendulum-v1", 64), create_untrained_model("Humanoid-v5", 512)]
    record_member_times()
    with tempfile.TemporaryDirectory() as temporary_directory:
        record_function_times(*models, temporary_directory)
    record_command_times(*models)
