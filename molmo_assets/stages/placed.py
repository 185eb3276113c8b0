"""The record of which files we put into an export. No other file is ever removed from it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from filelock import Timeout

from molmo_assets.files import read_document, write_document
from molmo_assets.formats.description import EXPORT_FILE
from molmo_assets.recipe.settings import Export
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.plan import plan_shard


def _records(job: Job, export: Export) -> Path:
    # `convert` has one export, whatever it was called when it was last interrupted.
    return job.state / "placed" / ("out" if job.out else export.name)


def note_placed(job: Job, export: Export, split: str, files: Iterable[str], shard: Shard | None = None) -> None:
    """`shard` is None for the files of the fan-in."""
    record = _records(job, export) / split / (f"{shard.config}-{shard.id:05d}.json" if shard else "published.json")
    earlier = (read_document(record) or {}).get("files", [])
    write_document(record, {"shard": shard and shard.key, "files": sorted({*earlier, *files})})


def placed_splits(job: Job, export: Export) -> list[str]:
    return [folder.name for folder in _records(job, export).glob("*/")]


def remove_unlisted(job: Job, export: Export, split: str) -> None:
    """Removes the files that we placed earlier, and that neither export.json nor a receipt lists now."""
    folder, shards = job.export_folder(export, split), {shard.key: shard for shard in job.shards}
    listed = (read_document(folder / EXPORT_FILE) or {"files": {}})["files"].keys()
    for record in sorted((_records(job, export) / split).glob("*.json")):
        placed = read_document(record)
        if placed is None or listed >= set(placed["files"]):
            continue
        # A shard that is being converted right now is left for the next time.
        with suppress(Timeout), job.home.lock(f"{job.store.id}/{placed['shard']}").acquire(blocking=False):
            waiting = {}
            shard, stage = shards.get(placed["shard"]), export.shards_asset
            if shard and stage in (planned := plan_shard(job, shard, check_files=False)).done:
                waiting = (read_document(planned.steps[stage].file("result.json")) or {}).get("files", {})
            names = (read_document(record) or placed)["files"]
            if unwanted := {name for name in names if name not in listed and name not in waiting}:
                for name in unwanted:
                    _remove_with_empty_folders(folder, name)
                write_document(record, placed | {"files": [name for name in names if name not in unwanted]})


def _remove_with_empty_folders(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in PurePosixPath(name).parents[:-1]:
            (folder / parent).rmdir()
