"""The files that an export lists, against those that a trainer would find in its folder."""

import os
import re
from collections.abc import Iterator, Sequence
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


def strays_in(folder: Path, scanned: Sequence[str]) -> list[str]:
    """The files that a trainer would find by those patterns, and that are not listed."""
    if not scanned:
        return []
    endings = tuple(pattern.rpartition("*")[2] for pattern in scanned)
    is_scanned = re.compile("|".join(f"(^|/){re.escape(each)}$".replace(r"\*", "[^/]*") for each in scanned)).search
    listed = NameSet([name for name in files if name.endswith(endings)] for files in listed_files(folder))
    found = batched(_names_below(str(folder), "", endings), _NAMES_AT_ONCE)
    return sorted(name for names in found for name in listed.lacking(names) if is_scanned(name))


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
