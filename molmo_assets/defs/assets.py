"""A recipe's assets. Each calls a stage and reports its result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import dagster as dg

from molmo_assets.compute.cluster import Work
from molmo_assets.defs import checks, displays
from molmo_assets.defs.metadata import explaining, report
from molmo_assets.defs.naming import COMMAND_TAG, asset_key, partitions_of, register_partitions
from molmo_assets.defs.resources import DecodeExecutor, HubResource
from molmo_assets.formats.registry import FORMAT_VERSIONS
from molmo_assets.home import Home
from molmo_assets.progress import Progress
from molmo_assets.recipe.registry import register
from molmo_assets.recipe.settings import Export, Recipe, identifier
from molmo_assets.stages import agenda
from molmo_assets.stages.exporting import export, publish, upload
from molmo_assets.stages.fetching import listing, snapshot
from molmo_assets.stages.fetching.fetch import Supply
from molmo_assets.stages.indexing import catalog, index
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.plan import STAGE_VERSIONS
from molmo_assets.stages.selecting import scouted, selection
from molmo_assets.stages.validating import validate

Context = dg.AssetExecutionContext
if TYPE_CHECKING:
    Result = dg.MaterializeResult[Any]
else:
    Result = dg.MaterializeResult  # With a parameter, Dagster refuses it on an asset that has checks.


class RecipeAssets:
    def __init__(self, home: Home, recipe: Recipe, progress: Progress) -> None:
        self.home, self.recipe, self.progress = home, recipe, progress
        self._in_company = "", export.Company()

    def build(self) -> list[dg.AssetsDefinition]:
        quota = [self._selection()] if self.recipe.select.episodes else []
        scouting = [self._scouted()] if self.recipe.select.is_used else []
        exports = [asset for settings in self.recipe.exports for asset in self._export(settings)]
        return [*self._source(), *quota, *scouting, *self._quality(), *exports]

    def _source(self) -> list[dg.AssetsDefinition]:
        @self._asset("hub_snapshot", after=None, kind="huggingface")
        def hub_snapshot(context: Context, hub: HubResource, executor: DecodeExecutor) -> Result:
            """The source pinned to a commit. Materialize it first: it adds a partition for each shard."""
            with explaining(context), hub.connect(self.recipe.source.repo) as connection:
                self.progress.say(decoder := executor.check(self.home, self.recipe))
                for destination in filter(None, (each.to for each in self.recipe.exports)):
                    upload.require_destination(destination)
                register(self.recipe, self.home)  # The catalog covers the recipes that the home knows.
                job, receipt = snapshot.take_snapshot(self.home, self.recipe, connection)
                register_partitions(context.instance, job)
                return report(context, receipt, {"decoder": decoder})

        @self._asset("manifest", after="selection" if self.recipe.select.episodes else "hub_snapshot", kind="parquet")
        def manifest(context: Context) -> Result:
            """The shard's packages and their byte ranges."""
            with explaining(context):
                return report(context, listing.list_packages(*self._shard(context)))

        @self._asset("downloaded", after="scouted" if self.recipe.select.is_used else "manifest", kind="hdf5")
        def downloaded(context: Context, hub: HubResource, executor: DecodeExecutor) -> Result:
            """The shard's houses on disk, in the official layout."""
            with self._supply(context, hub, executor, "files") as supply:
                shard = supply.job.shard(context.partition_key)
                receipt = scouted.download_chosen(supply, shard)
                return report(context, receipt, checks=[checks.package_count(supply.job, shard)])

        return [hub_snapshot, manifest, downloaded]

    def _selection(self) -> dg.AssetsDefinition:
        @self._asset("selection", after="hub_snapshot", kind="duckdb")
        def quota(context: Context, hub: HubResource, executor: DecodeExecutor) -> Result:
            """Exactly `select.episodes` valid episodes. It adds a partition for each shard that holds some."""
            with self._supply(context, hub, executor, "validate") as supply:
                try:
                    return report(context, selection.select_episodes(supply))
                finally:
                    register_partitions(context.instance, Job.load(self.home, self.recipe))

        return quota

    def _scouted(self) -> dg.AssetsDefinition:
        @self._asset("scouted", after="manifest", kind="duckdb")
        def chosen(context: Context, hub: HubResource, executor: DecodeExecutor) -> Result:
            """The shard's episodes that `select` chooses, found by reading its h5 files alone."""
            with self._supply(context, hub, executor, "files") as supply:
                return report(context, scouted.scout_shard(supply, supply.job.shard(context.partition_key)))

        return chosen

    def _quality(self) -> list[dg.AssetsDefinition]:
        @self._asset("validation_mask", after="downloaded", kind="ffmpeg")
        def validation_mask(context: Context, executor: DecodeExecutor) -> Result:
            """A verdict on each episode, with a reason for each rejection."""
            with explaining(context):
                (job, shard), workers = self._shard(context), executor.for_recipe(self.home, self.recipe, "validate")
                receipt = validate.validate_shard(job, shard, workers, self.progress)
                shown = displays.of_verdicts(job, shard, workers)
                return report(context, receipt, shown, [checks.invalid_share(job, shard, receipt)])

        @self._asset("trajectory_index", after="validation_mask", kind="json")
        def trajectory_index(context: Context, executor: DecodeExecutor) -> Result:
            """Masks, video names and stats in the h5 files, and the shard's share of the trainer's index."""
            with explaining(context):
                (job, shard), workers = self._shard(context), executor.for_recipe(self.home, self.recipe, "files")
                receipt = index.index_shard(job, shard, workers, self.progress)
                return report(context, receipt, checks=[checks.index_matches_masks(job, shard)])

        @self._asset("catalog", after="trajectory_index", kind="parquet")
        def merged(context: Context) -> Result:
            """catalog/episodes.parquet, and the index and stats of each folder that the trainer reads."""
            with explaining(context):
                job = Job.load(self.home, self.recipe)
                agenda.release_what_is_done(job)
                receipt = catalog.build_catalog(job)
                return report(
                    context, receipt, displays.of_catalog(job), [checks.splits_apart(job), checks.keeps_episodes(job)]
                )

        return [validation_mask, trajectory_index, merged]

    def _export(self, settings: Export) -> list[dg.AssetsDefinition]:
        about: dict[str, Any] = {"kind": settings.format, "version": FORMAT_VERSIONS[settings.format]}

        @self._asset(settings.shards_asset, after="trajectory_index", **about)
        def shards(context: Context, executor: DecodeExecutor) -> Result:
            """The shard's valid episodes, converted."""
            with explaining(context):
                workers, company = executor.for_recipe(self.home, self.recipe), self._company(context)
                return report(
                    context, export.export_shard(*self._shard(context), settings, workers, self.progress, company)
                )

        @self._asset(settings.name, after=settings.shards_asset, **about)
        def published(context: Context) -> Result:
            """The converted shards as one data set for each split, with export.json and episodes.parquet."""
            with explaining(context):
                job = Job.load(self.home, self.recipe)
                grace_s = 0 if COMMAND_TAG in context.run.tags else publish.GRACE_S
                receipt = publish.publish_export(job, settings, self.progress, grace_s)
                return report(context, receipt, displays.of_export(job, settings, receipt))

        return [shards, published, checks.verify_check(self.home, self.recipe, settings, self.progress)]

    def _company(self, context: Context) -> export.Company:
        """The exports of this run. They can share a decode only if they also share this process."""
        if self._in_company[0] != context.run.run_id:
            chosen = context.job_def.asset_layer.selected_asset_keys
            exports = [each for each in self.recipe.exports if asset_key(self.recipe, each.shards_asset) in chosen]
            in_process = "in_process" in context.job_def.executor_def.name
            self._in_company = context.run.run_id, export.Company(exports if in_process else ())
        return self._in_company[1]

    def _shard(self, context: Context) -> tuple[Job, Shard]:
        job = Job.load(self.home, self.recipe)
        return job, job.shard(context.partition_key)

    @contextmanager
    def _supply(self, context: Context, hub: HubResource, executor: DecodeExecutor, work: Work) -> Iterator[Supply]:
        with explaining(context), hub.connect(self.recipe.source.repo) as connection:
            workers = executor.for_recipe(self.home, self.recipe, work)
            yield Supply(Job.load(self.home, self.recipe), connection, workers, self.progress)

    def _asset(
        self, name: str, *, after: str | None, kind: str, version: int | None = None
    ) -> Callable[[Callable[..., Result]], dg.AssetsDefinition]:
        key = asset_key(self.recipe, name)
        partitions = partitions_of(self.recipe) if name in self.recipe.shard_assets else None
        return dg.asset(
            key=key,
            deps=[asset_key(self.recipe, after)] if after else [],
            partitions_def=partitions,
            group_name=identifier(self.recipe.name),
            kinds={kind},
            code_version=str(version or STAGE_VERSIONS.get(name, 1)),
            check_specs=checks.specs_of(key, partitions),
        )
