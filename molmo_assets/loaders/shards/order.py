"""Which samples a worker reads in an epoch, and in what order. It is arithmetic alone, so a resume can replay it.

A root is an endless row of samples: its shards in a seeded order, then in another, and so on. An epoch takes the
next stretch of each root's row, and cuts it by rank and then by worker. A cut may fall inside a shard.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import TypeVar

from molmo_assets.loaders.shards.roots import ShardTar
from molmo_assets.loaders.shards.spans import Span
from molmo_assets.loaders.shares import WorkerSlot, share_of

_T = TypeVar("_T")
Pick = tuple[Span, int]
"""A sample, by its position in the span's shard."""


@dataclass(frozen=True)
class Order:
    roots: Sequence[Sequence[ShardTar]]
    quotas: Sequence[int]
    """How many samples an epoch takes from each root."""
    mixes: bool
    shuffle: int
    seed: int

    def share(self, epoch: int, seat: WorkerSlot) -> Iterator[Pick]:
        stretches = share_of(self.quotas, epoch, seat)
        random = Random(f"{self.seed} {epoch} {seat.rank} {seat.worker}")
        streams = [self._picks(root, stretch) for root, stretch in enumerate(stretches)]
        if self.mixes and len(streams) > 1:
            picks = _mixed(streams, list(map(len, stretches)), random)
        else:
            picks = (pick for stream in streams for pick in stream)
        return _shuffled(picks, self.shuffle, random)

    def _picks(self, root: int, stretch: range) -> Iterator[Pick]:
        size = sum(shard.samples for shard in self.roots[root])
        for lap in count(stretch.start // size):
            start = lap * size
            if start >= stretch.stop:
                return
            for shard, positions in self._lap(root, lap):
                if wanted := positions[max(0, stretch.start - start) : max(0, stretch.stop - start)]:
                    span = Span(shard, wanted)
                    yield from ((span, position) for position in wanted)
                start += len(positions)

    def _lap(self, root: int, lap: int) -> list[tuple[ShardTar, range]]:
        pieces = [(shard, range(shard.samples)) for shard in self.roots[root]]
        if not self.shuffle:
            return pieces
        random = Random(f"{self.seed} root {root} {lap}")
        random.shuffle(pieces)
        # Starting inside a shard moves the cuts, so that ranks get other samples even if there is one shard.
        (first, positions), *others = pieces
        turn = random.randrange(len(positions))
        return [(first, positions[turn:]), *others, (first, positions[:turn])]


def _mixed(streams: Sequence[Iterator[_T]], left: list[int], random: Random) -> Iterator[_T]:
    for _ in range(sum(left)):
        (chosen,) = random.choices(range(len(left)), left)
        left[chosen] -= 1
        yield next(streams[chosen])


def _shuffled(items: Iterator[_T], size: int, random: Random) -> Iterator[_T]:
    buffer: list[_T] = []
    for item in items:
        buffer.append(item)
        if len(buffer) >= size:
            chosen = random.randrange(len(buffer))
            buffer[chosen], buffer[-1] = buffer[-1], buffer[chosen]
            yield buffer.pop()
    random.shuffle(buffer)
    while buffer:
        yield buffer.pop()
