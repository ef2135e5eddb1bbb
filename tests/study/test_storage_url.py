"""No form of a storage URL shows its password. No test here opens a connection."""

import logging
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import make_url
from sqlalchemy.exc import OperationalError

from boundedpolicies.errors import InputError
from boundedpolicies.execution.ledger import Ledger

TEMPLATES = [
    "postgresql+psycopg://user:{}@127.0.0.1/db",
    "postgresql+psycopg://user@server:{}@127.0.0.1/db",
    "postgresql+psycopg://:{}@127.0.0.1/db",
    "postgresql+psycopg://user:{}",
    "postgresql+psycopg://user@127.0.0.1:1/db?password={}",
    "postgresql+psycopg://127.0.0.1:1/db?sslmode=require&sslpassword={}",
    "mysql://user:Zq9other@127.0.0.1/db?passwd={}",
    "mysql://127.0.0.1/db?pass%77ord={}",
    "mssql+pyodbc:///?odbc_connect=UID%3Duser%3BPWD%3D{}",
    "sqlite+pysqlcipher://:{}@/study.db",
    "postgres:/user:{}@127.0.0.1/db",
    "user:{}@127.0.0.1/db",
    "host=127.0.0.1 password={} user=user",
]


def raise_driver_error(url, **_):
    """Stands in for a driver that quotes every part of the URL as SQLAlchemy parsed it."""
    raise OperationalError("connect", None, Exception(repr(make_url(url)[:7])))


@pytest.mark.parametrize("template", TEMPLATES)
@given(separator=st.text("@:/?&=#;% '\\é", max_size=2) | st.sampled_from(["%40", "%0A", "\n"]))
def test_error_hides_the_password(template, separator):
    if template.endswith(":{}"):  # With no host, what follows an "@" is the host.
        separator = separator.replace("@", "")
    url = template.format(f"Zq9head{separator}Zq9tail")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("optuna.storages.RDBStorage", raise_driver_error)
        with pytest.raises(InputError, match="Cannot open the storage") as raised:
            Ledger(url, "study")
    assert "zq9" not in "".join(traceback.format_exception(raised.value)).lower()


def test_real_error_names_its_cause_and_logs_no_password(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    url = f"sqlite:///{tmp_path}/missing/study.db?passwd=Zq9secret"
    with (
        pytest.warns(match="passwd") as warnings,
        pytest.raises(InputError, match=r"study\.db.*unable to open database file") as raised,
    ):
        Ledger(url, "study")
    assert "Zq9" not in f"{raised.value} {caplog.text} {[str(w.message) for w in warnings]}"
