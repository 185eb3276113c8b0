"""When an incomplete export must not replace the one that is published."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.engine.job import Job
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.io.export_file import read_description
from molmo_assets.io.parquet import read_table
from molmo_assets.pipeline.exporting.sections import json_of, sections_of
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.recipe.settings import Export


class Waiting(MolmoAssetsError):
    """The earlier export stays as it is. That is no failure of its own."""


def require_no_loss(job: Job, export: Export, shards: Sequence[ShardPlan]) -> None:
    """Only the recipe or the source may shrink an export, and what they want is known once all shards are done."""
    awaited = [each.shard for each in shards if export.shards_asset not in each.done and not each.blocked]
    if not awaited:
        return
    has_gained, was_complete = False, True
    for split in job.export_splits(*(each.shard for each in shards)):
        folder = job.paths.export_folder(export, split)
        ready = [each for each in shards if split in job.export_splits(each.shard) and export.shards_asset in each.done]
        now, earlier = pa.chunked_array(_ids_by_shard(job, export, split, ready), pa.string()), _published_ids(folder)
        loses = earlier is None or pc.all(pc.is_in(earlier, now.combine_chunks())).as_py() is False
        if loses and split in job.export_splits(*awaited):
            raise _waiting(folder, len(awaited), "publishing now would drop episodes that it holds")
        has_gained |= loses or len(now) > len(earlier or ())
        if (folder / EXPORT_FILE).exists() or ready:
            was_complete &= bool((read_description(folder) or {}).get("complete"))
    if was_complete and not has_gained:
        raise _waiting(job.home.export(job.recipe.name, export.name), len(awaited), "there is nothing to add yet")


def _waiting(folder: Path, awaited: int, why: str) -> Waiting:
    return Waiting(f"{folder} stays as it was until {awaited:,} more of its shards are ready: {why}.")


def _ids_by_shard(job: Job, export: Export, split: str, ready: Sequence[ShardPlan]) -> Iterator[pa.Array]:
    shards = (each for section in sections_of(job, export, split, ready) for each in section.shards)
    return (pa.array(json_of(each.episode_ids), pa.string()) for each in shards)


def _published_ids(folder: Path) -> pa.ChunkedArray | None:
    """None if something is published, but its list is lost."""
    with suppress(OSError, pa.ArrowException, KeyError):
        return read_table(folder / EPISODES_FILE, ["episode_id"])["episode_id"]
    return None if (folder / EXPORT_FILE).exists() else pa.chunked_array([], pa.string())
