"""Spares the tests two fixed costs of a command. Commands in a process of their own still pay both."""

import atexit
import os
import sys
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from molmo_assets.compute.local import LocalExecutor

_idle = defaultdict(list)
_PER_TEST = ("PYTEST_CURRENT_TEST", "HF_ENDPOINT")


@contextmanager
def warm_workers():
    """Workers outlive their executor, and serve the next one that has the same surroundings."""
    start, close = LocalExecutor.__init__, LocalExecutor.close
    surroundings = str([Path.cwd(), sys.path, [each for each in os.environ.items() if each[0] not in _PER_TEST]])
    for other in _idle.keys() - {surroundings}:
        _end(_idle[other])

    def start_warm(executor, workers=None):
        start(executor, workers)
        executor._idle = _idle[surroundings]

    def close_the_busy(executor):
        executor._idle = []
        close(executor)

    with mock.patch.multiple(LocalExecutor, __init__=start_warm, close=close_the_busy):
        yield


def _end(workers):
    while workers:
        workers.pop().end()


atexit.register(lambda: [_end(workers) for workers in _idle.values()])


def recorded_in(instance):
    """`run` then uses this Dagster instance, in place of the home's SQLite files."""
    return mock.patch("molmo_assets.defs.runner.open_instance", lambda _: nullcontext(instance))
