"""Loads a model with its preprocessing and task: from a file, an RL Zoo run or a study."""

import dataclasses
import importlib
import importlib.util
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from ..analysis.results import RESULTS_FILE_NAME, read_results
from ..analysis.values import normalize_label
from ..environments import Env, EnvFactory, Task
from ..environments.wrapper_state import WrapperState, prepare_for_evaluation
from ..errors import InputError, format_unknown_name
from ..sb3.loading import (
    STATISTICS_SUFFIX,
    TASK_SUFFIX,
    check_not_legacy_gym,
    check_python_version,
    load_model,
)
from ..sb3.normalization import load_statistics
from ..sb3.preprocessing import Preprocessing, RestoredVecEnv, Statistics, get_preprocessing
from ..sb3.stages import FrameStack


@dataclass(frozen=True)
class SavedFiles:
    """A model's file, and the statistics and task that were saved with it.

    Attributes:
        model_path: The file that `model.save` wrote.
        statistics_path: The file that `VecNormalize.save` wrote, if there is one.
        task: The task that the model was trained on, if it was saved.
        wrapper_state: The trained state of the task's wrappers, if it was saved.
        frame_stack: The `n_stack` of a `VecFrameStack` outside `VecNormalize`, or 1 for none.
        needs_statistics: Whether the run's configuration has `VecNormalize`.
    """

    model_path: Path
    statistics_path: Path | None = None
    task: Task | None = None
    wrapper_state: WrapperState | None = None
    frame_stack: int = 1
    needs_statistics: bool = False


@dataclass(frozen=True)
class LoadedModel:
    """A model, with the task and preprocessing that reproduce its observations.

    Attributes:
        model: The trained model.
        preprocessing: The stages between the task's observations and the policy.
        task: Makes the environment, without `preprocessing`'s `VecEnv` stages.
        wrapper_state: The saved state of the task's wrappers, if there is any.
    """

    model: BaseAlgorithm
    preprocessing: Preprocessing
    task: Task
    wrapper_state: WrapperState | None = None


def load_with_preprocessing(
    source: BaseAlgorithm | Path,
    env: str | Env | EnvFactory | None,
    wrappers: Sequence[Any],
    vec_normalize: Statistics | None,
) -> LoadedModel:
    """Load a model, its file or an RL Zoo run.

    `env`, `wrappers` and `vec_normalize` are as in `diagnose`, and override the saved files.
    """
    if isinstance(source, BaseAlgorithm):
        model = source
        saved = SavedFiles(Path())
    else:
        saved = find_saved_files(source, with_task=isinstance(env, str | None) and not wrappers)
        model = load_model(saved.model_path)
    if vec_normalize is None:
        vec_normalize = saved.statistics_path
    if vec_normalize is None and saved.needs_statistics:
        raise InputError(
            f"{saved.model_path} was trained under VecNormalize, but its vecnormalize.pkl is "
            "missing. Pass the statistics as vec_normalize."
        )
    # Missing statistics that are not detected here lower the returns: the verdict is "mismatch".
    preprocessing = get_preprocessing(model, vec_normalize, allow_unknown=True)
    if saved.frame_stack > 1 and not preprocessing.has_frame_stack:
        vec_stages = [*preprocessing.vec_stages, FrameStack(saved.frame_stack)]
        preprocessing = dataclasses.replace(preprocessing, vec_stages=vec_stages)
    if saved.task and env in (None, saved.task.name):
        return LoadedModel(model, preprocessing, saved.task, saved.wrapper_state)
    if env is None:
        raise InputError(
            "env is None, and the model's file does not record its environment. Pass env."
        )
    # An instance is used directly, because a copy could lose attributes that the user set.
    task = Task.from_env(env, None, wrappers, copy_instance=False)
    return LoadedModel(model, preprocessing, task)


def find_saved_files(path: Path, with_task: bool = True) -> SavedFiles:
    """Find the statistics and the task that were saved with a model.

    Args:
        path: The model's file, or the directory of an RL Zoo run.
        with_task: Whether to load the task, which runs its pickled code.
    """
    directory = path if path.is_dir() else path.parent
    config_directories = [
        file.parent
        for file in directory.glob("*/args.yml")
        if file.with_name("config.yml").exists()
    ]
    if len(config_directories) == 1:
        return _find_zoo_files(path, config_directories[0], with_task)
    if path.is_dir() and not path.with_name(f"{path.name}.zip").exists():
        raise InputError(
            f"{path} is a directory, but not that of a single RL Zoo run or of a study."
        )
    stem = path.with_suffix("") if path.suffix == ".zip" else path
    candidates = (stem.with_name(stem.name + STATISTICS_SUFFIX), stem / "vecnormalize.pkl")
    statistics_path = next((file for file in candidates if file.is_file()), None)
    task_path = stem.with_name(stem.name + TASK_SUFFIX)
    if not (with_task and task_path.is_file()):
        return SavedFiles(path, statistics_path)
    pickled = task_path.read_bytes()
    check_python_version(pickled, stem.with_name(f"{stem.name}.zip"), "task")
    try:
        task_fields, wrapper_state = pickle.loads(pickled)
    except Exception as error:
        raise InputError(f"Cannot load {task_path}: {error!r}") from None
    task = Task(**task_fields)
    return SavedFiles(
        path,
        statistics_path,
        task,
        wrapper_state,
        task.frame_stack,
        needs_statistics=task.normalize_observations,
    )


