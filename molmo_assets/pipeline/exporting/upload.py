"""Mirrors one published split of an export to its `to:`.

While an upload is unfinished, a journal at the destination overrules the export.json there. It lists every name
that is ours, with a checksum only where the stored bytes are known: a name loses it before it is written again.
"""

import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any

from molmo_assets.core.digests import checksum_of
from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.progress import Progress
from molmo_assets.io.disk_dict import DiskDict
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
    journal_file,
    owner_of,
)

_AT_ONCE, _QUEUED = 6, 64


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
    with Mirror.of(folder, Location.of(destination), recipe) as mirror:
        present = _sizes(mirror)
        is_whole = all(present.get(name) == file["bytes"] for name, file in mirror.files.items())
        return is_whole and JOURNAL not in present and mirror.is_listed()


def upload_export(folder: Path, destination: str, progress: Progress, *, recipe: str | None = None) -> dict[str, int]:
    """`recipe` tells apart two recipes whose exports have the same name and source."""
    with Mirror.of(folder, Location.of(destination), recipe) as mirror:
        return _upload(mirror, progress)


def _upload(mirror: Mirror, progress: Progress) -> dict[str, int]:
    target = mirror.target
    known, present = earlier_files(target, mirror.owner), _sizes(mirror)
    changed = DiskDict(
        (name, file["bytes"])
        for name, file in mirror.files.items()
        if (known.get(name), present.get(name)) != (file["sha256"], file["bytes"])
    )
    overwrites_data = False
    for name in filter(present.__contains__, changed):
        if name not in known:
            raise UsageError(
                f"{target / name} is not from an upload of this export, and would be overwritten. {REMEDY}"
            )
        overwrites_data |= not is_metadata(name)
    # Old metadata would pass a mixture of old and new files off as a whole export.
    withdrawn = [name for name in known if is_metadata(name) and name in present] if overwrites_data else []
    also = [*withdrawn, EXPORT_FILE] if changed else []
    changed.update((name, mirror.files[name]["bytes"]) for name in also if name in mirror.files)
    stale = DiskDict((name, None) for name in known if name not in mirror.files and name in present)
    total = sum(size for _, size in changed.items())

    if changed:
        known.update((name, None) for name in chain(changed, withdrawn))
        journal = _Journal(target / JOURNAL, mirror.owner, known)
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
        target, own, files = root / split, owner | {"split": split}, None
        with suppress(MolmoAssetsError):  # It is someone else's.
            files = earlier_files(target, own)
        if not files:
            continue
        files.update((name, None) for name in files)
        _Journal(target / JOURNAL, own, files).save()
        present = DiskDict(target.sizes())
        _remove(target, [EXPORT_FILE])
        _remove(target, (name for name in files if name in present and name != EXPORT_FILE))
        _remove(root, [f"{split}/{JOURNAL}"])


def _sizes(mirror: Mirror) -> DiskDict[int | None]:
    """None for a file in a folder that is no older than its listing, and has other bytes."""
    sizes = DiskDict[int | None](mirror.target.sizes())
    if mirror.target.is_local and EXPORT_FILE in sizes:
        root = Path(mirror.target.url)
        listed_ns = (root / EXPORT_FILE).stat().st_mtime_ns
        for name, file in mirror.files.items():
            if name in sizes and (path := root / name).stat().st_mtime_ns >= listed_ns and checksum_of(path) != file:
                sizes[name] = None
    return sizes


def _remove(target: Location, names: Iterable[str]) -> None:
    def remove(name: str) -> None:
        (target / name).remove()
        with suppress(OSError):
            for parent in PurePosixPath(name).parents[:-1] if target.is_local else ():
                Path(target.url, parent).rmdir()

    _at_once(remove, names)


@dataclass
class _Journal:
    file: Location
    owner: dict[str, Any]
    files: DiskDict[str | None]
    due: float = 0.0

    def save(self) -> None:
        began = time.monotonic()
        with journal_file(self.owner, self.files.items()) as path:
            self.file.write(path)
        # However long the list is, saving it takes a small share of the time.
        self.due = began + 10 * (time.monotonic() - began)


def _send(mirror: Mirror, names: DiskDict[int], journal: _Journal, progress: Progress) -> None:
    def send(name: str) -> None:
        (mirror.target / name).write(mirror.content(name))
        journal.files[name] = mirror.files[name]["sha256"]
        progress.advance(names[name])

    def save_if_due() -> None:
        if time.monotonic() >= journal.due:
            journal.save()

    try:
        _at_once(send, (name for name in names if not is_metadata(name)), save_if_due)
        journal.save()
        _at_once(send, (name for name in names if is_metadata(name) and name != EXPORT_FILE))
        send(EXPORT_FILE)
    except BaseException:
        with suppress(MolmoAssetsError):
            journal.save()
        raise


def _at_once(work: Callable[[str], None], names: Iterable[str], after_each: Callable[[], None] = lambda: None) -> None:
    pool, waiting, begun = ThreadPoolExecutor(_AT_ONCE), iter(names), set[Future[None]]()
    try:
        while begun := begun | {pool.submit(work, name) for name in islice(waiting, _QUEUED - len(begun))}:
            finished, begun = wait(begun, return_when=FIRST_COMPLETED)
            for each in finished:
                each.result()
                after_each()
    finally:
        pool.shutdown(cancel_futures=True)
