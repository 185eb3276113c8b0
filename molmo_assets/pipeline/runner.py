"""Brings a recipe up to date: which stages run on which shards, in what order, and when to stop."""

import threading
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from molmo_assets.compute.executor import Executor
from molmo_assets.core.errors import DamageFound, FatalError, MolmoAssetsError, UsageError
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.engine.pins import Pins
from molmo_assets.engine.raw_cache import held_shards
from molmo_assets.engine.shards import Shard
from molmo_assets.io.home import Home
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline import work
from molmo_assets.pipeline.agenda import Merge, fan_in_steps, in_working_order, release_what_is_done
from molmo_assets.pipeline.exporting.export import SharedDecode
from molmo_assets.pipeline.exporting.holding import Waiting
from molmo_assets.pipeline.exporting.publish import remove_replaced_files
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.fetching.offline import shards_not_on_disk
from molmo_assets.pipeline.flight import Flight, downloads_at_once, shards_at_once
from molmo_assets.pipeline.planning import ShardPlan, plan, plan_shard
from molmo_assets.pipeline.rejections import rejections_of, rejections_so_far, why_nothing_is_kept
from molmo_assets.pipeline.running import end_pause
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
_reporting = threading.Lock()
_Carried = tuple[ShardPlan, list[MolmoAssetsError]]
"""A shard as it stands after its work, and the errors of that."""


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
    is_offline: bool = False

    @property
    def exit_status(self) -> int:
        return max((failure.error.exit_status for failure in self.failures), default=0)

    def add(self, stage: str, counts: Mapping[str, Any], warnings: Sequence[str], *, reused: bool) -> None:
        with _reporting:
            if not reused and stage != SNAPSHOT.name:
                self.work[stage] += 1
                self.bytes_fetched += counts.get("bytes_fetched", 0)
            self.is_offline |= "offline" in counts
            if not reused or stage in (SNAPSHOT.name, SELECTION.name):  # A lost hub or a shortfall is said every time.
                self.warnings += warnings


class _Omens:
    """What the shards so far say about the recipe, and so about fetching more."""

    def __init__(self, job: Job, planned: Sequence[ShardPlan], *, has_succeeded: bool) -> None:
        self.job, self.has_succeeded, self.is_fatal = job, has_succeeded, False
        self.rejected = rejections_so_far(job, planned)
        self.counted = {each.shard.key for each in planned if rejections_of(job, each).counts}
        self.misfits: list[Shard] = []
        """Left for later: the recipe may fit other shards."""

    @property
    def call_for_a_stop(self) -> bool:
        return self.is_fatal or self.rejected.calls_for_a_stop(self.job)

    def shards_at_once(self, most: int) -> int:
        """A recipe that is mistaken should cost at most one download more than it takes to see that."""
        if self.has_succeeded and self.rejected.kept:
            return most
        is_in_doubt = (self.misfits and not self.has_succeeded) or (self.rejected.surprises and not self.rejected.kept)
        return 1 if is_in_doubt else min(most, 2)

    def foretell_a_misfit(self, shard: Shard) -> bool:
        has_many = not self.has_succeeded and len(self.misfits) >= _MISFITS_BEFORE_STOPPING
        return has_many and any(each.config == shard.config for each in self.misfits)

    def add(self, now: ShardPlan, errors: Sequence[MolmoAssetsError], *, began_after_a_success: bool) -> None:
        if not self.rejected.kept and now.shard.key not in self.counted:
            self.rejected.merge(rejections_of(self.job, now))
        self.has_succeeded |= not errors
        self.is_fatal |= any(isinstance(error, FatalError) for error in errors)
        if not began_after_a_success and any(isinstance(error, UsageError) for error in errors):
            self.misfits.append(now.shard)


