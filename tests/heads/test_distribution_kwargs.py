"""`distribution_kwargs` in policies, saved models, keys and studies."""

import json
import pickle

import numpy as np
import pytest
import torch

from boundedpolicies.engines import Run
from boundedpolicies.errors import InputError
from boundedpolicies.execution.keys import compute_run_hash
from boundedpolicies.execution.rows import build_result_row
from boundedpolicies.heads import ActionBox, ActionHead, Head
from boundedpolicies.pick.code import format_program
from boundedpolicies.study.config import parse_study
from boundedpolicies.study.plan import plan_runs
from tests.devices import META, forbid_host_transfers
from tests.envs import TargetEnv
from tests.models import OFF_POLICY, ON_POLICY, make_model

OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]
LISTED_OPTIONS = {
    "distribution": ["discretized", "beta", "mixture", "clipped"],
    "distribution_kwargs": {"n_bins": 3, "n_components": 2},
}
BOX = ([0, 2, -1, -5], [10, 2, 1, -3])


def plan_variant(algorithm="ppo", **variant):
    study = {"envs": "Pendulum-v1", "distributions": "mine", "steps": 64, "algorithm": algorithm}
    (run,) = plan_runs(parse_study(study | {"variants": {"mine": variant}}))
    return run


@pytest.mark.parametrize("algorithm", ON_POLICY)
def test_each_family_of_a_list_takes_its_own_options(algorithm, tmp_path):
    env = TargetEnv(*BOX)
    model = make_model(algorithm, env, **LISTED_OPTIONS).learn(64)
    assert {action[0] for action in env.actions} == {0, 5, 10}
    assert [cls.get_options() for cls in model.policy.head.families] == [
        {"n_bins": 3},
        {},
        {"n_components": 2},
        {},
    ]
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy.pt")
    expected, _ = model.predict(OBSERVATIONS, deterministic=True)
    loaded_model = type(model).load(tmp_path / "model")
    loaded_policy = type(model.policy).load(tmp_path / "policy.pt")
    for loaded in (loaded_model, loaded_policy):
        np.testing.assert_array_equal(loaded.predict(OBSERVATIONS, deterministic=True)[0], expected)


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_off_policy_algorithms_take_a_mixture_and_refuse_a_discrete_family(algorithm, tmp_path):
    options = {"distribution": "mixture", "distribution_kwargs": {"n_components": 2}}
    make_model(algorithm, **options).learn(33).actor.save(tmp_path / "actor.pt")
    actor = type(make_model(algorithm, distribution="tanh").actor).load(tmp_path / "actor.pt")
    assert actor.head.distribution_kwargs == {"n_components": 2}
    assert actor.extra_output_layer.bias.any()
    with pytest.raises(InputError, match="cannot use the distribution 'discretized', because"):
        make_model(algorithm, TargetEnv(*BOX), **LISTED_OPTIONS)


def test_the_options_of_a_constant_dimension_are_ignored():
    options = {"distribution": ["discretized", "tanh"], "distribution_kwargs": {"n_bins": 3}}
    model = make_model("ppo", TargetEnv([2, -1], [2, 1]), **options)
    assert model.predict(OBSERVATIONS)[0][:, 0].tolist() == [2] * 9


def test_a_discrete_policy_in_a_wide_box_starts_at_zero_and_explores_the_next_bins():
    policy = make_model("ppo", TargetEnv(-50, 150), distribution="discretized").policy
    distribution = policy.get_unit_distribution(torch.zeros(1, 1))
    assert distribution.mode.item() == pytest.approx(-0.5)
    assert distribution.stddev.item() == pytest.approx(2 / 40, rel=0.03)


def test_weights_are_refused_by_a_policy_with_other_options():
    models = [
        make_model(
            "ppo", distribution="discretized", distribution_kwargs=options, learn_spread=False
        )
        for options in ({"n_bins": 3}, {"n_bins": 5})  # Their layers have the same shapes.
    ]
    with pytest.raises(RuntimeError, match=r"n_bins=3.*n_bins=5"):
        models[1].policy.load_state_dict(models[0].policy.state_dict())


def test_equivalent_options_are_equal_and_do_not_follow_the_callers_dict():
    options = {"n_bins": np.int64(5)}
    head = Head("discretized", distribution_kwargs=options)
    options["n_bins"] = 7
    assert len({head, Head("discretized", distribution_kwargs={"n_bins": 5})}) == 1
    assert pickle.loads(pickle.dumps(head)) == head != Head("discretized")
    assert Head("discretized", distribution_kwargs={"n_bins": 41}) == Head("discretized")


