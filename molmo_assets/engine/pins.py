"""Keeps other runs from evicting the raw files that this one is working on."""

import threading
from contextlib import suppress

from filelock import FileLock, Timeout


class Pins(threading.local):
    """A shard is pinned from its download until its last export. Each thread has its own, as it has its own shard."""

    def __init__(self) -> None:
        self._locks: list[FileLock] = []

    def add(self, lock: FileLock) -> None:
        with suppress(Timeout):  # Another run of this recipe is keeping it safe already.
            self._locks.append(lock.acquire(blocking=False).lock)

    def release(self) -> None:
        while self._locks:
            self._locks.pop().release()
