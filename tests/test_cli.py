"""Every command, and the Python API, on streams that cannot encode σ or −."""

import io
import json
import subprocess
import sys

import pandas as pd
import pytest
from stable_baselines3 import PPO
from typer.testing import CliRunner

from boundedpolicies.cli import app
from boundedpolicies.console import create_console
from boundedpolicies.study import run_study
from tests.studies import TINY, start_cli, write_study

COMMANDS = ["run", "report", "bias", "diagnose", "pick", "list"]
GREEK_STUDY = TINY | {
    "distributions": ["tanh", "λ-clipped"],
    "steps": 1,
    "variants": {"λ-clipped": {"distribution": "clipped"}},
}


@pytest.fixture(params=["cp1252", "ascii"])
def encoding(request):
    return request.param


def get_output(encoding, *arguments):
    """The standard output of a command that succeeds, decoded strictly."""
    runner = CliRunner(charset=encoding)
    result = runner.invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout_bytes.decode(encoding)


def test_help_with_redirected_output(encoding):
    environment = {"PYTHONIOENCODING": encoding}
    process = start_cli("bias", "--help", env=environment, encoding=encoding)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "sigma" in output


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_prints_in_any_encoding(encoding, command):
    assert "Usage" in get_output(encoding, *command, "--help")


def test_list_prints_in_any_encoding(encoding):
    assert "beta-wide" in get_output(encoding, "list")


def test_bias_prints_the_same_numbers_in_any_encoding(encoding):
    arguments = ["bias", "--loc", -0.5, "--distribution", "clipped"]
    utf8_text = get_output("utf-8", *arguments)
    text = get_output(encoding, *arguments)
    assert "\\" not in text
    assert text.count("-") == utf8_text.count("-") + utf8_text.count("−")

    csv_text = get_output(encoding, *arguments, "--csv")
    assert csv_text == get_output("utf-8", *arguments, "--csv")
    assert not pd.read_csv(io.StringIO(csv_text)).empty


def test_pick_prints_text_and_valid_json(encoding):
    arguments = ["pick", "tests.envs:Rover-v0"]
    choice = json.loads(get_output(encoding, *arguments, "--json"))
    assert choice == json.loads(get_output("utf-8", *arguments, "--json"))
    assert choice["code"].splitlines()[0] in get_output(encoding, *arguments)


def test_diagnose_prints_in_any_encoding(encoding, tmp_path):
    PPO("MlpPolicy", "Pendulum-v1", seed=0).save(tmp_path / "model.zip")
    arguments = ["diagnose", tmp_path / "model.zip", "--env", "Pendulum-v1", "--episodes", 2]
    assert "spread" in get_output(encoding, *arguments)


def test_a_study_prints_from_python_and_from_the_command_line(encoding, tmp_path, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        results = run_study(GREEK_STUDY, tmp_path, workers=1)
    assert stream.errors == "strict"
    assert "λ-clipped" in results["distribution"].tolist()
    assert "\\u03bb-clipped" in stream.buffer.getvalue().decode(encoding)

    study_path = write_study(tmp_path, GREEK_STUDY)
    assert "\\u03bb-clipped" in get_output(encoding, "run", study_path, "--out", tmp_path)
    assert "\\u03bb-clipped" in get_output(encoding, "report", tmp_path)


@pytest.mark.parametrize(
    ("stream_encoding", "expected"),
    [
        ("utf-8", "σ = −1 ± 2, λ"),
        ("cp1252", "sigma = -1 ± 2, \\u03bb"),
        ("ascii", "sigma = -1 +/- 2, \\u03bb"),
    ],
)
def test_only_unencodable_characters_are_replaced(stream_encoding, expected, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), stream_encoding)
    monkeypatch.setattr(sys, "stdout", stream)
    create_console().print("σ = −1 ± 2, λ", end="")
    assert stream.buffer.getvalue().decode(stream_encoding) == expected


def test_a_one_step_run_imports_no_compiler(tmp_path):
    """Each of these would add a large fraction of the time that importing torch takes."""
    study = {"envs": "Pendulum-v1", "distributions": "tanh", "seeds": 1, "steps": 1}
    arguments = ["run", write_study(tmp_path, study), "--out", tmp_path]
    environment = {"PYTHONPROFILEIMPORTTIME": "1"}  # The fork server and the workers inherit it.
    process = start_cli(
        *arguments, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    output = process.communicate()[1]
    assert process.returncode == 0, output
    modules = [line.rpartition("|")[2].strip() for line in output.splitlines()]
    assert modules.count("torch.nn") == 2  # In the coordinator and in the fork server.
    assert {"torch._dynamo", "scipy.stats"}.intersection(modules) == set()
