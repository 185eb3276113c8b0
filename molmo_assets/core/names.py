"""A set of tens of millions of names."""

from array import array
from collections.abc import Collection, Iterable
from itertools import compress
from operator import not_


class NameSet:
    """It keeps a 64-bit hash of each, where a `set` takes 150 bytes. Hashes hold for this process alone."""

    def __init__(self, batches: Iterable[Iterable[str]]) -> None:
        self._hashes = array("q")
        self.update(batches)

    def update(self, batches: Iterable[Iterable[str]]) -> None:
        """The names count once all batches are through."""
        import numpy as np  # Not on starting a command.

        added = array("q")
        for names in batches:
            added.extend(map(hash, names))
        added, self._hashes = sorted((added, self._hashes), key=len)  # The longer one is not copied.
        self._hashes += added
        np.frombuffer(self._hashes, np.int64).sort()

    def holds(self, names: Collection[str]) -> list[bool]:
        import numpy as np

        if not self._hashes:
            return [False] * len(names)
        held, asked = np.frombuffer(self._hashes, np.int64), np.fromiter(map(hash, names), np.int64, len(names))
        return list((held.take(held.searchsorted(asked), mode="clip") == asked).tolist())

    def lacking(self, names: Collection[str]) -> list[str]:
        return list(compress(names, map(not_, self.holds(names))))
