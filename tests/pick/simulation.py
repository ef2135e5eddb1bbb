"""Races on simulated returns and a simulated clock, whose truth is known."""

import math

import numpy as np
from gymnasium.spaces import Box

from boundedpolicies.environments import Task
from boundedpolicies.errors import DeadlineError
from boundedpolicies.pick.answer import create_choice
from boundedpolicies.pick.candidate import Candidate
from boundedpolicies.pick.control import create_control_run
from boundedpolicies.pick.extrapolation import ExtrapolationRule
from boundedpolicies.pick.probe import Dimension
from boundedpolicies.pick.proxy import create_fidelities
from boundedpolicies.pick.race import Race
from boundedpolicies.pick.space import create_candidates
from boundedpolicies.pick.stage import Scores
from tests.envs import TargetEnv

STEPS = 100_000
SECONDS_PER_STEP = 1e-4
SECONDS_PER_EVALUATION = 0.2
#: How many times as long an off-policy step takes with the user's own networks.
FULL_SIZE_FACTOR = 20

UNIT = Dimension((-1, 1), (-1, 1), (-0.5, 0, 0.5))
CLAMPED = Dimension((-30, 30), (-1, 1), (-0.5, 0, 0.5))
UNCLAMPED = Dimension((-100, 100), (-100, 100), (-0.1, 0, 0.1))
DEADBAND = Dimension((-1, 1), (0, 1), (0.2, 0.5, 0.9))
NOISE_SAMPLERS = {
    "skewed": lambda rng: 1 - rng.exponential(),
    "heavy-tailed": lambda rng: rng.standard_t(2),
    "all or nothing": lambda rng: -5.0 * (rng.random() < 0.2),
}


def create_search(dimensions, algorithm, heads=(), agent=None, **hyperparameters):
    """Return the control's run, the rule and the candidates for a box with `dimensions`."""
    task = Task("simulated", TargetEnv)
    low, high = np.float32([dimension.bounds for dimension in dimensions]).T
    vars(task)["spaces"] = (Box(-1, 1), Box(low, high))
    control = create_control_run(task, algorithm, hyperparameters, STEPS)
    harmless_ranges = agent.ranges if agent else ()
    rule = ExtrapolationRule(control.setup, Candidate(control.head), dimensions, harmless_ranges)
    return control, rule, create_candidates(control, dimensions, heads, rule, agent)


class Simulation:
    """A `StageEvaluator`. A run's return is its true return, a seed effect and noise.

    Args:
        get_true_return: A function of a candidate and the fraction of `STEPS` that it has trained.
            A random policy returns 0.
        get_bound_mass: A function of a candidate.
        slowdown: Training takes this many times as long as is estimated.
    """

    def __init__(
        self,
        get_true_return=lambda candidate, fraction: 10,
        dimensions=(UNIT,),
        algorithm="ppo",
        *,
        seed=0,
        noise="skewed",
        scale=1,
        get_bound_mass=lambda candidate: 0,
        slowdown=1,
    ):
        self.get_true_return = get_true_return
        self.get_bound_mass = get_bound_mass
        self.dimensions = dimensions
        self.algorithm = algorithm
        self.control, self.rule, self.candidates = create_search(dimensions, algorithm)
        self.slowdown = slowdown
        self.rng = np.random.default_rng(seed)
        self.sample_noise = NOISE_SAMPLERS[noise]
        self.scale = scale
        self.noise_by_key = {}
        self.results = {}
        self.checkpoints = {}
        self.remaining_seconds = 0
        self.was_cut_off = False

    def pick(self, budget_seconds):
        """Return the choice of one call, which finds the runs of earlier ones."""
        self.remaining_seconds = budget_seconds
        fidelities = create_fidelities(self.control.setup)
        race = Race(self, Candidate(self.control.head), self.candidates, fidelities, self.rule)
        race.run()
        return create_choice(race, self.control, lambda run: run, budget_seconds, True)

    def get_step_seconds(self, stage):
        is_full_size = self.algorithm != "ppo" and not stage.fidelity.is_reduced
        return SECONDS_PER_STEP * (FULL_SIZE_FACTOR if is_full_size else 1)

    def get_pending_keys(self, stage):
        is_reduced = stage.fidelity.is_reduced
        keys = [(entry, seed, is_reduced) for entry in stage.candidates for seed in stage.seeds]
        return [key for key in keys if (key, stage.steps) not in self.results]

    def estimate_seconds(self, stage):
        step_counts = [
            stage.steps - self.checkpoints.get(key, 0) for key in self.get_pending_keys(stage)
        ]
        if step_counts and (min(step_counts) < 0 or not self.remaining_seconds):
            return math.inf
        training_seconds = self.get_step_seconds(stage) * sum(step_counts)
        return training_seconds + SECONDS_PER_EVALUATION * len(step_counts)

    def draw_noise(self, key):
        if key not in self.noise_by_key:
            self.noise_by_key[key] = self.scale * self.sample_noise(self.rng)
        return self.noise_by_key[key]

    def train(self, stage):
        seconds = self.slowdown * self.estimate_seconds(stage)
        assert seconds < math.inf
        fraction = min(1, self.remaining_seconds / seconds) if seconds else 1
        self.remaining_seconds = max(0, self.remaining_seconds - seconds)
        for key in self.get_pending_keys(stage):
            first_step = self.checkpoints.get(key, 0)
            self.checkpoints[key] = first_step + int(fraction * (stage.steps - first_step))
            if fraction == 1:
                candidate, seed, _ = key
                noise = self.draw_noise(seed) + self.draw_noise((key, stage.steps))
                true_return = self.get_true_return(candidate, stage.steps / STEPS)
                self.results[key, stage.steps] = true_return + noise
        if fraction < 1:
            self.was_cut_off = True
            raise DeadlineError

    def get_scores(self, stage):
        scores = {}
        for candidate in stage.candidates:
            is_reduced = stage.fidelity.is_reduced
            keys = [((candidate, seed, is_reduced), stage.steps) for seed in stage.seeds]
            if returns := [self.results[key] for key in keys if key in self.results]:
                masses = np.full((2, len(self.dimensions)), self.get_bound_mass(candidate))
                scores[candidate] = Scores(np.array(returns), np.zeros(len(returns)), masses)
        return scores


#: For each kind of evidence, a budget that gives it.
NULL_BUDGETS = {"proxy": 300, "confirmed": 100_000}


def count_false_claims(evidence, noise, race_count):
    """Count the races among identical candidates that answer "change".

    The box is too wide, so that a proxy is allowed to advise a change.
    """
    claim_count = 0
    for seed in range(race_count):
        simulation = Simulation(dimensions=[CLAMPED], algorithm="sac", seed=seed, noise=noise)
        choice = simulation.pick(NULL_BUDGETS[evidence])
        assert choice.evidence == evidence
        claim_count += choice.answer == "change"
    return claim_count
