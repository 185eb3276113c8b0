"""Dagster's own code runs on one thread at a time, and only our stages overlap.

Each run sets up Python's logging anew, which deadlocks with a run that is logging an event.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock, _thread = threading.Lock(), threading.local()


@contextmanager
def inside_dagster() -> Iterator[None]:
    try:
        _hold(True)
        yield
    finally:
        _hold(False)


@contextmanager
def outside_dagster() -> Iterator[None]:
    """For a step's own work, whoever started its run."""
    was_inside = getattr(_thread, "is_inside", False)
    try:
        _hold(False)
        yield
    finally:
        _hold(was_inside)


def _hold(is_wanted: bool) -> None:
    if is_wanted != getattr(_thread, "is_inside", False):
        _lock.acquire() if is_wanted else _lock.release()
        _thread.is_inside = is_wanted
