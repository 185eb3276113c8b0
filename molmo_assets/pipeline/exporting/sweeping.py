"""Removes the files of ours that an export no longer lists, and sets aside others that a trainer would read."""

import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from molmo_assets.core.keys import EXPORT_FILE, RETIRED_FOLDER
from molmo_assets.core.names import NameSet
from molmo_assets.engine.job import Job
from molmo_assets.formats.card import is_users_readme
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.formats.registry import load_format
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.files import remove_abandoned_partials
from molmo_assets.pipeline.exporting import owned_files
from molmo_assets.pipeline.exporting.fan_in_files import FanInFiles
from molmo_assets.pipeline.exporting.listed_files import is_inside, listed_files, strays_in
from molmo_assets.pipeline.exporting.publication import Publication
from molmo_assets.pipeline.exporting.results import result_files
from molmo_assets.pipeline.exporting.sections import drop_other_sections, json_of
from molmo_assets.pipeline.planning import ShardPlan, plan_shard
from molmo_assets.recipe.settings import Export

_SET_ASIDE = ".set-aside"


def withdraw(job: Job, export: Export, split: str) -> None:
    """A split without shards would go on passing for a match to the others, with older settings."""
    for name in (EXPORT_FILE, EPISODES_FILE):
        (job.paths.export_folder(export, split) / name).unlink(missing_ok=True)
    FanInFiles(job, export, split).drop_other_receipts()
    drop_other_sections(job, export, split, ())


def sweep(job: Job, export: Export, split: str, grace_s: float, published: Publication | None) -> list[str]:
    """Leaves nothing that a trainer would read but that neither export.json nor a receipt lists. Returns warnings."""
    folder, warnings = job.paths.export_folder(export, split), []
    with owned_files.files_lock(job, export):
        scratches = set(folder.glob(".converting-*"))
        planned = _planned(job, export, split)
        wanted = cache(lambda: _wanted_files(job, export, split, planned, published))
        due = (each.shard for each in planned if export.shards_asset not in each.done)
        for scratch in scratches - {owned_files.scratch_folder(job, export, shard) for shard in due}:
            shutil.rmtree(scratch, ignore_errors=True)
        listed = published.shards if published else ()
        inexact = {owned_files.record_of(job, export, split, each.planned.shard): each for each in listed}
        fresh, covering = NameSet(published.written.pieces() if published else ()), list(inexact)
        for record, placed in owned_files.records(job, export, split):
            covering.append(record)
            # A shard notes its files before it places them, so a record with as many as it lists holds no others.
            if (shard := inexact.get(record)) and shard.file_count == len(placed["files"]) and not placed["retired"]:
                del inexact[record]
                continue
            doubted = set(fresh.lacking(placed["files"])).difference(json_of(shard.names) if shard else ())
            _retire(job, export, record, placed, set(wanted().lacking(doubted) if doubted else ()), grace_s)
        for shard in inexact.values():
            owned_files.note_owned(job, export, split, json_of(shard.names), shard.planned.shard)
        if published:
            owned_files.note_all_recorded(job, export, split, covering)
        count = published.totals.sizes["scanned"] if published else None
        # A folder that was given to `convert` is the user's.
        if not job.out and (unlisted := strays_in(folder, load_format(export).scanned, count)):
            for name in wanted().lacking(unlisted):
                warnings.append(f"{folder / name} is not of this export, so it is now {_set_aside(folder, name)}.")
        with suppress(OSError):
            folder.rmdir()
    return warnings


def remove_retired(job: Job, export: Export, split: str, grace_s: float) -> None:
    """Those whose `grace_s` is over."""
    with owned_files.files_lock(job, export):
        wanted = cache(lambda: _wanted_files(job, export, split, _planned(job, export, split), None))
        for record, placed in owned_files.records(job, export, split):
            if any(time.time() - since >= grace_s for since in placed["retired"].values()):
                _retire(job, export, record, placed, set(wanted().lacking(placed["retired"])), grace_s)


def _planned(job: Job, export: Export, split: str) -> list[ShardPlan]:
    return [plan_shard(job, shard, check_files=False) for shard in job.shards if split in job.export_splits(shard)]


def _wanted_files(
    job: Job, export: Export, split: str, planned: list[ShardPlan], published: Publication | None
) -> NameSet:
    """Those that are listed, and those of shards that are converted but not yet published."""
    stage = export.shards_asset
    wanted = NameSet(_names_in(published) if published else listed_files(job.paths.export_folder(export, split)))
    listed = {(each.shard, each.done[stage].result) for each in published.ready} if published else set()
    others = (each for each in planned if stage in each.done and (each.shard, each.done[stage].result) not in listed)
    results = result_files(export, split, others)
    wanted.update(wanted.lacking((read_document(file) or {}).get("files", ())) for file in results)
    return wanted


def _names_in(published: Publication) -> Iterator[Collection[str]]:
    yield from (json_of(each.names) for each in published.shards)
    yield from published.written.pieces()


def _retire(
    job: Job, export: Export, record: Path, placed: dict[str, Any], unwanted: Collection[str], grace_s: float
) -> None:
    """A training job may have listed them. So they stay for `grace_s`, unless a new job would find them by looking."""
    folder, scanned = job.paths.export_folder(export, record.parent.name), load_format(export).scanned
    since = {name: placed["retired"].get(name, time.time()) for name in filter(is_inside, unwanted)}
    for name in list(since):
        is_found = any(map(PurePosixPath(name).match, scanned))
        # Only ShardDataset knows to look for a tar in the retired folder.
        if is_users_readme(folder / name):
            del since[name]
        elif time.time() - since[name] >= grace_s or (is_found and not name.endswith(".tar")):
            del since[name]
            remove_with_empty_folders(folder, name)
            remove_with_empty_folders(folder, _retired(name))
            if owned_files.place_of(job, export, record.parent.name, name) != folder / name:
                remove_with_empty_folders(folder.parent, f"{owned_files.private_root(folder).name}/{name}")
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
