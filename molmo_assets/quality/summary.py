"""Statistics of the columns of a table that is seen in pieces, in memory that does not grow with it."""

import base64
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import zstandard
from numpy.typing import NDArray

from molmo_assets.episode import Floats

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
RELATIVE_ERROR = 2.0**-10
ZERO_BELOW = 2.0**-20
"""A quantile is within RELATIVE_ERROR of the true value, or else within this of zero, as that value is."""

_Integers = NDArray[np.int64]
_DROPPED_BITS = 14  # Of float32's 23: 512 buckets between a number and its double.
_COLUMN_SHIFT = 18  # A bucket's number takes the other 18 bits.
_ZERO_BUCKET = 1 << (_COLUMN_SHIFT - 1)


@dataclass
class Histogram:
    """Counts in fixed logarithmic buckets, so merging is exact and the order of the pieces is no matter."""

    pieces: list[tuple[_Integers, _Integers]] = field(default_factory=list)
    """Keys (column and bucket), and their counts."""

    @classmethod
    def of(cls, values: Floats) -> Self:
        size = np.abs(values).astype(np.float32)
        steps = np.where(size < ZERO_BELOW, 0, size.view(np.int32) >> _DROPPED_BITS).astype(np.int64)
        buckets = _ZERO_BUCKET + np.where(values < 0, -steps, steps)
        keys, counts = np.unique(buckets + (np.arange(values.shape[1]) << _COLUMN_SHIFT), return_counts=True)
        return cls([(keys, counts)])

    def merge(self, other: "Histogram") -> None:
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
        found = keys[np.searchsorted(np.cumsum(counts), ranks, side="right")]
        steps = (found & ((1 << _COLUMN_SHIFT) - 1)) - _ZERO_BUCKET
        middles = ((np.abs(steps) << _DROPPED_BITS) | (1 << (_DROPPED_BITS - 1))).astype(np.int32).view(np.float32)
        below, above = np.sign(steps) * middles.astype(np.float64)
        return np.asarray(below + (above - below) * (rank - np.floor(rank)))


@dataclass
class Summary:
    count: int
    sum: Floats
    sum_sq: Floats
    spread: Floats
    """The sum of squared distances from the mean. Unlike `sum_sq`, it keeps a small variance exact."""
    min: Floats
    max: Floats
    histogram: Histogram

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        """From (rows, columns), with at least one row."""
        exact = np.asarray(values, dtype=np.float64)
        spread = np.square(exact - exact.mean(axis=0)).sum(axis=0)
        sums = exact.sum(axis=0), np.square(exact).sum(axis=0)
        return cls(len(exact), *sums, spread, exact.min(axis=0), exact.max(axis=0), Histogram.of(exact))

    @property
    def width(self) -> int:
        return len(self.sum)

    def merge(self, other: "Summary") -> None:
        apart = other.sum / other.count - self.sum / self.count
        weight = self.count * other.count / (self.count + other.count)
        self.spread = self.spread + other.spread + np.square(apart) * weight
        self.count += other.count
        self.sum, self.sum_sq = self.sum + other.sum, self.sum_sq + other.sum_sq
        self.min, self.max = np.minimum(self.min, other.min), np.maximum(self.max, other.max)
        self.histogram.merge(other.histogram)

    def moments(self) -> dict[str, Any]:
        return {
            "mean": (self.sum / self.count).tolist(),
            "std": np.sqrt(self.spread / self.count).tolist(),
            "min": self.min.tolist(),
            "max": self.max.tolist(),
            "count": self.count,
            "sum": self.sum.tolist(),
            "sum_sq": self.sum_sq.tolist(),
        }

    def report(self, quantiles: tuple[str, ...] = ("q01", "q99")) -> dict[str, Any]:
        estimates = {name: self.histogram.quantile(QUANTILES[name], self.count, self.width) for name in quantiles}
        return self.moments() | {name: q.clip(self.min, self.max).tolist() for name, q in estimates.items()}

    def stored(self) -> dict[str, Any]:
        keys, counts = self.histogram.joined()
        packed = zstandard.compress(np.concatenate([np.diff(keys, prepend=0), counts]).astype("<i8").tobytes())
        columns = np.array([self.sum, self.sum_sq, self.spread, self.min, self.max])
        return {
            "count": self.count,
            "columns": columns.tolist(),
            "histogram": base64.b64encode(packed).decode(),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        packed = np.frombuffer(zstandard.decompress(base64.b64decode(stored["histogram"])), "<i8")
        key_steps, counts = np.split(packed, 2)
        total, squares, spread, least, most = np.array(stored["columns"], dtype=np.float64)
        return cls(stored["count"], total, squares, spread, least, most, Histogram([(key_steps.cumsum(), counts)]))


@dataclass
class Summaries:
    """Summaries by name."""

    by_name: dict[str, Summary] = field(default_factory=dict)
    ragged: set[str] = field(default_factory=set)
    """Names that came in different widths, and so have no summary."""

    def add(self, name: str, summary: Summary) -> None:
        held = self.by_name.setdefault(name, summary)
        if name in self.ragged or held.width != summary.width:
            self.ragged.add(name)
            del self.by_name[name]
        elif held is not summary:
            held.merge(summary)

    def merge(self, other: "Summaries") -> None:
        for name in other.ragged:
            self.ragged.add(name)
            self.by_name.pop(name, None)
        for name, summary in other.by_name.items():
            self.add(name, summary)

    def report(self) -> dict[str, dict[str, Any]]:
        return {name: self.by_name[name].report() for name in sorted(self.by_name)}

    def stored(self) -> dict[str, Any]:
        return {name: summary.stored() for name, summary in self.by_name.items()} | dict.fromkeys(sorted(self.ragged))

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        by_name = {name: Summary.from_stored(fields) for name, fields in stored.items() if fields}
        return cls(by_name, stored.keys() - by_name.keys())