def _find_zoo_files(path: Path, config_directory: Path, with_task: bool) -> SavedFiles:
    if path.is_dir():
        final_path = path / f"{config_directory.name}.zip"
        path = final_path if final_path.exists() else path / "best_model.zip"
    check_not_legacy_gym(path)
    statistics_path = next(config_directory.glob("vecnormalize.pkl"), None)
    if not importlib.util.find_spec("rl_zoo3"):
        if not with_task:
            return SavedFiles(path, statistics_path)
        raise InputError(
            f"{config_directory.parent} is from RL Zoo, which must be installed: "
            "pip install rl_zoo3"
        )
    import yaml

    importlib.import_module("rl_zoo3.import_envs")  # It registers the Zoo's own ids.
    # RL Zoo dumps Python objects in these files, and reads them with the same loader.
    config, args = (
        yaml.load((config_directory / name).read_text("utf-8"), yaml.UnsafeLoader)
        for name in ("config.yml", "args.yml")
    )
    return SavedFiles(
        path,
        statistics_path,
        task=_create_zoo_task(config, args) if with_task else None,
        frame_stack=config.get("frame_stack") or 1,
        needs_statistics=bool(config.get("normalize")),
    )


def _create_zoo_task(config: dict[str, Any], args: dict[str, Any]) -> Task:
    from rl_zoo3.utils import get_wrapper_class

    if config.get("vec_env_wrapper"):
        raise InputError(
            f"This run has vec_env_wrapper={config['vec_env_wrapper']!r}, which diagnose cannot "
            "rebuild. Pass wrappers, or a function that makes the environment."
        )
    for module_name in args.get("gym_packages") or ():
        importlib.import_module(module_name)
    wrap_env = get_wrapper_class(config)
    # The Zoo's Monitor is inside its env_wrapper, so training returns are from before that.
    wrappers = [Monitor, wrap_env] if wrap_env else []
    return Task.from_env(args["env"], config.get("env_kwargs") or args.get("env_kwargs"), wrappers)


def find_cell_model(
    directory: Path, env: str | None, distribution: str | None, seed: int, spread: float | None
) -> Path:
    """Return the model file of a study's cell. An argument may be None if it has only one value."""
    rows = read_results(directory / RESULTS_FILE_NAME)
    selection = {"env": env, "distribution": distribution, "spread": spread, "seed": seed}
    for column, value in selection.items():
        labels = rows[column].map("{:g}".format if column == "spread" else str)
        if value is None and labels.nunique() > 1:
            raise InputError(f"{column} is None, but must be one of: {', '.join(labels.unique())}.")
        if value is not None:
            label = f"{value:g}" if column == "spread" else str(value)
            rows = rows[labels.map(normalize_label) == normalize_label(label)]
            if rows.empty:
                raise InputError(format_unknown_name(column, label, labels.unique()))
    relative_path: str = rows["model"].iloc[0]
    if not relative_path:
        raise InputError(
            f"The selected cell of {directory} has no model. Run the study with save_models = true."
        )
    return directory / relative_path


def load_cell(
    folder: str | Path,
    env: str | None = None,
    distribution: str | None = None,
    seed: int = 0,
    spread: float | None = None,
) -> tuple[BaseAlgorithm, VecEnv]:
    """Return a study's trained model, and its environment with all statistics frozen.

    The environment is also the model's own, so `export_module` and `convert` find the statistics.
    An off-policy model has no replay buffer. Loading runs the files' pickled code.

    Args:
        folder: The study's output directory.
        env: The cell's value in that column of `results.csv`. It may be None if the study has
            only one, as may `distribution` and `spread`.
        distribution: The cell's family or variant.
        seed: The cell's seed.
        spread: The cell's spread, as σ ÷ action range.

    Returns:
        The model, on the CPU, and a `VecEnv` with one environment.
    """
    saved = find_saved_files(find_cell_model(Path(folder), env, distribution, seed, spread))
    if saved.task is None:
        raise InputError(f"{saved.model_path} was saved without its task. Use SB3's own `load`.")
    saved.task.spaces  # noqa: B018  (raises InputError if the task cannot be made)
    task_env = saved.task.make_checked()
    prepare_for_evaluation(task_env, saved.wrapper_state or {})
    vec_env: VecEnv = BaseAlgorithm._wrap_env(RestoredVecEnv([lambda: Monitor(task_env)]))
    if saved.statistics_path:
        normalizer = load_statistics(saved.statistics_path)
        normalizer.set_venv(vec_env)
        normalizer.training = False
        normalizer.norm_reward = False
        vec_env = normalizer
    elif saved.needs_statistics:
        missing_path = saved.model_path.with_suffix(STATISTICS_SUFFIX)
        raise InputError(f"The model needs its statistics, but {missing_path} does not exist.")
    if saved.frame_stack > 1:
        vec_env = VecFrameStack(vec_env, saved.frame_stack)
    return load_model(saved.model_path, vec_env), vec_env
