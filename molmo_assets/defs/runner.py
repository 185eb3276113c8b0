"""Brings a recipe up to date through Dagster, in this process: a run for each whole shard with work left."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import dagster as dg
from dagster._core.storage.noop_compute_log_manager import NoOpComputeLogManager
from filelock import Timeout

from molmo_assets.core.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.core.progress import Progress
from molmo_assets.defs.assets import CatchUp, RecipeAssets
from molmo_assets.defs.checks import UP_TO_DATE, has_failed
from molmo_assets.defs.instance import close_abandoned_runs, open_instance
from molmo_assets.defs.metadata import ERROR_KINDS
from molmo_assets.defs.naming import COMMAND_TAG, QUIET, USUAL_KEYS, asset_key
from molmo_assets.defs.recipes import require_usable
from molmo_assets.defs.resources import HubResource, resources
from molmo_assets.defs.shared_run import SharedRun
from molmo_assets.defs.turns import inside_dagster
from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline.agenda import Merge
from molmo_assets.pipeline.fetching.fetch import failure_of
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.pipeline.runner import Failure, Runner, RunReport
from molmo_assets.recipe.registry import register
from molmo_assets.recipe.settings import Recipe


def run_recipe(home: Home, recipe: Recipe, hub: HubResource, progress: Progress) -> RunReport:
    require_usable(recipe)
    with explaining_os_errors(home.root), _running(home, recipe, progress):
        register(recipe, home)
        with open_instance(home) as instance:
            close_abandoned_runs(instance, recipe.name)
            return _Run(home, recipe, resources(hub), progress, instance).all()


def catch_up(wish: CatchUp) -> None:
    """From inside a step: runs of their own for the shards that it needs, as `molmo-assets run` would start."""
    home, recipe, progress = wish.home, wish.recipe, Progress()
    with _running(home, recipe, progress):
        close_abandoned_runs(wish.instance, recipe.name)
        run = _Run(home, recipe, wish.resources, progress, wish.instance)
        if (job := Job.find(home, recipe)) is None or not job.shards:
            run.begin()
        run.shards(run.job(), wish.shards, wish.stages)
    if run.report.failures:
        raise failure_of([f"{each.stage} of {each.shard or recipe.name}: {each.error}" for each in run.report.failures])


@contextmanager
def _running(home: Home, recipe: Recipe, progress: Progress) -> Iterator[None]:
    lock = home.run_lock(recipe.name)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        progress.say(f"Waiting for another run of {recipe.name} in this home to end.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class _Run(Runner):
    def __init__(
        self,
        home: Home,
        recipe: Recipe,
        resources: Mapping[str, object],
        progress: Progress,
        instance: dg.DagsterInstance,
    ) -> None:
        super().__init__(home, recipe, progress)
        builder = RecipeAssets(home, recipe, progress, self.pins)
        self.instance, self.resources = instance, resources
        self.assets, self.versions, self.known_errors = builder.build(), builder.versions, builder.known_errors
        hub, executor = (cast(Any, resources[name]) for name in USUAL_KEYS)
        self.shared_run = SharedRun(instance, self.versions, hub, executor, progress, self.report)
        # Any other manager redirects the whole process's output for each run.
        if not (recipe.select.has_picks or isinstance(instance.compute_log_manager, NoOpComputeLogManager)):
            self.shards_at_once = 1

    def unrecorded(self, planned: Sequence[ShardPlan]) -> Mapping[str, Collection[str]]:
        return self.versions.unrecorded_shards(self.instance, planned)

    def is_recorded(self, name: str, merge: Merge) -> bool:
        key = dg.AssetCheckKey(self.key(name), UP_TO_DATE)
        return self.versions.is_recorded(self.instance, name, merge.fingerprint) and not has_failed(self.instance, key)

    def around_shards(self, work: Callable[[], None]) -> None:
        self.shared_run.during(work) if self.recipe.select.has_picks else work()

    def key(self, stage: str) -> dg.AssetKey:
        return asset_key(self.recipe, stage)

    def perform(self, stages: Sequence[str], shard: str | None = None) -> list[Failure]:
        if shard and self.shared_run.run:
            if (setback := self.shared_run.perform(self.job(), stages, shard)) is None:
                return []
            stages = setback.stages
            if setback.error:
                self.known_errors[stages[0], shard] = setback.error
        with inside_dagster():
            return self._in_a_run(stages, shard)

    def _in_a_run(self, stages: Sequence[str], shard: str | None) -> list[Failure]:
        result = dg.materialize(
            self.assets,
            selection=[self.key(stage) for stage in stages],
            partition_key=shard,
            instance=self.instance,
            resources=self.resources,
            run_config=QUIET,
            tags={COMMAND_TAG: self.recipe.name},
            raise_on_error=False,
        )
        for event in result.get_asset_materialization_events():
            done = event.materialization
            values: dict[str, Any] = {name: entry.value for name, entry in done.metadata.items()}
            self.report.add(done.asset_key.path[-1], values, values.get("warnings", []), reused=values["reused"])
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
            elif shard is None and check.check_name != UP_TO_DATE:  # The status says that.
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
