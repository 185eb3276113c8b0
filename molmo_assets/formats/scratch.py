"""Where an episode's converted bytes wait until they are packed."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import orjson

from molmo_assets.errors import MolmoAssetsError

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
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("wb")

    def close(self) -> None:
        self._file.close()

    def put(self, content: bytes) -> Blob:
        return self.put_chunks([content])

    def put_chunks(self, chunks: Iterable[bytes]) -> Blob:
        start = self._file.tell()
        self._file.writelines(chunks)
        return Blob(str(self._path), start, self._file.tell() - start)

    def put_members(self, members: Mapping[str, Blob]) -> Blob:
        """Stores a sample's list of members too, so that little travels between processes."""
        return self.put(orjson.dumps({name: tuple(blob) for name, blob in members.items()}))

    def path_for(self, name: str) -> Path:
        """For a library that must write a file of its own."""
        return self._path.with_name(f"{self._path.name}-{name}")
