"""The files that an export lists, against those that a trainer would find in its folder."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from molmo_assets.core.batches import batched
from molmo_assets.core.names import NameSet
from molmo_assets.io.export_file import Files, read_files

_NAMES_AT_ONCE = 10_000


def listed_files(folder: Path) -> Iterator[Files]:
    """In pieces, as far as export.json can be read."""
    with suppress(FileNotFoundError, ValueError):
        yield from read_files(folder)


def is_inside(name: str) -> bool:
    return not name.startswith("/") and (".." not in name or ".." not in name.split("/"))


def joined(group: str, path: str) -> str:
    """The name in the split of a path in a group's folder."""
    return posixpath.normpath(f"{group}/{path}" if group else path)


def strays_in(folder: Path, scanned: Sequence[str], listed_count: int | None = None) -> list[str]:
    """The files that a trainer would find by those patterns, and that are not listed.

    A caller that has just found every listed file in place gives their `count_scanned`. The same count means no strays.
    """
    if not scanned:
        return []
    endings, is_scanned = _endings(scanned), _matcher(scanned)
    if listed_count is not None and listed_count == count_scanned(_names_below(str(folder), "", endings), scanned):
        return []
    listed = NameSet([name for name in files if name.endswith(endings)] for files in listed_files(folder))
    found = batched(_names_below(str(folder), "", endings), _NAMES_AT_ONCE)
    return sorted(name for names in found for name in listed.lacking(names) if is_scanned(name))


def count_scanned(names: Iterable[str], scanned: Sequence[str]) -> int:
    endings, is_scanned = _endings(scanned), _matcher(scanned)
    return sum(1 for name in names if name.endswith(endings) and is_scanned(name))


def _endings(scanned: Sequence[str]) -> tuple[str, ...]:
    return tuple(pattern.rpartition("*")[2] for pattern in scanned)


def _matcher(scanned: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(f"(^|/){re.escape(each)}$".replace(r"\*", "[^/]*") for each in scanned)).search


def _names_below(folder: str, prefix: str, endings: tuple[str, ...]) -> Iterator[str]:
    """None that is hidden. `rglob` would hold a whole folder, which may have a million entries."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(folder) as entries:
        for entry in entries:
            if (name := entry.name)[0] == ".":
                continue
            if name.endswith(endings):
                yield prefix + name
            if entry.is_dir(follow_symlinks=False):
                yield from _names_below(entry.path, f"{prefix}{name}/", endings)
