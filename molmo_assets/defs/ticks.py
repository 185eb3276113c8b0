"""What a tick of a sensor or a schedule asks for. The plan says what is due; Dagster's runs say what was tried."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice

import dagster as dg
from filelock import Timeout

from molmo_assets.core.digests import fingerprint
from molmo_assets.defs.naming import (
    PARTITION_TAG,
    RECIPE_TAG,
    UNFINISHED,
    WORK_TAG,
    asset_key,
    name_of,
    register_partitions,
)
from molmo_assets.defs.versions import Versions
from molmo_assets.engine.job import Job
from molmo_assets.io.home import Home
from molmo_assets.pipeline import agenda
from molmo_assets.pipeline.planning import ShardPlan, plan, plan_shard, selection_step
from molmo_assets.pipeline.rejections import rejections_so_far
from molmo_assets.pipeline.running import recent_fatal_error
from molmo_assets.pipeline.table import SELECTION, names_of, stages_of
from molmo_assets.recipe.settings import Recipe

ALL_CHOSEN = "all_chosen"
"""The job that takes all the shards of a quota or a list."""
MOST_RUNS_WAITING = 16
TRIES = 3
PUBLISH_AGAIN_S = 3600
"""Publishing downloads nothing, and its destination may come back, so its failures are forgiven."""
PAUSE_S = 900


def is_being_run(home: Home, recipe: Recipe) -> bool:
    """By `molmo-assets run`, which needs no help."""
    try:
        with home.run_lock(recipe.name).acquire(blocking=False):
            return False
    except Timeout:
        return True


@dataclass
class Tick:
    instance: dg.DagsterInstance
    job: Job
    since: float = 0
    """Failures before this time are forgiven."""
    given_up: int = 0
    is_busy: bool = False
    """Whether runs of the recipe's shards or selection are still going."""
    stopped_by: str | None = None
    """Why the shards that are left are not worth fetching."""

    @property
    def paused_by(self) -> str | None:
        """A recent error that every other shard would run into as well."""
        return recent_fatal_error(self.job, PAUSE_S)

    def shard_requests(self, first_to_check: int = 0, look_for_s: float = 2) -> tuple[list[dg.RunRequest], int]:
        """Also returns the shard at which the next tick should go on looking for lost files."""
        job, recipe = self.job, self.job.recipe
        busy = self._unfinished("shard", names_of(recipe, "shard"))
        has_one_for_all = recipe.select.has_picks and bool(self._unfinished(ALL_CHOSEN, ()))
        self.is_busy = bool(busy) or has_one_for_all
        if self.paused_by or has_one_for_all:
            return [], first_to_check
        if recipe.select.has_picks and not (selection := selection_step(job)).is_done():
            self.is_busy |= bool(self._unfinished("selection", [SELECTION.name]))
            if self.is_busy:
                return [], first_to_check
            if request := self._request("selection", selection.fingerprint, self._failures(self.since)):
                return [request], first_to_check
        register_partitions(self.instance, recipe, job)
        planned = plan(job, check_files=False)
        if (rejected := rejections_so_far(job, planned)).calls_for_a_stop(job):
            self.stopped_by = rejected.explain(job, is_finished=False)
            return [], first_to_check
        checked = _look_for_files(job, planned, first_to_check, look_for_s)
        if recipe.select.has_picks and not busy and (request := self._request_for_all(planned)):
            return [request], checked
        taken = {run.tags.get(PARTITION_TAG) for run in busy}
        due = (each for each in agenda.in_working_order(job, planned) if each.pending and each.shard.key not in taken)
        return list(islice(self._requests_for(due), max(0, MOST_RUNS_WAITING - len(busy)))), checked

    def mending_requests(self) -> list[dg.RunRequest]:
        """For shards whose export files are damaged, and that can be converted again from what is on disk."""
        job, recipe = self.job, self.job.recipe
        busy = self._unfinished("shard", names_of(recipe, "shard"))
        taken, fetching = (
            {run.tags.get(PARTITION_TAG) for run in busy},
            {s.name for s in stages_of(recipe) if s.fetches},
        )
        due = (
            each
            for each in plan(job)
            if each.shard.key not in taken
            and fetching.isdisjoint(each.pending)
            and any(each.steps[stage].receipt() for stage in each.pending)
        )
        return [] if self.paused_by else list(islice(self._requests_for(due), max(0, MOST_RUNS_WAITING - len(busy))))

    def is_publishing(self) -> bool:
        return bool(self._unfinished("publish", names_of(self.job.recipe, "merge")))

    def fan_in_request(self) -> dg.RunRequest | None:
        """One run at a time: what finishes in the meantime is taken up by the next."""
        recipe = self.job.recipe
        self.is_busy = self.is_publishing()
        if self.is_busy:
            return None
        (merges, planned), versions = agenda.fan_in_steps(self.job), Versions(self.job.home, recipe)
        due = {
            name: merge.fingerprint
            for name, merge in merges.items()
            if not merge.is_waiting
            and not (merge.is_done and versions.is_recorded(self.instance, name, merge.fingerprint))
        }
        if due:
            due = {name: due[name] for name in due.keys() - self._would_shrink(planned)}
        if not due:
            return None
        failures = self._failures(time.time() - PUBLISH_AGAIN_S)
        return self._request("publish", fingerprint(due), failures, assets=[asset_key(recipe, name) for name in due])

    def _would_shrink(self, planned: list[ShardPlan]) -> set[str]:
        """The fan-ins that list an older form of a shard which is still to be redone. They wait for it."""
        recipe, failures = self.job.recipe, self._failures(self.since)
        stages = [(merge.name, stage) for merge in stages_of(recipe, "merge") for stage in merge.after]
        return {
            name
            for each in planned
            if each.pending and not each.blocked and failures[self._tag("shard", _work_of(each))] < TRIES
            for name, stage in stages
            if stage not in each.done and each.steps[stage].file("outputs.json").exists()
        }

    def _request_for_all(self, planned: list[ShardPlan]) -> dg.RunRequest | None:
        """One run for a quota's shards. If that keeps failing, those that are left get runs of their own."""
        work, failures = fingerprint([_work_of(each) for each in planned]), self._failures(self.since)
        is_worth_it = sum(bool(each.pending) and not each.blocked for each in planned) > 1
        may_try = failures[self._tag(ALL_CHOSEN, work)] < TRIES
        return self._request(ALL_CHOSEN, work, failures) if is_worth_it and may_try else None

    def _requests_for(self, due: Iterator[ShardPlan]) -> Iterator[dg.RunRequest]:
        failures = self._failures(self.since)
        for each in due:
            if each.blocked:  # The same verdicts would block it again.
                self.given_up += 1
            elif request := self._request("shard", _work_of(each), failures, each.shard.key):
                yield request

    def _tag(self, kind: str, work: str) -> str:
        return fingerprint(self.job.recipe.name, kind, work)

    def _request(
        self,
        kind: str,
        work: str,
        failures: Counter[str],
        shard: str | None = None,
        assets: list[dg.AssetKey] | None = None,
    ) -> dg.RunRequest | None:
        recipe = self.job.recipe
        work = self._tag(kind, work)
        if failures[work] >= TRIES:
            self.given_up += 1
            return None
        # A run key is spent for good, and the same work is wanted again when its files are lost.
        attempt = next(iter(self.instance.get_run_ids(dg.RunsFilter(tags={WORK_TAG: work}), limit=1)), "first")[:8]
        return dg.RunRequest(
            run_key=f"{shard or kind}-{work}-{attempt}",
            job_name=name_of(recipe, kind),
            partition_key=shard,
            asset_selection=assets,
            # Publishing goes first, so that an export grows while shards are still queueing.
            tags={RECIPE_TAG: recipe.name, WORK_TAG: work, "dagster/priority": "1" if kind == "publish" else "0"},
        )

    def _failures(self, since: float) -> Counter[str]:
        wanted = dg.RunsFilter(
            statuses=[dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED],
            tags={RECIPE_TAG: self.job.recipe.name},
            created_after=datetime.fromtimestamp(since, UTC),
        )
        return Counter(run.tags[WORK_TAG] for run in self.instance.get_runs(wanted) if WORK_TAG in run.tags)

    def _unfinished(self, kind: str, stages: Iterable[str]) -> list[dg.DagsterRun]:
        """The runs, whoever started them, that are to make one of these assets."""
        recipe = self.job.recipe
        keys = {asset_key(recipe, stage) for stage in stages}
        runs = self.instance.get_runs(dg.RunsFilter(statuses=UNFINISHED))
        return [run for run in runs if run.job_name == name_of(recipe, kind) or keys & (run.asset_selection or set())]


def _work_of(planned: ShardPlan) -> str:
    """With the time of the shard's last success, so that the failures before that one no longer count."""
    last = list(planned.steps.values())[-1].file("outputs.json")
    succeeded = last.stat().st_mtime_ns if last.exists() else None
    return fingerprint([step.fingerprint for step in planned.steps.values()], succeeded)


def _look_for_files(job: Job, planned: list[ShardPlan], first: int, seconds: float) -> int:
    """Looking at every file of the release takes minutes, so each tick takes its turn at some shards."""
    deadline = time.monotonic() + seconds
    for number in range(first, first + len(planned)):
        place = number % len(planned)
        if time.monotonic() > deadline:
            return place
        if not planned[place].pending:
            planned[place] = found = plan_shard(job, planned[place].shard)
            for step in (found.steps[stage] for stage in found.pending):  # So that later ticks know it too.
                step.forget()
    return 0