class Runner(ABC):
    def __init__(self, home: Home, recipe: Recipe, progress: Progress) -> None:
        self.home, self.recipe, self.progress, self.report = home, recipe, progress, RunReport()
        self.pins, self.shards_at_once = Pins(), shards_at_once(recipe)

    @abstractmethod
    def perform(self, stages: Sequence[str], shard: str | None = None) -> list[Failure]:
        """Adds their work and failures to the report. A stage is passed over if one before it fails.

        Several threads call it at once, each for a shard of its own.
        """

    def unrecorded(self, planned: Sequence[ShardPlan]) -> Mapping[str, Collection[str]]:
        """By stage, the shards whose present result an orchestrator has no record of, though their work is done."""
        return {}

    def is_recorded(self, name: str, merge: Merge) -> bool:
        return True

    def around_shards(self, work: Callable[[], None]) -> None:
        """`work` performs all the shards that are due."""
        work()

    def job(self) -> Job:
        return Job.load(self.home, self.recipe, self.pins)

    def all(self) -> RunReport:
        self.begin()
        self._shards_and_merges()
        if damage := [failure.error for failure in self.report.failures if isinstance(failure.error, DamageFound)]:
            self.progress.say(f"Rebuilding, since {str(damage[0]).splitlines()[0]}")
            self.report.failures.clear()
            self._shards_and_merges()
        if not self.report.failures:
            end_pause(self.job())
        return self.report

    def begin(self) -> None:
        """The stages that say which shards there are."""
        for stage in names_of(self.recipe, "recipe"):
            for failure in self.perform([stage]):
                # If only some of a selection's shards fail, the others go on.
                if stage == SNAPSHOT.name or isinstance(failure.error, FatalError) or self.job().picks is None:
                    raise failure.error

    def _shards_and_merges(self) -> None:
        self.shards(self.job())
        self.merges(self.job())

    def shards(self, job: Job, only: Collection[str] | None = None, stages: Collection[str] | None = None) -> None:
        """By default every shard, and every stage."""
        try:
            self._work_through(job, only, stages or names_of(self.recipe, "shard"))
        finally:
            self.pins.release()

    def _work_through(self, job: Job, only: Collection[str] | None, stages: Collection[str]) -> None:
        planned = self._within_reach(job, in_working_order(job, plan(job)))
        shards = {each.shard.key: each.shard for each in planned}
        due = self._chains(job, [each for each in planned if only is None or each.shard.key in only], stages)
        self.progress.begin_shards({key: _weight_of(job, shards[key]) for key in due})
        omens = _Omens(job, planned, has_succeeded=len(due) < len(planned))
        if due:
            self.around_shards(partial(self._fly, due, shards, stages, omens))

    def _fly(
        self, due: Mapping[str, list[str]], shards: Mapping[str, Shard], stages: Collection[str], omens: _Omens
    ) -> None:
        waiting, after_a_success = deque(due), dict[str, bool]()
        is_threaded = min(self.shards_at_once, len(due)) > 1
        with Flight[_Carried](downloads_at_once(self.recipe), is_threaded=is_threaded) as flight:
            while (goes_on := waiting and not omens.call_for_a_stop) or flight:
                if not (goes_on and flight.has_room(omens.shards_at_once(self.shards_at_once))):
                    for key, (now, errors) in flight.wait():
                        omens.add(now, errors, began_after_a_success=after_a_success[key])
                        self.progress.end_shard(key, succeeded=not errors)
                elif omens.foretell_a_misfit(shard := shards[key := waiting.popleft()]):
                    omens.misfits.append(shard)
                else:
                    after_a_success[key] = omens.has_succeeded
                    work = partial(self._carry, shard, due[key], stages)
                    flight.start(key, work, downloads=DOWNLOAD.name in due[key])
        if omens.has_succeeded and not (omens.is_fatal or waiting):
            # Now that the recipe is known to fit other shards, these may simply lack a camera.
            for shard in omens.misfits:
                self.report.failures = [failure for failure in self.report.failures if failure.shard != shard.key]
                self.perform(due[shard.key], shard.key)
        self.report.failures.sort(key=lambda failure: failure.shard or "")

    def _carry(self, shard: Shard, chain: list[str], stages: Collection[str]) -> _Carried:
        try:
            errors = [failure.error for failure in self.perform(chain, shard.key)]
            now = plan_shard(self.job(), shard, check_files=False)
            if not errors and (more := [stage for stage in now.pending if stage in stages and stage not in chain]):
                errors = [failure.error for failure in self.perform(more, shard.key)]  # Its verdicts were corrected.
            return now, errors
        finally:
            self.pins.release()

    def _within_reach(self, job: Job, planned: list[ShardPlan]) -> list[ShardPlan]:
        if not self.report.is_offline:
            return planned
        absent, error = shards_not_on_disk(job, planned)
        self.report.failures += [Failure(DOWNLOAD.name, None, error)] if error else []
        return [each for each in planned if each.shard.key not in absent]

    def _chains(self, job: Job, planned: Sequence[ShardPlan], stages: Collection[str]) -> dict[str, list[str]]:
        """By shard with work left. Dagster orders steps only through those that it is given, so none has a gap."""
        in_order = [stage for stage in names_of(self.recipe, "shard") if stage in stages]
        trunk = [stage for stage in (*upstream_of(self.recipe, INDEX.name), INDEX.name) if stage in stages]
        # Work that a lost instance no longer shows is recorded again, which costs no more than a look.
        unrecorded = self.unrecorded(planned)
        # Files that may be evicted are claimed first.
        latest_start = len(trunk) if self.recipe.keep_raw else len(upstream_of(self.recipe, DOWNLOAD.name))
        chains, unclaimed = {}, _unclaimed(job, planned)
        for each in planned:
            key = each.shard.key
            pending = [DOWNLOAD.name, *each.pending] if key in unclaimed else each.pending
            if wanted := [stage for stage in in_order if stage in pending or key in unrecorded.get(stage, ())]:
                start = min(in_order.index(wanted[0]), latest_start)
                # What builds on a result that is recorded anew would show as stale.
                chains[key] = in_order[start:] if wanted[0] in trunk else [*trunk[start:], *wanted]
        return chains

    def merges(self, job: Job) -> None:
        release_what_is_done(job)
        mirrored = {export.name for export in self.recipe.exports if export.to}
        merges, planned = fan_in_steps(job)
        self.report.warnings += [each for each in unchecked_warnings(job, planned) if each not in self.report.warnings]
        due = [
            name
            for name, merge in merges.items()
            if not merge.is_done
            or self.report.work
            or name in mirrored
            or (name == CATALOG.name and why_nothing_is_kept(job, planned))  # Its check says so, every time.
            or not self.is_recorded(name, merge)
        ]
        if due:
            self.perform(due)
        remove_replaced_files(job, grace_s=0)


def _weight_of(job: Job, shard: Shard) -> int:
    """Its share of the time."""
    return max(1, len(job.picks[shard.key].get("episodes", ())) if job.picks else shard.size)


def _unclaimed(job: Job, planned: Sequence[ShardPlan]) -> set[str]:
    """Shards whose raw files the recipe wants kept, but which are on disk only through another's hold."""
    if job.is_folder or not job.recipe.keep_raw:
        return set()
    downloaded = ((each.shard.key, each.done.get(DOWNLOAD.name)) for each in planned)
    return {key for key, receipt in downloaded if receipt and receipt.counts["packages"]} - set(held_shards(job))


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
            except Waiting as why:
                self.report.warnings.append(str(why))
            except MolmoAssetsError as error:
                failures.append(Failure(stage.name, shard, error))
        self.report.failures += failures
        return failures
