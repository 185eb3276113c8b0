"""The record of which files we put into an export. No other file is ever removed from it."""

import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, product
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from molmo_assets.core.batches import batched
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.keys import EXPORT_FILE, RETIRED_FOLDER
from molmo_assets.core.names import NameSet
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.base import PRIVATE_FOLDER
from molmo_assets.formats.card import is_users_readme
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.formats.registry import load_format
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.export_file import read_description
from molmo_assets.io.files import remove_abandoned_partials
from molmo_assets.pipeline.exporting.listed_files import is_inside, listed_files, strays_in
from molmo_assets.pipeline.exporting.results import result_files
from molmo_assets.pipeline.planning import ShardPlan, plan_shard
from molmo_assets.recipe.settings import Export

_SET_ASIDE = ".set-aside"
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
    return (_private_root(root) if is_private(name) and not job.out else root) / name


def is_private(name: str) -> bool:
    return PRIVATE_FOLDER in name and PRIVATE_FOLDER in name.split("/")


def _private_root(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}")


def note_owned(job: Job, export: Export, split: str, files: Iterable[str], shard: Shard) -> None:
    _note(_record_of(job, export, split, shard), files, shard)


def note_published(job: Job, export: Export, split: str, group: str, files: Iterable[str]) -> None:
    """For the files of the fan-in. Given in the same order, they fall into the same records each time."""
    for number, names in enumerate(batched(files, _NAMES_IN_A_RECORD)):
        _note(_folder(job, export) / split / f"published_{fingerprint(group)[:8]}_{number}.json", names)


def _record_of(job: Job, export: Export, split: str, shard: Shard) -> Path:
    return _folder(job, export) / split / f"{shard.config}-{shard.id:05d}.json"


def _note(record: Path, files: Iterable[str], shard: Shard | None = None) -> None:
    earlier, files = read_document(record) or {}, set(files)
    retired = {name: since for name, since in earlier.get("retired", {}).items() if name not in files}
    write_document(
        record,
        {"shard": shard and shard.key, "files": sorted(files.union(earlier.get("files", ()))), "retired": retired},
    )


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
        if is_ours or any(_hidden_files(folder)):
            hidden = batched(_hidden_files(folder), _NAMES_IN_A_RECORD)
            _adopt(job, export, split, chain(hidden, listed_files(folder) if is_ours else ()))


def _hidden_files(folder: Path) -> Iterator[str]:
    """The retired ones and the private ones, by the names that records give them."""
    for below in ("", "*/"):
        for path in folder.glob(f"{below}{RETIRED_FOLDER}/*"):
            yield (path.parent.parent / path.name).relative_to(folder).as_posix()
    for root, below in product((folder, _private_root(folder)), ("", "*/")):
        for pack in root.glob(f"{below}{PRIVATE_FOLDER}/*/"):
            with suppress(FileNotFoundError, NotADirectoryError):
                names = os.listdir(pack)  # noqa: PTH208 (a Path for each name costs more than the listing)
                home = pack.relative_to(root).as_posix()
                yield from (f"{home}/{name}" for name in names)


def adopt_listed_files(job: Job, export: Export, split: str) -> None:
    _adopt(job, export, split, listed_files(job.paths.export_folder(export, split)))


def _adopt(job: Job, export: Export, split: str, pieces: Iterable[Collection[str]]) -> None:
    """A record for each piece, so that none is too long to read."""
    recorded = NameSet(placed["files"] for _, placed in _records(job, export, split))
    (folder := _folder(job, export) / split).mkdir(parents=True, exist_ok=True)
    for number, names in enumerate(pieces):
        if lost := list(filter(is_inside, recorded.lacking(names))):
            _note(folder / f"adopted_{number}.json", lost)


def withdraw(job: Job, export: Export, split: str) -> None:
    """A split without shards would go on passing for a match to the others, with older settings."""
    for name in (EXPORT_FILE, EPISODES_FILE):
        (job.paths.export_folder(export, split) / name).unlink(missing_ok=True)


