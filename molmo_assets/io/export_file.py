"""export.json. Its last part, `files`, runs to gigabytes for a million episodes, and is handled in pieces."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import orjson

from molmo_assets.core.digests import Checksum
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.io.documents import FORMAT_VERSION, json_bytes, parse_document
from molmo_assets.io.files import replacing

Files = dict[str, Checksum]
_PIECE_BYTES = 1 << 20
# JSON has no line break within a string, so the indentation tells where a piece may end.
_OPENING, _BETWEEN, _CLOSING = b',\n  "files": {\n', b',\n    "', b"\n  }\n}\n"
_OUR_START, _END_OF_FILES = b'{\n  "format_version"', b"\n  }"


def encoded_files(files: Mapping[str, Any]) -> bytes:
    """A piece for `write_export_file` or `write_listing`."""
    return json_bytes({"files": files})[len(_OPENING) : -len(_CLOSING)] if files else b""


def write_export_file(folder: Path, description: Mapping[str, Any], pieces: Iterable[bytes]) -> None:
    with replacing(folder / EXPORT_FILE) as partial:
        write_listing(partial, description, pieces)


def write_listing(
    path: Path, before: Mapping[str, Any], pieces: Iterable[bytes], after: Mapping[str, Any] | None = None
) -> None:
    """Any document with `files`, of which there is at least one."""
    with path.open("wb") as file:
        file.write(json_bytes({"format_version": FORMAT_VERSION, **before}).removesuffix(b"\n}\n"))
        separator = _OPENING
        for piece in filter(None, pieces):
            file.writelines([separator, piece])
            separator = b",\n"
        file.write(b"\n  }," + json_bytes(after)[1:] if after else _CLOSING)


def read_description(folder: Path) -> dict[str, Any] | None:
    """All but `files`. None if it is absent or damaged."""
    try:
        with (folder / EXPORT_FILE).open("rb") as file:
            content, start = _up_to_files(file)
    except FileNotFoundError:
        return None
    fields = parse_document(content[:start] + b"}" if start else content, folder / EXPORT_FILE)
    return fields and {key: value for key, value in fields.items() if key != "files"}


def read_files(folder: Path) -> Iterator[Files]:
    """`files`, in pieces. Raises ValueError on meeting damage."""
    return (part["files"] for part in read_listing(folder / EXPORT_FILE) if "files" in part)


def read_listing(path: Path) -> Iterator[dict[str, Any]]:
    """The document in parts, of which several may have `files`. Raises ValueError on meeting damage."""
    with path.open("rb") as file:
        rest, start = _up_to_files(file)
        if start:
            yield orjson.loads(rest[:start] + b"}")
            rest = rest[start + len(_OPENING) :]
            while more := file.read(_PIECE_BYTES):
                if _END_OF_FILES in (rest := rest + more):
                    rest += file.read()
                    break
                whole, between, rest = rest.rpartition(_BETWEEN)
                if between:
                    yield orjson.loads(b'{"files":{%b}}' % whole)
                    rest = b'"' + rest
            rest = b'{"files":{' + rest
    if not isinstance(last := orjson.loads(rest), dict) or not isinstance(last.get("files"), dict):
        raise ValueError("it lists no files")
    yield last


def _up_to_files(file: IO[bytes]) -> tuple[bytes, int | None]:
    """What was read, and where `files` opens. Without a place it is all: a short file, or one that a tool laid out."""
    content = bytearray()
    while len(more := file.read(_PIECE_BYTES)) == _PIECE_BYTES:
        content += more
        if (
            content.startswith(_OUR_START)
            and (start := content.find(_OPENING, max(0, len(content) - len(more) - len(_OPENING)))) > 0
        ):
            return bytes(content), start
    return bytes(content + more), None
