"""Files that are whole or absent, and JSON documents that carry their format version."""

import filecmp
import hashlib
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import orjson

from molmo_assets.errors import FatalError

FORMAT_VERSION = 1
_ENDING = b',"crc32":"%08x"}\n'
_PARTIAL = ".partial"
_ABANDONED_AFTER_S = 24 * 3600


def temporary_name(target: Path) -> Path:
    """A hidden name beside `target`, after removing any that a dead writer of it left behind."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}."
    with os.scandir(target.parent) as entries:
        leftovers = [e.name for e in entries if e.name.startswith(prefix) and e.name.endswith(_PARTIAL)]
    for name in leftovers:
        if _is_abandoned(target.with_name(name), name.removeprefix(prefix)):
            target.with_name(name).unlink(missing_ok=True)
    return target.with_name(f"{prefix}{os.getpid()}-{_machine()}-{secrets.token_hex(3)}{_PARTIAL}")


@cache
def _machine() -> str:
    """Names the processes whose ids mean something here. Containers on one host each have their own."""
    boot, processes = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    on_linux = (boot.read_text(), processes.stat().st_ino) if boot.exists() and processes.exists() else None
    return fingerprint(os.uname().nodename, on_linux)[:8]


def _is_abandoned(partial: Path, writer: str) -> bool:
    if not (match := re.match(r"(\d{1,9})-(\w+)", writer)):
        return False
    if match[2] == _machine():
        return not _is_running(int(match[1]))
    try:
        # On shared storage only age tells. Not the modification time, which a new hard link inherits.
        return time.time() - partial.lstat().st_ctime > _ABANDONED_AFTER_S
    except FileNotFoundError:
        return False


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write, which becomes `target` if the block ends without an error and they differ."""
    partial = temporary_name(target)
    try:
        yield partial
        if not (target.is_file() and filecmp.cmp(partial, target, shallow=False)):
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(target: Path, content: bytes) -> None:
    with replacing(target) as partial:
        partial.write_bytes(content)


def write_json(target: Path, value: Any) -> None:
    write_bytes(target, orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_INDENT_2))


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


def fingerprint(*ingredients: Any) -> str:
    return hashlib.sha256(orjson.dumps(ingredients, option=orjson.OPT_SORT_KEYS)).hexdigest()[:24]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum_of(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "sha256": sha256_of(path)}


def link(source: Path, target: Path, *, or_else: Literal["copy", "symlink"]) -> None:
    """A hard link, which takes no room and survives a mount or a move; `or_else` is for disks without them."""
    if target.exists() and target.samefile(source):
        return
    partial = temporary_name(target)
    try:
        os.link(source.resolve(), partial)
    except OSError:
        with replacing(target) as stand_in:
            shutil.copyfile(source, stand_in) if or_else == "copy" else stand_in.symlink_to(source.absolute())
    else:
        partial.replace(target)
