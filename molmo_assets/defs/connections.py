"""Keeps the SQLite databases of Dagster's event log open.

Dagster connects anew for each event. It then compiles its SQL again, and SQLite rewrites the database as the connection
closes, which together cost several times what the event does.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import dagster as dg
import sqlalchemy as db
from dagster._core.storage.event_log import SqliteEventLogStorage

_BUSY_S, _MOST_OPEN = 30, 16


@contextmanager
def lasting_connections(instance: dg.DagsterInstance) -> Iterator[None]:
    if not isinstance(storage := instance.event_log_storage, SqliteEventLogStorage):
        yield
        return
    connect_once, engines, lock = storage._connect, dict[str, db.Engine](), threading.Lock()

    def open_engine(name: str) -> db.Engine:
        with connect_once(name):  # It makes the tables.
            options = {"timeout": _BUSY_S, "check_same_thread": False}
        engine = db.create_engine(storage.conn_string_for_shard(name), poolclass=db.StaticPool, connect_args=options)
        with engine.connect() as connection:
            # A power cut may then lose the last events, but damages nothing. The next run records them again.
            connection.exec_driver_sql("PRAGMA synchronous=NORMAL")
        return engine

    @contextmanager
    def connect(name: str) -> Iterator[db.Connection]:
        with lock:
            engines[name] = engines.pop(name) if name in engines else open_engine(name)
            if len(engines) > _MOST_OPEN:
                engines.pop(next(iter(engines))).dispose()
            with engines[name].begin() as connection:
                yield connection

    vars(storage).update(_connect=connect, has_table=cache(storage.has_table))
    try:
        yield
    finally:
        del vars(storage)["_connect"], vars(storage)["has_table"]
        for engine in engines.values():
            engine.dispose()
