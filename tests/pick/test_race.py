"""The whole decision procedure, on simulated returns whose truth is known."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boundedpolicies.heads import Head
from tests.pick.simulation import (
    CLAMPED,
    DEADBAND,
    NOISE_SAMPLERS,
    NULL_BUDGETS,
    STEPS,
    UNCLAMPED,
    Simulation,
    count_false_claims,
)

SMALL_BUDGET = 100
LARGE_BUDGET = 5000


def get_width(candidate, box_width):
    (low,), (high,) = candidate.action_range or ((0,), (box_width,))
    return high - low


def reward_any_range(candidate, fraction):
    return 10 if candidate.action_range else 3


@pytest.mark.parametrize("evidence", NULL_BUDGETS)
def test_identical_candidates_rarely_give_a_change(evidence):
    race_count = 20
    claim_count = sum(count_false_claims(evidence, noise, race_count) for noise in NOISE_SAMPLERS)
    assert claim_count <= 0.05 * race_count * len(NOISE_SAMPLERS)


def test_a_wide_box_is_narrowed_on_a_proxy_with_the_users_family_and_settings():
    def get_true_return(candidate, fraction):
        return reward_any_range(candidate, fraction) + (candidate.head.name == "beta")

    simulation = Simulation(get_true_return, [CLAMPED], "sac", scale=0.2)
    choice = simulation.pick(SMALL_BUDGET)
    assert (choice.answer, choice.evidence) == ("change", "proxy")
    assert (choice.distribution, choice.action_range) == ("tanh", ((-1,), (1,)))
    assert choice.effect.low < 7 < choice.effect.high
    assert (choice.code.setup.steps, choice.code.setup.hyperparameters) == (STEPS, {})
    assert "of a reduced setup" in choice.headline

    confirmed_choice = simulation.pick(10 * LARGE_BUDGET)
    assert (confirmed_choice.evidence, confirmed_choice.distribution) == ("confirmed", "beta")


def test_an_early_winner_that_loses_late_is_never_advised():
    def get_true_return(candidate, fraction):
        return 6 + fraction if candidate.head.spread == 0.1 else 1 + 9 * fraction**2

    early_choice = Simulation(get_true_return, scale=0.1).pick(SMALL_BUDGET)
    assert (early_choice.answer, early_choice.evidence) == ("keep", "proxy")
    assert (early_choice.effect.low > 0, early_choice.ranking["spread"][0]) == (True, 0.1)
    assert "Do not adopt it yet" in early_choice.reason
    for budget in (300, 1000, LARGE_BUDGET):
        assert Simulation(get_true_return, scale=0.1).pick(budget).answer == "keep"


def test_a_late_winner_is_confirmed_at_full_length():
    def get_true_return(candidate, fraction):
        return 10 + 4 * fraction * (candidate.head.name == "discretized")

    choice = Simulation(get_true_return, scale=0.3).pick(LARGE_BUDGET)
    assert (choice.answer, choice.evidence, choice.steps) == ("change", "confirmed", STEPS)
    assert (choice.distribution, choice.needed_seconds) == ("discretized", None)


def test_a_proxy_advises_no_range_that_limits_its_agents():
    def simulate_pick(min_free_width):
        return Simulation(
            lambda candidate, fraction: 12 / (1 + get_width(candidate, 200) / 50),
            [UNCLAMPED],
            "sac",
            scale=0.1,
            get_bound_mass=lambda candidate: 0.3 * (get_width(candidate, 200) < min_free_width),
        ).pick(SMALL_BUDGET)

    assert 2 <= get_width(simulate_pick(min_free_width=0), 200) < 10
    assert 10 <= get_width(simulate_pick(min_free_width=10), 200) < 40
    choice = simulate_pick(min_free_width=200)
    assert (choice.answer, choice.action_range) == ("keep", None)
    assert "may limit a trained agent" in choice.reason


def test_a_proxy_advises_no_small_gain_and_no_removal_of_a_deadband():
    small_gain = Simulation(lambda x, _: 10 + bool(x.action_range), [CLAMPED], "sac", scale=0.05)
    deadband = Simulation(reward_any_range, [DEADBAND], scale=0.05)
    for simulation in (small_gain, deadband):
        choice = simulation.pick(SMALL_BUDGET)
        assert (choice.answer, choice.effect.low > 0) == ("keep", True)
        assert simulation.pick(choice.needed_seconds).answer == "change"


def test_keep_states_a_resolution_that_follows_the_noise():
    precise_choice = Simulation(scale=0.01).pick(SMALL_BUDGET)
    assert precise_choice.resolution == pytest.approx(0.05)
    assert "no change that was tried gains more than 5% (0.5" in precise_choice.headline
    assert precise_choice.headline.endswith(f"after {precise_choice.steps:,} steps.")
    noisy_choice = Simulation(scale=3).pick(SMALL_BUDGET)
    assert (noisy_choice.answer, noisy_choice.resolution > 0.1) == ("keep", True)


def test_the_budget_is_too_small_only_if_longer_runs_could_learn():
    simulation = Simulation(lambda candidate, fraction: 0, scale=0)
    choice = simulation.pick(SMALL_BUDGET)
    assert (choice.answer, len(choice.ranking)) == ("budget too small", 10)
    choice = simulation.pick(LARGE_BUDGET)
    assert (choice.answer, choice.evidence, choice.resolution) == ("keep", "confirmed", None)
    assert "train longer" in choice.headline


def test_halving_gives_the_survivors_more_steps_and_seeds():
    simulation = Simulation(lambda x, _: 10 + 3 * (x.head.name == "beta"), scale=0.1)
    choice = simulation.pick(125)
    best, *_, worst = choice.ranking.itertuples()
    assert len(choice.ranking) == len(simulation.candidates) + 1
    assert (best.distribution, best.seeds, worst.seeds) == ("beta", 4, 1)
    assert best.steps > 7 * worst.steps
    assert len(choice.dropped) == len(simulation.candidates) - 2


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(15, 3000), st.sampled_from(["ppo", "sac"]))
def test_with_accurate_timings_a_test_finishes_within_the_budget(budget, algorithm):
    simulation = Simulation(algorithm=algorithm)
    choice = simulation.pick(budget)
    assert not simulation.was_cut_off
    assert (choice.answer, choice.effect is None) == ("keep", False)


def test_the_deadline_loses_neither_the_earlier_test_nor_the_checkpoints():
    simulation = Simulation(reward_any_range, [CLAMPED], "sac", scale=0.2, slowdown=1.5)
    choice = simulation.pick(SMALL_BUDGET)
    assert (simulation.was_cut_off, choice.answer) == (True, "change")
    held_out_steps = {steps for key, steps in simulation.checkpoints.items() if key[1] >= 100}
    assert min(held_out_steps) > choice.steps
    simulation.slowdown = 1
    assert simulation.pick(SMALL_BUDGET).steps > max(held_out_steps)


def test_a_deadline_before_any_test_still_gives_a_ranking():
    simulation = Simulation(slowdown=12)
    choice = simulation.pick(SMALL_BUDGET)
    assert (choice.answer, choice.evidence, choice.effect) == ("keep", "unconfirmed", None)
    assert len(choice.ranking) == len(simulation.candidates) + 1


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_later_call_goes_on_from_an_earlier_one(algorithm):
    simulation = Simulation(algorithm=algorithm)
    first_choice = simulation.pick(SMALL_BUDGET)
    first_checkpoints = dict(simulation.checkpoints)
    repeated_choice = simulation.pick(0.01)
    assert repeated_choice.effect == first_choice.effect
    assert simulation.checkpoints == first_checkpoints

    second_choice = simulation.pick(2 * SMALL_BUDGET)
    assert second_choice.steps > Simulation(algorithm=algorithm).pick(2 * SMALL_BUDGET).steps
    assert all(simulation.checkpoints[key] >= steps for key, steps in first_checkpoints.items())


def test_a_later_call_that_cannot_test_its_new_leader_keeps_the_earlier_answer():
    def get_true_return(candidate, fraction):
        return 10 + 5 * (candidate.head.name == "mixture")

    simulation = Simulation(get_true_return, scale=0.1)
    *first_candidates, mixture = simulation.candidates
    simulation.candidates = first_candidates
    first_choice = simulation.pick(SMALL_BUDGET)
    simulation.candidates = [*first_candidates, mixture]
    second_choice = simulation.pick(12)
    assert "mixture" in set(second_choice.ranking["distribution"])
    assert (second_choice.steps, second_choice.effect) == (first_choice.steps, first_choice.effect)


def test_a_correction_of_scale_that_starts_slowly_is_not_eliminated():
    def get_true_return(candidate, fraction):
        is_correction = candidate.action_range and candidate.head == Head("tanh")
        return 2 + 100 * fraction if is_correction else 6

    choice = Simulation(get_true_return, [CLAMPED], "sac", scale=0.1).pick(SMALL_BUDGET)
    assert (choice.answer, choice.distribution) == ("change", "tanh")
