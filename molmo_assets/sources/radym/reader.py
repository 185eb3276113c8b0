"""Reads the fields of clips, and keeps the files that it used last."""

import json
import os
import re
import zipfile
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.sources.radym.contents import Table, parse_exr, parse_latent, parse_png, parse_table, read_member
from molmo_assets.sources.radym.storage import Storage, reading

_T = TypeVar("_T")
POSE, INTRINSICS = (4, 4), (4,)
"""The shape of a row."""


class Reader:
    """Each failure names the file. It can be pickled, forked and shared by threads."""

    def __init__(self, storage: Storage, max_open_files: int) -> None:
        self._storage, self._max_open_files = storage, max_open_files
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._storage, self._max_open_files)

    def close(self) -> None:
        # A file closes with its last reference, so one that a thread is still reading outlives its eviction.
        self._cache: Callable[..., Any] = lru_cache(self._max_open_files)(partial(_opened, self._storage))
        self._pid = os.getpid()

    def kept(self, opener: Callable[[Storage, str], _T], location: str) -> _T:
        if self._pid != os.getpid():  # Inherited files share their position with the parent's.
            self.close()
        opened: _T = self._cache(opener, location)
        return opened

    def table(self, location: str, row_shape: tuple[int, ...] | None = None) -> Table:
        table = self.kept(_open_table, location)
        if row_shape and table.rows.shape[1:] != row_shape:
            sentence = f"{location} has rows of the shape {table.rows.shape[1:]}, not {row_shape}."
            raise BadEpisode(Reason.CAMERA_INVALID, sentence)
        return table

    def rows(self, location: str, frames: Sequence[int], row_shape: tuple[int, ...] | None = None) -> NDArray[Any]:
        table = self.table(location, row_shape)
        if not (found := np.isin(frames, table.frames)).all():
            raise BadEpisode(Reason.LENGTH_MISMATCH, f"{location} has no row for frame {frames[int(found.argmin())]}.")
        return table.rows[np.searchsorted(table.frames, frames)]

    def zipped_frames(self, location: str, extension: str) -> set[int]:
        names = self.kept(_open_zip, location).namelist()
        return {int(match[1]) for name in names if (match := re.fullmatch(rf"([0-9]{{5,}})\.{extension}", name))}

    def depth(self, location: str, frame: int) -> NDArray[Any]:
        """(H, W), as stored."""
        return self._member(location, f"{frame:05d}.exr", partial(parse_exr, names="Z"))[0]

    def flow(self, location: str, frame: int) -> NDArray[Any]:
        """(H, W, 2). Nothing comes before frame 0, so a zip may leave it out: it is then zeros."""
        if frame == 0 and 0 not in (stored := self.zipped_frames(location, "exr")) and 1 in stored:
            return np.zeros_like(self.flow(location, 1))
        return self._member(location, f"{frame:05d}.exr", lambda content: np.dstack(parse_exr(content, "UV")))

    def mask(self, location: str, frame: int) -> NDArray[Any]:
        return self._member(location, f"{frame:05d}.png", parse_png)

    def object_info(self, location: str, frame: int) -> Any:
        return self._member(location, f"{frame:05d}.json", json.loads)

    def caption(self, location: str) -> str:
        with reading(location, Reason.ROW_UNREADABLE):
            return self._storage.read(location).decode("utf-8-sig")

    def latent(self, location: str) -> NDArray[np.float32]:
        with reading(location, Reason.ROW_UNREADABLE):
            return parse_latent(self._storage.read(location))

    def _member(self, location: str, name: str, parse: Callable[[bytes], _T]) -> _T:
        archive = self.kept(_open_zip, location)
        try:
            archive.getinfo(name)
        except KeyError:
            raise BadEpisode(Reason.FRAME_COUNT, f"{location} has no {name}.") from None
        with reading(f"{name} in {location}", Reason.VIDEO_DAMAGED):
            return parse(read_member(archive, name))


def _opened(storage: Storage, opener: Callable[[Storage, str], _T], location: str) -> _T:
    return opener(storage, location)


def _open_table(storage: Storage, location: str) -> Table:
    with reading(location, Reason.CAMERA_INVALID):
        return parse_table(storage.read(location))


def _open_zip(storage: Storage, location: str) -> zipfile.ZipFile:
    with reading(location, Reason.VIDEO_UNREADABLE):
        return storage.open_zip(location)
