"""A file as the hub lists it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from molmo_assets.core.digests import sha256_of


@dataclass(frozen=True)
class HubFile:
    path: str
    size: int
    content: str
    """The hub's hash of the file: SHA-256 for a large one, else git's."""

    @property
    def is_large(self) -> bool:
        return len(self.content) == 64

    def has_the_bytes_of(self, copy: Path) -> bool:
        if self.is_large:
            return sha256_of(copy) == self.content
        with copy.open("rb") as file:
            digest = hashlib.sha1(b"blob %d\0" % self.size)
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        return digest.hexdigest() == self.content
