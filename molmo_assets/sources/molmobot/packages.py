"""Reads a `.tar.zst` package as a stream of files, trusting nothing in it."""

import io
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import zstandard

from molmo_assets.sources.molmobot.layout import shard_path
from molmo_assets.sources.packages import Package, PackageFault

MIN_INFLATION_LIMIT = 256 << 20
MAX_INFLATION_FACTOR = 8
MAX_MEMBERS = 100_000
_MAX_HEADER_BYTES = 1 << 20
_BUFFER_BYTES = 256 << 10

# A cut zstd stream reads like a finished one. So a frame of our own follows the package's bytes:
# its content comes out only if the decoder was between frames when it got there.
_END_MARK = b"end of package;" * 64
_END_FRAME = zstandard.compress(_END_MARK)


class BadPackage(PackageFault):
    def __init__(self, package: Package, cause: str, *, is_damage: bool = False) -> None:
        shard = shard_path(package.config, package.split, package.shard_id)
        super().__init__(f"{package.name} in {shard}", cause, is_damage=is_damage)


class Slice(io.RawIOBase):
    """Reads on through a stream of chunks, one stretch at a time."""

    def __init__(self, chunks: Iterator[bytes], position: int) -> None:
        self._chunks = chunks
        self._held = memoryview(b"")
        self.position = position
        self._end = position

    def select(self, start: int, end: int) -> "Slice":
        self._end = start
        while self.read(_BUFFER_BYTES):
            pass
        self._end = end
        return self

    def read(self, size: int = -1) -> bytes:
        if self.position >= self._end:
            return b""
        if not self._held:
            self._held = memoryview(next(self._chunks))
        count = min(len(self._held), self._end - self.position, size if size >= 0 else self._end)
        piece, self._held = bytes(self._held[:count]), self._held[count:]
        self.position += count
        return piece


@dataclass(frozen=True)
class Member:
    path: PurePosixPath
    size: int
    _content: IO[bytes]
    _package: Package

    def chunks(self) -> Iterator[bytes]:
        """Valid until the next member is asked for."""
        with _decoding(self._package):
            while chunk := self._content.read(_BUFFER_BYTES):
                yield chunk


def inflation_limit(package: Package) -> int:
    return max(MIN_INFLATION_LIMIT, MAX_INFLATION_FACTOR * max(package.size, package.inflated_size))


def members(
    package: Package,
    compressed: Slice,
    read_ahead: int = _BUFFER_BYTES,
    on_inflated: Callable[[int], None] = lambda _: None,
) -> Iterator[Member]:
    """The package's files in tar order. Only reaching the end proves that the package was whole."""
    if package.size == 0:
        return
    inflated = _Inflated(package, compressed, on_inflated)
    seen: set[PurePosixPath] = set()
    with _decoding(package):
        if inflated.is_empty():
            return
        with tarfile.open(fileobj=inflated, mode="r|", bufsize=read_ahead, tarinfo=_Header) as tar:
            for count, entry in enumerate(tar):
                path = _safe_path(package, entry)
                if count >= MAX_MEMBERS:
                    raise BadPackage(package, f"has more than {MAX_MEMBERS:,} members")
                if entry.isdir():
                    continue
                if path in seen:
                    raise BadPackage(package, f"holds {entry.name!r} twice")
                seen.add(path)
                if content := tar.extractfile(entry):
                    yield Member(path, entry.size, content, package)
            _require_clean_end(package, tar.fileobj)


def _safe_path(package: Package, entry: tarfile.TarInfo) -> PurePosixPath:
    path = PurePosixPath(entry.name)
    if path.is_absolute() or ".." in path.parts or not (path.parts or entry.isdir()):
        raise BadPackage(package, f"holds {entry.name!r}, which would land outside its folder")
    if not (entry.isdir() or (entry.isreg() and not entry.issparse())):
        raise BadPackage(package, f"holds {entry.name!r}, which is a link or another special file")
    if not entry.name.isprintable():
        raise BadPackage(package, f"holds {entry.name!r}, which is not a usable file name")
    return path


def _require_clean_end(package: Package, rest: Any) -> None:
    """tarfile takes a damaged header for the end, so only padding and our mark may be left."""
    left = b""
    while len(left) <= len(_END_MARK) and (chunk := rest.read(_BUFFER_BYTES)):
        left = (left + chunk).lstrip(b"\0")
    if left != _END_MARK:
        raise BadPackage(package, "is cut off or damaged (its tar does not end cleanly)", is_damage=True)


@contextmanager
def _decoding(package: Package) -> Iterator[None]:
    try:
        yield
    except (zstandard.ZstdError, tarfile.TarError, RecursionError) as error:
        raise BadPackage(package, f"is cut off or damaged ({error})", is_damage=True) from None


class _Header(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. Left alone, it reads an extended header of any size into memory."""
        if self.size < 0 or (not self.isreg() and self.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError(f"a header claims {self.size} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


class _Inflated(io.RawIOBase):
    def __init__(self, package: Package, compressed: Slice, on_inflated: Callable[[int], None]) -> None:
        self._package, self._on_inflated = package, on_inflated
        self._reader = zstandard.ZstdDecompressor().stream_reader(
            _Followed(compressed, _END_FRAME),  # type: ignore[arg-type]
            read_size=_BUFFER_BYTES,
            read_across_frames=True,
        )
        self._room = inflation_limit(package)
        self._peeked = b""

    def is_empty(self) -> bool:
        self._peeked = self._reader.read(len(_END_MARK) + 1)
        return self._peeked == _END_MARK

    def read(self, size: int = -1) -> bytes:
        chunk, self._peeked = self._peeked or self._reader.read(size), b""
        self._on_inflated(len(chunk))
        self._room -= len(chunk)
        if self._room < 0:
            limit_mib = inflation_limit(self._package) >> 20
            raise BadPackage(self._package, f"inflates past its limit of {limit_mib:,} MiB")
        return chunk


class _Followed:
    def __init__(self, first: Slice, then: bytes) -> None:
        self._first = first
        self._then = io.BytesIO(then)

    def read(self, size: int) -> bytes:
        return self._first.read(size) or self._then.read(size)
