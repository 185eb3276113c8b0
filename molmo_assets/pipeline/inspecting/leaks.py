"""The check on `select.holdout`. Scouting made the split; this takes validation's values, and what trainers read."""

from collections import Counter
from collections.abc import Callable, Container
from functools import lru_cache

from molmo_assets.catalog.package_table import Row
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.io.parquet import read_table
from molmo_assets.pipeline.planning import plan
from molmo_assets.pipeline.selecting.columns import values_in
from molmo_assets.pipeline.selecting.holdout import is_held_out
from molmo_assets.pipeline.validating import judged_episodes, read_verdicts
from molmo_assets.recipe.settings import Export


def held_out_in_export(job: Job, export: Export) -> list[str]:
    if not (table := job.paths.export_folder(export, "train") / EPISODES_FILE).exists():
        return []
    published = set(read_table(table, ["episode_id"])["episode_id"].to_pylist())
    return _leaks(job, str(table.parent), lambda _: published)


def held_out_in_training(job: Job) -> list[str]:
    """By the split that loaders are given, and by the index of the source's own trainer."""
    indexed_in = lru_cache(8)(job.trainer.indexed) if job.prepares_trainer and job.trainer else None

    def is_indexed(row: Row) -> bool:
        file = job.trainer_file(job.source.recording(row))
        return indexed_in is not None and (file, row["traj"]) in indexed_in(file.parents[1])

    def trained_on(shard: Shard) -> set[str]:
        return {
            row["episode_id"]
            for row in judged_episodes(job, shard)
            if (row["used"] and row["export_split"] == "train") or is_indexed(row)
        }

    return _leaks(job, "the recipe's split train", trained_on)


def _leaks(job: Job, place: str, trained_on: Callable[[Shard], Container[str]]) -> list[str]:
    select, leaks = job.recipe.select, Counter[object]()
    assert select.holdout
    for each in plan(job, check_files=False):
        if job.holds_out_of(each.shard) and "trajectory_index" in each.done:
            judged, ids = read_verdicts(each.steps["validation_mask"]), trained_on(each.shard)
            values = values_in(job, each.shard, judged, select.holdout.by)
            leaks.update(
                value for episode_id, value in values.items() if episode_id in ids and is_held_out(select, value)
            )
    return [
        f"{select.holdout.by} {value!r} is held out, but {place} has {count:,} of its episodes."
        for value, count in leaks.most_common()
    ]
