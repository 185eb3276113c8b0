"""The record of which files we put into an export. No other file is ever removed from it."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from filelock import Timeout

from molmo_assets.core.keys import EXPORT_FILE, RETIRED_FOLDER
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.registry import load_format
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.pipeline.planning import plan_shard
from molmo_assets.recipe.settings import Export


def _records(job: Job, export: Export) -> Path:
    # `convert` has one export, whatever it was called when it was last interrupted.
    return job.state / "placed" / ("out" if job.out else export.name)


def note_owned(job: Job, export: Export, split: str, files: Iterable[str], shard: Shard | None = None) -> None:
    """`shard` is None for the files of the fan-in."""
    record = _records(job, export) / split / (f"{shard.config}-{shard.id:05d}.json" if shard else "published.json")
    earlier, files = read_document(record) or {}, set(files)
    retired = {name: since for name, since in earlier.get("retired", {}).items() if name not in files}
    write_document(
        record,
        {"shard": shard and shard.key, "files": sorted(files.union(earlier.get("files", ()))), "retired": retired},
    )


def owned_splits(job: Job, export: Export) -> list[str]:
    return [folder.name for folder in _records(job, export).glob("*/")]


def remove_unlisted(job: Job, export: Export, split: str, grace_s: float, *, only_retired: bool = False) -> None:
    """Removes the files that we placed earlier, and that neither export.json nor a receipt lists now.

    A training job may have listed them. So for `grace_s` they stay, or move to the retired folder if
    a trainer that starts now would find them by looking.
    """
    folder, shards = job.paths.export_folder(export, split), {shard.key: shard for shard in job.shards}
    listed = (read_document(folder / EXPORT_FILE) or {"files": {}})["files"].keys()
    for record in sorted((_records(job, export) / split).glob("*.json")):
        placed = read_document(record)
        if placed is None or listed >= set(placed["retired" if only_retired else "files"]):
            continue
        # A shard that is being converted right now is left for the next time.
        with suppress(Timeout), job.lock(str(placed["shard"])).acquire(blocking=False):
            waiting = {}
            shard, stage = shards.get(placed["shard"]), export.shards_asset
            if shard and stage in (planned := plan_shard(job, shard, check_files=False)).done:
                waiting = (read_document(planned.steps[stage].file("result.json")) or {}).get("files", {})
            placed = read_document(record) or placed
            unwanted = [name for name in placed["files"] if name not in listed and name not in waiting]
            unwanted = [name for name in unwanted if name in placed["retired"] or not only_retired]
            since = {name: placed.get("retired", {}).get(name, time.time()) for name in unwanted}
            for name in unwanted:
                if time.time() - since[name] >= grace_s:
                    del since[name]
                    placed["files"].remove(name)
                    _remove_with_empty_folders(folder, name)
                    _remove_with_empty_folders(folder, _retired(name))
                elif (pattern := load_format(export).scanned) and PurePosixPath(name).match(pattern):
                    with suppress(FileNotFoundError):
                        (folder / _retired(name)).parent.mkdir(exist_ok=True)
                        (folder / name).replace(folder / _retired(name))
            if unwanted:
                write_document(record, placed | {"retired": since})


def _retired(name: str) -> str:
    return str(PurePosixPath(name).with_name(RETIRED_FOLDER) / PurePosixPath(name).name)


def _remove_with_empty_folders(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in PurePosixPath(name).parents[:-1]:
            (folder / parent).rmdir()
