"""Runs jobs on a pool, and finds the worker processes of a coordinator."""

import psutil

from boundedpolicies.execution.messages import Job, JobEnded, JobResult, Options
from tests.studies import wait_until


def run_job(pool, work, directory, **options):
    """The values that `work` yields in a worker of `pool`, and the job's `JobEnded`."""
    pool.submit(0, Job(work, [], Options(directory, **options)))
    values = []
    while True:
        _, message = wait_until(pool.receive)
        if isinstance(message, JobResult):
            values.append(message.value)
        if isinstance(message, JobEnded):
            return values, message


def get_fork_server(pid=None):
    """The fork server of the process `pid`, by default this one."""
    children = psutil.Process(pid).children()
    running = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    (server,) = [child for child in running if "fork_server" in " ".join(child.cmdline())]
    return server


def get_workers(pid=None):
    return [worker for monitor in get_fork_server(pid).children() for worker in monitor.children()]