def sweep(job: Job, export: Export, split: str, grace_s: float, written: Iterable[Iterable[str]] = ()) -> list[str]:
    """Leaves nothing that a trainer would read but that neither export.json nor a receipt lists. Returns warnings.

    `written` are files that were listed just now, in pieces, which spares looking them up.
    """
    folder, warnings = job.paths.export_folder(export, split), []
    with files_lock(job, export):
        scratches = set(folder.glob(".converting-*"))
        planned = _planned(job, export, split)
        wanted = cache(lambda: _wanted_files(job, export, split, planned))
        due = (each.shard for each in planned if export.shards_asset not in each.done)
        for scratch in scratches - {scratch_folder(job, export, shard) for shard in due}:
            shutil.rmtree(scratch, ignore_errors=True)
        # A shard notes its files before it places them, so a record with as many as its receipt holds no others.
        counts = {
            _record_of(job, export, split, each.shard): receipt.counts["files"]
            for each in planned
            if (receipt := each.done.get(export.shards_asset)) and "splits" not in receipt.notes
        }
        fresh = NameSet(written)
        for record, placed in _records(job, export, split):
            if placed["retired"] or len(placed["files"]) != counts.get(record):
                doubted = fresh.lacking(placed["files"])
                _retire(job, export, record, placed, set(doubted and wanted().lacking(doubted)), grace_s)
        # A folder that was given to `convert` is the user's.
        if not job.out and (unlisted := strays_in(folder, load_format(export).scanned)):
            for name in wanted().lacking(unlisted):
                warnings.append(f"{folder / name} is not of this export, so it is now {_set_aside(folder, name)}.")
        with suppress(OSError):
            folder.rmdir()
    return warnings


def remove_retired(job: Job, export: Export, split: str, grace_s: float) -> None:
    """Those whose `grace_s` is over."""
    with files_lock(job, export):
        wanted = cache(lambda: _wanted_files(job, export, split, _planned(job, export, split)))
        for record, placed in _records(job, export, split):
            if any(time.time() - since >= grace_s for since in placed["retired"].values()):
                _retire(job, export, record, placed, set(wanted().lacking(placed["retired"])), grace_s)


def _folder(job: Job, export: Export) -> Path:
    """With the files, so that it outlives state/. `convert` has one export, whatever it was last called."""
    return job.state / "placed/out" if job.out else job.home.export(job.recipe.name, export.name) / ".placed"


def _records(job: Job, export: Export, split: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted((_folder(job, export) / split).glob("*.json")):
        if (placed := read_document(path)) and all(map(is_inside, placed["files"])):
            yield path, placed


def _planned(job: Job, export: Export, split: str) -> list[ShardPlan]:
    return [plan_shard(job, shard, check_files=False) for shard in job.shards if split in job.export_splits(shard)]


def _wanted_files(job: Job, export: Export, split: str, planned: Iterable[ShardPlan]) -> NameSet:
    """Those that are listed, and those of shards that are converted but not yet published."""
    wanted = NameSet(listed_files(job.paths.export_folder(export, split)))
    results = result_files(export, split, (each for each in planned if export.shards_asset in each.done))
    wanted.update(wanted.lacking((read_document(file) or {}).get("files", ())) for file in results)
    return wanted


def _retire(
    job: Job, export: Export, record: Path, placed: dict[str, Any], unwanted: Collection[str], grace_s: float
) -> None:
    """A training job may have listed them. So they stay for `grace_s`, unless a new job would find them by looking."""
    folder, scanned = job.paths.export_folder(export, record.parent.name), load_format(export).scanned
    since = {name: placed["retired"].get(name, time.time()) for name in unwanted}
    for name in unwanted:
        is_found = any(map(PurePosixPath(name).match, scanned))
        # Only ShardDataset knows to look for a tar in the retired folder.
        if is_users_readme(folder / name):
            del since[name]
        elif time.time() - since[name] >= grace_s or (is_found and not name.endswith(".tar")):
            del since[name]
            remove_with_empty_folders(folder, name)
            remove_with_empty_folders(folder, _retired(name))
            if place_of(job, export, record.parent.name, name) != folder / name:
                remove_with_empty_folders(folder.parent, f"{_private_root(folder).name}/{name}")
        elif is_found:
            with suppress(FileNotFoundError):
                (folder / _retired(name)).parent.mkdir(exist_ok=True)
                (folder / name).replace(folder / _retired(name))
    if unwanted or placed["retired"]:
        files = [name for name in placed["files"] if name in since or name not in unwanted]
        write_document(record, placed | {"files": files, "retired": since})


def _set_aside(folder: Path, name: str) -> Path:
    """With another ending, since some trainers search hidden folders too."""
    target = folder / _SET_ASIDE / f"{name}{_SET_ASIDE}"
    while target.exists():
        target = target.with_name(f"{target.name}~")
    target.parent.mkdir(parents=True, exist_ok=True)
    return (folder / name).rename(target)


def _retired(name: str) -> str:
    return str(PurePosixPath(name).with_name(RETIRED_FOLDER) / PurePosixPath(name).name)


def remove_with_empty_folders(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        remove_abandoned_partials(folder / name)
        for parent in PurePosixPath(name).parents[:-1]:
            (folder / parent).rmdir()
