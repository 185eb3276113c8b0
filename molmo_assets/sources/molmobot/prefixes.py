"""Reads a package only as far as its h5 files, which the release puts in front of the videos."""

import re
import shutil
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO

from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.sources.molmobot.layout import camera_of_video, is_batch_file
from molmo_assets.sources.molmobot.packages import BadPackage, Slice, members
from molmo_assets.sources.packages import Package
from molmo_assets.sources.repos import Prefix

LEAST_H5_SHARE, MOST_H5_SHARE = 0.06, 0.23
"""Of a package's bytes, anywhere in the release."""
MOST_REQUESTS = 3
_READ_AHEAD_BYTES = 16 << 10
_MARGIN_BYTES = (128 << 10) + _READ_AHEAD_BYTES
"""The first video's header shows only once the zstd block that holds it has come."""
_SLACK = 1.04
_FEW_BATCHES = 4
_BATCH = re.compile(r"_batch_(\d+)_of_(\d+)\.(h5|mp4)$")


def read_prefix(remote: RemoteFile, package: Package, folder: Path, *, to_the_end: bool, keep_bytes: int) -> Prefix:
    """Unpacks the h5 files into `folder`, and keeps the first bytes there as they came."""
    try:
        return _read_prefix(remote, package, folder, to_the_end, keep_bytes)
    except BadPackage as error:
        if not error.is_damage:
            raise
        remote.doubt()
        return _read_prefix(remote, package, folder, to_the_end, keep_bytes)


def _read_prefix(remote: RemoteFile, package: Package, folder: Path, to_the_end: bool, keep_bytes: int) -> Prefix:
    if package.end > remote.file.size:
        raise BadPackage(package, "lies past the end of the shard")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    sizes: dict[PurePosixPath, int] = {}
    has_met_video, is_in_order = False, True
    with (folder / Prefix.HEAD).open("wb") as kept:
        pieces = _Pieces(remote, package, to_the_end, kept, keep_bytes)
        with closing(pieces.chunks()) as chunks:
            stream = Slice(chunks, package.offset).select(package.offset, package.end)
            for member in members(package, stream, _READ_AHEAD_BYTES, pieces.count_inflated):
                if is_batch_file(member.path.name):
                    sizes[member.path], is_in_order = member.size, is_in_order and not has_met_video
                    pieces.known_h5_bytes += member.size
                    (folder / Prefix.RECORDINGS / member.path).parent.mkdir(parents=True, exist_ok=True)
                    with (folder / Prefix.RECORDINGS / member.path).open("wb") as file:
                        file.writelines(member.chunks())
                elif camera_of_video(member.path.name):
                    has_met_video = True
                    pieces.is_greedy |= _batch_of(member.path) not in map(_batch_of, sizes)
                    if not (pieces.is_greedy or pieces.has_asked_for_all):
                        pieces.finish_request(chunks)
                        return replace(_cut_short(package, sizes), bytes_read=pieces.received)
    return Prefix(list(map(str, sizes)), True, is_in_order, bytes_read=pieces.received)


def bytes_to_scout(package: Package) -> tuple[int, int]:
    """The least and the most, for a package in the usual order. h5 files shrink to well under half."""
    most = max(MOST_H5_SHARE * package.size, _saving(package)) * _SLACK + 2 * _MARGIN_BYTES
    return _first_request(package), min(package.size, int(most))


def _saving(package: Package) -> int:
    """Videos do not compress, so nearly all of this is the h5 files'."""
    return max(0, package.inflated_size - package.size)


def _first_request(package: Package) -> int:
    return min(package.size, int(min(LEAST_H5_SHARE * package.size, _saving(package) / 4)) + _MARGIN_BYTES)


def _batch_of(path: PurePosixPath) -> tuple[PurePosixPath, tuple[int, int] | None]:
    named = _BATCH.search(path.name)
    return path.parent, (int(named[1]), int(named[2])) if named else None


def _cut_short(package: Package, sizes: dict[PurePosixPath, int]) -> Prefix:
    batches = {batch for _, batch in map(_batch_of, sizes) if batch}
    totals = {total for _, total in batches}
    is_whole = totals == {len(batches)}
    is_small = sum(sizes.values()) < LEAST_H5_SHARE * package.inflated_size
    is_doubtful = not is_whole and (is_small or max(totals, default=0) <= _FEW_BATCHES)
    return Prefix(list(map(str, sizes)), is_whole, is_doubtful=is_doubtful)


class _Pieces:
    """A range that is asked for is sent, whether it is read or not. So the first is one that is surely needed.

    It shows how well the h5 files compress, which with the manifest's sizes tells where they end: the second goes
    there. Should that fall short, the last asks for all the rest, and is hung up on.
    """

    def __init__(self, remote: RemoteFile, package: Package, is_greedy: bool, kept: IO[bytes], keep_bytes: int) -> None:
        self.is_greedy, self.known_h5_bytes = is_greedy, 0
        self._remote, self._package, self._kept, self._keep_bytes = remote, package, kept, keep_bytes
        self.received = self._inflated = 0
        self._needed = 0
        """As far as the requests were sized to be read."""

    @property
    def has_asked_for_all(self) -> bool:
        return self._needed == self._package.size

    def count_inflated(self, count: int) -> None:
        self._inflated += count

    def finish_request(self, chunks: Iterator[bytes]) -> None:
        while self.received < self._needed:
            next(chunks)

    def chunks(self) -> Generator[bytes, None, None]:
        package = self._package
        for request in range(1, MOST_REQUESTS + 1):
            end = package.size
            if request < MOST_REQUESTS and not self.is_greedy:
                end = self._needed = min(end, self._likely_end()) if self.received else _first_request(package)
            with closing(self._remote.chunks(package.offset + self.received, package.offset + end)) as chunks:
                for chunk in chunks:
                    self._kept.write(chunk[: max(0, self._keep_bytes - self._kept.tell())])
                    self.received += len(chunk)
                    yield chunk

    def _likely_end(self) -> int:
        received, package = self.received, self._package
        of_known_files = received * self.known_h5_bytes / max(self._inflated, received)
        of_all_files = received * _saving(package) / max(self._inflated - received, 1)
        # `inflated_size` is only an estimate, so alone it cannot call for more than any package of the release takes.
        likely = max(received, of_known_files, min(of_all_files, MOST_H5_SHARE * package.size))
        return int(likely * _SLACK) + _MARGIN_BYTES
