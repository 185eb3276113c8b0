"""The order of a recipe's remaining work, for the command line, the sensors and the schedule alike."""

from collections.abc import Iterable

from molmo_assets.stages import holds
from molmo_assets.stages.indexing.pruning import prune_trainer_folder
from molmo_assets.stages.job import Job
from molmo_assets.stages.plan import ShardPlan, catalog_step, plan_shard, publish_step, states_of
from molmo_assets.stages.receipts import Step


def in_working_order(job: Job, planned: Iterable[ShardPlan]) -> list[ShardPlan]:
    """Shards whose raw files are waiting go first, or they would be evicted to make room for the others."""
    held = set() if job.recipe.keep_raw else set(holds.held_shards(job))
    return sorted(planned, key=lambda each: each.shard.key not in held)


def fan_in_steps(job: Job) -> tuple[dict[str, Step], list[ShardPlan]]:
    """By asset name, those that have something to merge; and the plan that they follow."""
    catalog, home = catalog_step(job)
    planned = next(shards for each, shards in home if each is job)
    ready = {stage for each in planned for stage in each.done}
    steps = {"catalog": catalog} if ready & {"scouted", "validation_mask"} else {}
    exports = (export for export in job.recipe.exports if export.shards_asset in ready)
    return steps | {export.name: publish_step(job, export, states_of(planned)) for export in exports}, planned


def release_what_is_done(job: Job) -> None:
    """What the recipe has dropped; and with `keep_raw: false`, raw files that a kill left behind."""
    if job.recipe.select.episodes and not job.picks:
        return
    prune_trainer_folder(job)
    if not job.recipe.keep_raw:
        holds.stop_working()
        shards = {shard.key: shard for shard in job.shards}
        held = holds.held_shards(job)
        holds.release_idle(job, [key for key in held if key not in shards or not plan_shard(job, shards[key]).pending])
