"""An asset for each stage of a recipe. It calls the stage and reports its result."""

import warnings
from typing import Any

import dagster as dg

from molmo_assets.core.progress import Progress
from molmo_assets.defs import checks, displays
from molmo_assets.defs.inputs import RecipeInputs
from molmo_assets.defs.metadata import explaining, report
from molmo_assets.defs.naming import (
    COMMAND_TAG,
    USUAL_KEYS,
    ResourceKeys,
    asset_key,
    partitions_of,
    register_partitions,
)
from molmo_assets.defs.resources import DecodeExecutor
from molmo_assets.engine.job import Job
from molmo_assets.engine.pins import Pins
from molmo_assets.engine.stage import Stage
from molmo_assets.formats.registry import format_version
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline import work
from molmo_assets.pipeline.exporting.export import SharedDecode
from molmo_assets.pipeline.exporting.publish import GRACE_S
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.table import SELECTION, SNAPSHOT, export_of, stages_of
from molmo_assets.recipe.settings import Recipe, identifier

warnings.filterwarnings("ignore", "Parameter `io_manager_def`", dg.BetaWarning)


class RecipeAssets:
    def __init__(
        self, home: Home, recipe: Recipe, progress: Progress, pins: Pins, keys: ResourceKeys = USUAL_KEYS
    ) -> None:
        self.home, self.recipe, self.progress, self.keys = home, recipe, progress, keys
        self.pins = pins
        self._run_and_decode = "", SharedDecode()

    def build(self) -> list[dg.AssetsDefinition]:
        verifying = (
            checks.verify_check(self.home, self.recipe, each, self.progress, self.keys) for each in self.recipe.exports
        )
        return [*map(self._asset, stages_of(self.recipe)), *verifying]

    def _asset(self, stage: Stage) -> dg.AssetsDefinition:
        key, export = asset_key(self.recipe, stage.name), export_of(self.recipe, stage) if stage.export else None
        partitions = partitions_of(self.recipe) if stage.scope == "shard" else None

        # With a return annotation, Dagster would let no user's asset take this one as an input.
        def materialize(context: dg.AssetExecutionContext):  # type: ignore[no-untyped-def]  # noqa: ANN202
            hub, executor = (getattr(context.resources, name) for name in self.keys)
            with explaining(context), hub.connect(self.recipe.source.repo if stage.fetches else None) as connection:
                if stage.name == SNAPSHOT.name:
                    return self._begin(context, connection, executor)
                workers = executor.for_recipe(self.home, self.recipe, stage.uses)
                return self._perform(
                    stage,
                    context,
                    Context(Job.load(self.home, self.recipe, self.pins), connection, workers, self.progress),
                )

        return dg.asset(
            key=key,
            description=stage.about,
            deps=[asset_key(self.recipe, name) for name in stage.after],
            partitions_def=partitions,
            group_name=identifier(self.recipe.name),
            kinds={stage.kind},
            code_version=str(format_version(export.format) if export else stage.version),
            check_specs=checks.specs_of(key, partitions),
            required_resource_keys=set(self.keys),
            io_manager_def=RecipeInputs(self.home, self.recipe, export) if stage.scope == "merge" else None,
            dagster_type=None if stage.scope == "merge" else dg.Nothing,  # type: ignore[arg-type]
        )(materialize)

    def _begin(
        self, run: dg.AssetExecutionContext, hub: Hub | None, executor: DecodeExecutor
    ) -> "dg.MaterializeResult[Any]":
        self.progress.say(decoder := executor.check(self.home, self.recipe))
        job, receipt = work.begin(self.home, self.recipe, hub)
        register_partitions(run.instance, job)
        return report(run, receipt, {"decoder": decoder})

    def _perform(self, stage: Stage, run: dg.AssetExecutionContext, context: Context) -> "dg.MaterializeResult[Any]":
        job, key = context.job, run.partition_key if stage.scope == "shard" else None
        grace_s = 0 if COMMAND_TAG in run.run.tags else GRACE_S
        try:
            receipt = work.perform(stage, context, key, self._shared_decode(run), grace_s)
        finally:
            if stage.name == SELECTION.name:
                register_partitions(run.instance, Job.load(self.home, self.recipe))
        shard = job.shard(key) if key else None
        shown = displays.of_stage(stage, context, shard, receipt)
        return report(run, receipt, shown, checks.results_of(stage, job, shard, receipt))

    def _shared_decode(self, run: dg.AssetExecutionContext) -> SharedDecode:
        """The exports of this run. They can share a decode only if they also share this process."""
        if self._run_and_decode[0] != run.run.run_id:
            chosen = run.job_def.asset_layer.selected_asset_keys
            exports = [each for each in self.recipe.exports if asset_key(self.recipe, each.shards_asset) in chosen]
            in_process = "in_process" in run.job_def.executor_def.name
            self._run_and_decode = run.run.run_id, SharedDecode(exports if in_process else ())
        return self._run_and_decode[1]
