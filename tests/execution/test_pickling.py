"""Whatever cannot pass between processes gives a prompt error, locally and on Dask."""

import contextlib
import pickle
import threading

import gymnasium as gym
import pytest
from distributed import LocalCluster

from boundedpolicies.errors import InputError
from boundedpolicies.execution.cluster import DaskPool
from boundedpolicies.execution.pool import LocalPool, Worker
from boundedpolicies.study import run_study
from tests.execution.helpers import run_job
from tests.studies import TINY


@pytest.fixture(scope="module")
def dask_address():
    with LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        processes=False,
        protocol="tcp",
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(params=["local", "dask"])
def scheduler(request):
    return request.getfixturevalue("dask_address") if request.param == "dask" else None


@pytest.fixture
def pool(scheduler):
    with contextlib.closing(DaskPool(scheduler) if scheduler else LocalPool(1)) as pool:
        yield pool


def create_unloadable_object():
    class Unloadable:
        def __reduce__(self):
            return __import__, ("module_missing_here",)

    return Unloadable()


def test_an_unpicklable_factory_is_refused_by_name(scheduler, tmp_path):
    lock = threading.Lock()

    def make_locked_env():
        with lock:
            return gym.make("Pendulum-v1")

    with pytest.raises(InputError, match=r"make_locked_env.* cannot be pickled.*lock"):
        run_study(TINY | {"envs": [make_locked_env]}, tmp_path / "out", scheduler=scheduler)
    assert not (tmp_path / "out").exists()


def test_a_factory_that_the_worker_cannot_unpickle_is_refused(scheduler, tmp_path):
    unloadable = create_unloadable_object()

    def make_env():
        return unloadable and gym.make("Pendulum-v1")

    with pytest.raises(InputError, match=r"cannot unpickle.*module_missing_here"):
        run_study(TINY | {"envs": [make_env]}, tmp_path, scheduler=scheduler, quiet=True)


def test_an_unpicklable_job_is_refused(pool, tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"The job cannot be pickled.*lock"):
        run_job(pool, lambda *_: [lock], tmp_path)


def test_an_unpicklable_result_ends_its_job(pool, tmp_path):
    values, ended = run_job(pool, lambda *_: [1, [bytes(2**20), threading.Lock()]], tmp_path)
    assert values == [1]
    assert "cannot pickle result 1" in ended.error
    assert not ended.is_worker_lost


def test_a_result_that_the_coordinator_cannot_unpickle_raises(pool, tmp_path):
    def work(*_):
        class Unloadable:
            def __reduce__(self):
                return __import__, ("module_missing_here",)

        yield Unloadable()

    with pytest.raises(pickle.UnpicklingError, match=r"result 0.*module_missing_here"):
        run_job(pool, work, tmp_path)


def test_an_exception_in_a_relay_thread_reaches_the_caller(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError("in the relay")

    monkeypatch.setattr(Worker, "run_job", fail)
    with pytest.raises(MemoryError, match="in the relay"):
        run_study(TINY, tmp_path, quiet=True)


def test_an_exception_in_a_dask_task_reaches_the_caller(dask_address, tmp_path, monkeypatch):
    monkeypatch.setattr(Worker, "run_job", lambda *_: 1 / 0)
    with pytest.raises(InputError, match="ZeroDivisionError"):
        run_study(TINY, tmp_path, scheduler=dask_address, quiet=True)
