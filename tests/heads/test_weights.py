"""State dicts hold only float tensors, and cannot be loaded into a policy of another family."""

import copy

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.sac.policies import Actor

from boundedpolicies.heads import Head
from tests.envs import TargetEnv, WideRangeEnv
from tests.models import make_model

OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


def test_state_dict_records_the_family(tmp_path):
    beta = make_model("sac", distribution="beta")
    stock = SAC("MlpPolicy", TargetEnv(), policy_kwargs={"net_arch": [16]})
    with pytest.raises(RuntimeError, match="Unexpected key"):
        stock.set_parameters(beta.get_parameters())
    for algorithm in ("sac", "ppo"):
        source, other = (make_model(algorithm, distribution=name) for name in ("beta", "tanh"))
        with pytest.raises(RuntimeError, match="belong to a 'beta' policy"):
            other.set_parameters(source.get_parameters())

    beta.actor.save(tmp_path / "actor.pth")
    assert type(beta.actor).load(tmp_path / "actor.pth").head == Head("beta")
    with pytest.raises(TypeError):
        Actor.load(tmp_path / "actor.pth")


@pytest.mark.parametrize(
    ("stock", "options", "distribution"),
    [(PPO, {}, "clipped-naive"), (SAC, {}, "beta"), (SAC, {"use_sde": True}, "tanh")],
)
def test_stock_weights_are_rejected_where_they_would_act_differently(stock, options, distribution):
    weights = stock(
        "MlpPolicy", TargetEnv(0, 9), policy_kwargs={"net_arch": [16]}, **options
    ).policy
    policy = make_model(stock.__name__.lower(), TargetEnv(0, 9), distribution=distribution).policy
    before = copy.deepcopy(policy.state_dict())
    with pytest.raises(RuntimeError, match="stock policy's"):
        policy.load_state_dict(weights.state_dict(), strict=False)
    torch.testing.assert_close(policy.state_dict(), before)
    hidden_weights = {
        name: tensor
        for name, tensor in weights.state_dict().items()
        if "latent_pi" in name or "mlp_" in name
    }
    assert not policy.load_state_dict(hidden_weights, strict=False).unexpected_keys


@pytest.mark.parametrize("algorithm", ["sac", "ppo", "recurrent-ppo"])
def test_a_perturbed_state_dict_loads(algorithm):
    policy = make_model(algorithm, TargetEnv(-9, 9), distribution="beta").policy
    changed = {name: (w + torch.rand_like(w)) / 2 for name, w in policy.state_dict().items()}
    policy.load_state_dict(changed)
    torch.testing.assert_close(policy.state_dict(), changed)
    # As in SB3's example of an evolution strategy.
    actor_weights = {name: w for name, w in changed.items() if "action" in name or "actor." in name}
    assert not policy.load_state_dict(actor_weights, strict=False).unexpected_keys


@pytest.mark.parametrize("spreads", [(None, 0.3), (0.3, None)])
def test_state_dict_records_the_units(spreads):
    source = make_model("ppo", WideRangeEnv(), distribution="tanh", spread=spreads[0])
    other = make_model("ppo", WideRangeEnv(), distribution="tanh", spread=spreads[1])
    other.set_parameters(source.learn(64).get_parameters())
    np.testing.assert_array_equal(
        *(m.predict(OBSERVATIONS, deterministic=True)[0] for m in (source, other))
    )
