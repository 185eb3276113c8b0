"""Fingerprints of settings, and checksums of files."""

import hashlib
from pathlib import Path
from typing import Any

import orjson

Checksum = dict[str, Any]
"""`bytes` and `sha256`."""


def fingerprint(*ingredients: Any) -> str:
    return hashlib.sha256(orjson.dumps(ingredients, option=orjson.OPT_SORT_KEYS)).hexdigest()[:24]


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(256 << 10):
            digest.update(chunk)
    return digest.hexdigest()


def checksum_of(path: Path) -> Checksum:
    return {"bytes": path.stat().st_size, "sha256": sha256_of(path)}


def checksum_of_bytes(content: bytes) -> Checksum:
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
