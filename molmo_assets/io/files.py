"""Files that are whole or absent."""

import filecmp
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Literal

from molmo_assets.core.digests import fingerprint

_PARTIAL = ".partial"
_ABANDONED_AFTER_S = 24 * 3600
_LARGE_FOLDER_FILES, _LIST_AGAIN_S = 500, 30
_large_folders: dict[Path, tuple[float, list[str]]] = {}


def temporary_name(target: Path) -> Path:
    """A hidden name beside `target`, after removing any that a dead writer of it left behind."""
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_partials(target)
    return target.with_name(f".{target.name}.{os.getpid()}-{_machine()}-{secrets.token_hex(3)}{_PARTIAL}")


def remove_abandoned_partials(target: Path) -> None:
    prefix = f".{target.name}."
    for name in _partials_in(target.parent):
        if name.startswith(prefix) and _is_abandoned(target.with_name(name), name.removeprefix(prefix)):
            target.with_name(name).unlink(missing_ok=True)


def _partials_in(folder: Path) -> list[str]:
    """A large folder is listed only now and then. Else each file of it would take longer to write than the last."""
    listed_at, partials = _large_folders.get(folder, (-math.inf, []))
    if time.monotonic() - listed_at < _LIST_AGAIN_S:
        return partials
    partials, count = [], 0
    with os.scandir(folder) as entries:  # It may have millions.
        for entry in entries:
            count += 1
            if entry.name.endswith(_PARTIAL):
                partials.append(entry.name)
    if count >= _LARGE_FOLDER_FILES:
        _large_folders[folder] = time.monotonic(), partials
    return partials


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
    finally:
        partial.unlink(missing_ok=True)


def nearest_existing(path: Path) -> Path:
    """The path itself, or what it would be created in. A link that leads nowhere counts."""
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK | os.X_OK)
