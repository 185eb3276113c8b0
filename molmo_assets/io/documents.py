"""JSON documents that carry their format version."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson

from molmo_assets.core.errors import FatalError
from molmo_assets.io.files import write_bytes

FORMAT_VERSION = 1
REVISION = {"revision": 2}
"""In the notes on finished work. What has a lower one is checked against later corrections: see pipeline/upgrading."""
_ENDING = b',"crc32":"%08x"}\n'


def is_outdated(notes: Mapping[str, Any]) -> bool:
    return bool(notes.get("revision", 1) < REVISION["revision"])


def json_bytes(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_INDENT_2)


def write_json(target: Path, value: Any) -> None:
    write_bytes(target, json_bytes(value))


def write_document(target: Path, fields: Mapping[str, Any], *, indent: bool = False) -> None:
    """An indented one is for people and other tools. The others are ours alone, and end in their own checksum."""
    if indent:
        return write_json(target, {"format_version": FORMAT_VERSION, **fields})
    write_bytes(target, document_bytes(fields))


def document_bytes(fields: Mapping[str, Any]) -> bytes:
    body = orjson.dumps({"format_version": FORMAT_VERSION, **fields})[:-1]
    return body + _ENDING % zlib.crc32(body)


def read_document(path: Path | str) -> dict[str, Any] | None:
    """The fields of a stored document; None if it is absent or damaged, so that its work is redone."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (`status` reads tens of thousands)
            return parse_document(file.read(), path)
    except FileNotFoundError:
        return None


def parse_document(content: bytes, path: object) -> dict[str, Any] | None:
    try:
        fields = orjson.loads(content)
    except orjson.JSONDecodeError:
        return None
    if not isinstance(fields, dict) or not isinstance(version := fields.pop("format_version", None), int):
        return None
    if fields.pop("crc32", None) or content.startswith(b'{"format_version":%d,"' % FORMAT_VERSION):
        body = content[: -len(_ENDING % 0)]
        if content[len(body) :] != _ENDING % zlib.crc32(body):
            return None
    if version > FORMAT_VERSION:
        raise FatalError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}. Upgrade molmo-assets."
        )
    return fields
