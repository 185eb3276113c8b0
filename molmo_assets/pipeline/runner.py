"""Brings a recipe up to date: which stages run on which shards, in what order, and when to stop."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from molmo_assets.compute.executor import Executor
from molmo_assets.core.errors import FatalError, MolmoAssetsError, UsageError
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.engine.pins import Pins
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline import work
from molmo_assets.pipeline.agenda import fan_in_steps, in_working_order, release_what_is_done
from molmo_assets.pipeline.exporting.export import SharedDecode
from molmo_assets.pipeline.exporting.publish import remove_replaced_files
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.planning import ShardPlan, plan, plan_shard
from molmo_assets.pipeline.rejections import rejections_of, rejections_so_far, why_nothing_is_kept
from molmo_assets.pipeline.table import (
    CATALOG,
    DOWNLOAD,
    INDEX,
    SELECTION,
    SNAPSHOT,
    export_of,
    names_of,
    stages_of,
    upstream_of,
)
from molmo_assets.pipeline.upgrading.exports import unchecked_warnings
from molmo_assets.recipe.settings import Recipe

_MISFITS_BEFORE_STOPPING = 3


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

    def add(self, stage: str, counts: Mapping[str, Any], warnings: Sequence[str], *, reused: bool) -> None:
        if not reused and stage != SNAPSHOT.name:
            self.work[stage] += 1
            self.bytes_fetched += counts.get("bytes_fetched", 0)
        if not reused or stage == SELECTION.name:  # A shortfall is said every time.
            self.warnings += warnings


class Runner(ABC):
    def __init__(self, home: Home, recipe: Recipe, progress: Progress) -> None:
        self.home, self.recipe, self.progress, self.report = home, recipe, progress, RunReport()
        self.pins = Pins()

    @abstractmethod
    def perform(self, stages: Sequence[str], shard: str | None = None) -> list[Failure]:
        """Adds their work and failures to the report. A stage is passed over if one before it fails."""

    def unrecorded(self, stage: str, keys: Collection[str | None]) -> Collection[str | None]:
        """The shards (None for a merge) that an orchestrator has no record of, though their work may be done."""
        return ()

    def job(self) -> Job:
        return Job.load(self.home, self.recipe, self.pins)

    def all(self) -> RunReport:
        for stage in names_of(self.recipe, "recipe"):
            for failure in self.perform([stage]):
                # If only some of a selection's shards fail, the others go on.
                if stage == SNAPSHOT.name or isinstance(failure.error, FatalError) or self.job().picks is None:
                    raise failure.error
        try:
            self.shards(self.job())
        finally:
            self.pins.release()
        self.merges(self.job())
        return self.report

    def shards(self, job: Job) -> None:
        planned = in_working_order(job, plan(job))
        shards, due = {each.shard.key: each.shard for each in planned}, self._chains(planned)
        self.progress.begin_shards(len(due))
        has_succeeded, misfits, misfit_configs = len(due) < len(planned), dict[str, list[str]](), set[str]()
        rejected = rejections_so_far(job, planned)
        known = {each.shard.key for each in planned if rejections_of(job, each).counts}
        for key, chain in due.items():
            if rejected.calls_for_a_stop(job):
                return
            if not has_succeeded and shards[key].config in misfit_configs and len(misfits) >= _MISFITS_BEFORE_STOPPING:
                misfits[key] = chain  # Left for later: the recipe may fit another config.
                continue
            errors = [failure.error for failure in self.perform(chain, key)]
            now = plan_shard(self.job(), shards[key], check_files=False)
            if not errors and (more := [stage for stage in now.pending if stage not in chain]):
                errors = [failure.error for failure in self.perform(more, key)]  # Its verdicts were corrected.
            if not rejected.kept and key not in known:
                rejected.merge(rejections_of(job, now))
            self.progress.end_shard(key, succeeded=not errors)
            has_succeeded |= not errors
            if not has_succeeded and any(isinstance(error, UsageError) for error in errors):
                misfits[key] = chain
                misfit_configs.add(shards[key].config)
            if any(isinstance(error, FatalError) for error in errors):
                return
        # Now that the recipe is known to fit other shards, these may simply lack a camera.
        for key, chain in misfits.items() if has_succeeded else ():
            self.report.failures = [failure for failure in self.report.failures if failure.shard != key]
            self.perform(chain, key)

    def _chains(self, planned: Sequence[ShardPlan]) -> dict[str, list[str]]:
        """By shard with work left. Dagster orders steps only through those that it is given, so none has a gap."""
        stages, trunk = names_of(self.recipe, "shard"), (*upstream_of(self.recipe, INDEX.name), INDEX.name)
        # Work that a lost instance no longer shows is recorded again, which costs no more than a look.
        unrecorded = {stage: self.unrecorded(stage, [each.shard.key for each in planned]) for stage in stages}
        # Files that may be evicted are claimed first.
        latest_start = len(trunk) if self.recipe.keep_raw else trunk.index(DOWNLOAD.name)
        chains = {}
        for each in planned:
            pending, key = each.pending, each.shard.key
            if wanted := [stage for stage in stages if stage in pending or key in unrecorded[stage]]:
                chains[key] = list(dict.fromkeys([*trunk[min(stages.index(wanted[0]), latest_start) :], *wanted]))
        return chains

    def merges(self, job: Job) -> None:
        release_what_is_done(job)
        mirrored = {export.name for export in self.recipe.exports if export.to}
        steps, planned = fan_in_steps(job)
        self.report.warnings += unchecked_warnings(job, planned)
        due = [
            name
            for name, step in steps.items()
            if not step.is_done()
            or self.report.work
            or name in mirrored
            or (name == CATALOG.name and why_nothing_is_kept(job, planned))  # Its check says so, every time.
            or self.unrecorded(name, [None])
        ]
        if due:
            self.perform(due)
        remove_replaced_files(job, grace_s=0)


class DirectRunner(Runner):
    """Calls the stages itself: with no Dagster, and so with no record and no asset checks."""

    def __init__(self, home: Home, recipe: Recipe, hub: Hub | None, executor: Executor, progress: Progress) -> None:
        super().__init__(home, recipe, progress)
        self.hub, self.executor = hub, executor

    def perform(self, stages: Sequence[str], shard: str | None = None) -> list[Failure]:
        chosen = [stage for stage in stages_of(self.recipe) if stage.name in stages]
        shared_decode = SharedDecode([export_of(self.recipe, stage) for stage in chosen if stage.export])
        failures: list[Failure] = []
        for stage in chosen:
            if any(failure.stage in upstream_of(self.recipe, stage.name) for failure in failures):
                continue
            try:
                if stage.name == SNAPSHOT.name:
                    _, receipt = work.begin(self.home, self.recipe, self.hub)
                else:
                    context = Context(self.job(), self.hub, self.executor, self.progress)
                    receipt = work.perform(stage, context, shard, shared_decode)
                self.report.add(stage.name, receipt.counts, receipt.warnings, reused=receipt.reused)
            except MolmoAssetsError as error:
                failures.append(Failure(stage.name, shard, error))
        self.report.failures += failures
        return failures
