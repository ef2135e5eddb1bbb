"""RLtools' SAC for engines.py, in a process of its own, as its MKL cannot load beside torch's.

For each line of input it trains for `steps` more steps, and prints the CPU-seconds per step.
"""

import contextlib
import sys
import time

import gymnasium as gym
import numpy as np
import rltools

env_id = sys.argv[1]
width, batch_size, steps = map(int, sys.argv[2:])
sizes = {
    f"{network}_{name}": size
    for network in ("ACTOR", "CRITIC")
    for name, size in (("BATCH_SIZE", batch_size), ("HIDDEN_DIM", width))
}


def make_env():
    return gym.wrappers.RescaleAction(gym.make(env_id), np.float32(-1), np.float32(1))


with contextlib.redirect_stdout(sys.stderr):
    sac = rltools.SAC(make_env, enable_evaluation=False, interface_name=f"bench_{width}", **sizes)
state = sac.State(0)
for _ in range(batch_size + 10):
    state.step()
for _ in sys.stdin:
    start_time = time.process_time()
    for _ in range(steps):
        state.step()
    print("seconds", (time.process_time() - start_time) / steps, flush=True)
