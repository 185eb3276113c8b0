"""The order of a recipe's remaining work, for the command line, the sensors and the schedule alike."""

from collections.abc import Iterable
from dataclasses import dataclass

from molmo_assets.engine import raw_cache
from molmo_assets.engine.job import Job
from molmo_assets.pipeline.exporting.standing import standing_of
from molmo_assets.pipeline.indexing.catalog_plan import plan_catalog
from molmo_assets.pipeline.indexing.pruning import prune_trainer_folder
from molmo_assets.pipeline.planning import ShardPlan, catalog_share, plan, plan_shard, states_of
from molmo_assets.pipeline.table import CATALOG, DOWNLOAD, SCOUTING, VALIDATION
from molmo_assets.recipe.settings import Export


def in_working_order(job: Job, planned: Iterable[ShardPlan]) -> list[ShardPlan]:
    """Shards whose raw files are waiting go first, or they would be evicted to make room for the others."""
    held = set() if job.recipe.keep_raw else set(raw_cache.held_shards(job))
    return sorted(planned, key=lambda each: each.shard.key not in held)


@dataclass(frozen=True)
class Merge:
    fingerprint: str
    """Of what this recipe wants of it."""
    is_done: bool
    is_waiting: bool = False


def fan_in_steps(job: Job) -> tuple[dict[str, Merge], list[ShardPlan]]:
    """By asset name, those that have something to merge; and the plan that they follow."""
    catalog, home, _ = plan_catalog(job)
    planned = next(shards for each, shards in home if each is job)
    ready, states, merges = {stage for each in planned for stage in each.done}, states_of(planned), {}
    if ready & {SCOUTING.name, VALIDATION.name}:
        merges[CATALOG.name] = Merge(catalog_share(job, states), catalog.is_done())
    for export in (export for export in job.recipe.exports if export.shards_asset in ready):
        standing = standing_of(job, export, states)
        merges[export.name] = Merge(standing.step.fingerprint, standing.receipt is not None, standing.is_waiting)
    return merges, planned


def shards_to_mend(job: Job, export: Export) -> list[str]:
    """Those that were converted for the export before, with any settings, and now lack files of it or raw ones."""
    stages = {export.shards_asset, *([DOWNLOAD.name] if job.recipe.keep_raw else ())}
    converted = (each for each in plan(job) if each.steps[export.shards_asset].file("outputs.json").exists())
    return [each.shard.key for each in converted if stages.intersection(each.pending)]


def release_what_is_done(job: Job) -> None:
    """What the recipe has dropped; and with `keep_raw: false`, raw files that a kill left behind."""
    if job.recipe.select.has_picks and not job.picks:
        return
    prune_trainer_folder(job)
    if not job.recipe.keep_raw:
        job.pins.release()
        shards = {shard.key: shard for shard in job.shards}
        held = raw_cache.held_shards(job)
        raw_cache.release_idle(
            job, [key for key in held if key not in shards or not plan_shard(job, shards[key]).pending]
        )
