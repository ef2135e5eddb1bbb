"""A fingerprint changes with every edit to the user's code, and with nothing else."""

import importlib
import json
import random
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

from boundedpolicies.environments import Task, fingerprint, source_digests
from boundedpolicies.environments.fingerprint import FamilyRequest, TaskRequest
from boundedpolicies.environments.source_digests import Imports, compute_source_digests
from tests.envs import TargetEnv

# The bonus comes after the steps of the rollout signature, so only a digest can detect its edit.
GOAL = '''
import gymnasium as gym
import numpy as np
{header}

class Goal(gym.Env):
    """A task."""
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        self.step_count += 1
        reward = 0.0
        if self.step_count == 20:
            {statement}
        return np.zeros(1, np.float32), reward, self.step_count == 20, False, {{}}

def make_goal():
    return Goal()
'''
HELPERS = {
    "fp_v0.py": "def get_bonus(): return 0",
    "fp_v1.py": "def get_bonus(): return 1",
    "fp_helper.py": "def get_bonus(): return VALUE",
    "fp_package/__init__.py": "__all__ = ['costs']",
    "fp_package/costs.py": "from .nested.values import BONUS",
    "fp_package/nested/values.py": "BONUS = VALUE",
}
#: A header, and a statement for the last step. VALUE is 0 before the edit, and 1 after it.
EDITS = {
    "literal": ("", "reward = VALUE"),
    "number": ("B = VALUE", "reward = B"),
    "dict": ("B = {'b': VALUE}", "reward = B['b']"),
    "list": ("B = [VALUE]", "reward = B[0]"),
    "set": ("B = {'x', VALUE}", "reward = 1 in B"),
    "mutation": ("B = {}\nB.update(b=VALUE)", "reward = B['b']"),
    "namespace": ("import argparse\nB = argparse.Namespace(b=VALUE)", "reward = B.b"),
    "dataclass": (
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n b: float = VALUE\nB = C()",
        "reward = B.b",
    ),
    "enum": ("import enum\nclass B(enum.Enum):\n b = VALUE", "reward = B.b.value"),
    "property": ("class C:\n @property\n def b(self): return VALUE", "reward = C().b"),
    "default": ("def f(*, b=VALUE): return b", "reward = f()"),
    "closure": ("f = (lambda b: lambda: b)(VALUE)", "reward = f()"),
    "recursion": ("def f(n): return f(n - 1) if n else VALUE", "reward = f(2)"),
    "cache": ("import functools\n@functools.cache\ndef f(): return VALUE", "reward = f()"),
    "changed import": ("from fp_vVALUE import get_bonus", "reward = get_bonus()"),
    "helper": ("import fp_helper", "reward = fp_helper.get_bonus()"),
    "late import": ("", "from fp_helper import get_bonus; reward = get_bonus()"),
    "package": ("", "from fp_package import costs; reward = costs.BONUS"),
    "star import": ("from fp_package import *", "reward = costs.BONUS"),
    "computed import": (
        "import importlib\nNAME = 'helper'",
        "reward = importlib.import_module(f'fp_{NAME}').get_bonus()",
    ),
    "entry point": ("import pkgutil", "reward = pkgutil.resolve_name('fp_helper:get_bonus')()"),
}


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    """Return a function that writes modules, and unloads them as a new worker would have it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for name in [name for name in sys.modules if name.startswith("fp_")]:
            del sys.modules[name]
        gym.registry.pop("FingerprintGoal-v0", None)
        importlib.invalidate_caches()

    yield write
    write({})


@pytest.fixture(params=["module", "script"])
def fingerprint_source(request, write_files, tmp_path):
    """Return a function from a task's source text to its fingerprint."""

    def compute(source, value=0):
        source = source.replace("VALUE", str(value))
        files = {name: text.replace("VALUE", str(value)) for name, text in HELPERS.items()}
        if request.param == "module":
            write_files(
                files | {"fp_goal.py": source + "\ngym.register('FingerprintGoal-v0', Goal)"}
            )
            return compute_fingerprint(Task.from_env("fp_goal:FingerprintGoal-v0"))
        write_files(files)
        namespace = {"__name__": "__main__", "__file__": str(tmp_path / "script.py")}
        exec(source, namespace)
        return compute_fingerprint(Task.from_env(namespace["make_goal"]))

    return compute


def compute_fingerprint(task, stored=()):
    return TaskRequest.create(task, {}, stored).compute()


def find_changes(before, after):
    return after.find_changes(json.loads(json.dumps(before.fingerprint)))


@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_is_detected(edit, fingerprint_source):
    header, statement = EDITS[edit]
    source = GOAL.format(header=header, statement=statement)
    before = fingerprint_source(source)
    assert find_changes(before, fingerprint_source(source)) == []
    assert find_changes(before, fingerprint_source(source, value=1))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import gymnasium", "# A comment.\n\nimport gymnasium"),
        ('"""A task."""', '"""My task.\n\n    Details.\n    """'),
        ('"""A task."""', ""),
        ("        reward = 0.0", "        # A comment.\n        reward = (\n0.0)"),
        ("def step(self, action):", 'def step(self, action):\n        """Added."""'),
        ("    class Local:", '    # A comment.\n    class Local:\n        "Added."'),
        ("left + right", "(left +\n right)"),
        ("seeds=2", "seeds=10"),
    ],
)
def test_comments_layout_and_study_settings_are_ignored(old, new, fingerprint_source):
    header = (
        "import typing\nclass Pair(typing.NamedTuple):\n    left: int\n    right: int\n"
        "def add(left, right):\n    class Local:\n        size = 1\n    return left + right\n"
        "def main():\n    run_study(dict(seeds=2))\n"
        "if __name__ == '__main__':\n    study = dict(seeds=2, start=main)"
    )
    source = GOAL.format(header=header, statement="reward = add(*Pair(1, 2))")
    assert old in source
    edited = source.replace(old, new)
    assert find_changes(fingerprint_source(source), fingerprint_source(edited)) == []


