"""A house's files, from a folder or straight from the hub, for reading without writing to disk."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Protocol

from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.sources.molmobot.download_log import is_wanted
from molmo_assets.sources.molmobot.layout import BatchFile, is_batch_file
from molmo_assets.sources.molmobot.packages import BadPackage, Slice, members
from molmo_assets.sources.packages import Package, natural_order

HELD_BYTES = 128 << 20
"""Five times an average package. A larger one is read more than once, in place of being held."""


class House(Protocol):
    def batch_files(self) -> Sequence[BatchFile]: ...

    def has(self, path: Path) -> bool: ...

    def contents(self, paths: Sequence[Path]) -> Sequence[bytes | None]:
        """None for a file that is to be opened by its path."""


class FolderHouse:
    def __init__(self, files: Sequence[BatchFile]) -> None:
        self._files = files

    def batch_files(self) -> Sequence[BatchFile]:
        return self._files

    def has(self, path: Path) -> bool:
        return path.is_file()

    def contents(self, paths: Sequence[Path]) -> Sequence[bytes | None]:
        return [None] * len(paths)


class HubHouse:
    """Reads its package to the end before any of it is used, so that a cut one gives no steps."""

    def __init__(self, remote: RemoteFile, package: Package, cameras: Sequence[str] | None) -> None:
        self._remote, self._package, self._cameras = remote, package, cameras
        self._sizes: dict[Path, int] = {}
        self._held: dict[Path, bytes] = {}

    def batch_files(self) -> Sequence[BatchFile]:
        self._read(None)
        package = self._package
        paths = sorted((path for path in self._sizes if is_batch_file(path.name)), key=lambda p: natural_order(str(p)))
        return [BatchFile(path, package.config, package.split, package.part, path.parent.as_posix()) for path in paths]

    def has(self, path: Path) -> bool:
        return path in self._sizes

    def contents(self, paths: Sequence[Path]) -> Sequence[bytes | None]:
        if not all(path in self._held for path in paths):
            self._read({*paths, *self._likely_next(paths)})
        for path in paths:
            self._sizes.pop(path, None)
        found = {path: self._held.pop(path) for path in set(paths)}
        return [found[path] for path in paths]

    def _likely_next(self, paths: Sequence[Path]) -> Iterator[Path]:
        """Files in the order of their use, batch by batch, as far as they fit beside `paths`."""
        room = HELD_BYTES - sum(self._sizes.get(path, 0) for path in paths)
        for path in sorted(self._sizes, key=_order_of_use):
            if _order_of_use(path) > _order_of_use(paths[0]) and path not in paths:
                if (room := room - self._sizes[path]) < 0:
                    return
                yield path

    def _read(self, wanted: set[Path] | None) -> None:
        try:
            self._read_once(wanted)
        except BadPackage as error:
            if not error.is_damage:
                raise
            self._remote.doubt()
            self._read_once(wanted)

    def _read_once(self, wanted: set[Path] | None) -> None:
        package, room = self._package, HELD_BYTES
        self._held.clear()
        with closing(self._remote.chunks(package.offset, package.end)) as chunks:
            for member in members(package, Slice(chunks, package.offset).select(package.offset, package.end)):
                path = Path(member.path)
                if wanted is None and path.suffix in (".h5", ".mp4") and is_wanted(path.name, self._cameras):
                    self._sizes[path] = member.size
                    room -= member.size
                if path in wanted if wanted is not None else path in self._sizes and room >= 0:
                    self._held[path] = b"".join(member.chunks())


def _order_of_use(path: PurePosixPath | Path) -> tuple[list[tuple[int, str]], bool, str]:
    return natural_order(path.stem.rpartition("_batch_")[2]), path.suffix != ".h5", path.name
