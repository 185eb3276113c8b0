"""Counts by value and histograms. Each column is held as a small code for every episode, so a recount is quick."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from molmo_assets.catalog.tables import CATALOGUED
from molmo_assets.sources.packages import HELDOUT

Mask = NDArray[np.bool_]
"""For each row of the catalog, whether it matches."""

_COUNTED = ("valid", "reason", "success", "object", "task_type", "robot", "config", "split", "receptacle")
_COUNTED_IF_MIXED = ("export_split", "downloaded", "source")
_NOT_MEASURES = {"part", "traj", "shard_id", "frames"}
_MOST_VALUES = 60
_MOST_BINS = 24
_SAMPLED = 20_000
_OUTLIERS = 0.002


@dataclass(frozen=True)
class Facet:
    column: str
    values: list[str]
    """As an address spells them. The first is empty, and stands for null."""
    codes: NDArray[np.unsignedinteger[Any]]

    @classmethod
    def of(cls, column: str, cells: pa.ChunkedArray) -> "Facet":
        if pa.types.is_boolean(cells.type):
            return cls(column, ["", "false", "true"], (cells.cast(pa.int8()).fill_null(-1).to_numpy() + 1).view("u1"))
        encoded = pc.dictionary_encode(cells).unify_dictionaries().combine_chunks()
        values = ["", *encoded.dictionary.to_pylist()]
        renumbered = np.array([code if value else 0 for code, value in enumerate(values)])
        small = renumbered.astype(np.min_scalar_type(len(values)))
        return cls(column, values, small[encoded.indices.fill_null(-1).to_numpy() + 1])

    def counts(self, mask: Mask | None) -> NDArray[np.intp]:
        return np.bincount(self.codes if mask is None else self.codes[mask], minlength=len(self.values))

    def report(self, mask: Mask | None, chosen: Collection[str]) -> dict[str, Any]:
        counts = self.counts(mask)
        if self.column == "reason":
            counts[0] = 0  # The verdict counts those that have none.
        commonest = np.argsort(-counts, kind="stable")[: min(_MOST_VALUES, np.count_nonzero(counts))]
        listed = {self.values[code]: int(counts[code]) for code in commonest}
        for value in (each for each in chosen if each not in listed):
            listed[value] = int(counts[self.values.index(value)]) if value in self.values else 0
        return {"column": self.column, "values": list(listed.items()), "distinct": int(np.count_nonzero(counts))}


@dataclass(frozen=True)
class Histogram:
    column: str
    edges: list[float]
    """Bin i is from edge i up to, but without, edge i + 1. The outer bins also take all that lies beyond them."""
    codes: NDArray[np.uint8]
    """0 for null, else the bin's number from 1."""

    @classmethod
    def of(cls, column: str, cells: pa.ChunkedArray) -> "Histogram | None":
        """None unless the values differ."""
        known = cells.drop_null().to_numpy()
        sample = known[:: max(1, len(known) // _SAMPLED)]
        if not len(sample := sample[np.isfinite(sample)]):
            return None
        low, high = (np.quantile(sample, share, method="nearest") for share in (_OUTLIERS, 1 - _OUTLIERS))
        if low == high:  # Then the few that differ are what there is to see.
            finite = known[np.isfinite(known)]
            low, high = finite.min(), finite.max()
        if low == high:
            return None
        edges = round_edges(float(low), float(high), is_whole=pa.types.is_integer(cells.type))
        bins = np.full(len(known), len(edges) - 1, np.uint8)
        for edge in edges[1:-1]:  # Several times as quick as a binary search, for so few.
            bins -= known < edge
        codes = np.zeros(len(cells), np.uint8)
        codes[cells.is_valid().to_numpy()] = bins
        return cls(column, edges, codes)

    def report(self, mask: Mask | None) -> dict[str, Any]:
        counts = np.bincount(self.codes if mask is None else self.codes[mask], minlength=len(self.edges))
        return {"column": self.column, "edges": self.edges, "counts": counts[1:].tolist(), "unknown": int(counts[0])}


def round_edges(low: float, high: float, *, is_whole: bool) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, which read well in a filter."""
    least = max((high / 2 - low / 2) / (_MOST_BINS / 2), abs(high) * 1e-6, is_whole, 1e-30)
    power = 10.0 ** math.floor(math.log10(least))
    width = next(each * power for each in (1, 2, 5, 10) if each * power >= least)
    return [float(f"{step * width:.12g}") for step in range(math.floor(low / width), math.floor(high / width) + 2)]


def counted_columns(schema: pa.Schema) -> list[str]:
    own = [each.name for each in schema if each.name not in CATALOGUED.names and each.type in (pa.bool_(), pa.string())]
    return [name for name in (*_COUNTED, *own, *_COUNTED_IF_MIXED) if name in schema.names]


def is_worth_showing(facet: Facet) -> bool:
    if facet.column == "export_split":
        return HELDOUT in facet.values
    counts = facet.counts(None)
    return bool(np.count_nonzero(counts) > 1 if facet.column in _COUNTED_IF_MIXED else counts[1:].any())


def measured_columns(schema: pa.Schema) -> list[str]:
    """Users' own come first."""
    numeric = [each.name for each in schema if each.type in (pa.int64(), pa.float64())]
    return sorted((name for name in numeric if name not in _NOT_MEASURES), key=CATALOGUED.names.__contains__)
