"""A shard's episodes on the hub. Files of rows are fetched whole, and of a shared video only an episode's stretch."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath

import pyarrow as pa

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import BadEpisode, MolmoAssetsError, Reason
from molmo_assets.io.hub.client import HubFile
from molmo_assets.io.hub.ranges import RemoteFile
from molmo_assets.sources.lerobot.episodes import numeric_columns
from molmo_assets.sources.lerobot.listing import ListedEpisode, listed_shard
from molmo_assets.sources.lerobot.metadata import read_tasks
from molmo_assets.sources.lerobot.packages import write_package_rows
from molmo_assets.sources.lerobot.rows import read_rows
from molmo_assets.sources.packages import Package
from molmo_assets.sources.repos import ShardAddress
from molmo_assets.video.excerpts import copy_stretch, read_index

_IN_USE_S = 60
_tasks_in = lru_cache(maxsize=2)(read_tasks)  # A copy is named after its content.


class RemoteShard:
    def __init__(self, address: ShardAddress) -> None:
        self._address = address
        self._data_set, self.episodes = listed_shard(address.manifest, address.id)
        self._remotes: dict[HubFile, RemoteFile] = {}
        self._locks: dict[HubFile, threading.Lock] = defaultdict(threading.Lock)
        self._indexes: dict[HubFile, dict[int, bytes]] = {}
        self._checked: set[HubFile] = set()
        self._is_doubted = False
        _trim(address.cache, address.cache_bytes)

    @property
    def bytes_read(self) -> int:
        return sum(remote.bytes_read for remote in list(self._remotes.values()))

    def doubt(self) -> None:
        self._is_doubted = True

    def absent_files(self, packages: Sequence[Package], cameras: Collection[str] | None) -> list[str]:
        episodes, rows, videos = (
            (self.episodes[package.path] for package in packages),
            {self._data_set.tasks},
            set[HubFile](),
        )
        for episode in episodes:
            paths = [each.path for name, each in episode.placement.videos.items() if cameras is None or name in cameras]
            rows.update(filter(None, [episode.files.get(episode.placement.rows)]))
            videos.update(filter(None, map(episode.files.get, paths)))
        needed = videos | {file for file in rows if not self._cache_file(file).exists()}
        return [file.path for file in needed if not self._remote(file).local_copy()]

    def write_rows(self, package: Package, folder: Path) -> None:
        episode = self.episodes[package.path]
        write_package_rows(
            folder, self._data_set.description, episode.placement, self._rows(episode), self._task_texts()
        )

    def write_video(self, package: Package, camera: str, target: Path, on_chunk: Callable[[bytes], None]) -> None:
        """A video that is beyond repair leaves an empty file, for validation to reject."""
        episode = self.episodes[package.path]
        video = episode.placement.videos[camera]
        remote = self._remote(file := episode.files[video.path])
        if video.stretch is None:
            return remote.save(target, on_chunk)

        def read(start: int, end: int) -> Iterator[bytes]:
            with closing(remote.chunks(start, end)) as chunks:
                for chunk in chunks:
                    on_chunk(chunk)
                    yield chunk

        with self._locks[file]:
            if file not in self._indexes:
                self._indexes[file] = read_index(read, file.size)
        with suppress(BadEpisode):
            copy_stretch(read, file.size, self._indexes[file], video.stretch, target)
        target.touch()

    def forget_videos(self) -> None:
        """Their indexes take memory, and one that arrived altered would spoil a second try."""
        self._indexes.clear()

    def _rows(self, episode: ListedEpisode) -> pa.Table | BadEpisode:
        placement, names = episode.placement, numeric_columns(self._data_set.description)
        if (file := episode.files.get(placement.rows)) is None:
            return BadEpisode(Reason.SOURCE_UNREADABLE, f"{placement.rows} is not in the repo.")
        with self._locks[file]:  # Else each thread would read the same row group for itself.
            copy = self._cached(file)
            try:
                return read_rows(copy, placement.index, names, placement.rows)
            except BadEpisode as why:
                if not copy.exists():
                    raise MolmoAssetsError(f"{copy} was removed while it was read. Run again.") from None
                return why

    def _task_texts(self) -> dict[int, str]:
        with self._locks[file := self._data_set.tasks]:
            return _tasks_in(self._cached(file), f"{self._address.hub.repo}/{file.path}")

    def _remote(self, file: HubFile) -> RemoteFile:
        remote = self._remotes.setdefault(file, RemoteFile(self._address.hub, self._address.commit, file))
        if self._is_doubted:
            remote.doubt()
        return remote

    def _cache_file(self, file: HubFile) -> Path:
        return self._address.cache / f"{fingerprint(file.content)}{PurePosixPath(file.path).suffix}"

    def _cached(self, file: HubFile) -> Path:
        """The caller has the file's lock."""
        copy = self._cache_file(file)
        if not (file in self._checked and copy.exists()):
            if self._remote(file).is_saved_at(copy):
                os.utime(copy)
            else:
                self._remote(file).save(copy)
            self._checked.add(file)
        return copy


def _trim(cache: Path, most_bytes: int) -> None:
    """Keeps the files that were used last."""
    found = []
    for file in cache.glob("[!.]*"):
        with suppress(FileNotFoundError):
            found.append((file.stat().st_mtime, file.stat().st_size, file))
    for used_at, size, file in sorted(found, reverse=True):
        most_bytes -= size
        if most_bytes < 0 and time.time() - used_at > _IN_USE_S:
            file.unlink(missing_ok=True)
