"""A folder source, seen as packages: one for each house, or for each Radym clip."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from molmo_assets.digests import fingerprint
from molmo_assets.source.file_names import escaped, is_escaped
from molmo_assets.source.layout import Package, find_batch_files
from molmo_assets.source.manifest import NotOffered
from molmo_assets.source.radym.layout import find_clips

_HOUSES = "houses with traj*.h5 files"
_CLIPS = "Radym clips such as views/0/rgb/<key>.mp4"


@dataclass(frozen=True)
class _Entry:
    config: str
    split: str
    part: int
    path: str
    files: dict[str, os.stat_result]
    changed_at: float
    """When a file was last added. A copied file can keep an old time of its own."""


@dataclass
class Listing:
    packages: dict[tuple[str, str], list[Package]] = field(default_factory=lambda: defaultdict(list))
    """By config and split."""
    stamps: dict[str, str] = field(default_factory=dict)
    """By path, a fingerprint of each one's files."""
    unsettled: set[str] = field(default_factory=set)
    """The paths that are left out, since they have only just changed."""


def list_folder(folder: Path, layout: str, settle_s: float, outputs: Iterable[Path] = ()) -> Listing:
    """`outputs` are folders that the recipe writes to, whose content must not come back as its source."""
    entries, sought = (_clips, _CLIPS) if layout == "radym" else (_houses, _HOUSES)
    if not folder.is_dir():
        raise NotOffered("folder", f"{folder} is not a folder. Give a folder that holds {sought}.")
    found = Listing()
    for entry in entries(folder, frozenset(map(Path.resolve, outputs)) - {folder.resolve()}):
        changed_at = max([entry.changed_at, *(each.st_mtime for each in entry.files.values())])
        if abs(time.time() - changed_at) < settle_s:
            found.unsettled.add(entry.path)
        elif entry.path not in found.stamps:
            files = sorted((name, each.st_size, each.st_mtime_ns) for name, each in entry.files.items())
            found.stamps[entry.path], size = fingerprint(files), sum(size for _, size, _ in files)
            package = Package(entry.config, entry.split, entry.path, 0, 0, size, size, entry.part)
            found.packages[entry.config, entry.split].append(package)
    if not found.packages and not found.unsettled:
        raise NotOffered("folder", f"{folder} holds no {sought}. Check the path, and source.format.")
    if not found.packages:
        raise NotOffered(
            "folder", f"everything in {folder} has changed in the last {settle_s:g} s. Wait for it to settle."
        )
    return found


def _houses(folder: Path, passing_over: frozenset[Path]) -> Iterator[_Entry]:
    places: dict[tuple[str, str, int, str], Path] = {}
    for house, batches in groupby(find_batch_files(folder, passing_over), key=lambda file: file.path.parent):
        file = next(batches)
        other = places.setdefault((file.config, file.split, file.part, file.house), house)
        if other != house:
            raise NotOffered("folder", f"{other} and {house} are the same house. Choose a folder with one of them.")
        path = house.relative_to(folder).as_posix()
        if is_escaped(house):  # Validation names and counts it.
            yield _Entry(file.config, file.split, file.part, path, {}, 0)
            continue
        with os.scandir(house) as entries:
            data = (each for each in entries if each.name.endswith((".h5", ".mp4")) and each.name[0] != ".")
            files = {escaped(each.name): each.stat() for each in data if each.is_file()}
        yield _Entry(file.config, file.split, file.part, path, files, house.stat().st_mtime)


def _clips(folder: Path, passing_over: frozenset[Path]) -> Iterator[_Entry]:
    for clip in find_clips(folder, passing_over):
        key, files = clip.episode_key, {str(path.relative_to(clip.root)): path.stat() for path in clip.files()}
        # Clips share their folders, so only a file's own change of status tells when it arrived.
        arrived = max((found.st_ctime for found in files.values()), default=0)
        yield _Entry(key.config, key.split, key.part, clip.name, files, arrived)
