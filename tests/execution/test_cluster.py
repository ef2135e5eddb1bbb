"""A real Dask cluster, PostgreSQL server and dashboard, all on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import threading
import urllib.request
import uuid
from wsgiref.simple_server import make_server

import optuna
import optuna_dashboard
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from sqlalchemy import NullPool, create_engine, make_url

from boundedpolicies.errors import InputError
from boundedpolicies.execution.cluster import DaskPool
from boundedpolicies.execution.ledger import Ledger
from boundedpolicies.study import read_results, run_study
from tests.execution.helpers import get_workers
from tests.studies import (
    MEASURES,
    TINY,
    read_trials,
    start_cli,
    start_gated_study,
    wait_for_exit,
    wait_until,
    write_study,
)

POSTGRES = os.environ.get("BOUNDEDPOLICIES_TEST_POSTGRES")


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture
def cluster(tmp_path):
    """The address of a scheduler, and its two Dask worker processes."""
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    options = {"stdout": subprocess.DEVNULL, "module": "dask", "cwd": tmp_path}
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler = start_cli("scheduler", *loopback, "--port", port, **options)
    dask_workers = [
        start_cli("worker", address, *loopback, "--nthreads", 1, "--no-nanny", **options)
        for _ in range(2)
    ]
    try:
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield address, dask_workers
    finally:
        for process in (*dask_workers, scheduler):
            process.kill()
            process.wait()


def test_a_study_survives_a_killed_dask_worker(cluster, tmp_path, uninterrupted_results):
    address, dask_workers = cluster
    process = start_gated_study(tmp_path, "--scheduler", address, overrides={"save_models": True})
    orphans = psutil.Process(dask_workers[0].pid).children(recursive=True)
    surviving_workers = get_workers(dask_workers[1].pid)
    dask_workers[0].kill()
    (tmp_path / "gate").unlink()
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "Dask worker was lost" in output
    results = read_results(tmp_path / "results.csv")
    pd.testing.assert_frame_equal(results[MEASURES], uninterrupted_results)
    assert len(read_trials(tmp_path)) == 4
    assert all((tmp_path / name).stat().st_size > 0 for name in results["model"])
    assert wait_for_exit([*orphans, *surviving_workers])


def test_the_pool_counts_dask_workers_that_join_later():
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=1, memory_limit=2**32, processes=False, **options
        ) as cluster,
        contextlib.closing(DaskPool(cluster.scheduler_address)) as pool,
    ):
        assert (pool.size, pool.memory) == (1, 2**32)
        cluster.scale(2)
        wait_until(lambda: (pool.size, pool.memory) == (2, 2**33), 30)


needs_postgres = pytest.mark.skipif(
    not POSTGRES, reason="set BOUNDEDPOLICIES_TEST_POSTGRES to a PostgreSQL URL"
)


@needs_postgres
def test_a_dropped_idle_connection_is_opened_again():
    name = uuid.uuid4().hex
    with contextlib.closing(Ledger(f"{POSTGRES}?application_name={name}", name)) as ledger:
        connections = f"pg_stat_activity WHERE application_name = '{name}'"
        query = f"SELECT pg_terminate_backend(pid, 5000) FROM {connections}"
        with create_engine(POSTGRES, poolclass=NullPool).connect() as connection:
            assert connection.exec_driver_sql(query).all()
        ledger.check_settings({}, [])
    assert "format_version" in optuna.load_study(study_name=name, storage=POSTGRES).user_attrs


@needs_postgres
def test_postgres_holds_the_study_and_its_password_stays_secret(tmp_path):
    study = TINY | {"name": uuid.uuid4().hex}
    out = tmp_path / "out"
    process = start_cli("run", write_study(tmp_path, study), "--out", out, "--storage", POSTGRES)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    file_contents = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert make_url(POSTGRES).password.encode() not in output.encode() + file_contents
    assert not (out / "study.db").exists()

    run_study(study | {"seeds": 3}, out, storage=POSTGRES, workers=1, quiet=True)
    assert len(optuna.load_study(study_name=study["name"], storage=POSTGRES).trials) == 6


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://me:hunter2@127.0.0.1:{port}/db",
        "postgresql+psycopg://me:hunter%32@127.0.0.1:{port}/db",
        "postgresql+psycopg://127.0.0.1:{port}/db?password=hunter2",
        "postgres:/me:hunter2@127.0.0.1:{port}/db",
    ],
)
def test_a_storage_error_hides_the_password(url, tmp_path):
    with pytest.raises(InputError, match="Cannot open the storage") as raised:
        run_study(TINY, tmp_path, storage=url.format(port=find_free_port()))
    assert "hunter" not in str(raised.value)
    assert raised.value.__suppress_context__


@pytest.mark.usefixtures("skip_reports")
def test_the_dashboard_shows_the_study_axes(tmp_path):
    run_study(TINY | {"spreads": [0.1, 0.3]}, tmp_path, workers=1, quiet=True)
    server = make_server("127.0.0.1", 0, optuna_dashboard.wsgi(f"sqlite:///{tmp_path}/study.db"))
    threading.Thread(target=server.handle_request, daemon=True).start()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        server,
        contextlib.closing(
            opener.open(f"http://127.0.0.1:{server.server_port}/api/studies/1")
        ) as response,
    ):
        study_detail = json.load(response)
    axes = {axis["name"] for axis in study_detail["intersection_search_space"]}
    assert axes == {"env", "distribution", "spread", "seed"}
    assert len(study_detail["trials"]) == 8
