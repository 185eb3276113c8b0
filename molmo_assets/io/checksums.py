"""Tells a file that was altered behind our back from one that was merely copied, or that we edited."""

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from molmo_assets.core.digests import sha256_of
from molmo_assets.core.errors import DamageFound

Digest = int | str
"""A CRC-32, or an export file's SHA-256."""
_SEAL = b"molmo-assets seal 1:"
_SEAL_BYTES = len(_SEAL) + 8


def crc_of(path: Path) -> int:
    with path.open("rb") as file:
        return origin_of(iter(partial(file.read, 1 << 20), b""))


def has_digest(path: Path, digest: Digest) -> bool:
    return (sha256_of(path) if isinstance(digest, str) else crc_of(path)) == digest


def origin_of(chunks: Iterable[bytes]) -> int:
    """The CRC that a file had before our edits; its own, if it has none or was altered after them."""
    crc, tail = 0, b""
    for chunk in chunks:
        if len(chunk) < _SEAL_BYTES:
            chunk, tail = tail + chunk, b""
        crc, tail = zlib.crc32(memoryview(chunk)[:-_SEAL_BYTES], zlib.crc32(tail, crc)), chunk[-_SEAL_BYTES:]
    is_sealed = tail.startswith(_SEAL) and tail[-4:] == crc.to_bytes(4, "big")
    return int.from_bytes(tail[-8:-4], "big") if is_sealed else zlib.crc32(tail, crc)


def has_broken_trailer(path: Path) -> bool:
    content = path.read_bytes()
    return len(without_trailer(content)) < len(content) and origin_of([content]) == zlib.crc32(content)


def trailer_of(content: bytes | memoryview, origin: int) -> bytes:
    """To put behind an h5 file that we have edited. HDF5 ignores what follows its own end."""
    return _SEAL + origin.to_bytes(4, "big") + zlib.crc32(content).to_bytes(4, "big")


def without_trailer(content: bytes) -> memoryview:
    return memoryview(content)[: -_SEAL_BYTES if content[-_SEAL_BYTES:].startswith(_SEAL) else None]


def mark_as_suspect(path: Path) -> None:
    """A file whose time has changed is read against its receipt, and made again if it differs."""
    with suppress(OSError):
        os.utime(path)


def damage_in(path: Path) -> DamageFound:
    mark_as_suspect(path)
    return DamageFound(f"{path} is missing or damaged. Run the recipe again, which rebuilds it.")
