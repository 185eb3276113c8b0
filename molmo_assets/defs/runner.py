"""Brings a recipe up to date through Dagster, in this process: one run for each shard with work left."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg
from filelock import Timeout

from molmo_assets.defs.assets import RecipeAssets
from molmo_assets.defs.definitions import require_usable, resources
from molmo_assets.defs.instance import close_abandoned_runs, open_instance
from molmo_assets.defs.metadata import ERROR_KINDS
from molmo_assets.defs.naming import COMMAND_TAG, asset_key
from molmo_assets.defs.resources import HubResource
from molmo_assets.errors import FatalError, MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.home import Home
from molmo_assets.progress import Progress
from molmo_assets.recipe.registry import register
from molmo_assets.recipe.settings import Recipe
from molmo_assets.stages import agenda
from molmo_assets.stages.exporting.publish import remove_replaced_files
from molmo_assets.stages.job import Job
from molmo_assets.stages.plan import plan, plan_shard
from molmo_assets.stages.rejections import rejections_of, rejections_so_far, why_nothing_is_kept
from molmo_assets.stages.upgrading.exports import unchecked_warnings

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
    require_usable(recipe)
    with explaining_os_errors(home.root):
        lock = home.run_lock(recipe.name)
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
        if self.recipe.select.episodes:
            self.selection()
        self.shards(Job.load(self.home, self.recipe))
        self.fan_ins(Job.load(self.home, self.recipe))
        return self.report

    def selection(self) -> None:
        """If only some of its shards fail, the others go on."""
        for failure in self.materialize(["selection"]):
            if isinstance(failure.error, FatalError) or Job.load(self.home, self.recipe).picks is None:
                raise failure.error

    def shards(self, job: Job) -> None:
        stages, common = self.recipe.shard_assets, self.recipe.shard_stages
        # Work that a lost instance no longer shows is recorded again, which costs no more than a look.
        recorded = {stage: self.instance.get_materialized_partitions(self.key(stage)) for stage in stages}
        planned = agenda.in_working_order(job, plan(job))
        due = {
            each.shard.key: [s for s in stages if s in each.pending or each.shard.key not in recorded[s]]
            for each in planned
        }
        due = {key: wanted for key, wanted in due.items() if wanted}
        self.progress.begin_shards(len(due))
        has_succeeded, misfits, misfit_configs = len(due) < len(planned), {}, set[str]()
        rejected, shards = rejections_so_far(job, planned), {each.shard.key: each.shard for each in planned}
        known = {key for key, each in zip(shards, planned, strict=True) if rejections_of(job, each).counts}
        for key, wanted in due.items():
            if rejected.calls_for_a_stop(job):
                return
            # Dagster orders steps only through the assets that it is given, so leave no gap in the chain.
            # Files that may be evicted are claimed first, by `downloaded`.
            first = min(stages.index(wanted[0]), len(common) if self.recipe.keep_raw else common.index("downloaded"))
            chain = list(dict.fromkeys([*common[first:], *wanted]))
            if not has_succeeded and shards[key].config in misfit_configs and len(misfits) >= _MISFITS_BEFORE_STOPPING:
                misfits[key] = chain  # Left for later: the recipe may fit another config.
                continue
            errors = [failure.error for failure in self.materialize(chain, key)]
            now = plan_shard(Job.load(self.home, self.recipe), shards[key], check_files=False)
            if not errors and (more := [stage for stage in now.pending if stage not in chain]):
                errors = [failure.error for failure in self.materialize(more, key)]  # Its verdicts were corrected.
            if not rejected.kept and key not in known:
                rejected.merge(rejections_of(job, now))
            self.progress.end_shard(key, succeeded=not errors)
            has_succeeded |= not errors
            if not has_succeeded and any(isinstance(error, UsageError) for error in errors):
                misfits[key] = chain
                misfit_configs.add(shards[key].config)
            if any(isinstance(error, FatalError) for error in errors):
                return
        if not has_succeeded:
            return
        # Now that the recipe is known to fit other shards, these may simply lack a camera.
        for key, chain in misfits.items():
            self.report.failures = [failure for failure in self.report.failures if failure.shard != key]
            self.materialize(chain, key)

    def fan_ins(self, job: Job) -> None:
        agenda.release_what_is_done(job)
        mirrored = {export.name for export in self.recipe.exports if export.to}
        steps, planned = agenda.fan_in_steps(job)
        self.report.warnings += unchecked_warnings(job, planned)
        due = [
            name
            for name, step in steps.items()
            if not step.is_done()
            or self.report.work
            or name in mirrored
            or (name == "catalog" and why_nothing_is_kept(job, planned))  # Its check says so, every time.
            or not self.instance.get_latest_materialization_event(self.key(name))
        ]
        if due:
            self.materialize(due)
        remove_replaced_files(job, grace_s=0)

    def key(self, stage: str) -> dg.AssetKey:
        return asset_key(self.recipe, stage)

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
            if not values["reused"] or done.asset_key.path[-1] == "selection":  # A shortfall is said every time.
                self.report.warnings += values.get("warnings", [])
        stage_of = {asset.node_def.name: next(iter(asset.keys), self.key("verify")).path[-1] for asset in self.assets}
        failures = [
            Failure(stage_of[event.step_key or ""], shard, error)
            for event in result.get_step_failure_events()
            if (error := _error_of(event, result.run_id))
        ]
        for check in (check for check in result.get_asset_check_evaluations() if not check.passed):
            problems: Any = check.metadata["problems"].value
            stage = f"{'verify ' * (check.check_name == 'verify')}{check.asset_key.path[-1]}"
            if check.severity == dg.AssetCheckSeverity.ERROR:
                failures.append(Failure(stage, shard, MolmoAssetsError("\n".join(problems))))
            elif shard is None:
                self.report.warnings += problems
        if not result.success and not failures:
            raise KeyboardInterrupt  # Dagster takes the signal itself, and ends the run between steps.
        self.report.failures += failures
        return failures


def _error_of(event: dg.DagsterEvent, run_id: str) -> MolmoAssetsError | None:
    """None for a step that only its blocking check has failed."""
    failure = event.step_failure_data
    if ours := failure.user_failure_data:
        return ERROR_KINDS[str(ours.metadata["kind"].value)](ours.description)
    cause = failure.error and (failure.error.cause or failure.error)
    if cause and cause.cls_name in ("DagsterExecutionInterruptedError", "KeyboardInterrupt"):
        raise KeyboardInterrupt
    if cause and cause.cls_name == "DagsterAssetCheckFailedError":
        return None
    return MolmoAssetsError(
        f"Unexpected error: {cause.message.strip() if cause else 'unknown'}. "
        f"`molmo-assets ui` has the traceback, under run {run_id[:8]}; please report it."
    )