def test_only_heads_with_the_same_classes_are_stacked():
    box = ActionBox(TargetEnv().action_space)
    options = [{}, {"spread": 0.1}, {"learn_spread": False}, {"distribution_kwargs": {"n_bins": 5}}]
    keys = [ActionHead(Head("discretized", **x), box).get_batch_key() for x in options]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_a_list_with_a_constant_dimension_transfers_no_data_after_its_first_call():
    box = ActionBox(TargetEnv(*BOX).action_space)
    head = ActionHead(Head(["mixture", "tanh", "clipped", "mixture"]), box).to(META)
    location = torch.zeros(5, 4, device=META)
    outputs = [location, location, torch.zeros(5, 4, head.output_count - 2, device=META)]
    box.insert_constant_dimensions(head.get_distribution(outputs).rsample())
    with forbid_host_transfers():
        actions = box.insert_constant_dimensions(head.get_distribution(outputs).rsample())
    assert actions.shape == (5, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distribution_kwargs": {"bins": 5}}, "bins=5, which 'discretized' does not take.*n_bins"),
        ({"distribution_kwargs": {"n_bins": 1}}, "n_bins must be .* but is 1"),
        ({"distribution_kwargs": 5}, "distribution_kwargs must be a dict .* but is 5"),
        ({"n_bins": 5}, r"Give n_bins=5 as distribution_kwargs=dict\(n_bins=5\)"),
        ({"distribution": "tanh", "distribution_kwargs": {"n_bins": 5}}, "'tanh' does not take"),
        ({"use_sde": True}, "use_sde=True cannot be used with the distribution 'discretized'"),
        ({"use_sde": True, "distribution": "mixture"}, "distribution 'mixture', because"),
        ({"bounds_penalty": 0.1}, "bounds_penalty=0.1 needs a family"),
    ],
)
def test_an_invalid_option_is_named_with_its_value(options, message):
    options = {"distribution": "discretized"} | options
    settings = {"use_sde": options.pop("use_sde", False)}
    with pytest.raises(InputError, match=message):
        make_model("ppo", settings=settings, **options)


@pytest.mark.parametrize(
    ("algorithm", "distribution", "options"),
    [
        ("ppo", "discretized", {"distribution_kwargs": {"n_bins": 5}}),
        ("ppo", "clipped", {"bounds_penalty": 1e-4}),
        ("sac", "clipped", {"inward_gradient": True}),
    ],
)
def test_a_variant_has_its_options_in_its_key_row_and_code(
    algorithm, distribution, options, tmp_path
):
    run = plan_variant(algorithm, distribution=distribution, **options)
    plain_run = Run(run.setup, Head(distribution, run.head.spread), run.seed)
    assert compute_run_hash(run) != compute_run_hash(plain_run)
    row = build_result_row(run, None, tmp_path)
    assert row["distribution"] == "mine"
    assert json.loads(row["options"]).items() >= options.items()
    scope = {"env": "Pendulum-v1"}
    exec(format_program(run, casts_observations=False), scope)
    assert scope["model"].policy.head == run.head


def test_options_at_their_defaults_leave_a_key_unchanged():
    defaults = {"bounds_penalty": 0, "inward_gradient": False, "distribution_kwargs": {}}
    run = plan_variant("sac", distribution="clipped", **defaults)
    assert run.head.options == {"distribution": "clipped", "spread": 0.5}


def test_a_study_refuses_an_environment_instance():
    with pytest.raises(InputError, match="envs: has an instance of TargetEnv, but each run"):
        parse_study({"envs": [TargetEnv()], "distributions": "tanh", "steps": 64})


def test_a_study_refuses_what_cannot_apply_before_training():
    with pytest.raises(InputError, match="cannot use the distribution 'discretized'"):
        plan_variant("sac", distribution="discretized")
    with pytest.raises(InputError, match=r"variants\.mine: distribution_kwargs has bins=5"):
        plan_variant(distribution="discretized", distribution_kwargs={"bins": 5})
    study = {"envs": "Pendulum-v1", "distributions": "clipped", "steps": 64}
    for misplaced in ({"bounds_penalty": 0.1}, {"hyperparameters": {"bounds_penalty": 0.1}}):
        with pytest.raises(InputError, match=r"bounds_penalty = 0\.1 .* \[variants\]"):
            parse_study(study | misplaced)
