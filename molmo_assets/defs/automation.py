"""A recipe's jobs, sensors and schedule. Those that download are off until the user turns them on."""

import random
import time
import warnings
from collections.abc import Sequence
from typing import Any

import dagster as dg

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import MolmoAssetsError, UsageError
from molmo_assets.defs.assets import CatchUp
from molmo_assets.defs.checks import record_standing
from molmo_assets.defs.metadata import metadata_of
from molmo_assets.defs.naming import USUAL_KEYS, ResourceKeys, asset_key, name_of, register_partitions
from molmo_assets.defs.recipes import require_usable
from molmo_assets.defs.runner import catch_up
from molmo_assets.defs.ticks import ALL_CHOSEN, TRIES, Tick, is_being_run
from molmo_assets.defs.versions import CODE_VERSION, DATA_VERSION, Versions, latest_record
from molmo_assets.engine.job import Job
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.home import Home
from molmo_assets.pipeline.exporting.publish import GRACE_S, remove_replaced_files
from molmo_assets.pipeline.exporting.standing import standing_of
from molmo_assets.pipeline.fetching.snapshot import take_snapshot
from molmo_assets.pipeline.table import SNAPSHOT, names_of, stages_of
from molmo_assets.recipe.registry import as_it_is_now, register
from molmo_assets.recipe.settings import Recipe
from molmo_assets.sources.packages import Unsettled

# Dagster passes it itself, as it gives a sensor's job its resources.
warnings.filterwarnings("ignore", "Parameter `owners`", dg.BetaWarning)
REFRESH_INTERVAL_S = 10
_REST_AFTER_LOOKING = 20
"""Lost files leave no event, so the refresh sensor looks for them. It then rests this many times as long."""
_BY_HAND = "`molmo-assets run`, or a run for all shards, is working on this recipe."


