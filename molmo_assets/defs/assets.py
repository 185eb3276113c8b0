"""An asset for each stage of a recipe. It calls the stage and reports its result."""

import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import dagster as dg

from molmo_assets.core.errors import DamageFound
from molmo_assets.core.progress import Progress
from molmo_assets.defs import checks, displays
from molmo_assets.defs.inputs import RecipeInputs
from molmo_assets.defs.links import browser_links
from molmo_assets.defs.metadata import explaining, report
from molmo_assets.defs.naming import (
    ALL_SHARDS,
    COMMAND_TAG,
    USUAL_KEYS,
    WORK_TAG,
    ResourceKeys,
    asset_key,
    partitions_of,
    register_partitions,
)
from molmo_assets.defs.resources import DecodeExecutor
from molmo_assets.defs.turns import outside_dagster
from molmo_assets.defs.versions import Versions
from molmo_assets.engine.job import Job
from molmo_assets.engine.pins import Pins
from molmo_assets.engine.stage import Stage
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline import work
from molmo_assets.pipeline.agenda import shards_to_mend
from molmo_assets.pipeline.exporting.export import SharedDecode
from molmo_assets.pipeline.exporting.holding import Waiting
from molmo_assets.pipeline.exporting.publish import GRACE_S
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.table import CATALOG, SELECTION, SNAPSHOT, export_of, names_of, stages_of, upstream_of
from molmo_assets.recipe.settings import Recipe, identifier

warnings.filterwarnings("ignore", "Parameter `io_manager_def`", dg.BetaWarning)
_NOT_BY_HAND = {COMMAND_TAG, WORK_TAG}


@dataclass(frozen=True)
class CatchUp:
    """Work on shards that a step needs done first."""

    home: Home
    recipe: Recipe
    instance: dg.DagsterInstance
    resources: Mapping[str, object]
    stages: Collection[str]
    shards: Collection[str] | None
    """None for all."""


