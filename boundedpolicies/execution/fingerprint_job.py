"""The job that computes fingerprints in a worker. Importing it does not import Optuna."""

from collections.abc import Iterator, Sequence

from ..engines import Run, Supervisor
from ..environments.fingerprint import FamilyRequest, Fingerprint, FingerprintResult, TaskRequest
from .keys import get_subjects


def create_request(
    subject: str, run: Run, stored: Sequence[Fingerprint]
) -> TaskRequest | FamilyRequest:
    """Return the request for `subject`, which is the task of `run` or one of its families."""
    if subject == get_subjects(run)[0]:
        return TaskRequest.create(run.setup.task, run.setup.hyperparameters, stored)
    family_index = run.head.names.index(subject.partition(" ")[2])
    return FamilyRequest.create(run.head.base_families[family_index], stored)


def compute_fingerprints(
    requests: Sequence[TaskRequest | FamilyRequest],
    with_rollout: bool,
    _runs: list[Run],
    supervisor: Supervisor,
) -> Iterator[FingerprintResult]:
    """Yield the result of each request. With the first two arguments bound, it is a job's work."""
    for request in requests:
        supervisor.send_heartbeat()
        if isinstance(request, TaskRequest):
            yield request.compute(with_rollout, supervisor.send_heartbeat)
        else:
            yield request.compute()
