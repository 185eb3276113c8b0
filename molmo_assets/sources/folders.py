"""A folder source, seen as packages: one for each of its entries."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from molmo_assets.core.digests import fingerprint
from molmo_assets.io.file_names import escaped
from molmo_assets.io.hub.local_copies import advice_on_packed
from molmo_assets.sources.base import Entry, Source
from molmo_assets.sources.packages import NotOffered, Package, Unsettled


@dataclass
class Listing:
    packages: dict[tuple[str, str], list[Package]] = field(default_factory=lambda: defaultdict(list))
    """By config and split."""
    stamps: dict[str, str] = field(default_factory=dict)
    """By path, a fingerprint of each one's files."""
    unsettled: set[str] = field(default_factory=set)
    """The paths that are left out, since they have only just changed."""
    has_own_shards: bool = False
    """Whether the source has put its entries in shards."""


def list_folder(source: Source, settle_s: float = 0, outputs: Iterable[Path] = ()) -> Listing:
    folder = source.folder
    if not folder.is_dir():
        raise NotOffered("folder", f"{folder} is not a folder. Give a folder that holds {source.sought}.")
    found = Listing()
    for entry in source.entries(frozenset(map(Path.resolve, outputs)) - {folder.resolve()}):
        files, changed_at = _files_of(entry, folder)
        if abs(time.time() - changed_at) < settle_s:
            found.unsettled.add(entry.name)
        elif entry.name not in found.stamps:
            found.stamps[entry.name] = fingerprint(files, *[entry.facts] * (entry.facts is not None))
            size = sum(size for _, size, _ in files) if entry.size is None else entry.size
            place = entry.config or source.name, entry.split, entry.name, entry.shard or 0
            package = Package(*place, 0, size, size, entry.part)
            found.has_own_shards = entry.shard is not None
            found.packages[package.config, package.split].append(package)
    if not found.packages and not found.unsettled:
        advice = advice_on_packed(folder) or "Check the path, and the source's format."
        raise NotOffered("folder", f"{folder} holds no {source.sought}. {advice}")
    if not found.packages:
        raise Unsettled(f"Everything in {folder} has changed in the last {settle_s:g} s. Wait for it to settle.")
    return found


def _files_of(entry: Entry, folder: Path) -> tuple[list[tuple[str, int, int]], float]:
    """Each file's name, size and time; and when the entry last changed. A copied file can keep an old time."""
    found = {}
    for file in entry.files:
        with suppress(FileNotFoundError):  # Validation rejects the episode, and names the file.
            found[file] = file.stat()
    own = folder / entry.name
    if found and all(file.parent == own for file in found):
        folder, arrived = own, [own.stat().st_mtime]
    else:  # In shared folders, only a file's own change of status tells when it arrived.
        arrived = [each.st_ctime for each in found.values()]
    prefix = f"{folder}{os.sep}"
    files = sorted(
        (escaped(str(file).removeprefix(prefix)), each.st_size, each.st_mtime_ns) for file, each in found.items()
    )
    return files, max([0, *arrived, *(each.st_mtime for each in found.values())])
