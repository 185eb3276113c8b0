"""The record of which files we put into an export. No other file is ever removed from it."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, product
from pathlib import Path
from typing import Any

from filelock import FileLock

from molmo_assets.core.batches import batched
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.keys import EXPORT_FILE, RETIRED_FOLDER
from molmo_assets.core.names import NameSet
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.base import PRIVATE_FOLDER
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.export_file import read_description
from molmo_assets.pipeline.exporting.listed_files import is_inside, listed_files
from molmo_assets.recipe.settings import Export

_NAMES_IN_A_RECORD = 10_000


def files_lock(job: Job, export: Export) -> FileLock:
    """Held by a sweep, and by a shard from the moment that it places files until its receipt lists them."""
    return job.home.lock(f"recipes/{job.recipe.name}/{export.name}.files")


def file_stem(shard: Shard) -> str:
    return f"{shard.config}-{shard.id:05d}".replace(".", "_")


def scratch_folder(job: Job, export: Export, shard: Shard) -> Path:
    """Inside the export, so that files can be renamed into place even if it is on another disk."""
    return job.paths.export_folder(export, shard.split) / f".converting-{file_stem(shard)}"


def place_of(job: Job, export: Export, split: str, name: str) -> Path:
    """Private files lie beside the split's folder, so that no tool uploads them with it. `convert` removes its own."""
    root = job.paths.export_folder(export, split)
    return (private_root(root) if is_private(name) and not job.out else root) / name


def is_private(name: str) -> bool:
    return PRIVATE_FOLDER in name and PRIVATE_FOLDER in name.split("/")


def private_root(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}")


def note_owned(job: Job, export: Export, split: str, files: Iterable[str], shard: Shard) -> None:
    _note(job, export, record_of(job, export, split, shard), files, shard)


def note_published(job: Job, export: Export, split: str, group: str, files: Iterable[str]) -> None:
    """For the files of the fan-in. Given in the same order, they fall into the same records each time."""
    for number, names in enumerate(batched(files, _NAMES_IN_A_RECORD)):
        _note(job, export, _folder(job, export) / split / f"published_{fingerprint(group)[:8]}_{number}.json", names)


def record_of(job: Job, export: Export, split: str, shard: Shard) -> Path:
    return _folder(job, export) / split / f"{shard.config}-{shard.id:05d}.json"


def _note(job: Job, export: Export, record: Path, files: Iterable[str], shard: Shard | None = None) -> None:
    earlier, files = read_document(record) or {}, set(files)
    coverage = _coverage_file(job, export, record.parent.name)
    if not earlier and record.name in (read_document(coverage) or {}).get("records", ()):
        coverage.unlink(missing_ok=True)  # The record was lost, and the new one will lack what it named.
    retired = {name: since for name, since in earlier.get("retired", {}).items() if name not in files}
    now = {"shard": shard and shard.key, "files": sorted(files.union(earlier.get("files", ()))), "retired": retired}
    if now != earlier:
        write_document(record, now)


def note_all_recorded(job: Job, export: Export, split: str, covering: Iterable[Path]) -> None:
    """These records name all that export.json lists. While they last, there is nothing to adopt from it."""
    noted = {"listing": _listing_stamp(job, export, split), "records": sorted({record.name for record in covering})}
    write_document(_coverage_file(job, export, split), noted)


def _are_all_recorded(job: Job, export: Export, split: str) -> bool:
    noted = read_document(_coverage_file(job, export, split))
    if not noted or noted["listing"] != _listing_stamp(job, export, split):
        return False
    return {record.name for record, _ in records(job, export, split)}.issuperset(noted["records"])


def _coverage_file(job: Job, export: Export, split: str) -> Path:
    return job.state / "recorded" / export.name / f"{split}.json"


def _listing_stamp(job: Job, export: Export, split: str) -> list[int] | None:
    try:
        found = (job.paths.export_folder(export, split) / EXPORT_FILE).stat()
    except FileNotFoundError:
        return None
    return [found.st_size, found.st_mtime_ns]


def owned_splits(job: Job, export: Export) -> list[str]:
    return sorted(folder.name for folder in _folder(job, export).glob("*/"))


def adopt_published_files(job: Job, export: Export) -> None:
    """The records may be lost, and the export itself then says what is ours."""
    for record in () if job.out else sorted((job.state / "placed" / export.name).glob("*/*.json")):  # As 0.2 had them.
        if placed := read_document(record):
            write_document(_folder(job, export) / record.parent.name / f"earlier-{record.name}", placed)
        record.unlink()
    for folder in job.home.export(job.recipe.name, export.name).glob("[!.]*/"):
        document, split = read_description(folder) or {}, folder.name
        is_ours = (document.get("name"), document.get("split")) == (export.name, split)
        is_ours |= not document and (folder / EPISODES_FILE).exists()
        if not is_ours and split not in job.export_splits(*job.listed):
            continue
        may_be_unrecorded = is_ours and not _are_all_recorded(job, export, split)
        if may_be_unrecorded or any(_hidden_files(folder)):
            hidden = batched(_hidden_files(folder), _NAMES_IN_A_RECORD)
            _adopt(job, export, split, chain(hidden, listed_files(folder) if may_be_unrecorded else ()))


def _hidden_files(folder: Path) -> Iterator[str]:
    """The retired ones and the private ones, by the names that records give them."""
    for below in ("", "*/"):
        for path in folder.glob(f"{below}{RETIRED_FOLDER}/*"):
            yield (path.parent.parent / path.name).relative_to(folder).as_posix()
    for root, below in product((folder, private_root(folder)), ("", "*/")):
        for pack in root.glob(f"{below}{PRIVATE_FOLDER}/*/"):
            with suppress(FileNotFoundError, NotADirectoryError):
                names = os.listdir(pack)  # noqa: PTH208 (a Path for each name costs more than the listing)
                home = pack.relative_to(root).as_posix()
                yield from (f"{home}/{name}" for name in names)


def adopt_listed_files(job: Job, export: Export, split: str) -> None:
    _adopt(job, export, split, listed_files(job.paths.export_folder(export, split)))


def _adopt(job: Job, export: Export, split: str, pieces: Iterable[Collection[str]]) -> None:
    """A record for each piece, so that none is too long to read."""
    recorded = NameSet(placed["files"] for _, placed in records(job, export, split))
    (folder := _folder(job, export) / split).mkdir(parents=True, exist_ok=True)
    for number, names in enumerate(pieces):
        if lost := list(filter(is_inside, recorded.lacking(names))):
            _note(job, export, folder / f"adopted_{number}.json", lost)


def _folder(job: Job, export: Export) -> Path:
    """With the files, so that it outlives state/. `convert` has one export, whatever it was last called."""
    return job.state / "placed/out" if job.out else job.home.export(job.recipe.name, export.name) / ".placed"


def records(job: Job, export: Export, split: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted((_folder(job, export) / split).glob("*.json")):
        if placed := read_document(path):
            yield path, placed
