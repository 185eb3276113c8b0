"""The flag by which an mp4 file asks players to turn or mirror its pictures. PyAV shows it only on decoded frames."""

import struct
from collections.abc import Iterator
from typing import IO

_PARENTS = (b"moov", b"trak")
_MATRIX_AT = {b"mvhd": (36, 48), b"tkhd": (40, 52)}
"""Where the display matrix lies in the movie's header and in each track's, by the header's version."""


def is_upright(file: IO[bytes], size: int) -> bool:
    return all(a >= 0 and d >= 0 and b == c == 0 for a, b, c, d in _matrices(file, 0, size, _PARENTS))


def _matrices(file: IO[bytes], start: int, end: int, parents: tuple[bytes, ...]) -> Iterator[tuple[int, ...]]:
    while start + 16 <= end:
        file.seek(start)
        header = file.read(16 + 96).ljust(16 + 96, b"\0")
        length, kind, long_length = struct.unpack_from(">I4sQ", header)
        length, body = (long_length, 16) if length == 1 else (length or end - start, 8)
        if length < body:
            return
        if parents[:1] == (kind,):
            yield from _matrices(file, start + body, min(end, start + length), parents[1:])
        elif kind in _MATRIX_AT:
            yield struct.unpack_from(">2i4x2i", header, body + _MATRIX_AT[kind][header[body] == 1])
        start += length
