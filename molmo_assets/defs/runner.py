"""Brings a recipe up to date through Dagster, in this process: one run for each shard with work left."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg
from filelock import Timeout

from molmo_assets.defs.assets import RecipeAssets
from molmo_assets.defs.definitions import resources
from molmo_assets.defs.instance import COMMAND_TAG, close_abandoned_runs, open_instance
from molmo_assets.defs.metadata import ERROR_KINDS
from molmo_assets.defs.resources import HubResource
from molmo_assets.errors import FatalError, MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.home import Home
from molmo_assets.progress import Progress
from molmo_assets.recipe.registry import register
from molmo_assets.recipe.settings import SHARD_STAGES, Recipe
from molmo_assets.stages.job import Job
from molmo_assets.stages.plan import catalog_step, plan, publish_step
from molmo_assets.stages.support import require_support

_MISFITS_BEFORE_STOPPING = 3
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@dataclass(frozen=True)
class Failure:
    stage: str
    shard: str | None
    error: MolmoAssetsError


@dataclass
class RunReport:
    work: Counter[str] = field(default_factory=Counter)
    """By asset: how many times it had real work to do."""
    bytes_fetched: int = 0
    warnings: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return max((failure.error.exit_status for failure in self.failures), default=0)


def run_recipe(home: Home, recipe: Recipe, hub: HubResource, progress: Progress) -> RunReport:
    require_support(recipe)
    with explaining_os_errors(home.root):
        lock = home.lock(f"recipes/{recipe.name}")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            progress.say(f"Waiting for another run of {recipe.name} in this home to end.")
            lock.acquire()
        try:
            register(recipe, home)
            with open_instance(home) as instance:
                close_abandoned_runs(instance, recipe.name)
                return _Run(home, recipe, hub, progress, instance).all()
        finally:
            lock.release()


class _Run:
    def __init__(
        self, home: Home, recipe: Recipe, hub: HubResource, progress: Progress, instance: dg.DagsterInstance
    ) -> None:
        self.home, self.recipe, self.progress, self.instance = home, recipe, progress, instance
        self.assets = RecipeAssets(home, recipe, progress).build()
        self.resources = resources(hub)
        self.report = RunReport()

    def all(self) -> RunReport:
        if failures := self.materialize(["hub_snapshot"]):
            raise failures[0].error
        self.shards(Job.load(self.home, self.recipe))
        self.fan_ins(Job.load(self.home, self.recipe))
        return self.report

    def shards(self, job: Job) -> None:
        stages = [*SHARD_STAGES, *(export.shards_asset for export in self.recipe.exports)]
        # Work that a lost instance no longer shows is recorded again, which costs no more than a look.
        recorded = {stage: self.instance.get_materialized_partitions(self.key(stage)) for stage in stages}
        planned = plan(job)
        due = {
            each.shard.key: [s for s in stages if s in each.pending or each.shard.key not in recorded[s]]
            for each in planned
        }
        due = {key: wanted for key, wanted in due.items() if wanted}
        self.progress.begin_shards(len(due))
        has_succeeded, misfits = len(due) < len(planned), {}
        for key, wanted in due.items():
            # Dagster orders steps only through the assets that it is given, so leave no gap in the chain.
            first = min(stages.index(wanted[0]), len(SHARD_STAGES))
            chain = list(dict.fromkeys([*SHARD_STAGES[first:], *wanted]))
            errors = [failure.error for failure in self.materialize(chain, key)]
            self.progress.end_shard(key, succeeded=not errors)
            has_succeeded |= not errors
            if not has_succeeded and any(isinstance(error, UsageError) for error in errors):
                misfits[key] = chain
            if any(isinstance(error, FatalError) for error in errors) or len(misfits) == _MISFITS_BEFORE_STOPPING:
                return
        # Now that the recipe is known to fit other shards, these may simply lack a camera.
        for key, chain in misfits.items() if has_succeeded else ():
            self.report.failures = [failure for failure in self.report.failures if failure.shard != key]
            self.materialize(chain, key)

    def fan_ins(self, job: Job) -> None:
        planned = plan(job, check_files=False)
        ready = {stage for each in planned for stage in each.done}
        steps = {"catalog": catalog_step(job)[0]} if "validation_mask" in ready else {}
        for export in self.recipe.exports:
            if export.shards_asset in ready:
                steps[export.name] = publish_step(job, export, planned)
        due = [
            name
            for name, step in steps.items()
            if not step.is_done()
            or self.report.work
            or not self.instance.get_latest_materialization_event(self.key(name))
        ]
        if due:
            self.materialize(due)

    def key(self, stage: str) -> dg.AssetKey:
        return dg.AssetKey([self.recipe.name, stage])

    def materialize(self, stages: Sequence[str], shard: str | None = None) -> list[Failure]:
        result = dg.materialize(
            self.assets,
            selection=[self.key(stage) for stage in stages],
            partition_key=shard,
            instance=self.instance,
            resources=self.resources,
            run_config=_QUIET,
            tags={COMMAND_TAG: self.recipe.name},
            raise_on_error=False,
        )
        for event in result.get_asset_materialization_events():
            done = event.materialization
            values: dict[str, Any] = {name: entry.value for name, entry in done.metadata.items()}
            if not values["reused"] and (stage := done.asset_key.path[-1]) != "hub_snapshot":
                self.report.work[stage] += 1
                self.report.bytes_fetched += values.get("bytes_fetched", 0)
                self.report.warnings += values.get("warnings", [])
        stage_of = {asset.node_def.name: next(iter(asset.keys), self.key("verify")).path[-1] for asset in self.assets}
        failures = [
            Failure(stage_of[event.step_key or ""], shard, _error_of(event, result.run_id))
            for event in result.get_step_failure_events()
        ]
        for check in (check for check in result.get_asset_check_evaluations() if not check.passed):
            problems: Any = check.metadata["problems"].value
            error = MolmoAssetsError("\n".join([*problems, "Delete those files and run again."]))
            failures.append(Failure(f"verify {check.asset_key.path[-1]}", None, error))
        if not result.success and not failures:
            raise KeyboardInterrupt  # Dagster takes the signal itself, and ends the run between steps.
        self.report.failures += failures
        return failures


def _error_of(event: dg.DagsterEvent, run_id: str) -> MolmoAssetsError:
    failure = event.step_failure_data
    if ours := failure.user_failure_data:
        return ERROR_KINDS[str(ours.metadata["kind"].value)](ours.description)
    cause = failure.error and (failure.error.cause or failure.error)
    if cause and cause.cls_name in ("DagsterExecutionInterruptedError", "KeyboardInterrupt"):
        raise KeyboardInterrupt
    return MolmoAssetsError(
        f"Unexpected error: {cause.message.strip() if cause else 'unknown'}. "
        f"`molmo-assets ui` has the traceback, under run {run_id[:8]}; please report it."
    )
