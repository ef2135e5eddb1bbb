"""The manual's examples run, and its tables are those of the committed results."""

import re
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from stable_baselines3 import PPO, SAC

from boundedpolicies.study.config import parse_study
from boundedpolicies.study.plan import plan_runs
from docs.publish import pages
from docs.publish.texts import render_pages

from .studies import ROOT

PAGES = sorted([*pages.PAGES, ROOT / "studies/README.md"])
TRAINING_STEPS = 102


def extract_blocks(page, language):
    pattern = rf"^```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def extract_runnable_examples(page):
    return [block for block in extract_blocks(page, "python") if not block.startswith("# Untested")]


def check_readme(scope, _output):
    model = scope["model"]
    assert (model.policy.head.name, model.num_timesteps) == ("beta", TRAINING_STEPS)


def check_bias_page(scope, output):
    assert set(scope["exact"].estimators["loc"]) == {0.0, 0.9}
    assert "stochastic_return" in output


def check_choosing_page(scope, _output):
    model = scope["model"]
    assert (type(model), model.gamma, model.env.envs[0].unwrapped.g) == (PPO, 0.9, 5)


def check_diagnose_page(scope, _output):
    assert len(scope["diagnosis"].dimensions) == 1
    assert Path("actions.png").read_bytes().startswith(b"\x89PNG")


def check_distributions_page(scope, _output):
    assert scope["action"].abs().max() <= 1
    # The first Gaussian is symmetric in the box, so its entropy is stationary in `loc`.
    centred_gradient, shifted_gradient = scope["loc"].grad.tolist()
    assert centred_gradient == pytest.approx(0, abs=1e-6)
    assert abs(shifted_gradient) > 0.1


def check_how_to_page(scope, _output):
    assert scope["log_likelihood"].shape == (64, 1)
    assert scope["log_likelihood"].isfinite().all()
    torch.testing.assert_close(scope["torque"], 2 * scope["distribution"].deterministic)


def check_plugins_page(scope, _output):
    assert not scope["family"]("student").__module__.startswith("boundedpolicies.")


def check_reports_page(scope, output):
    assert scope["summary"]["verdict"].dropna().tolist() == ["worse"]
    assert "lower" in output


def check_sb3_page(scope, _output):
    assert scope["converted"].policy.head.name == "beta"
    assert scope["env"].action_space.high.tolist() == pytest.approx([1, 1, 0.2])
    observations = torch.rand(5, 3)
    expected_actions, _ = scope["model"].predict(observations.numpy(), deterministic=True)
    actions = scope["program"].module()(observations).detach().numpy()
    assert actions == pytest.approx(expected_actions, abs=1e-5)
    assert Path("pendulum.onnx").stat().st_size > 0


def check_studies_page(scope, _output):
    runs = scope["results"][["distribution", "seed"]].itertuples(index=False, name=None)
    assert sorted(runs) == [("clipped", 0), ("clipped", 1), ("tanh", 0), ("tanh", 1)]
    assert Path("out/heavy/results.csv").exists()


def check_vector_envs_page(scope, _output):
    assert scope["results"]["status"].tolist() == ["ok"] * 4
    actions, _ = scope["beta_model"].predict(scope["env"].reset())
    assert scope["env"].step(actions)[0].shape == (1, 3)
    assert scope["model"].n_envs == 8


#: For each page, a check of the variables, the printed output and the files of its examples.
EXAMPLE_CHECKS = {
    "README.md": check_readme,
    "bias.md": check_bias_page,
    "choosing.md": check_choosing_page,
    "diagnose.md": check_diagnose_page,
    "distributions.md": check_distributions_page,
    "how-to.md": check_how_to_page,
    "plugins.md": check_plugins_page,
    "reports.md": check_reports_page,
    "sb3.md": check_sb3_page,
    "studies.md": check_studies_page,
    "vector-envs.md": check_vector_envs_page,
}
# The tutorial needs its full training length, so .ci/run executes it.
EXAMPLE_PAGES = [
    page for page in PAGES if extract_runnable_examples(page) and page.name != "tutorial.md"
]


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_python_examples_give_the_expected_results(page, tmp_path, monkeypatch, capsys):
    for algorithm in (SAC, PPO):

        def learn_with_fewer_steps(self, _steps, learn=algorithm.learn, **options):
            return learn(self, TRAINING_STEPS, **options)

        monkeypatch.setattr(algorithm, "learn", learn_with_fewer_steps)
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in extract_runnable_examples(page):
        exec(block, scope)
    EXAMPLE_CHECKS[page.name](scope, capsys.readouterr().out)


def test_every_check_has_a_page_with_examples():
    assert {page.name for page in EXAMPLE_PAGES} == EXAMPLE_CHECKS.keys()


def test_study_files_are_valid():
    blocks = [block for page in PAGES for block in extract_blocks(page, "toml")]
    texts = [block for block in blocks if block.startswith("envs")]
    texts += [path.read_text("utf-8") for path in ROOT.glob("studies/**/study.toml")]
    for pattern, package in (("dm_control/", "dm_control"), ("LunarLander|BipedalWalker", "Box2D")):
        if not find_spec(package):
            texts = [text for text in texts if not re.search(pattern, text)]
    assert all(plan_runs(parse_study(tomllib.loads(text))) for text in texts)


def test_relative_link_targets_exist():
    broken_links = [
        (page.name, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
        if not (page.parent / link).exists()
    ]
    assert broken_links == []


def test_published_tables_and_numbers_are_current():
    texts = render_pages()
    assert [path.name for path, text in texts.items() if path.read_text("utf-8") != text] == []


def test_placeholders_are_filled_by_name(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    monkeypatch.setattr(pages, "PAGES", [page])
    page.write_text("At <!-- speed -->1<!-- end -->×:\n<!-- table -->\nold\n<!-- end -->", "utf-8")
    text = pages.fill_placeholders({"speed": 12.5, "table": "\nnew\n"})[page]
    assert text == "At <!-- speed -->12.5<!-- end -->×:\n<!-- table -->\nnew\n<!-- end -->"
    with pytest.raises(KeyError, match="table"):
        pages.fill_placeholders({"speed": 2})


def test_no_placeholder_starts_a_line_of_prose():
    pattern = re.compile(r"(?m)^[ -]*<!--.*?-->.")  # Markdown would parse such a line as HTML.
    assert [page.name for page in PAGES if pattern.search(page.read_text("utf-8"))] == []
