"""Dagster marks an asset stale by its code version and its parents' data versions. Both follow our fingerprints."""

from collections.abc import Iterable, Sequence

import dagster as dg

from molmo_assets.core.digests import fingerprint
from molmo_assets.defs.naming import asset_key
from molmo_assets.engine.job import Job, source_fingerprint
from molmo_assets.engine.raw_store import RawStore
from molmo_assets.engine.shards import Shard
from molmo_assets.engine.stage import ancestors
from molmo_assets.io.home import Home
from molmo_assets.pipeline.planning import ShardPlan, publish_step, selection_step, shard_steps
from molmo_assets.pipeline.table import CATALOG, SELECTION, SNAPSHOT, VALIDATION, stages_of, upstream_of
from molmo_assets.recipe.settings import Recipe

DATA_VERSION, CODE_VERSION = "dagster/data_version", "dagster/code_version"
_IS_OURS = "dagster/data_version_is_user_provided"


class Versions:
    def __init__(self, home: Home, recipe: Recipe) -> None:
        self.recipe, stages = recipe, stages_of(recipe)
        own, self.code = _settings_by_stage(home, recipe), dict[str, str]()
        for stage in stages:
            # Dagster's stale marks do not pass through partitioned assets, so each covers those before it.
            earlier = upstream_of(recipe, stage.name) if stage.scope == "shard" else ancestors(stages, stage.name)
            self.code[stage.name] = fingerprint([own[name] for name in (*earlier, stage.name)])

    def data(self, stage: str, wanted: str) -> str:
        """With the code version, since Dagster can look up only this one for all partitions at once."""
        return fingerprint(wanted, self.code[stage])

    def tags(self, stage: str, wanted: str, parents: Iterable[dg.EventLogRecord | None]) -> dict[str, str]:
        """Those that a run gives a materialization. Dagster tells from them whether it is stale."""
        tags = {DATA_VERSION: self.data(stage, wanted), CODE_VERSION: self.code[stage], _IS_OURS: "true"}
        for record in parents:
            if record and (parent := record.asset_materialization):
                name = parent.asset_key.to_user_string()
                tags[f"dagster/input_data_version/{name}"] = (parent.tags or {}).get(DATA_VERSION, "INITIAL")
                tags[f"dagster/input_event_pointer/{name}"] = str(record.storage_id)
        return tags

    def unrecorded_shards(self, instance: dg.DagsterInstance, planned: Sequence[ShardPlan]) -> dict[str, set[str]]:
        found = {}
        for stage in (stage.name for stage in stages_of(self.recipe, "shard")):
            tags = instance.event_log_storage.get_latest_tags_by_partition(
                asset_key(self.recipe, stage), dg.DagsterEventType.ASSET_MATERIALIZATION, [DATA_VERSION]
            )
            found[stage] = {
                each.shard.key
                for each in planned
                if tags.get(each.shard.key, {}).get(DATA_VERSION) != self.data(stage, each.steps[stage].fingerprint)
            }
        return found

    def is_recorded(self, instance: dg.DagsterInstance, stage: str, wanted: str) -> bool:
        """For an asset without partitions: whether Dagster shows that result, and none of its parents is newer."""
        own = latest_record(instance, asset_key(self.recipe, stage))
        tags = own.asset_materialization.tags if own and own.asset_materialization else None
        if own is None or (tags or {}).get(DATA_VERSION) != self.data(stage, wanted):
            return False
        after = next(each.after for each in stages_of(self.recipe) if each.name == stage)
        parents = (latest_record(instance, asset_key(self.recipe, name)) for name in after)
        return all(parent.storage_id < own.storage_id for parent in parents if parent)


def latest_record(
    instance: dg.DagsterInstance, key: dg.AssetKey, partition: str | None = None
) -> dg.EventLogRecord | None:
    wanted = dg.AssetRecordsFilter(key, asset_partitions=[partition] if partition else None)
    return next(iter(instance.fetch_materializations(wanted, limit=1).records), None)


def _settings_by_stage(home: Home, recipe: Recipe) -> dict[str, object]:
    """What the recipe wants of an imaginary shard, which changes exactly when its settings or users' code do."""
    shard = Shard("any", "any", 0, "", 0, "", "", 0, 0)
    job = Job(home, recipe, RawStore(home, "any", "", None, "", {}), None, (shard,))
    own: dict[str, object] = {stage: step.fingerprint for stage, step in shard_steps(job, shard).items()}
    return own | {
        SNAPSHOT.name: source_fingerprint(recipe),
        SELECTION.name: selection_step(job).fingerprint,
        VALIDATION.name: (own[VALIDATION.name], recipe.validation.max_invalid),
        CATALOG.name: (CATALOG.version, job.fingerprints.catalog),
        **{export.name: publish_step(job, export, ()).fingerprint for export in recipe.exports},
    }
