"""The names under which Dagster knows a recipe's things."""

from typing import NamedTuple

import dagster as dg

from molmo_assets.engine.job import Job
from molmo_assets.recipe.settings import Recipe, identifier

COMMAND_TAG = "molmo_assets/run_command"
"""On the runs of `molmo-assets run`; its value is the recipe's name."""
RECIPE_TAG = "molmo_assets/recipe"
WORK_TAG = "molmo_assets/work"
"""On the runs that a sensor or a schedule asks for: a fingerprint of what they are to make."""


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


def register_partitions(instance: dg.DagsterInstance, job: Job) -> None:
    if job.recipe.select.episodes and job.picks is None:
        return  # They are not known before `selection` has run.
    name, wanted = name_of(job.recipe, "shards"), [shard.key for shard in job.shards]
    known = set(instance.get_dynamic_partitions(name))
    if new := [key for key in wanted if key not in known]:
        instance.add_dynamic_partitions(name, new)
    for key in known.difference(wanted):
        instance.delete_dynamic_partition(name, key)
