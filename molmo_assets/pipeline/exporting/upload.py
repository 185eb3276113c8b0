"""Mirrors one published split of an export to its `to:`.

While an upload is unfinished, a journal at the destination overrules the export.json there. It lists every name
that is ours, with a checksum only where the stored bytes are known: a name loses it before it is written again.
"""

import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import orjson

from molmo_assets.core.digests import checksum_of
from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.progress import Progress
from molmo_assets.io.export_file import read_description
from molmo_assets.io.files import is_writable_folder, nearest_existing
from molmo_assets.io.storage import Location
from molmo_assets.io.storage_faults import Missing
from molmo_assets.pipeline.exporting.mirror import (
    JOURNAL,
    REMEDY,
    Mirror,
    earlier_files,
    is_metadata,
    journal_bytes,
    owner_of,
)

_AT_ONCE = 6


def require_destination(destination: str) -> None:
    """Fails within seconds if an upload cannot work. It writes nothing."""
    target = Location.of(destination)
    if target.is_local:
        nearest = nearest_existing(Path(target.url))
        if not is_writable_folder(nearest):
            raise UsageError(f"{target}: {nearest} is not a folder that you can write to. Give another `to:`.")
        return
    bucket, _, prefix = target.url.partition("://")[2].partition("/")
    with suppress(Missing):
        if target.is_s3:
            listing = {"Bucket": bucket, "Prefix": f"{prefix}/".lstrip("/"), "MaxKeys": 1}
            target.attempt(lambda fs, _: fs.call_s3("list_objects_v2", **listing), tries=3)
        else:
            target.attempt(lambda fs, url: fs.info(url), tries=3)


def is_uploaded(folder: Path, destination: str, *, recipe: str | None = None) -> bool:
    """By the destination's export.json, and the sizes of the files that it lists."""
    target = Location.of(destination)
    mirror = Mirror.of(folder, target, recipe)
    present = _sizes(mirror)
    is_whole = JOURNAL not in present and all(present.get(name) == file["bytes"] for name, file in mirror.files.items())
    return is_whole and (target / EXPORT_FILE).read() == mirror.rewritten[EXPORT_FILE]


def holds_a_complete_export(destination: str) -> bool:
    with suppress(ValueError, AttributeError):
        return bool(orjson.loads((Location.of(destination) / EXPORT_FILE).read() or b"{}").get("complete"))
    return False


def upload_export(folder: Path, destination: str, progress: Progress, *, recipe: str | None = None) -> dict[str, int]:
    """`recipe` tells apart two recipes whose exports have the same name and source."""
    target = Location.of(destination)
    mirror = Mirror.of(folder, target, recipe)
    known, present = earlier_files(target, mirror.owner), _sizes(mirror)
    for name in sorted(mirror.files.keys() & present.keys() - known.keys()):
        raise UsageError(f"{target / name} is not from an upload of this export, and would be overwritten. {REMEDY}")
    changed = {
        n for n, file in mirror.files.items() if (known.get(n), present.get(n)) != (file["sha256"], file["bytes"])
    }
    overwrites_data = any(name in present and not is_metadata(name) for name in changed)
    # Old metadata would pass a mixture of old and new files off as a whole export.
    withdrawn = [name for name in known if name in present and is_metadata(name) and overwrites_data]
    changed |= {*withdrawn, *([EXPORT_FILE] if changed else [])} & mirror.files.keys()
    stale = [name for name in known if name in present and name not in mirror.files]
    total = sum(mirror.files[name]["bytes"] for name in changed)

    if changed:
        journal = _Journal(target / JOURNAL, mirror.owner, known | dict.fromkeys([*changed, *withdrawn]))
        journal.save()
        for name in sorted(withdrawn, key=lambda name: name != EXPORT_FILE):
            (target / name).remove()
        progress.begin(f"upload to {target}", total, "bytes")
        _send(mirror, changed, journal, progress)
    _remove(target, stale)
    if changed or JOURNAL in present:
        (target / JOURNAL).remove()
    return {
        "files_uploaded": len(changed),
        "bytes_uploaded": total,
        "files_kept": len(mirror.files) - len(changed),
        "files_removed": len(stale),
    }


def remove_other_splits(folder: Path, destination: str, kept: Collection[str], *, recipe: str) -> None:
    """Those of the export that `folder` is a split of. Whatever else is at the destination stays."""
    root, owner = Location.of(destination), owner_of((read_description(folder) or {}) | {"recipe": recipe})
    for split in sorted(set(root.children()).difference(kept)):
        target, own, files = root / split, owner | {"split": split}, {}
        with suppress(MolmoAssetsError):  # It is someone else's.
            files = earlier_files(target, own)
        if not files:
            continue
        _Journal(target / JOURNAL, own, dict.fromkeys(files)).save()
        present = target.sizes()
        _remove(target, [EXPORT_FILE])
        _remove(target, [name for name in files if name in present and name != EXPORT_FILE])
        _remove(root, [f"{split}/{JOURNAL}"])


def _sizes(mirror: Mirror) -> dict[str, int | None]:
    """None for a file in a folder that is no older than its listing, and has other bytes."""
    sizes: dict[str, int | None] = dict(mirror.target.sizes())
    if mirror.target.is_local and EXPORT_FILE in sizes:
        root = Path(mirror.target.url)
        listed_ns = (root / EXPORT_FILE).stat().st_mtime_ns
        for name in mirror.files.keys() & sizes.keys():
            if (root / name).stat().st_mtime_ns >= listed_ns and checksum_of(root / name) != mirror.files[name]:
                sizes[name] = None
    return sizes


def _remove(target: Location, names: Collection[str]) -> None:
    _at_once(lambda name: (target / name).remove(), names)
    if target.is_local:
        for parent in sorted({parent for name in names for parent in PurePosixPath(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                Path(target.url, parent).rmdir()


@dataclass
class _Journal:
    file: Location
    owner: dict[str, Any]
    files: dict[str, str | None]
    due: float = 0.0

    def save(self) -> None:
        began = time.monotonic()
        self.file.write(journal_bytes(self.owner, self.files))
        # However long the list is, saving it takes a small share of the time.
        self.due = began + 10 * (time.monotonic() - began)


def _send(mirror: Mirror, names: set[str], journal: _Journal, progress: Progress) -> None:
    def send(name: str) -> None:
        (mirror.target / name).write(mirror.content(name))
        journal.files[name] = mirror.files[name]["sha256"]
        progress.advance(mirror.files[name]["bytes"])

    def save_if_due() -> None:
        if time.monotonic() >= journal.due:
            journal.save()

    try:
        _at_once(send, sorted(name for name in names if not is_metadata(name)), save_if_due)
        journal.save()
        _at_once(send, sorted(name for name in names - {EXPORT_FILE} if is_metadata(name)))
        send(EXPORT_FILE)
    except BaseException:
        with suppress(MolmoAssetsError):
            journal.save()
        raise


def _at_once(work: Callable[[str], None], names: Iterable[str], after_each: Callable[[], None] = lambda: None) -> None:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        for done in as_completed([pool.submit(work, name) for name in names]):
            done.result()
            after_each()
    finally:
        pool.shutdown(cancel_futures=True)
