"""Tells a file that was altered behind our back from one that was merely copied, or that we edited."""

import zlib
from pathlib import Path

from molmo_assets.files import sha256_of

Digest = int | str
"""A CRC-32, or an export file's SHA-256."""

_SEAL = b"molmo-assets seal 1:"
_SEAL_BYTES = len(_SEAL) + 8


def crc_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc


def has_digest(path: Path, digest: Digest) -> bool:
    if isinstance(digest, str):
        return sha256_of(path) == digest
    return (origin_of(path.read_bytes()) if path.suffix == ".h5" else crc_of(path)) == digest


def origin_of(content: bytes) -> int:
    """The CRC that an h5 file had before our edits; its own, if it has none or was altered after them."""
    body, origin = unsealed(content), int.from_bytes(content[-8:-4])
    return origin if content[len(body) :] == seal_of(body, origin) else zlib.crc32(content)


def has_broken_seal(path: Path) -> bool:
    content = path.read_bytes()
    return len(unsealed(content)) < len(content) and origin_of(content) == zlib.crc32(content)


def seal_of(content: bytes | memoryview, origin: int) -> bytes:
    """To put behind an h5 file that we have edited. HDF5 ignores what follows its own end."""
    return _SEAL + origin.to_bytes(4) + zlib.crc32(content).to_bytes(4)


def unsealed(content: bytes) -> memoryview:
    return memoryview(content)[: -_SEAL_BYTES if content[-_SEAL_BYTES:].startswith(_SEAL) else None]
