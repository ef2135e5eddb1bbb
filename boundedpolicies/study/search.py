"""The Optuna ask-and-tell loop of a study's tuning.

Stored studies resume by replaying their search, so the sampler's settings and the order of the
calls to Optuna must not change.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import optuna
from optuna.trial import TrialState


@dataclass(eq=False)
class SearchTrial[Candidate]:
    """One candidate to evaluate. If neither `score` nor `failed` is set, it counts as pruned.

    Attributes:
        optuna_trial: For its number, intermediate reports and `should_prune`.
        candidate: What `suggest_candidate` returned for it.
        score: The final value, which the search maximises.
        failed: Whether the candidate could not be evaluated.
    """

    optuna_trial: optuna.Trial
    candidate: Candidate
    score: float | None = None
    failed: bool = False


def create_search(
    seed: int, random_trial_count: int, pruner: optuna.pruners.BasePruner | None = None
) -> optuna.Study:
    """Return an in-memory maximising TPE search whose first `random_trial_count` are random."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # constant_liar keeps the trials of one batch apart while none of them has a score.
    sampler = optuna.samplers.TPESampler(
        seed=seed, n_startup_trials=random_trial_count, constant_liar=True
    )
    return optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)


def iterate_trial_batches[Candidate](
    search: optuna.Study,
    suggest_candidate: Callable[[optuna.Trial], Candidate],
    get_batch_size: Callable[[], int],
) -> Iterator[list[SearchTrial[Candidate]]]:
    """Yield batches of trials, and tell `search` each batch's results when the next is requested.

    Args:
        search: From `create_search`.
        suggest_candidate: Draws a candidate's parameters from a trial.
        get_batch_size: Called before each batch. A size below 1 ends the search.
    """
    while (batch_size := get_batch_size()) > 0:
        optuna_trials = [search.ask() for _ in range(batch_size)]
        batch = [SearchTrial(trial, suggest_candidate(trial)) for trial in optuna_trials]
        yield batch
        for trial in batch:
            if trial.failed:
                search.tell(trial.optuna_trial, state=TrialState.FAIL)
            elif trial.score is None:
                search.tell(trial.optuna_trial, state=TrialState.PRUNED)
            else:
                search.tell(trial.optuna_trial, trial.score)
