"""Quantiles of the columns of a table that is seen in pieces, in memory that does not grow with it."""

import base64
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import zstandard
from numpy.typing import NDArray
from typing_extensions import Self

from molmo_assets.core.vectors import Floats

RELATIVE_ERROR = 2.0**-10
ZERO_BELOW = 2.0**-20
"""A histogram's quantile is within RELATIVE_ERROR of the true value, or else within this of zero, as that value is."""

_Integers = NDArray[np.int64]
_SKETCH_CELLS = 256


@dataclass
class Histogram:
    """Counts in fixed logarithmic buckets, so merging is exact and the order of the pieces is no matter."""

    pieces: list[tuple[_Integers, _Integers]]
    """Keys (column and bucket), and their counts."""

    dropped_bits: ClassVar[int] = 14  # Of float32's 23: 512 buckets between a number and its double.
    zero_below: ClassVar[float] = ZERO_BELOW

    @classmethod
    def of(cls, values: Floats) -> Self:
        keys, counts = np.unique(cls._keys(values, np.arange(values.shape[1])), return_counts=True)
        return cls([(keys, counts)])

    def merge(self, other: Self) -> None:
        self.pieces += other.pieces
        # Joining costs as much as the whole histogram, so wait until as much again has come.
        if len(self.pieces) > 256 or sum(len(keys) for keys, _ in self.pieces[1:]) > len(self.pieces[0][0]):
            self.joined()

    def joined(self) -> tuple[_Integers, _Integers]:
        if len(self.pieces) > 1:
            keys, slots = np.unique(np.concatenate([keys for keys, _ in self.pieces]), return_inverse=True)
            counts = np.zeros(len(keys), dtype=np.int64)
            np.add.at(counts, slots, np.concatenate([counts for _, counts in self.pieces]))
            self.pieces = [(keys, counts)]
        return self.pieces[0]

    def quantile(self, share: float, rows: int, columns: int) -> Floats:
        """Interpolates between the two nearest ranks, as numpy does."""
        keys, counts = self.joined()
        rank = share * (rows - 1)
        ranks = np.arange(columns) * rows + np.array([[np.floor(rank)], [np.ceil(rank)]])
        below, above = self._values(keys[np.searchsorted(np.cumsum(counts), ranks, side="right")])
        return np.asarray(below + (above - below) * (rank - np.floor(rank)))

    def stored(self) -> str:
        keys, counts = self.joined()
        packed = zstandard.compress(np.concatenate([np.diff(keys, prepend=0), counts]).astype("<i8").tobytes())
        return base64.b64encode(packed).decode()

    @classmethod
    def from_stored(cls, stored: str) -> Self:
        key_steps, counts = np.split(np.frombuffer(zstandard.decompress(base64.b64decode(stored)), "<i8"), 2)
        return cls([(key_steps.cumsum(), counts)])

    @classmethod
    def _keys(cls, values: Floats, columns: _Integers) -> _Integers:
        size, bits = np.abs(values).astype(np.float32), 32 - cls.dropped_bits
        steps = np.where(size < cls.zero_below, 0, size.view(np.int32) >> cls.dropped_bits).astype(np.int64)
        return np.asarray((columns << bits) + (1 << bits - 1) + np.where(values < 0, -steps, steps))

    @classmethod
    def _values(cls, keys: _Integers) -> Floats:
        """The middle of each bucket."""
        bits = 32 - cls.dropped_bits
        steps = (keys & (1 << bits) - 1) - (1 << bits - 1)
        middles = (np.abs(steps) << cls.dropped_bits | (1 << cls.dropped_bits) // 2).astype(np.int32).view(np.float32)
        return np.asarray(np.sign(steps) * middles.astype(np.float64))

    @classmethod
    def _columns(cls, keys: _Integers) -> _Integers:
        return keys >> 32 - cls.dropped_bits


class RankSketch(Histogram):
    """A few hundred of each column's own values, each counted for its neighbours, as in a t-digest.

    Its error is in rank and not in value, so it also resolves a joint that barely moves, far from zero.
    """

    dropped_bits = 0
    zero_below = 0.0

    @classmethod
    def like(cls, histogram: Histogram) -> Self:
        """No finer than the histogram, for a summary that was stored without a sketch."""
        keys, counts = histogram.joined()
        return cls([(cls._keys(histogram._values(keys), histogram._columns(keys)), counts)])

    def joined(self) -> tuple[_Integers, _Integers]:
        keys, counts = super().joined()
        columns = self._columns(keys)
        if len(keys) and len(keys) > 2 * _SKETCH_CELLS * (width := columns[-1] + 1):
            ends = np.cumsum(counts)
            shares = (ends - counts / 2) / (ends[-1] / width) - columns
            # Cells are smallest at both ends, where the quantiles that normalise lie.
            cells = (columns + np.arccos(1 - 2 * shares) / np.pi) * _SKETCH_CELLS // 1
            firsts = np.flatnonzero(np.diff(cells, prepend=-1))
            totals = np.add.reduceat(counts, firsts)
            self.pieces = [(keys[np.searchsorted(ends, np.cumsum(totals) - totals / 2)], totals)]
        return self.pieces[0]
