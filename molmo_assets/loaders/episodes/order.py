"""Which steps a worker reads, and in what order. It is arithmetic alone, so a resume finds its place at once.

A random frame costs about a hundred decodes, and the next frame one. So a worker cuts its stretch of the shuffled
episodes into lanes, reads each lane from front to back, and takes one step of each in turn. The cuts fall anywhere in
an episode, so that the first batch already holds early and late steps.

It counts in ticks. A tick is one step, unless an episode's length is an estimate: in a repo, or after a transform.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from random import Random

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.digests import fingerprint
from molmo_assets.loaders.shares import WorkerSlot, share_of

USUAL_LANES = 48
_UNITS_PER_LANE = 8
"""Each lane costs half an episode's decoding more, so lanes beyond the usual number need this many to pay for it."""
_TICKS_PER_DOWNLOAD = 256
_Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Row:
    """One root's units: its episodes, or for a repo its packages."""

    sizes: _Integers
    """In ticks."""
    lane_bytes: int
    """The memory that an open episode takes."""
    cached_units: int | None = None
    """For a repo: how many packages fit on a machine's disk."""
    stretching: float = 1
    """How many ticks each of the root's own has become."""

    def packages_for(self, seat: WorkerSlot) -> float:
        """How many a worker may have in use, and as many again on their way. A machine has up to 8 ranks."""
        return (self.cached_units or 0) / (2 * seat.workers * min(seat.ranks, 8))


@dataclass(frozen=True)
class Piece:
    """Some ticks of one unit, which one lane reads in order."""

    root: int
    lap: int
    """How often the root has been gone through before."""
    unit: int
    ticks: range


@dataclass(frozen=True)
class _Lane:
    root: int
    stretch: range
    first_round: int

    def taken_before(self, this_round: int, rounds: int) -> int:
        """Its ticks are spread evenly over the rounds, so that all lanes end together."""
        return -(-max(0, this_round - self.first_round) * len(self.stretch) // (rounds - self.first_round))


@dataclass(frozen=True)
class _Lap:
    units: _Integers
    ends: _Integers

    def start_of(self, place: int) -> int:
        return int(self.ends[place - 1]) if place else 0


_Laps = Callable[[int, int], _Lap]


@dataclass(frozen=True)
class Order:
    rows: Sequence[Row]
    quotas: Sequence[int]
    shuffle: bool
    is_weighted: bool
    seed: int
    memory: int

    def share(self, epoch: int, seat: WorkerSlot, taken: int = 0) -> Iterator[tuple[Piece, int]]:
        """Each tick with its piece, but for the first `taken`."""
        name, laps = f"{self.seed} {epoch} {seat.rank} {seat.worker}", lru_cache(4 * len(self.rows))(self._lap)
        lanes = self._lanes(share_of(self.quotas, epoch, seat), seat, laps, Random(name), is_first=not epoch)
        if not (self.shuffle or self.is_weighted):
            for lane in lanes:
                yield from self._ticks(lane.root, lane.stretch[taken:], laps)
                taken = max(0, taken - len(lane.stretch))
            return
        rounds = max((lane.first_round + len(lane.stretch) for lane in lanes), default=0)

        def taken_before(this_round: int) -> list[int]:
            return [lane.taken_before(this_round, rounds) for lane in lanes]

        first = bisect_right(range(rounds + 1), taken, key=lambda each: sum(taken_before(each))) - 1
        before = taken_before(first)
        passed = taken - sum(before)
        readers = [self._ticks(lane.root, lane.stretch[done:], laps) for lane, done in zip(lanes, before, strict=True)]
        for this_round in range(first, rounds):
            after = taken_before(this_round + 1)
            due = [reader for reader, done, then in zip(readers, before, after, strict=True) if then > done]
            Random(f"{name} {this_round}").shuffle(due)
            yield from list(map(next, due))[passed:]
            before, passed = after, 0

    def whole_units(self, root: int, ticks: int) -> Iterator[int]:
        """The first of the root's row, until they make up that many ticks."""
        return (piece.unit for piece in self._pieces(root, range(ticks), self._lap))

    def _lanes(
        self, stretches: Sequence[range], seat: WorkerSlot, laps: _Laps, random: Random, *, is_first: bool
    ) -> list[_Lane]:
        total, lanes = sum(map(len, stretches)), list[_Lane]()
        for root, (row, stretch) in enumerate(zip(self.rows, stretches, strict=True)):
            if not stretch:
                continue
            unit_ticks = float(row.sizes.mean())
            count = self._lane_count(row, len(stretch) / unit_ticks, len(stretch) / total, seat)
            jitter = partial(random.uniform, -unit_ticks / 2, unit_ticks / 2)
            cuts = [stretch.start + round(len(stretch) * lane / count + jitter()) for lane in range(1, count)]
            starts = [0] * count
            if row.cached_units is not None and is_first:
                # Lanes join one by one, each with a whole package, so that training starts after one download.
                cuts = [self._start_of_unit(root, cut, laps) for cut in cuts]
                starts = [0, *accumulate(-(-_TICKS_PER_DOWNLOAD // running) for running in range(1, count))]
            edges = sorted({stretch.start, stretch.stop, *(cut for cut in cuts if cut in stretch)})
            first, *others = (range(*pair) for pair in pairwise(edges))
            # The first may hold only the end of its unit, and the longest gives most before the next one joins.
            lanes += map(partial(_Lane, root), [*sorted(others, key=len, reverse=True), first], starts)
        return lanes

    def _lane_count(self, row: Row, units: float, share: float, seat: WorkerSlot) -> int:
        if not self.shuffle:
            return 1
        limits = [units, max(USUAL_LANES * share, units / _UNITS_PER_LANE), self.memory * share / row.lane_bytes]
        if row.cached_units is not None:
            limits.append(row.packages_for(seat) * share)
        return max(1, int(min(limits)))

    def _ticks(self, root: int, stretch: range, laps: _Laps) -> Iterator[tuple[Piece, int]]:
        return ((piece, tick) for piece in self._pieces(root, stretch, laps) for tick in piece.ticks)

    def _pieces(self, root: int, stretch: range, laps: _Laps) -> Iterator[Piece]:
        while stretch:
            lap, unit, size, tick = self._locate(root, stretch.start, laps)
            ticks = range(tick, min(size, tick + len(stretch)))
            yield Piece(root, lap, unit, ticks)
            stretch = stretch[len(ticks) :]

    def _start_of_unit(self, root: int, position: int, laps: _Laps) -> int:
        return position - self._locate(root, position, laps)[-1]

    def _locate(self, root: int, position: int, laps: _Laps) -> tuple[int, int, int, int]:
        """The lap, the unit, its size, and the tick in it."""
        number, within = divmod(position, self._totals[root])
        lap = laps(root, number)
        place = int(np.searchsorted(lap.ends, within, side="right"))
        return number, int(lap.units[place]), int(lap.ends[place]) - lap.start_of(place), within - lap.start_of(place)

    @cached_property
    def _totals(self) -> list[int]:
        return [int(row.sizes.sum()) for row in self.rows]

    def _lap(self, root: int, number: int) -> _Lap:
        sizes = self.rows[root].sizes
        units = np.arange(len(sizes))
        if self.shuffle:
            # numpy keeps this generator's numbers the same in every release, so a saved state outlives an upgrade.
            np.random.RandomState(int(fingerprint(self.seed, root, number)[:8], 16)).shuffle(units)
        return _Lap(units, np.cumsum(sizes[units]))
