"""A trained policy as a plain module, for `torch.export` and ONNX."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env.util import dict_to_obs
from torch import Tensor, nn

from ..distributions import BoundedDistribution
from ..errors import InputError
from .agent import Agent
from .normalization import get_statistics_by_key
from .options import BoundedPolicy
from .preprocessing import Preprocessing, Statistics, get_preprocessing
from .stages import Normalization, UnsupportedStage, split_space

_CHECK_BATCH_SIZE = 8
_TOLERANCE = 1e-4  # As a fraction of the action range.
_GPU_TOLERANCE = 1e-2  # By default, cuDNN's convolutions and LSTMs keep ten bits of each factor.
_TRAINING_ONLY_ATTRIBUTES = ("optimizer", "value_net", "lstm_critic", "critic")
_PREPROCESS_ADVICE = "Pass preprocess=False, and apply the training wrappers to the module's input."


def export_module(
    model: BaseAlgorithm, vec_normalize: Statistics | None = None, *, preprocess: bool = True
) -> nn.Module:
    """Return a frozen CPU module from a batch of observations to deterministic actions in the box.

    The module includes the statistics of `VecNormalize` and of `NormalizeObservation`, and takes
    observations as the innermost of those wrappers does. It is checked against `model.predict`.

    A recurrent policy gives `module(obs, hidden, cell) -> (action, hidden, cell)`, with zeros
    for the state at the start of an episode.

    Args:
        model: A model with a bounded policy.
        vec_normalize: The `VecNormalize` that the model was trained under, its saved file, an
            environment with the trained `NormalizeObservation`, or False if there was none. It
            may be omitted while the model has the environment that it was trained in.
        preprocess: If False, the module includes no wrapper, and takes what `predict` takes.

    Returns:
        A module from observations of shape (batch_size, ...) to actions in the environment's
        units, with shape (batch_size, ...) for the shape of the action space.
    """
    agent = Agent(model.policy)
    if not isinstance(agent.policy, BoundedPolicy):
        policy_name = type(agent.policy).__name__
        raise InputError(
            f"export_module takes a bounded policy, but model.policy is {policy_name}."
        )
    normalizations = []
    if preprocess:
        preprocessing = get_preprocessing(model, vec_normalize, allow_unknown=False)
        normalizations = _get_normalizations(preprocessing)
    elif vec_normalize:
        raise InputError(f"preprocess=False includes no statistics, but got {vec_normalize=}.")
    observations = _sample_observations(model, normalizations)
    module_class = RecurrentController if agent.recurrent else Controller
    module = module_class(agent.network, normalizations).cpu().eval().requires_grad_(False)
    _check_against_predict(module, agent, normalizations, observations)
    return module


def _get_normalizations(preprocessing: Preprocessing) -> list[Normalization]:
    """Return the stages from the first with learned state, which must all be normalisations."""
    preprocessing.check_statistics_are_local()
    if preprocessing.remote_wrapper_names:
        raise InputError(
            f"{', '.join(preprocessing.remote_wrapper_names)} cannot be inspected inside "
            "SubprocVecEnv. If no such wrapper learns from observations, pass your VecNormalize "
            f"as vec_normalize, or False if there is none. Otherwise: {_PREPROCESS_ADVICE}"
        )
    normalizations: list[Normalization] = []
    for stage in preprocessing.stages:
        if isinstance(stage, Normalization):
            normalizations.append(stage)
        elif isinstance(stage, UnsupportedStage) and stage.has_learned_state:
            raise InputError(
                f"{stage.name} transforms observations by state that it learned in training, "
                f"which export cannot include. {_PREPROCESS_ADVICE}"
            )
        elif normalizations:
            raise InputError(
                f"{stage.name} comes after {normalizations[-1].name}, and export cannot include "
                f"it. {_PREPROCESS_ADVICE}"
            )
    return normalizations


class ObservationNormalizer(nn.Module):
    """A `Normalization` of one array, with frozen statistics. `key` is its key in a Dict."""

    mean: Tensor
    std: Tensor

    def __init__(self, key: str | None, statistics: RunningMeanStd, stage: Normalization) -> None:
        super().__init__()
        variance = torch.tensor(statistics.var + stage.wrapper.epsilon)
        self.register_buffer("mean", torch.tensor(statistics.mean))
        self.register_buffer("std", variance.sqrt())
        self.key = key
        self.clip_range = stage.clip_range

    def forward(self, obs: Any) -> Any:
        values = obs if self.key is None else obs[self.key]
        normalized = ((values - self.mean) / self.std).clamp(*self.clip_range).float()
        return normalized if self.key is None else obs | {self.key: normalized}


class Controller(nn.Module):
    """A copy of a policy without its critic and optimiser, which runs the policy's own methods."""

    def __init__(self, network: Any, normalizations: Sequence[Normalization]) -> None:
        super().__init__()
        excluded = [getattr(network, name, None) for name in _TRAINING_ONLY_ATTRIBUTES]
        if network.gsde:  # Its last noise is part of an autograd graph, which cannot be copied.
            noise_names = ("weights_dist", "exploration_mat", "exploration_matrices")
            excluded += [getattr(network.gsde.stock, name) for name in noise_names]
        self.network = copy.deepcopy(network, {id(value): None for value in excluded})
        self.normalizer = nn.Sequential(
            *(
                ObservationNormalizer(key, statistics, stage)
                for stage in normalizations
                for key, statistics in get_statistics_by_key(stage.wrapper).items()
            )
        )

    def compute_action(self, distribution: BoundedDistribution) -> Tensor:
        action = self.network.head.get_deterministic_action(distribution)
        action = action.to(self.network.box.low.dtype)
        return self.network.box.to_env_action(action)  # type: ignore[no-any-return]

    def forward(self, obs: PyTorchObs) -> Tensor:
        return self.compute_action(self.network.get_unit_distribution(self.normalizer(obs)))


