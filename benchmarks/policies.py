"""Training speed of each family in stock SAC and PPO, against `MlpPolicy`, on one thread.

The arguments select tables by name. By default it records all of them.
"""

import argparse
import statistics
import time
from functools import partial
from typing import NamedTuple

from common import format_speedup, record, set_up_torch, time_interleaved
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv

from boundedpolicies.environments import Task
from boundedpolicies.sb3 import BoundaryCallback, BoundedActorCriticPolicy, BoundedSACPolicy

FAMILIES = ["tanh", "clipped", "truncated", "beta", "beta-wide"]
ROUND_COUNT = 7
OPTION_ROUND_COUNT = 3
MULTI_OUTPUT_ROUND_COUNT = 41  # Many short rounds, as a shared machine's speed drifts.
# The title, algorithm, task, environments, width, and steps in each round.
CASES = [
    ("SAC, Pendulum, 64×64", SAC, "Pendulum-v1", 1, 64, 100),
    ("SAC, HalfCheetah, 256×256", SAC, "HalfCheetah-v5", 1, 256, 30),
    ("PPO, Pendulum, 1 env", PPO, "Pendulum-v1", 1, 64, 1024),
    ("PPO, HalfCheetah, 1 env", PPO, "HalfCheetah-v5", 1, 64, 1024),
    ("PPO, HalfCheetah, 8 envs", PPO, "HalfCheetah-v5", 8, 64, 1024),
]


def create_trainer(
    algorithm, env_id, n_envs, width, steps, callback=None, use_sde=False, **options
):
    bounded_policy = BoundedSACPolicy if algorithm is SAC else BoundedActorCriticPolicy
    model = algorithm(
        bounded_policy if "distribution" in options else "MlpPolicy",
        DummyVecEnv([Task.from_env(env_id).make] * n_envs),
        seed=0,
        device="cpu",
        use_sde=use_sde,
        policy_kwargs={"net_arch": [width, width], **options},
        **({"learning_starts": 10} if algorithm is SAC else {"n_steps": steps // n_envs}),
    )
    return partial(model.learn, steps, callback, reset_num_timesteps=False)


def record_family_speeds():
    rows = []
    for title, *case in CASES:
        fused = {"fused": True} | ({"eps": 1e-5} if case[0] is PPO else {})
        trainers = {
            "stock": create_trainer(*case),
            **{name: create_trainer(*case, distribution=name) for name in FAMILIES},
            "stock with fused Adam": create_trainer(*case, optimizer_kwargs=fused),
        }
        seconds = time_interleaved(trainers, ROUND_COUNT)
        stock = seconds.pop("stock")
        speeds = [format_speedup(times, stock) for times in seconds.values()]
        rows.append([title, f"{case[-1] / statistics.median(stock):,.0f}", *speeds])
    record("policies", ["", "`MlpPolicy`, steps/s", *seconds], rows)


def record_multi_output_speeds():
    """Time `discretized` and `mixture` against `MlpPolicy`, in PPO with one environment."""
    rows = []
    for env_name in ("Pendulum-v1", "HalfCheetah-v5"):
        steps = 128
        create_env_trainer = partial(create_trainer, PPO, env_name, 1, 64, steps)
        trainers = {
            "stock": create_env_trainer(),
            **{name: create_env_trainer(distribution=name) for name in ("discretized", "mixture")},
        }
        seconds = time_interleaved(trainers, MULTI_OUTPUT_ROUND_COUNT)
        stock = seconds.pop("stock")
        speeds = [format_speedup(times, stock) for times in seconds.values()]
        title = f"PPO, {env_name.partition('-')[0]}, 1 env"
        rows.append([title, f"{steps / statistics.median(stock):,.0f}", *speeds])
    record("multi-output", ["", "`MlpPolicy`, steps/s", *seconds], rows)


class Variant(NamedTuple):
    """A column: `overrides` of the policy's options, timed against `baseline_family` alone."""

    baseline_family: str
    overrides: dict
    algorithms: tuple = (SAC, PPO)


def get_option_variants(action_size):
    gsde = {"use_sde": True, "log_std_init": -2}
    return {
        "gSDE, tanh": Variant("tanh", gsde),
        "gSDE, beta": Variant("beta", gsde),
        "mixed": Variant("tanh", {"distribution": (FAMILIES[::-1] * 4)[:action_size]}),
        "misscored": Variant("clipped-naive", {"distribution": "clipped-misscored"}),
        "bounded location": Variant("clipped", {"bounded_location": True}),
        "straight through": Variant("clipped", {"straight_through": True}, (SAC,)),
    }


def get_family_and_remedy_variants(_action_size):
    return {
        "discretized ÷ tanh": Variant("tanh", {"distribution": "discretized"}, (PPO,)),
        "mixture ÷ tanh": Variant("tanh", {"distribution": "mixture"}),
        "inward gradient ÷ clipped": Variant("clipped", {"inward_gradient": True}, (SAC,)),
        "bounds penalty ÷ clipped": Variant("clipped", {"bounds_penalty": 0.1}),
    }


def record_variant_costs(table_name, get_variants):
    """Time each of `get_variants(action_size)` in SAC and PPO, at 3 and 17 action dimensions."""
    rows = []
    for algorithm, steps in ((SAC, 40), (PPO, 256)):
        for env_name, action_size in (("Hopper-v5", 3), ("Humanoid-v5", 17)):
            create_env_trainer = partial(create_trainer, algorithm, env_name, 1, 64, steps)
            variants = get_variants(action_size)
            trainers = {}
            for title, (family, overrides, algorithms) in variants.items():
                if algorithm not in algorithms:
                    continue
                if family not in trainers:
                    trainers[family] = create_env_trainer(distribution=family)
                trainers[title] = create_env_trainer(**{"distribution": family} | overrides)
            seconds = time_interleaved(trainers, OPTION_ROUND_COUNT)
            speeds = [
                format_speedup(seconds[title], seconds[family]) if title in seconds else ""
                for title, (family, _, _) in variants.items()
            ]
            rows.append([f"{algorithm.__name__}, {action_size} dimensions", *speeds])
    record(table_name, ["", *variants], rows)


def record_callback_costs():
    record(
        "callback",
        ["", "fraction of training time in `BoundaryCallback`"],
        map(measure_callback_cost, CASES[::3]),
    )


def measure_callback_cost(case):
    """Time the callback within one run, as its cost is below the variation between runs."""
    title, *settings, _ = case
    callback = BoundaryCallback()
    callback_seconds = 0.0
    on_step = callback.on_step

    def call_and_time_on_step():
        nonlocal callback_seconds
        start_time = time.perf_counter()
        should_continue = on_step()
        callback_seconds += time.perf_counter() - start_time
        return should_continue

    callback.on_step = call_and_time_on_step
    learn = create_trainer(*settings, 2048, callback, distribution="tanh")
    start_time = time.perf_counter()
    learn()
    return title, f"{callback_seconds / (time.perf_counter() - start_time):.1%}"


TABLES = {
    "policies": record_family_speeds,
    "callback": record_callback_costs,
    "options": partial(record_variant_costs, "options", get_option_variants),
    "families-and-remedies": partial(
        record_variant_costs, "families-and-remedies", get_family_and_remedy_variants
    ),
    "multi-output": record_multi_output_speeds,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=list(TABLES))
    table_names = parser.parse_args().tables or TABLES
    set_up_torch()
    for table_name in table_names:
        TABLES[table_name]()


if __name__ == "__main__":
    main()
