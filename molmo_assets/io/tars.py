"""Walks a tar's headers, on a disk or in a store. `tarfile` takes longer over a header than a small picture takes."""

import io
import os
from collections.abc import Iterator
from http.client import IncompleteRead
from pathlib import Path
from typing import IO, Any, NamedTuple

from molmo_assets.core.errors import MolmoAssetsError, explain_os_error
from molmo_assets.core.keys import RETIRED_FOLDER
from molmo_assets.io.storage import Location
from molmo_assets.io.storage_faults import Missing

_BLOCK = 512
_END = bytes(_BLOCK)
_READ_AHEAD = 4 << 20
_LARGE_MEMBER = 1 << 19
_LONGEST_HEADER = 1 << 20
_RECORDS = (20 * _BLOCK, 126 * _BLOCK, *(_BLOCK << power for power in range(16)))
"""The sizes to a multiple of which writers pad a tar."""


class Damage(MolmoAssetsError):
    """Stored bytes are wrong. Unlike a store that is out of reach, this may be skipped."""


class Member(NamedTuple):
    name: str
    offset: int
    size: int


class LocalTar:
    """Open only while it is read, so that any number of shards can wait in the shuffle buffer."""

    def __init__(self, location: Location) -> None:
        self.location, self.size = location, 0
        self.room_under_zeros = 0
        """After a walk: how many members the zeros at which it ended could hide. 0 for a writer's padding."""
        self._descriptor: int | None = None
        self._stamp: tuple[int, int, int] | None = None

    def read(self, offset: int, size: int, *, ahead: bool = True) -> bytes:
        try:
            content = os.pread(self._open(), size, offset)
            while len(content) < size and (more := os.pread(self._open(), size - len(content), offset + len(content))):
                content += more
            return content
        except FileNotFoundError:
            raise Damage(f"{self.location} does not exist") from None
        except OSError as error:
            raise explain_os_error(error, self.location) from None

    def _open(self) -> int:
        if self._descriptor is None:
            path = Path(self.location.url)
            try:
                self._descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError:  # A refresh may have replaced it since it was listed.
                self._descriptor = os.open(path.parent / RETIRED_FOLDER / path.name, os.O_RDONLY)
            status = os.fstat(self._descriptor)
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
            if self._stamp not in (None, stamp):
                raise MolmoAssetsError(f"{self.location} was replaced while it was being read. Start again.")
            self._stamp, self.size = stamp, status.st_size
        return self._descriptor

    def rest(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class RemoteTar:
    def __init__(self, location: Location) -> None:
        self.location, self.size = location, 0
        self.room_under_zeros = 0
        self._file: Any = None
        self._start, self._held = 0, b""

    def read(self, offset: int, size: int, *, ahead: bool = True) -> bytes:
        if offset < self._start or offset + size > self._start + len(self._held):
            wanted = max(size + 4 * _BLOCK, _READ_AHEAD * ahead)
            try:
                self._start, self._held = offset, self.location.attempt(lambda fs, _: self._fetch(fs, offset, wanted))
            except Missing:
                raise Damage(f"{self.location} does not exist") from None
        return self._held[offset - self._start : offset - self._start + size]

    def _fetch(self, filesystem: Any, offset: int, size: int) -> bytes:
        if self._file is None:
            # One file object for all ranges, since s3fs then notices if the object is replaced between them.
            self._file = filesystem.open(self.location.url, "rb", cache_type="none")
            self.size = self._file.size
        if (size := min(size, self.size - offset)) <= 0:
            return b""
        self._file.seek(offset)
        if len(content := bytes(self._file.read(size))) != size:
            raise IncompleteRead(b"")  # Also what a proxy that ignores Range comes to.
        return content

    def rest(self) -> None:
        pass


Tar = LocalTar | RemoteTar


def open_tar(location: Location) -> Tar:
    return LocalTar(location) if location.is_local else RemoteTar(location)


def members(tar: Tar) -> Iterator[Member]:
    """The regular files, from ustar, pax and GNU headers."""
    offset, size = 0, 0
    extended: dict[bytes, bytes] = {}
    while (header := tar.read(offset, _BLOCK, ahead=size < _LARGE_MEMBER)) != _END:
        if len(header) < _BLOCK:
            raise Damage(f"{tar.location} is cut off at byte {tar.size}")
        try:
            kind, size = header[156:157], _size(header, extended)
            if (start := offset + _BLOCK) + size > tar.size:
                raise Damage(f"{tar.location} is cut off at byte {tar.size}")
            if kind in b"xL" and size > _LONGEST_HEADER:
                raise ValueError
            if kind == b"x":
                extended |= _pax_fields(tar.read(start, size))
            elif kind == b"L":
                extended[b"path"] = tar.read(start, size).rstrip(b"\0")
        except ValueError:
            raise Damage(f"{tar.location} has a damaged header at byte {offset}, or is no plain tar") from None
        if kind in b"0\x007":
            name = extended.get(b"path") or _name(header)
            yield Member(name.decode(errors="surrogateescape").removeprefix("./"), start, size)
        if kind not in b"xLK":
            extended = {}
        offset = start + size + -size % _BLOCK
    _check_end(tar, offset)


def data_members(tar: Tar) -> Iterator[Member]:
    return (member for member in members(tar) if not is_litter(member.name))


def is_litter(name: str) -> bool:
    """Whether macOS added it, on packing or copying a folder."""
    *folders, last = name.split("/")
    return last.startswith("._") or last in (".DS_Store", "__MACOSX") or "__MACOSX" in folders


def _check_end(tar: Tar, offset: int) -> None:
    """Zeros end a tar unless a header or a second end follows. Other bytes may, such as a signature."""
    left = tar.size - offset
    has_content, goes_on, zero_blocks = False, False, 0
    for block in _blocks(tar, offset):
        if block == _END:
            zero_blocks += 1
        elif any(block):
            if goes_on := _is_header(block) or (zero_blocks < 2 and not has_content):
                break
            has_content, zero_blocks = True, 0
    if goes_on or (has_content and zero_blocks >= 2):
        tar.room_under_zeros = left // _BLOCK
        raise Damage(f"{tar.location} has zeros in place of a header at byte {offset}")
    if not (has_content or any(tar.size % record == 0 and left - 2 * _BLOCK < record for record in _RECORDS)):
        tar.room_under_zeros = left // _BLOCK


def _blocks(tar: Tar, offset: int) -> Iterator[bytes]:
    for start in range(offset, tar.size, _LARGE_MEMBER):
        chunk = tar.read(start, min(_LARGE_MEMBER, tar.size - start))
        yield from (chunk[at : at + _BLOCK] for at in range(0, len(chunk), _BLOCK))


def _is_header(block: bytes) -> bool:
    try:
        _size(block, {})
    except ValueError:
        return False
    return True


def _size(header: bytes, extended: dict[bytes, bytes]) -> int:
    if int(header[148:156].strip(b"\0 "), 8) != sum(header) - sum(header[148:156]) + 8 * ord(" "):
        raise ValueError
    field = header[124:136]
    size = int.from_bytes(field[1:], "big") if field[0] == 0x80 else int(field.strip(b"\0 ") or b"0", 8)
    if (size := int(extended.get(b"size", size))) < 0:
        raise ValueError
    return size


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_prefix else name


def _pax_fields(content: bytes) -> dict[bytes, bytes]:
    """Each record is `<its length> <name>=<value>` and a newline."""
    fields, start = {}, 0
    while start < len(content):
        space = content.index(b" ", start)
        if (end := start + int(content[start:space])) <= space:
            raise ValueError
        name, _, value = content[space + 1 : end - 1].partition(b"=")
        fields[name], start = value, end
    return fields


class _MemberFile(io.RawIOBase):
    def __init__(self, tar: Tar, member: Member) -> None:
        self._tar, self._member, self._position = tar, member, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._member.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._member.size - self._position))
        content = self._tar.read(self._member.offset + self._position, size)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def open_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Each member's name, and a file that reads only what is asked of it. It holds until the next is taken."""
    tar = LocalTar(Location.of(path))
    try:
        yield from ((member.name, io.BufferedReader(_MemberFile(tar, member))) for member in members(tar))
    finally:
        tar.rest()


def read_tar(path: Path, most_bytes: int | None = None) -> Iterator[tuple[str, bytes]]:
    """Each member's name and content, or only its first bytes."""
    tar = LocalTar(Location.of(path))
    try:
        for name, offset, size in members(tar):
            yield name, tar.read(offset, min(size, most_bytes or size))
    finally:
        tar.rest()
