"""The `lockstep` engine: runs with equal network shapes, trained as one batched computation.

The runs that train together are a stack. `collector` steps their environments, and a `Learner`
(`sac` or `ppo`) stores the transitions and schedules the updates (`sac_update`, `ppo_update`).
"""

from collections.abc import Iterator, Sequence
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from ..algorithms import get_hyperparameter_specs
from ..protocols import Supervisor
from ..run import Failure, Outcome, Run, Setup
from .collector import ENGINE_NAME, Collector
from .networks import measure_bfloat16_slowdown
from .ppo import PPOLearner
from .sac import SACLearner
from .stack import Learner

LEARNERS: dict[str, type[Learner]] = {"sac": SACLearner, "ppo": PPOLearner}

# On a CPU, enough runs to amortise Python's overhead, and few enough to stay in the cache.
_CACHE_BYTES = 12 * 2**20
_MIN_CPU_RUN_COUNT = 4
_MAX_CPU_RUN_COUNT = 32
_MAX_SMALL_RUN_COUNT = 64
_MAX_CPU_ENV_COUNT = 128
_MAX_GPU_RUN_COUNT = 256  # The coordinator lowers this to what fits in the GPU's memory.

_MAX_BFLOAT16_SLOWDOWN = 2  # Above this ratio to float32, the user is notified.


def _format_setting(value: Any) -> str:
    return value.__name__ if isinstance(value, type) else repr(value)


def _is_small_run(setup: Setup) -> bool:
    """Return whether per-call overhead is much of a step's time, and a run needs little memory."""
    settings = setup.settings
    if setup.algorithm == "ppo":
        max_activation_bytes = 2**16  # 64×64 networks, with a batch of 64.
        observation_count = settings["n_steps"] * settings["n_envs"]
    else:
        max_activation_bytes = 3 * 2**17  # 64×64 networks, with a batch of 256.
        observation_count = min(settings["buffer_size"], setup.steps)
    activation_bytes = LEARNERS[setup.algorithm].estimate_activation_bytes(setup)
    stored_float_count = observation_count * spaces.flatdim(setup.task.spaces[0])
    return bool(activation_bytes <= max_activation_bytes and stored_float_count <= 2**16)


class LockstepEngine:
    """Implements `Engine` for SAC and PPO with MLP policies."""

    name = ENGINE_NAME

    def get_unsupported_reason(self, run: Run) -> str | None:
        setup = run.setup
        learner_class = LEARNERS.get(setup.algorithm)
        if learner_class is None:
            return f"the algorithm {setup.algorithm}"
        supported = learner_class.shared_hyperparameters | learner_class.per_run_hyperparameters
        for name, value in setup.hyperparameters.items():
            if (
                name not in supported
                and value != get_hyperparameter_specs(setup.algorithm)[name].default
            ):
                return f"{name} = {_format_setting(value)}"
        if setup.task.frame_stack > 1:
            return f"frame_stack = {setup.task.frame_stack}"
        if reason := learner_class.get_unsupported_reason(run):
            return reason

        activation_fn = setup.settings["activation_fn"]
        if activation_fn not in (None, "relu", "tanh"):
            return f"activation_fn = {_format_setting(activation_fn)}"
        space = setup.task.spaces[0]
        subspaces = list(space.values()) if isinstance(space, spaces.Dict) else [space]
        if any(is_image_space(subspace) for subspace in subspaces):
            return "image observations"
        if not all(isinstance(subspace, spaces.Box) for subspace in subspaces):
            return "observations that are not Boxes"
        if run.head.is_stock and setup.task.box.constant_dimension_count > 0:
            return "action dimensions with low == high in a stock policy"
        return None

    def get_batch_key(self, run: Run) -> dict[str, Any]:
        per_run_names = LEARNERS[run.setup.algorithm].per_run_hyperparameters | {"action_range"}
        description = run.setup.description
        shared = {name: value for name, value in description.items() if name not in per_run_names}
        return shared | {"precision": run.precision, "output_count": run.head.output_count}

    def get_stack_size(self, setup: Setup, device: str) -> int:
        if device != "cpu":
            return _MAX_GPU_RUN_COUNT
        if _is_small_run(setup):
            run_limit = _MAX_SMALL_RUN_COUNT
        else:
            activation_bytes = LEARNERS[setup.algorithm].estimate_activation_bytes(setup)
            cache_limit = max(_MIN_CPU_RUN_COUNT, _CACHE_BYTES // activation_bytes)
            run_limit = min(_MAX_CPU_RUN_COUNT, cache_limit)
        return max(1, min(run_limit, _MAX_CPU_ENV_COUNT // setup.settings["n_envs"]))

    def train(self, runs: Sequence[Run], supervisor: Supervisor) -> Iterator[Outcome | Failure]:
        uses_cpu_bfloat16 = supervisor.device == "cpu" and runs[0].precision == "bfloat16"
        if uses_cpu_bfloat16 and measure_bfloat16_slowdown() > _MAX_BFLOAT16_SLOWDOWN:
            supervisor.notify(
                "This CPU has no instructions for bfloat16, which makes training "
                f'{measure_bfloat16_slowdown():.0f} times slower. Set precision = "float32".'
            )
        return Collector(runs, supervisor).train(LEARNERS[runs[0].setup.algorithm])
