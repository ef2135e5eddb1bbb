"""A family and a spread for each action dimension, and families from a user's own file."""

import io
import json

import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from torch.distributions import kl_divergence

from boundedpolicies import Beta, TanhGaussian
from boundedpolicies.diagnose import diagnose
from boundedpolicies.engines.algorithms import ALGORITHMS
from boundedpolicies.heads import Head
from boundedpolicies.sb3 import BoundaryCallback, export_module
from boundedpolicies.sb3.agent import Agent
from boundedpolicies.study import run_study
from tests.envs import TargetEnv
from tests.models import OFF_POLICY, compute_action_error, make_model
from tests.studies import TINY, write_study

MIXED_FAMILIES = ["clipped", "beta", "tanh", "clipped"]
BOX = ([-1, 0, 2, -5], [1, 10, 2, -3])


def test_mixed_statistics_match_each_dimensions_family():
    outputs = torch.randn(2, 5, 4).double()
    actions = torch.rand(5, 4).double()

    def compute_statistics(head, indices):
        distribution = head.create_distribution(*outputs[..., indices])
        other = head.create_distribution(*outputs[..., indices] / 2)
        statistics = [
            distribution.mean,
            distribution.stddev,
            distribution.entropy_at(0.1),
            distribution.log_likelihood(actions[:, indices], 1e-6),
            kl_divergence(distribution, other),
        ]
        return torch.stack(statistics)

    expected = [
        compute_statistics(Head(name), [index]) for index, name in enumerate(MIXED_FAMILIES)
    ]
    torch.testing.assert_close(
        compute_statistics(Head(MIXED_FAMILIES), slice(None)), torch.cat(expected, -1)
    )


@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
def test_each_dimension_starts_at_its_own_spread(algorithm):
    model = make_model(
        algorithm,
        TargetEnv(*BOX),
        distribution=MIXED_FAMILIES,
        spread=np.array([0.05, 0.01, 1, 0.002]),
    )
    for parameter in Agent(model.policy).location_layer.parameters():
        torch.nn.init.zeros_(parameter)
    actions, _ = model.predict(np.zeros((20_000, 1), np.float32))
    np.testing.assert_allclose(actions.std(0), [0.1, 0.1, 0, 0.004], rtol=0.03)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_mixed_policy_trains_saves_exports_and_is_diagnosed(algorithm):
    env = TargetEnv(*BOX)
    model = make_model(algorithm, env, distribution=MIXED_FAMILIES, spread=[0.2, 0.2, 0.5, 0.15])
    model.learn(400 if algorithm in OFF_POLICY else 1500, BoundaryCallback(100))
    file = io.BytesIO()
    model.save(file)
    assert compute_action_error(type(model).load(file), env) < 0.02
    module = export_module(model)
    if algorithm in ("sac", "ppo"):
        observations = torch.linspace(-1, 1, 5).unsqueeze(1)
        torch.testing.assert_close(
            torch.export.export(module, (observations,)).module()(observations),
            module(observations),
        )
    diagnosis = diagnose(model, lambda: TargetEnv(*BOX), episodes=2)
    assert (diagnosis.distribution, len(diagnosis.dimensions)) == ("clipped+beta+tanh+clipped", 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distribution": MIXED_FAMILIES[:3]}, "distribution has 3 entries, but there are 4"),
        ({"spread": [0.1]}, "spread has 1 entries"),
        ({"distribution": MIXED_FAMILIES, "spread": [0.1, 0.2]}, "have 2 and 4"),
        ({"distribution": []}, "one entry for each"),
        (
            {"distribution": [*MIXED_FAMILIES[:3], "betta"]},
            "dimension 3: Unknown distribution 'betta'",
        ),
        ({"distribution": MIXED_FAMILIES, "spread": 1e-5}, "dimension 1: spread must be"),
        ({"spread": [0.1, None, 0.1, 0.1]}, "dimension 1: spread must be"),
        ({"distribution": "missing:Family"}, "Cannot import the distribution 'missing:Family'"),
        ({"distribution": torch.distributions.Normal}, "not a complete BoundedDistribution"),
        ({"distribution": "boundedpolicies.distributions:Squashed"}, "lacks log_tails"),
    ],
)
def test_errors_name_the_option_and_dimension(options, message):
    with pytest.raises(ValueError, match=message):
        make_model("sac", TargetEnv(*BOX), **{"distribution": "tanh"} | options)


def test_a_custom_family_class_is_saved_with_the_model():
    class Custom(TanhGaussian):
        pass

    model = make_model("sac", TargetEnv([0, 0], [1, 1]), distribution=[Custom, Beta]).learn(40)
    file = io.BytesIO()
    model.save(file)
    loaded = SAC.load(file)
    assert [cls.__name__ for cls in loaded.policy.head.families] == ["Custom", "Beta"]
    np.testing.assert_array_equal(*(m.predict([0], deterministic=True)[0] for m in (model, loaded)))


@pytest.mark.usefixtures("skip_reports")
def test_a_study_accepts_lists_and_a_local_family_module(tmp_path):
    module = tmp_path / "my_Families.py"
    module.write_text("from boundedpolicies import TanhGaussian\nclass Custom(TanhGaussian): pass")
    variants = {
        "mix": {
            "distribution": ["my_Families:Custom", "clipped"],
            "spread": [0.3, 0.01],
            "bounded_location": True,
        }
    }
    study = TINY | {
        "distributions": ["tanh", "my_Families:Custom", ["beta", "tanh"], "mix"],
        "variants": variants,
        "seeds": 1,
        "stack_size": 1,
    }
    study["env_kwargs"] = {"low": [0, 0], "high": [1, 1]}
    results = run_study(write_study(tmp_path, study), tmp_path / "out", workers=1, quiet=True)
    assert results["distribution"].tolist() == ["tanh", "my_Families:Custom", "beta+tanh", "mix"]
    assert results["engine"].eq("lockstep").all()
    assert results["return"][0] == results["return"][1]
    assert results["clips"].tolist() == [False, False, False, True]
    assert json.loads(results["options"][3]) == {"spread": [0.3, 0.01], "bounded_location": True}

    module.write_text(module.read_text().replace("pass", "log_scale_range = (-9.0, 1.0)"))
    with pytest.raises(ValueError, match="family my_Families:Custom has changed"):
        run_study(tmp_path / "study.toml", tmp_path / "out", quiet=True)
