"""Timers of the peers in engines.py. Each continues training, and returns CPU-seconds per step."""

import subprocess
import sys
from pathlib import Path

import jax
import rejax
import sbx
import stable_baselines3
from cases import create_sb3_timer
from common import create_timer

REJAX_SEED_COUNTS = (None, 16, 64)


def create_peer_timers(case):
    timers = {"SB3": create_sb3_timer(stable_baselines3, case), "SBX": create_sb3_timer(sbx, case)}
    if case.is_tuned and case.algorithm == "sac" and (rltools_timer := create_rltools_timer(case)):
        timers["RLtools"] = rltools_timer
    if case.env_id == "Pendulum-v1":  # Rejax runs only JAX environments, and has this one.
        rejax_timers = [create_rejax_timer(case, seed_count) for seed_count in REJAX_SEED_COUNTS]
        timers["Rejax"] = min(rejax_timers, key=lambda timer: min(timer(), timer()))
    return timers


def create_rejax_timer(case, seed_count):
    """Train `seed_count` runs under `vmap`, or one without it if `seed_count` is None."""
    if case.algorithm == "sac":
        sizes = {"hidden_layer_sizes": case.net_arch, "batch_size": case.batch_size}
        agent = rejax.SAC.create(
            env=case.env_id, num_envs=1, fill_buffer=0, buffer_size=4096, **sizes
        )
        iteration_count = case.steps
    else:
        sizes = {"num_steps": case.steps, "num_minibatches": case.steps // case.batch_size}
        networks = {"hidden_layer_sizes": case.net_arch, "activation": "tanh"}
        agent = rejax.PPO.create(
            env=case.env_id,
            num_envs=1,
            num_epochs=10,
            max_grad_norm=0.5,
            agent_kwargs=networks,
            **sizes,
        )
        iteration_count = 1

    def run_iterations(state):
        return jax.lax.fori_loop(
            0, iteration_count, lambda _, current_state: agent.train_iteration(current_state), state
        )

    key = jax.random.PRNGKey(0)
    if seed_count:
        state = jax.vmap(agent.init_state)(jax.random.split(key, seed_count))
        run_iterations = jax.vmap(run_iterations)
    else:
        state = agent.init_state(key)
    run_iterations = jax.jit(run_iterations)
    return create_timer(
        lambda: jax.block_until_ready(run_iterations(state)), case.steps * (seed_count or 1)
    )


def create_rltools_timer(case):
    """Return None if RLtools does not compile for `case`."""
    script = Path(__file__).with_name("rltools_peer.py")
    arguments = [script, case.env_id, case.net_arch[0], case.batch_size, case.steps]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], **pipes)

    def measure_seconds_per_step():
        print(file=process.stdin, flush=True)
        for line in process.stdout:
            if line.startswith("seconds"):
                return float(line.split()[1])
        return None

    return measure_seconds_per_step if measure_seconds_per_step() else None
