"""Plugins, as real installed distributions on the import path."""

import pytest
from stable_baselines3 import SAC

from boundedpolicies import families, family
from boundedpolicies.heads import registry
from tests.envs import TargetEnv
from tests.models import make_model


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def install_plugin(package, entry, source):
        metadata = tmp_path / f"{package}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0")
        (metadata / "entry_points.txt").write_text(
            f"[boundedpolicies.families]\n{entry} = {package}:Family"
        )
        (tmp_path / f"{package}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        registry._discover_plugins.cache_clear()
        return metadata

    yield install_plugin
    registry._discover_plugins.cache_clear()


VALID_SOURCE = "from boundedpolicies import Beta\nclass Family(Beta): pass"


@pytest.mark.parametrize(
    ("package", "source", "message"),
    [
        ("raises", "1 / 0", "broken: ZeroDivisionError"),
        ("not_a_class", "Family = 3", "not a complete"),
    ],
)
def test_a_broken_plugin_does_not_affect_other_families(install_plugin, package, source, message):
    install_plugin(package, "bad", source)
    with pytest.warns(UserWarning, match=message):
        assert families().keys() >= {"tanh", "student", "kumaraswamy"}
    with pytest.raises(ValueError, match=message):
        family("bad")


def test_a_plugin_cannot_override_a_registered_name(install_plugin):
    install_plugin("shadows_built_in", "tanh", VALID_SOURCE)
    install_plugin("shadows_plugin", "student", VALID_SOURCE)
    with pytest.warns(UserWarning, match="built-in"), pytest.raises(ValueError, match="Both"):
        family("student")
    assert family("tanh").__name__ == "TanhGaussian"


def test_a_model_names_its_missing_family(install_plugin, tmp_path):
    metadata = install_plugin("acme_families", "fancy", VALID_SOURCE)
    model = make_model("sac", distribution="Fancy")
    assert vars(model.action_space).keys() == vars(TargetEnv().action_space).keys()
    model.save(tmp_path / "model")
    assert SAC.load(tmp_path / "model").policy.distribution == "fancy"
    (metadata / "entry_points.txt").unlink()
    registry._discover_plugins.cache_clear()
    with pytest.raises(ValueError, match=r"'Fancy'.*plugin.*install"):
        SAC.load(tmp_path / "model")