class RecipeAssets:
    def __init__(
        self,
        home: Home,
        recipe: Recipe,
        progress: Progress,
        pins: Pins,
        keys: ResourceKeys = USUAL_KEYS,
        catch_up: Callable[[CatchUp], None] = lambda _: None,
    ) -> None:
        self.home, self.recipe, self.progress, self.keys = home, recipe, progress, keys
        self.pins, self.catch_up, self.versions = pins, catch_up, Versions(home, recipe)
        self.known_errors: dict[tuple[str, str], Exception] = {}
        """By stage and shard, of work in a shared run. The shard's own run shows them, and does not try again."""
        self._thread = threading.local()

    def build(self) -> list[dg.AssetsDefinition]:
        verifying = (
            checks.export_checks(self.home, self.recipe, each, self.progress, self.keys) for each in self.recipe.exports
        )
        return [*map(self._asset, stages_of(self.recipe)), *verifying]

    def _asset(self, stage: Stage) -> dg.AssetsDefinition:
        key, export = asset_key(self.recipe, stage.name), export_of(self.recipe, stage) if stage.export else None
        partitions = partitions_of(self.recipe) if stage.scope == "shard" else None

        # With a return annotation, Dagster would let no user's asset take this one as an input.
        def materialize(context: dg.AssetExecutionContext):  # type: ignore[no-untyped-def]  # noqa: ANN202
            with explaining(context):
                try:
                    result = self._materialize(stage, context)
                except Waiting as why:
                    context.log.warning(str(why))
                    return
            yield result

        return dg.asset(
            key=key,
            description=stage.about,
            metadata=browser_links(self.home, self.recipe, stage),
            deps=[asset_key(self.recipe, name) for name in stage.after],
            partitions_def=partitions,
            group_name=identifier(self.recipe.name),
            kinds={stage.kind},
            code_version=self.versions.code[stage.name],
            check_specs=checks.specs_of(self.recipe, key, partitions),
            required_resource_keys=set(self.keys),
            output_required=not (export and stage.scope == "merge"),
            io_manager_def=RecipeInputs(self.home, self.recipe, export) if stage.scope == "merge" else None,
            dagster_type=None if stage.scope == "merge" else dg.Nothing,  # type: ignore[arg-type]
        )(materialize)

    def _materialize(self, stage: Stage, run: dg.AssetExecutionContext) -> "dg.MaterializeResult[Any]":
        if stage.scope == "shard" and run.partition_key == ALL_SHARDS:
            return self._every_shard(stage, run)
        if stage.scope == "shard" and (error := self.known_errors.pop((stage.name, run.partition_key), None)):
            raise error
        hub, executor = (getattr(run.resources, name) for name in self.keys)
        with hub.connect(self.recipe.source.repo if stage.fetches else None) as connection:
            if stage.name == SNAPSHOT.name:
                return self._begin(run, connection, executor)
            workers = executor.for_recipe(self.home, self.recipe, stage.uses)
            context = Context(Job.load(self.home, self.recipe, self.pins), connection, workers, self.progress)
            if stage.scope == "merge" and stage.export and not run.run.tags.keys() & _NOT_BY_HAND:
                return self._mend_and_publish(stage, run, context)
            return self._perform(stage, run, context)

    def _begin(
        self, run: dg.AssetExecutionContext, hub: Hub | None, executor: DecodeExecutor
    ) -> "dg.MaterializeResult[Any]":
        self.progress.say(decoder := executor.check(self.home, self.recipe))
        # In the UI, this asset alone gives the partitions, of which the user may then pick a few.
        only_lists = COMMAND_TAG not in run.run.tags and len(_selected(run)) == 1
        job, receipt = work.begin(self.home, self.recipe, hub, only_lists=only_lists)
        register_partitions(run.instance, self.recipe, job)
        shown = {"decoder": decoder, **browser_links(self.home, self.recipe, SNAPSHOT)}
        return report(run, receipt, self.versions.data(SNAPSHOT.name, receipt.fingerprint), shown)

    def _perform(self, stage: Stage, run: dg.AssetExecutionContext, context: Context) -> "dg.MaterializeResult[Any]":
        job, key = context.job, run.partition_key if stage.scope == "shard" else None
        grace_s = 0 if COMMAND_TAG in run.run.tags else GRACE_S
        shared_decode = self._shared_decode(run)
        try:
            with outside_dagster():
                receipt = work.perform(stage, context, key, shared_decode, grace_s)
        finally:
            if stage.name == SELECTION.name:
                register_partitions(run.instance, self.recipe, Job.load(self.home, self.recipe))
        shard = job.shard(key) if key else None
        # The catalog is the home's, but this asset stands for the recipe's share of it.
        wanted = receipt.notes["shares"][self.recipe.name] if stage.name == CATALOG.name else receipt.fingerprint
        with outside_dagster():
            shown = browser_links(self.home, self.recipe, stage, key) | displays.of_stage(
                stage, context, shard, receipt
            )
            results = checks.results_of(stage, job, shard, receipt)
        return report(run, receipt, self.versions.data(stage.name, wanted), shown, results)

    def _mend_and_publish(
        self, stage: Stage, run: dg.AssetExecutionContext, context: Context
    ) -> "dg.MaterializeResult[Any]":
        def attempt() -> "dg.MaterializeResult[Any]":
            if shards := shards_to_mend(context.job, export_of(self.recipe, stage)):
                self._catch_up(run, upstream_of(self.recipe, stage.name), shards)
            return self._perform(stage, run, context)

        with suppress(DamageFound):  # Verification has marked more.
            return attempt()
        return attempt()

    def _every_shard(self, stage: Stage, run: dg.AssetExecutionContext) -> "dg.MaterializeResult[Any]":
        """The run's first step takes each shard through all its stages, so that a disk budget holds."""
        chosen = [name for name in names_of(self.recipe, "shard") if asset_key(self.recipe, name) in _selected(run)]
        self._catch_up(run, {each for name in chosen for each in (*upstream_of(self.recipe, name), name)}, None)
        job = Job.load(self.home, self.recipe)
        return dg.MaterializeResult(
            metadata={"shards": len(job.shards)}, check_results=checks.worst_results(stage, job)
        )

    def _catch_up(self, run: dg.AssetExecutionContext, stages: Collection[str], shards: Collection[str] | None) -> None:
        resources = {usual: getattr(run.resources, name) for usual, name in zip(USUAL_KEYS, self.keys, strict=True)}
        self.catch_up(CatchUp(self.home, self.recipe, run.instance, resources, stages, shards))

    def _shared_decode(self, run: dg.AssetExecutionContext) -> SharedDecode:
        """The exports of this run. They can share a decode only if they also share this process."""
        if getattr(self._thread, "run_id", None) != run.run.run_id:
            chosen = _selected(run)
            exports = [each for each in self.recipe.exports if asset_key(self.recipe, each.shards_asset) in chosen]
            in_process = "in_process" in run.job_def.executor_def.name
            self._thread.run_id, self._thread.decode = run.run.run_id, SharedDecode(exports if in_process else ())
        return cast(SharedDecode, self._thread.decode)


def _selected(run: dg.AssetExecutionContext) -> Collection[dg.AssetKey]:
    return run.job_def.asset_layer.selected_asset_keys
