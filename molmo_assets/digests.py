"""Tells a file that was altered behind our back from one that was merely copied, or that we edited."""

import zlib
from pathlib import Path

from molmo_assets.files import sha256_of

Digest = int | str
"""A CRC-32, or an export file's SHA-256."""

_SEAL = b"molmo-assets seal 1:"
_SEAL_BYTES = len(_SEAL) + 4


def crc_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
    return crc


def has_digest(path: Path, digest: Digest) -> bool:
    """An h5 file that has gained masks since passes by its seal."""
    if isinstance(digest, str):
        return sha256_of(path) == digest
    if path.suffix != ".h5":
        return crc_of(path) == digest
    content = path.read_bytes()
    body = unsealed(content)
    return content[len(body) :] == seal_of(body) if len(body) < len(content) else zlib.crc32(content) == digest


def has_broken_seal(path: Path) -> bool:
    body = unsealed(content := path.read_bytes())
    return len(body) < len(content) and content[len(body) :] != seal_of(body)


def seal_of(content: bytes | memoryview) -> bytes:
    """To put behind an h5 file that we have edited. HDF5 ignores what follows its own end."""
    return _SEAL + zlib.crc32(content).to_bytes(4)


def unsealed(content: bytes) -> memoryview:
    return memoryview(content)[: -_SEAL_BYTES if content[-_SEAL_BYTES:].startswith(_SEAL) else None]
