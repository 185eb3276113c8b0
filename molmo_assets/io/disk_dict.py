"""A dictionary of tens of millions of names."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import orjson

from molmo_assets.core.batches import batched
from molmo_assets.core.errors import FatalError

_Value = TypeVar("_Value")
_ROWS_AT_ONCE = 5000


class DiskDict(Generic[_Value]):
    """JSON values by name, in a temporary SQLite file. It iterates in sorted order, and threads may share it."""

    def __init__(self, items: Iterable[tuple[str, _Value]] = ()) -> None:
        self._database, self._lock = sqlite3.connect("", check_same_thread=False), threading.Lock()
        self._fault: str | None = None
        weakref.finalize(self, self._database.close)
        self._run("PRAGMA journal_mode = OFF")
        self._run("CREATE TABLE entries (name BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID")
        self.update(items)

    def update(self, items: Iterable[tuple[str, _Value]]) -> None:
        rows = ((os.fsencode(name), orjson.dumps(value)) for name, value in items)
        for some in batched(rows, _ROWS_AT_ONCE):
            self._run("REPLACE INTO entries VALUES (?, ?)", many=some)

    def __setitem__(self, name: str, value: _Value) -> None:
        self.update([(name, value)])

    def __getitem__(self, name: str) -> _Value:
        for (stored,) in self._find(name):
            value: _Value = orjson.loads(stored)
            return value
        raise KeyError(name)

    def get(self, name: str) -> _Value | None:
        return next((orjson.loads(stored) for (stored,) in self._find(name)), None)

    def __contains__(self, name: str) -> bool:
        return bool(self._find(name))

    def __len__(self) -> int:
        return int(self._run("SELECT count(*) FROM entries")[0][0])

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.items())

    def items(self) -> Iterator[tuple[str, _Value]]:
        last = b""
        while rows := self._run("SELECT * FROM entries WHERE name > ? ORDER BY name LIMIT ?", last, _ROWS_AT_ONCE):
            yield from ((os.fsdecode(name), orjson.loads(stored)) for name, stored in rows)
            last = rows[-1][0]

    def _find(self, name: str) -> list[Any]:
        return self._run("SELECT value FROM entries WHERE name = ?", os.fsencode(name))

    def _run(self, statement: str, *values: object, many: Sequence[Any] = ()) -> list[Any]:
        with self._lock:
            try:
                if not self._fault:  # With no journal, a write that failed may have lost other entries.
                    run: Any = self._database.executemany if many else self._database.execute
                    return list(run(statement, many or values))
            except sqlite3.DatabaseError as error:
                self._fault = str(error)
        raise FatalError(
            f"A list of files does not fit in the temporary folder ({self._fault}). Set TMPDIR to one with more room."
        )
