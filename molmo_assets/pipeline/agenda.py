"""The order of a recipe's remaining work, for the command line, the sensors and the schedule alike."""

from collections.abc import Iterable

from molmo_assets.engine import raw_cache
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Step
from molmo_assets.pipeline.indexing.pruning import prune_trainer_folder
from molmo_assets.pipeline.planning import ShardPlan, catalog_step, plan_shard, publish_step, states_of
from molmo_assets.pipeline.table import CATALOG, SCOUTING, VALIDATION, export_of, stages_of


def in_working_order(job: Job, planned: Iterable[ShardPlan]) -> list[ShardPlan]:
    """Shards whose raw files are waiting go first, or they would be evicted to make room for the others."""
    held = set() if job.recipe.keep_raw else set(raw_cache.held_shards(job))
    return sorted(planned, key=lambda each: each.shard.key not in held)


def fan_in_steps(job: Job) -> tuple[dict[str, Step], list[ShardPlan]]:
    """By asset name, those that have something to merge; and the plan that they follow."""
    catalog, home = catalog_step(job)
    planned = next(shards for each, shards in home if each is job)
    ready = {stage for each in planned for stage in each.done}
    steps = {CATALOG.name: catalog} if ready & {SCOUTING.name, VALIDATION.name} else {}
    for stage in (stage for stage in stages_of(job.recipe, "merge") if stage.export and ready.issuperset(stage.after)):
        steps[stage.name] = publish_step(job, export_of(job.recipe, stage), states_of(planned))
    return steps, planned


def release_what_is_done(job: Job) -> None:
    """What the recipe has dropped; and with `keep_raw: false`, raw files that a kill left behind."""
    if job.recipe.select.episodes and not job.picks:
        return
    prune_trainer_folder(job)
    if not job.recipe.keep_raw:
        job.pins.release()
        shards = {shard.key: shard for shard in job.shards}
        held = raw_cache.held_shards(job)
        raw_cache.release_idle(
            job, [key for key in held if key not in shards or not plan_shard(job, shards[key]).pending]
        )