class RecipeAutomation:
    def __init__(self, home: Home, recipe: Recipe, keys: ResourceKeys = USUAL_KEYS) -> None:
        self.home, self.recipe, self.hub_key = home, recipe, keys.hub
        self.round_file = home.recipe_state(recipe.name) / "scheduled.json"
        """Exists while the work that the schedule began is unfinished."""
        stages = {"shard": names_of(recipe, "shard"), "publish": names_of(recipe, "merge")}
        stages |= {name: (name,) for name in names_of(recipe, "recipe") if name != SNAPSHOT.name}
        self.jobs = {kind: self._job(kind, names) for kind, names in stages.items()}
        if recipe.select.has_picks:
            self.jobs[ALL_CHOSEN] = self._job_for_all_chosen(keys)

    def build(self) -> dg.Definitions:
        schedules = [self._schedule(self.recipe.schedule)] if self.recipe.schedule else []
        sensors = [self._source_sensor(), self._refresh_sensor()]
        return dg.Definitions(jobs=list(self.jobs.values()), sensors=sensors, schedules=schedules)

    def _job(self, kind: str, stages: Sequence[str]) -> Any:
        # A process for each step would cost far more than most steps do.
        keys = [asset_key(self.recipe, stage) for stage in stages]
        return dg.define_asset_job(name_of(self.recipe, kind), keys, executor_def=dg.in_process_executor)

    def _job_for_all_chosen(self, keys: ResourceKeys) -> dg.JobDefinition:
        @dg.op(name=name_of(self.recipe, "catch_up"), required_resource_keys=set(keys))
        def step(context: dg.OpExecutionContext) -> None:
            resources = {usual: getattr(context.resources, name) for usual, name in zip(USUAL_KEYS, keys, strict=True)}
            try:
                catch_up(
                    CatchUp(self.home, self.recipe, context.instance, resources, names_of(self.recipe, "shard"), None)
                )
            except MolmoAssetsError as error:
                raise dg.Failure(str(error), allow_retries=False) from None

        @dg.job(name=name_of(self.recipe, ALL_CHOSEN), executor_def=dg.in_process_executor)
        def job() -> None:
            step()

        return job

    def _source_sensor(self) -> dg.SensorDefinition:
        @dg.sensor(
            name=name_of(self.recipe, "hub_sensor" if self.recipe.source.repo else "folder_sensor"),
            jobs=list(self.jobs.values()),
            minimum_interval_seconds=self.recipe.source.poll_seconds,
            description="Follows the source, and requests the shards that are new, changed or unfinished.",
            required_resource_keys={self.hub_key},
        )
        def follow(context: dg.SensorEvaluationContext) -> dg.SensorResult:
            if is_being_run(self.home, self.recipe):
                return dg.SensorResult(skip_reason=_BY_HAND)
            try:
                tick = Tick(context.instance, self._snapshot(context))
            except Unsettled as why:
                return dg.SensorResult(skip_reason=str(why))
            requests, cursor = tick.shard_requests(int(context.cursor or 0))
            return dg.SensorResult(requests, None if requests else _why_not(tick), str(cursor))

        return follow

    def _schedule(self, cron: str) -> dg.ScheduleDefinition:
        @dg.schedule(
            name=name_of(self.recipe, "schedule"),
            cron_schedule=cron,
            job=self.jobs.get("selection", self.jobs["shard"]),
            description="Takes a snapshot and requests the first shards. The refresh sensor requests the rest.",
            required_resource_keys={self.hub_key},
        )
        def begin(context: dg.ScheduleEvaluationContext) -> list[dg.RunRequest] | dg.SkipReason:
            if is_being_run(self.home, self.recipe):
                return dg.SkipReason(_BY_HAND)
            tick = Tick(context.instance, self._snapshot(context), since=time.time())
            requests, _ = tick.shard_requests(random.randrange(len(tick.job.listed)), look_for_s=30)
            write_document(self.round_file, {"since": tick.since})
            own = name_of(self.recipe, "selection" if self.recipe.select.has_picks else "shard")
            return [each for each in requests if each.job_name == own] or dg.SkipReason(_why_not(tick))

        return begin

    def _refresh_sensor(self) -> dg.SensorDefinition:
        @dg.sensor(
            name=name_of(self.recipe, "refresh"),
            jobs=list(self.jobs.values()),
            minimum_interval_seconds=min(REFRESH_INTERVAL_S, self.recipe.source.poll_seconds),
            default_status=dg.DefaultSensorStatus.RUNNING,
            description="Publishes the catalog and the exports as shards finish, and carries on a scheduled round.",
        )
        def refresh(context: dg.SensorEvaluationContext) -> dg.SensorResult:
            if is_being_run(self.home, self.recipe):
                return dg.SensorResult(skip_reason=_BY_HAND)
            instance, recipe = context.instance, self._recipe_now()
            register_partitions(instance, recipe, job := Job.find(self.home, recipe))
            news, began = self._news(instance, recipe), time.time()
            handled, _, rests_until = (context.cursor or "").partition(" ")
            scheduled = read_document(self.round_file) if self._is_scheduled(instance) else None
            if news == handled and began < float(rests_until or 0) and not scheduled:
                return dg.SensorResult(skip_reason="No shard has finished since the last refresh.")
            standings = {each.name: standing_of(job, each) if job else None for each in recipe.exports}
            tick = job and Tick(instance, job)
            if not (tick and tick.is_publishing()):  # That run's checks will say how it went.
                for name, standing in standings.items():
                    record_standing(instance, asset_key(recipe, name), standing)
            if not (job and tick):
                return dg.SensorResult(skip_reason="The recipe has not been run. Press Materialize all.")
            requests = self._carry_on(Tick(instance, job, scheduled["since"])) if scheduled else []
            if not requests and any(standing and standing.is_damaged for standing in standings.values()):
                requests = tick.mending_requests()
            if request := tick.fan_in_request():
                requests.append(request)
            elif not tick.is_busy and not requests:
                handled = news
                remove_replaced_files(job, GRACE_S)
            behind = (
                f"{name} is not up to date: {each.why_not}" for name, each in standings.items() if each and each.why_not
            )
            cursor = f"{handled} {began + (time.time() - began) * _REST_AFTER_LOOKING}"
            return dg.SensorResult(
                requests, None if requests else _why_not(tick, next(behind, "Nothing is due.")), cursor
            )

        return refresh

    def _carry_on(self, tick: Tick) -> list[dg.RunRequest]:
        # The schedule's own requests need a moment to become runs.
        if time.time() - tick.since < REFRESH_INTERVAL_S:
            return []
        requests, _ = tick.shard_requests(look_for_s=0)
        if not requests and not tick.is_busy and not tick.paused_by:
            self.round_file.unlink(missing_ok=True)
        return requests

    def _recipe_now(self) -> Recipe:
        """Runs read the file anew, so a tick must too, or it would ask for work that no run does."""
        recipe = as_it_is_now(self.recipe)
        if (recipe.name, stages_of(recipe)) != (self.recipe.name, stages_of(self.recipe)):
            raise UsageError(f"{recipe.label} has other assets now. Press Reload definitions.")
        return recipe

    def _snapshot(self, context: dg.SensorEvaluationContext | dg.ScheduleEvaluationContext) -> Job:
        instance, hub, recipe = context.instance, getattr(context.resources, self.hub_key), self._recipe_now()
        require_usable(recipe)
        register(recipe, self.home)
        with hub.connect(recipe.source.repo) as connection:
            job, receipt = take_snapshot(self.home, recipe, connection, recipe.source.settle_seconds)
        if job.offline_remark:
            context.log.warning(job.offline_remark)
        versions, name = Versions(self.home, recipe), SNAPSHOT.name
        if not receipt.reused or not versions.is_recorded(instance, name, receipt.fingerprint):
            tags = {DATA_VERSION: versions.data(name, receipt.fingerprint), CODE_VERSION: versions.code[name]}
            instance.report_runless_asset_event(
                dg.AssetMaterialization(asset_key(recipe, name), metadata=metadata_of(receipt), tags=tags)
            )
        return job

    def _news(self, instance: dg.DagsterInstance, recipe: Recipe) -> str:
        """Changes when a fan-in may have become due."""
        stages = *names_of(recipe, "recipe"), *names_of(recipe, "shard")
        found = (latest_record(instance, asset_key(recipe, stage)) for stage in stages)
        latest = max((record.storage_id for record in found if record), default=0)
        failed = instance.get_run_ids(dg.RunsFilter(statuses=[dg.DagsterRunStatus.FAILURE]), limit=1)
        return fingerprint(latest, list(failed), recipe.changed())

    def _is_scheduled(self, instance: dg.DagsterInstance) -> bool:
        states = instance.all_instigator_state() if self.recipe.schedule and self.round_file.exists() else ()
        return any(each.instigator_name == name_of(self.recipe, "schedule") and each.is_running for each in states)


def _why_not(tick: Tick, idle: str = "Every shard is done.") -> str:
    """What needs the user is raised, since a tick that is merely skipped looks healthy."""
    if error := tick.paused_by:
        raise MolmoAssetsError(f"Paused for a quarter of an hour, or until a run succeeds, after: {error}")
    if tick.stopped_by:
        raise MolmoAssetsError(tick.stopped_by)
    if tick.is_busy:
        return "Earlier runs are still going."
    if tick.given_up:
        raise MolmoAssetsError(
            f"{tick.given_up} pieces of work are blocked or have failed {TRIES} times; `molmo-assets status` says why. "
            "Materialize them, or use `molmo-assets run`, to try again."
        )
    return idle
