"""Amounts that are known only within bounds, and the bounds that a sample gives."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_Z = 2.6
"""Standard deviations: a single bound fails once in 200 times."""


@dataclass(frozen=True)
class Range:
    least: float = 0
    most: float = 0

    @classmethod
    def exactly(cls, amount: float) -> "Range":
        return cls(amount, amount)

    @classmethod
    def sum(cls, ranges: Iterable["Range"]) -> "Range":
        return sum(ranges, cls())

    def __add__(self, other: "Range") -> "Range":
        return Range(self.least + other.least, self.most + other.most)

    def __mul__(self, other: "Range | float") -> "Range":
        factor = other if isinstance(other, Range) else Range.exactly(other)
        return Range(self.least * factor.least, self.most * factor.most)

    def within(self, bounds: "Range") -> "Range":
        return Range(*(min(max(each, bounds.least), bounds.most) for each in (self.least, self.most)))

    def widened(self, factor: float) -> "Range":
        return Range(self.least / factor, self.most * factor)

    def rounded(self) -> list[int]:
        return [math.floor(self.least), math.ceil(self.most)]


def share_of(hits: float, tries: int) -> Range:
    """Wilson's interval, which is also sound for no hit at all."""
    if not tries:
        return Range(0, 1)
    spread = _Z * math.sqrt(max(0, hits * (tries - hits)) / tries + _Z**2 / 4)
    return (Range(hits + _Z**2 / 2 - spread, hits + _Z**2 / 2 + spread) * (1 / (tries + _Z**2))).within(Range(0, 1))


def by_chance(expected: Range) -> Range:
    """How often something may happen that is expected so often."""
    least, most = expected.least - _Z * math.sqrt(expected.least), expected.most + _Z * math.sqrt(expected.most)
    return Range(max(0, math.floor(least)), math.ceil(most) + 1 if expected.most else 0)


def mean_of(seen: float, variation: float, *counts: float) -> Range:
    """The mean of other draws than those `seen`. `counts` say how many of each; `variation` is deviation over mean."""
    return Range.exactly(seen).widened(math.exp(_Z * variation * math.sqrt(sum(1 / max(1, each) for each in counts))))
