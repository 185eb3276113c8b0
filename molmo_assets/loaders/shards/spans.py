"""Reads a stretch of one shard from front to back, and hands its samples out in any order."""

from collections.abc import Iterator
from dataclasses import dataclass

from molmo_assets.io.tars import Damage, Member, Tar, data_members, open_tar
from molmo_assets.loaders.shards import windows
from molmo_assets.loaders.shards.roots import ShardTar


@dataclass(frozen=True)
class Stored:
    key: str
    contents: dict[str, tuple[str, bytes]]
    """Each member's name and bytes: by key in paired tars, and by name in a window."""


@dataclass(frozen=True)
class _Found:
    key: str
    members: dict[str, tuple[Tar, Member]]

    def read(self) -> Stored:
        contents = {key: (m.name, tar.read(m.offset, m.size)) for key, (tar, m) in self.members.items()}
        return Stored(self.key, contents)


class Span:
    """A sample that waits for its turn is held as offsets if it is on a disk, and otherwise as bytes."""

    def __init__(self, shard: ShardTar, positions: range) -> None:
        self.shard = shard
        self.surplus = 0
        """How many samples follow the shard's last, once that has been read."""
        self._wanted, self._stop = set(positions), positions.stop
        self._waiting: dict[int, _Found | Stored | str] = {}
        self._tars: list[Tar] = []
        self._scan: Iterator[_Found | str] = iter(())
        self._reached = 0

    def pass_over(self, position: int) -> None:
        self._wanted.discard(position)

    def take(self, position: int) -> Stored:
        if not self._reached:
            self._tars = [open_tar(location) for location in self.shard.tars()]
            self._scan = _paired(self.shard, self._tars) if self.shard.is_paired else _windows(self.shard, *self._tars)
        tars = self._tars
        try:
            while self._reached <= position:
                self._advance()
            found = self._waiting.pop(position)
            if isinstance(found, str):
                raise Damage(found)
            return found.read() if isinstance(found, _Found) else found
        finally:
            for tar in tars:
                tar.rest()

    def _advance(self) -> None:
        found = next(self._scan, f"{self._tars[0].location} ends before sample {self._reached}")
        if self._reached in self._wanted:
            keeps_bytes = isinstance(found, _Found) and not self.shard.folder.is_local
            self._waiting[self._reached] = found.read() if keeps_bytes and isinstance(found, _Found) else found
        self._reached += 1
        if self._reached == self.shard.samples:
            self.surplus = sum(1 for _ in self._scan)
        if self._reached == self._stop and not self.shard.folder.is_local:
            self._tars, self._scan = [], iter(())  # Frees what was read ahead.


def _paired(shard: ShardTar, tars: list[Tar]) -> Iterator[_Found | str]:
    """For each position, the sample or what is wrong with it."""
    streams, position = [data_members(tar) for tar in tars], 0
    try:
        while any(row := [next(stream, None) for stream in streams]):
            stems = [member.name.rpartition(".")[0] or member.name if member else None for member in row]
            if stems[0] and len(set(stems)) == 1:
                held = zip(shard.keys or (), tars, filter(None, row), strict=True)
                yield _Found(stems[0], {key: (tar, member) for key, tar, member in held})
            else:
                listed = ", ".join(
                    f"{key} has {stem or 'none'}" for key, stem in zip(shard.keys or (), stems, strict=True)
                )
                yield f"the tars {shard.folder}/*/{shard.name} are mispaired at position {position}: {listed}"
            position += 1
    except Damage as damage:
        yield from [str(damage)] * (shard.samples - position)


def _windows(shard: ShardTar, tar: Tar) -> Iterator[_Found | str]:
    def whole(key: str, held: list[Member]) -> _Found | str:
        if not all(member.name.rsplit(".", 2)[1:2] == [str(len(held))] for member in held):
            return f"{tar.location} has {len(held)} members of {key}, but their names give another count"
        wanted = windows.labels_for(shard.keys)
        return _Found(key, {m.name: (tar, m) for m in held if wanted is None or m.name.split(".")[1] in wanted})

    held: list[Member] = []
    key, position, fault = "", 0, None
    try:
        for member in data_members(tar):
            if (stem := member.name.partition(".")[0]) != key and held:
                yield whole(key, held)
                held, position = [], position + 1
            key = stem
            held.append(member)
    except Damage as damage:
        fault = str(damage)
    if held:
        last = whole(key, held)
        yield fault if fault and isinstance(last, str) else last
    if fault:
        yield from [fault] * (shard.samples - position - bool(held))
