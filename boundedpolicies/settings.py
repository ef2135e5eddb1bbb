"""The limits on settings that a study file's parser shares with layers that import torch."""

from .errors import InputError

MAX_FRAME_STACK = 1000

#: What replaces each setting of SB3 or RL Zoo that is refused.
_ALTERNATIVES = {
    **dict.fromkeys(
        ("verbose", "tensorboard_log"),
        "To follow each run of a study, set tensorboard = true above the file's first [table].",
    ),
    **dict.fromkeys(
        ("callback", "callbacks"),
        "Runs train together in worker processes. A study logs with tensorboard = true, evaluates "
        "during training with `evaluations`, and keeps its models with save_models = true.",
    ),
    **dict.fromkeys(
        ("noise_type", "noise_std"), 'Use action_noise = { type = "normal", std = 0.1 }.'
    ),
    "policy": "The observation space selects the policy.",
    "policy_kwargs": "Give its entries, such as net_arch, directly among the hyperparameters.",
    "n_timesteps": "Use `steps`.",
    "normalize": "Use `normalize_observations` and `normalize_rewards`.",
    "env_wrapper": "Use `wrappers`.",
}


def format_trpo_penalty_error(weight: float) -> str:
    """Return the message that refuses `bounds_penalty=weight` in TRPO."""
    return (
        f"bounds_penalty={weight!r} cannot be used with TRPO, whose line search accepts a step by "
        "the surrogate objective alone, and would ignore the penalty. Use bounded_location=True, "
        "or PPO."
    )


def check_is_supported(name: str, value: object) -> None:
    """Raise an `InputError` that names the alternative, if the setting `name` is refused."""
    if name in _ALTERNATIVES:
        raise InputError(f"{name} = {value!r} is not supported. {_ALTERNATIVES[name]}")