def test_moving_a_statement_out_of_a_try_block_is_detected(fingerprint_source):
    inside = "def f():\n try:\n  int('x')\n  int('y')\n except ValueError:\n  return 1"
    outside = "def f():\n int('x')\n try:\n  int('y')\n except ValueError:\n  return 1"
    sources = [GOAL.format(header=header, statement="reward = f()") for header in (inside, outside)]
    assert find_changes(*map(fingerprint_source, sources))


def test_creating_an_optional_module_is_detected(fingerprint_source, write_files):
    header = "def f():\n try:\n  from fp_local import B\n except ImportError:\n  B = 0\n return B"
    source = GOAL.format(header=header, statement="reward = f()")
    before = fingerprint_source(source)
    write_files({"fp_local.py": "B = 1"})
    assert find_changes(before, fingerprint_source(source)) == ["module fp_local"]


def test_global_generator_state_is_not_reported_as_a_change(fingerprint_source):
    header = (
        "from random import random\nfrom numpy.random import normal\nRNG = np.random.default_rng()"
    )
    source = GOAL.format(header=header, statement="reward = random() + normal() + RNG.random()")
    before = fingerprint_source(source)
    random.random()
    np.random.random()  # noqa: NPY002
    assert find_changes(before, fingerprint_source(source)) == []


def test_source_digests_import_nothing(write_files):
    write_files({"fp_bad/__init__.py": "raise SystemExit", "fp_bad/a.py": "print 'Python 2'"})
    digests = compute_source_digests(Imports({"fp_bad.a", "numpy", "json", "fp_missing"}))
    assert sorted(digests) == ["module fp_bad", "module fp_bad.a"]


@pytest.mark.skipif(not shutil.which("python3.15"), reason="needs python3.15 on PATH")
def test_lazy_import_is_followed_and_digests_agree_across_python_versions(write_files, tmp_path):
    script = (
        "import json, runpy, sys\n"
        "module = runpy.run_path(sys.argv[1])\n"
        "import fp_goal\n"
        "assert 'fp_helper' not in sys.modules\n"
        "print(json.dumps(module['compute_source_digests'](module['Imports']({'fp_goal'}))))"
    )
    for value in (0, 1):
        helper = GOAL.format(header="", statement=f"reward = {value}")
        write_files({"fp_goal.py": "lazy from fp_helper import Goal", "fp_helper.py": helper})
        command = ["python3.15", "-B", "-c", script, source_digests.__file__]
        digests = json.loads(subprocess.check_output(command, cwd=tmp_path))
        expected = compute_source_digests(Imports({"fp_helper"}))
        assert digests["module fp_helper"] == expected["module fp_helper"]


def create_scaling(factor):
    return lambda action: factor * action


@pytest.mark.parametrize(
    ("create_value", "other"),
    [
        (lambda: np.zeros(5000), (np.arange(5000) == 2500) * 1e-12),
        (lambda: torch.zeros(3), torch.ones(3)),
        (lambda: lambda action: action + 1, lambda action: action + 2),
        (lambda: create_scaling(2), create_scaling(3)),
        (lambda: np.random.default_rng(0), np.random.default_rng(1)),
    ],
)
def test_arguments_are_hashed_by_value_and_not_by_address(create_value, other):
    before, same, changed = (
        compute_fingerprint(Task("task", lambda value: TargetEnv(), {"value": value}))
        for value in (create_value(), create_value(), other)
    )
    assert find_changes(before, same) == []
    assert find_changes(before, changed) == ["env_kwargs.value"]


def test_change_outside_the_source_shows_in_the_signature(monkeypatch):
    before = compute_fingerprint(Task.from_env(TargetEnv))
    monkeypatch.setattr(TargetEnv, "compute_error", lambda *_: 1.0)
    after = compute_fingerprint(Task.from_env(TargetEnv), [before.fingerprint])
    assert find_changes(before, after) == ["its rewards"]


class UnseededEnv(TargetEnv):
    """Ignores its seed, and has so few outcomes that rollouts often agree by chance."""

    def compute_error(self, action, cue):
        if self.steps == 1:
            self.offset = random.choice([0, 1])
        return self.offset


def test_unseeded_task_is_not_reported_as_changed(monkeypatch):
    random.seed(0)
    task = Task.from_env(UnseededEnv)
    stored = compute_fingerprint(task).fingerprint | {"its rewards": [0.0] * 5}
    assert compute_fingerprint(task, [stored]).find_changes(stored) == []
    # Only the rollouts are random, so the repetitions need not parse every test module again.
    digests = {name: value for name, value in stored.items() if isinstance(value, str)}
    monkeypatch.setattr(fingerprint, "compute_source_digests", lambda _: digests)
    for _ in range(40):
        assert compute_fingerprint(task, [stored]).find_changes(stored) == []


def test_edit_to_a_family_is_detected(write_files):
    source = (
        "from boundedpolicies.distributions import Beta\n"
        "class Family(Beta):\n    log_scale_range = (-5, {})"
    )
    results = []
    for limit in (1, 2):
        write_files({"fp_family.py": source.format(limit)})
        results.append(FamilyRequest.create(importlib.import_module("fp_family").Family).compute())
    assert find_changes(*results) == ["module fp_family"]
