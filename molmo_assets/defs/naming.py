"""The names under which Dagster knows a recipe's things."""

from typing import NamedTuple

import dagster as dg
from dagster._core.execution.backfill import BulkActionStatus

from molmo_assets.engine.job import Job
from molmo_assets.recipe.settings import Recipe, identifier

COMMAND_TAG = "molmo_assets/run_command"
"""On the runs of `molmo-assets run`; its value is the recipe's name."""
RECIPE_TAG = "molmo_assets/recipe"
WORK_TAG = "molmo_assets/work"
"""On the runs that a sensor or a schedule asks for: a fingerprint of what they are to make."""
PARTITION_TAG = "dagster/partition"
ALL_SHARDS = "all"
"""The one partition of a recipe whose shards are not known yet, so that Materialize all has something to launch."""
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_Status = dg.DagsterRunStatus
UNFINISHED = [_Status.QUEUED, _Status.NOT_STARTED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]


class ResourceKeys(NamedTuple):
    hub: str
    executor: str


USUAL_KEYS = ResourceKeys("hub", "executor")


def asset_key(recipe: Recipe, stage: str) -> dg.AssetKey:
    return dg.AssetKey([recipe.name, stage])


def name_of(recipe: Recipe, thing: str) -> str:
    return f"{identifier(recipe.name)}_{thing}"


def partitions_of(recipe: Recipe) -> dg.DynamicPartitionsDefinition:
    return dg.DynamicPartitionsDefinition(name=name_of(recipe, "shards"))


def register_partitions(instance: dg.DagsterInstance, recipe: Recipe, job: Job | None) -> None:
    """`job` is None before the first snapshot."""
    name = name_of(recipe, "shards")
    known, wanted = set(instance.get_dynamic_partitions(name)), [shard.key for shard in job.shards] if job else []
    if not wanted or (ALL_SHARDS in known and _is_being_launched(instance)):
        wanted.append(ALL_SHARDS)
    if new := [key for key in wanted if key not in known]:
        instance.add_dynamic_partitions(name, new)
    for key in known.difference(wanted):
        instance.delete_dynamic_partition(name, key)


def _is_being_launched(instance: dg.DagsterInstance) -> bool:
    """A run or a backfill fails if its partition goes."""
    runs = dg.RunsFilter(statuses=UNFINISHED, tags={PARTITION_TAG: ALL_SHARDS})
    return bool(instance.get_run_ids(runs, limit=1) or instance.get_backfills(status=BulkActionStatus.REQUESTED))
