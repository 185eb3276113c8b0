"""A recipe's assets. Each calls a stage and reports its result."""

from collections.abc import Callable
from typing import Any

import dagster as dg

from molmo_assets.defs.checks import verify_check
from molmo_assets.defs.metadata import report
from molmo_assets.defs.resources import DecodeExecutor, HubResource
from molmo_assets.formats.registry import FORMAT_VERSIONS
from molmo_assets.home import Home
from molmo_assets.progress import Progress
from molmo_assets.recipe.settings import Export, Recipe, identifier
from molmo_assets.stages import catalog, export, fetch, index, publish, snapshot, validate
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.plan import STAGE_VERSIONS
from molmo_assets.stages.receipts import Receipt

Context = dg.AssetExecutionContext
Result = dg.MaterializeResult[Any]


def partitions_name(recipe: Recipe) -> str:
    return f"{identifier(recipe.name)}_shards"


def register_partitions(instance: dg.DagsterInstance, job: Job) -> None:
    name, wanted = partitions_name(job.recipe), [shard.key for shard in job.shards]
    known = set(instance.get_dynamic_partitions(name))
    if new := [key for key in wanted if key not in known]:
        instance.add_dynamic_partitions(name, new)
    for key in known.difference(wanted):
        instance.delete_dynamic_partition(name, key)


class RecipeAssets:
    def __init__(self, home: Home, recipe: Recipe, progress: Progress) -> None:
        self.home, self.recipe, self.progress = home, recipe, progress
        self.partitions = dg.DynamicPartitionsDefinition(name=partitions_name(recipe))
        self._in_company = "", export.Company()

    def build(self) -> list[dg.AssetsDefinition]:
        exports = [asset for settings in self.recipe.exports for asset in self._export(settings)]
        return [*self._source(), *self._quality(), *exports]

    def _source(self) -> list[dg.AssetsDefinition]:
        @self._asset("hub_snapshot", after=None, kind="huggingface")
        def hub_snapshot(context: Context, hub: HubResource) -> Result:
            """The source pinned to a commit. Materialize it first: it adds a partition for each shard."""

            def stage() -> Receipt:
                with hub.connect(self.recipe.source.repo) as connection:
                    job, receipt = snapshot.take_snapshot(self.home, self.recipe, connection)
                register_partitions(context.instance, job)
                return receipt

            return report(context, stage)

        @self._asset("manifest", after="hub_snapshot", kind="parquet", per_shard=True)
        def manifest(context: Context) -> Result:
            """The shard's packages and their byte ranges."""
            return report(context, lambda: fetch.list_packages(*self._shard(context)))

        @self._asset("downloaded", after="manifest", kind="hdf5", per_shard=True)
        def downloaded(context: Context, hub: HubResource) -> Result:
            """The shard's houses on disk, in the official layout."""

            def stage() -> Receipt:
                with hub.connect(self.recipe.source.repo) as connection:
                    return fetch.download_shard(*self._shard(context), connection, self.progress)

            return report(context, stage)

        return [hub_snapshot, manifest, downloaded]

    def _quality(self) -> list[dg.AssetsDefinition]:
        @self._asset("validation_mask", after="downloaded", kind="ffmpeg", per_shard=True)
        def validation_mask(context: Context, executor: DecodeExecutor) -> Result:
            """A verdict on each episode, with a reason for each rejection."""
            workers = executor.for_recipe(self.recipe.compute)
            return report(context, lambda: validate.validate_shard(*self._shard(context), workers, self.progress))

        @self._asset("trajectory_index", after="validation_mask", kind="json", per_shard=True)
        def trajectory_index(context: Context, executor: DecodeExecutor) -> Result:
            """Masks, video names and stats in the h5 files, and the shard's share of the trainer's index."""
            workers = executor.for_recipe(self.recipe.compute)
            return report(context, lambda: index.index_shard(*self._shard(context), workers, self.progress))

        @self._asset("catalog", after="trajectory_index", kind="parquet")
        def merged(context: Context) -> Result:
            """catalog/episodes.parquet, and the index and stats of each folder that the trainer reads."""
            return report(context, lambda: catalog.build_catalog(Job.load(self.home, self.recipe)))

        return [validation_mask, trajectory_index, merged]

    def _export(self, settings: Export) -> list[dg.AssetsDefinition]:
        about: dict[str, Any] = {"kind": settings.format, "version": FORMAT_VERSIONS[settings.format]}

        @self._asset(settings.shards_asset, after="trajectory_index", per_shard=True, **about)
        def shards(context: Context, executor: DecodeExecutor) -> Result:
            """The shard's valid episodes, converted."""
            workers = executor.for_recipe(self.recipe.compute)
            company = self._company(context)
            return report(
                context, lambda: export.export_shard(*self._shard(context), settings, workers, self.progress, company)
            )

        @self._asset(settings.name, after=settings.shards_asset, **about)
        def published(context: Context) -> Result:
            """The converted shards as one data set for each split, with export.json and episodes.parquet."""
            return report(context, lambda: publish.publish_export(Job.load(self.home, self.recipe), settings))

        return [shards, published, verify_check(self.home, self.recipe, settings, self.progress)]

    def _company(self, context: Context) -> export.Company:
        """The exports of this run. They can share a decode only if they also share this process."""
        if self._in_company[0] != context.run.run_id:
            chosen = context.job_def.asset_layer.selected_asset_keys
            exports = [e for e in self.recipe.exports if dg.AssetKey([self.recipe.name, e.shards_asset]) in chosen]
            in_process = "in_process" in context.job_def.executor_def.name
            self._in_company = context.run.run_id, export.Company(exports if in_process else ())
        return self._in_company[1]

    def _shard(self, context: Context) -> tuple[Job, Shard]:
        job = Job.load(self.home, self.recipe)
        return job, job.shard(context.partition_key)

    def _asset(
        self, name: str, *, after: str | None, kind: str, per_shard: bool = False, version: int | None = None
    ) -> Callable[[Callable[..., Result]], dg.AssetsDefinition]:
        return dg.asset(
            key=[self.recipe.name, name],
            deps=[dg.AssetKey([self.recipe.name, after])] if after else [],
            partitions_def=self.partitions if per_shard else None,
            group_name=identifier(self.recipe.name),
            kinds={kind},
            code_version=str(version or STAGE_VERSIONS.get(name, 1)),
        )
