"""Small models of every algorithm."""

import numpy as np

from boundedpolicies.engines import ENGINES, Supervisor
from boundedpolicies.engines.algorithms import ALGORITHMS, get_algorithm_classes

from .envs import TargetEnv

BUILT_IN = ["tanh", "clipped", "truncated", "beta"]
OFF_POLICY = ["sac", "sac-v1", "tqc", "crossq"]
ON_POLICY = [name for name in ALGORITHMS if name not in OFF_POLICY]

_REPLAY_SETTINGS = {
    "learning_starts": 30,
    "batch_size": 32,
    "buffer_size": 1000,
    "learning_rate": 1e-2,
}
_ROLLOUT_SETTINGS = {"n_steps": 64, "batch_size": 64}
SETTINGS = {
    **{name: _REPLAY_SETTINGS | {"ent_coef": 0.01} for name in OFF_POLICY},
    "crossq": _REPLAY_SETTINGS | {"ent_coef": 0.01, "policy_delay": 1, "batch_size": 128},
    "ppo": _ROLLOUT_SETTINGS | {"learning_rate": 1e-2, "n_epochs": 4},
    "recurrent-ppo": _ROLLOUT_SETTINGS | {"learning_rate": 1e-2, "n_epochs": 4},
    "a2c": {"n_steps": 16, "learning_rate": 3e-3},
    "trpo": _ROLLOUT_SETTINGS | {"learning_rate": 1e-2, "target_kl": 0.05, "cg_max_steps": 5},
}


def make_model(algorithm, env=None, settings=None, **options):
    algorithm_class, policy = get_algorithm_classes(algorithm)
    options = {"net_arch": [16], **options}
    if algorithm == "crossq":  # Its batch statistics must converge within a short test.
        options["batch_norm_momentum"] = 0.1
    if algorithm == "recurrent-ppo":
        options["lstm_hidden_size"] = 8
    settings = SETTINGS[algorithm] | {"gamma": 0.0, "seed": 0, "device": "cpu"} | (settings or {})
    return algorithm_class(policy, env or TargetEnv(), policy_kwargs=options, **settings)


def train_runs(runs, engine, supervisor=None):
    assert [ENGINES[engine].get_unsupported_reason(run) for run in runs] == [None] * len(runs)
    return ENGINES[engine].train(runs, supervisor or Supervisor())


def compute_action_error(model, env):
    """Return the mean squared distance of the deterministic action from the optimal one."""
    observations = np.linspace(-1, 1, 21, dtype=np.float32)[:, None]
    actions, _ = model.predict(observations, deterministic=True)
    return np.mean(
        [
            env.compute_error(action, observation.item())
            for action, observation in zip(actions, observations, strict=True)
        ]
    )
