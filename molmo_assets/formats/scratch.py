"""Where an episode's converted bytes wait until they are packed."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import orjson

from molmo_assets.core.errors import MolmoAssetsError

_CHUNK_BYTES = 1 << 20


class Blob(NamedTuple):
    """A stretch of a file. Many samples can hold the same one, and a source video needs no copy."""

    path: str
    offset: int
    size: int

    @classmethod
    def of_file(cls, path: Path) -> "Blob":
        return cls(str(path), 0, path.stat().st_size)

    def chunks(self) -> Iterator[bytes]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            position, end = self.offset, self.offset + self.size
            while position < end:
                if not (chunk := os.pread(descriptor, min(_CHUNK_BYTES, end - position), position)):
                    raise MolmoAssetsError(f"{self.path} shrank while it was being exported. Run again.")
                position += len(chunk)
                yield chunk
        finally:
            os.close(descriptor)

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def members(self) -> dict[str, "Blob"]:
        """Reads back what `Scratch.put_members` stored."""
        return {name: Blob(*fields) for name, fields in orjson.loads(self.read()).items()}


class Scratch:
    def __init__(self, path: Path, cache: Path) -> None:
        self.cache = cache
        """A folder that outlives the episode, for results that many episodes share."""
        self._path = path
        self._file = path.open("wb")
        self._other_files = 0

    def close(self) -> None:
        self._file.close()

    def put(self, content: bytes) -> Blob:
        start = self._file.tell()
        self._file.write(content)
        self._file.flush()
        return Blob(str(self._path), start, len(content))

    def put_members(self, members: Mapping[str, Blob]) -> Blob:
        """Stores a sample's list of members too, so that little travels between processes."""
        return self.put(orjson.dumps({name: tuple(blob) for name, blob in members.items()}))

    def new_path(self) -> Path:
        """For a library that must write a file of its own."""
        self._other_files += 1
        return self._path.with_name(f"{self._path.name}-{self._other_files}")