class RecurrentController(Controller):
    """One step of a recurrent policy. Each state has the shape (layers, batch, hidden size)."""

    def forward(self, obs: PyTorchObs, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        # The policy's own LSTM method branches on the data, which cannot be exported.
        policy = self.network
        features = BaseModel.extract_features(
            policy, self.normalizer(obs), policy.pi_features_extractor
        )
        output, (hidden, cell) = policy.lstm_actor(features.unsqueeze(0), (hidden, cell))
        latent = policy.mlp_extractor.forward_actor(output.squeeze(0))
        return (
            self.compute_action(policy._get_action_dist_from_latent(latent).distribution),
            hidden,
            cell,
        )


def _check_against_predict(
    module: nn.Module, agent: Agent, normalizations: Sequence[Normalization], observations: Any
) -> None:
    policy_inputs = observations
    for stage in normalizations:
        policy_inputs = stage.transform(policy_inputs)
    expected, state = agent.policy.predict(policy_inputs, deterministic=True)
    inputs = obs_as_tensor(observations, torch.device("cpu"))
    if state is None:
        actions = module(inputs)
    else:
        actions = module(inputs, *torch.zeros(2, *state[0].shape))[0]
    errors = np.abs(actions.numpy() - expected)
    tolerance = _GPU_TOLERANCE if agent.policy.device.type == "cuda" else _TOLERANCE
    max_errors = tolerance * agent.box.range.numpy().reshape(errors.shape[1:])
    if not (errors <= max_errors + 4 * np.spacing(np.abs(expected))).all():
        raise InputError(
            f"The exported module would differ from `predict` by up to {errors.max():.3g}: "
            f"{type(agent.policy).__name__} acts through code that export does not follow."
        )


def _sample_observations(model: BaseAlgorithm, normalizations: Sequence[Normalization]) -> Any:
    """Return a batch from the observation space, or from the statistics where there are any."""
    space = copy.deepcopy(model.observation_space)
    space.seed(0)
    rng = np.random.default_rng(0)
    subspaces = split_space(space)
    batch = {
        key: np.array([subspace.sample() for _ in range(_CHECK_BATCH_SIZE)])
        for key, subspace in subspaces.items()
    }
    for stage in reversed(normalizations):
        for key, statistics in get_statistics_by_key(stage.wrapper).items():
            if key not in subspaces or statistics.mean.shape != subspaces[key].shape:
                raise InputError(
                    f"These {stage.name} statistics are for {stage.wrapper.observation_space}, but "
                    f"the model observes {space}. If VecFrameStack comes after {stage.name}, "
                    f"export cannot include it. {_PREPROCESS_ADVICE}"
                )
            samples = rng.normal(statistics.mean, np.sqrt(statistics.var), batch[key].shape)
            batch[key] = samples.astype(np.float32)
    return dict_to_obs(space, batch)
