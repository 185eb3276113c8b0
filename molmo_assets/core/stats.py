"""Statistics of the columns of a table that is seen in pieces, in memory that does not grow with it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from molmo_assets.core.quantiles import RELATIVE_ERROR, ZERO_BELOW, Histogram, RankSketch
from molmo_assets.core.vectors import Floats

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_TOLERANCE = 0.01
"""Of the distance from q01 to q99, which trainers divide by."""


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
    sketch: RankSketch

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        """From (rows, columns), with at least one row."""
        exact = np.asarray(values, dtype=np.float64)
        spread = np.square(exact - exact.mean(axis=0)).sum(axis=0)
        sums = exact.sum(axis=0), np.square(exact).sum(axis=0)
        ends = exact.min(axis=0), exact.max(axis=0)
        return cls(len(exact), *sums, spread, *ends, Histogram.of(exact), RankSketch.of(exact))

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
        self.sketch.merge(other.sketch)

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

    def narrow_columns(self) -> NDArray[np.bool_]:
        """Those that vary, but too little for the histogram's buckets."""
        low, high = (self.histogram.quantile(QUANTILES[name], self.count, self.width) for name in ("q01", "q99"))
        error = np.maximum(RELATIVE_ERROR * np.maximum(-low, high), ZERO_BELOW)
        return np.asarray((error > _TOLERANCE * (high - low)) & (self.min < self.max))

    def report(self, quantiles: tuple[str, ...] = ("q01", "q99")) -> dict[str, Any]:
        report, is_narrow = self.moments(), self.narrow_columns()
        for name in quantiles:
            wanted = QUANTILES[name], self.count, self.width
            estimate = self.histogram.quantile(*wanted)
            if is_narrow.any():
                error = np.maximum(RELATIVE_ERROR * np.abs(estimate), ZERO_BELOW)
                finer = self.sketch.quantile(*wanted).clip(estimate - error, estimate + error)
                estimate = np.where(is_narrow, finer, estimate)
            report[name] = estimate.clip(self.min, self.max).tolist()
        return report

    def stored(self) -> dict[str, Any]:
        columns = np.array([self.sum, self.sum_sq, self.spread, self.min, self.max])
        return {
            "count": self.count,
            "columns": columns.tolist(),
            "histogram": self.histogram.stored(),
            "sketch": self.sketch.stored(),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        histogram = Histogram.from_stored(stored["histogram"])
        sketch = RankSketch.from_stored(stored["sketch"]) if "sketch" in stored else RankSketch.like(histogram)
        total, squares, spread, least, most = np.array(stored["columns"], dtype=np.float64)
        return cls(stored["count"], total, squares, spread, least, most, histogram, sketch)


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
