"""`load_model` keeps a model's replay settings without allocating its buffer."""

import importlib
import sys

import pytest
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import NStepReplayBuffer

from boundedpolicies.sb3.loading import load_model
from tests.envs import TargetEnv

SMALL_NETWORK = {"policy_kwargs": {"net_arch": [4]}}


@pytest.mark.filterwarnings("error")
def test_replay_settings_are_kept_and_no_buffer_is_allocated(tmp_path):
    model = SAC("MlpPolicy", TargetEnv(), buffer_size=10, n_steps=3, **SMALL_NETWORK)
    model.buffer_size = 10**15  # Allocating this would raise MemoryError.
    model.save(tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert loaded.buffer_size == 10**15
    assert loaded.replay_buffer is None
    assert loaded.replay_buffer_class is NStepReplayBuffer
    assert loaded.replay_buffer_kwargs == model.replay_buffer_kwargs


def test_a_model_loads_without_the_module_of_its_buffer_class(tmp_path, monkeypatch):
    source = "from stable_baselines3.common.buffers import ReplayBuffer\n"
    (tmp_path / "custom_buffer.py").write_text(source + "class Buffer(ReplayBuffer): ...\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        buffer_class = importlib.import_module("custom_buffer").Buffer
        options = {"buffer_size": 10, "replay_buffer_class": buffer_class, **SMALL_NETWORK}
        SAC("MlpPolicy", TargetEnv(), **options).save(tmp_path / "model")
    del sys.modules["custom_buffer"]
    assert load_model(tmp_path / "model").buffer_size == 10
