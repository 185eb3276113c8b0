"""`selection`: exactly `select.episodes` valid episodes of each split, fetching no more than it takes to be sure."""

import shutil
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from molmo_assets.catalog.package_table import PackageTable
from molmo_assets.catalog.tables import EPISODES
from molmo_assets.core.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.engine import raw_cache
from molmo_assets.engine.receipts import Outcome, Receipt
from molmo_assets.engine.shards import Shard, Wanted
from molmo_assets.io.documents import write_document
from molmo_assets.pipeline.fetching.fetch import Context, failure_of, fetch_packages
from molmo_assets.pipeline.fetching.listing import in_batches
from molmo_assets.pipeline.flight import Flight, end_download_turn, shards_at_once
from molmo_assets.pipeline.planning import selection_step, verdicts_file
from molmo_assets.pipeline.rejections import Rejections
from molmo_assets.pipeline.selecting.fair_sample import why_nothing_matches
from molmo_assets.pipeline.selecting.listed import select_listed
from molmo_assets.pipeline.selecting.picks import store_picks
from molmo_assets.pipeline.selecting.sampling import PackageRef, Pick, QuotaSampler
from molmo_assets.pipeline.selecting.scouting import (
    PACKAGES_AT_ONCE,
    PACKAGES_LOCKED,
    disproves_scouting,
    scout_packages,
)
from molmo_assets.pipeline.validating import judge_packages

_SHARES_NOTED = 100
_Work = Callable[[Wanted], Mapping[Shard, Sequence[str]]]
"""On a batch. It returns each shard's errors."""


def select_episodes(context: Context) -> Receipt:
    """If a shard fails, its places stay empty: the picks are stored for the others to go on, and this raises."""
    job = context.job
    with explaining_os_errors(job.home.root), job.home.lock(f"recipes/{job.recipe.name}/selection"):
        (step := selection_step(job)).file("failure.json").unlink(missing_ok=True)
        try:
            return step.bring_up_to_date(
                partial(select_listed, context) if job.recipe.select.from_ else _Selection(context).fill
            )
        except MolmoAssetsError as error:
            with suppress(OSError):  # As on a full disk. The first error is the one to show.
                write_document(step.file("failure.json"), {"fingerprint": step.fingerprint, "error": str(error)})
            raise
        finally:
            job.pins.release()


class _Selection:
    def __init__(self, context: Context) -> None:
        self.context, self.job = context, context.job
        self.errors: dict[Shard, str] = {}
        self.has_kept = False

    def fill(self) -> Outcome:
        if why := why_nothing_matches(self.context):
            raise MolmoAssetsError(why)
        job, self.sampler = self.job, QuotaSampler(self.job)
        picks, reached, warnings = [], [], []
        for split in sorted({shard.split for shard in job.listed}):
            own = self._picks_of(self.sampler.order(split))
            if len(own) < (job.recipe.select.episodes or 0):
                warnings.append(
                    f"{split} has only {len(own):,} valid episodes that fit `select`, "
                    f"not {job.recipe.select.episodes:,}. All of them are taken."
                )
            picks += own
            reached += self.sampler.reached
        self.sampler.require_a_fit()
        judged = self._judged(reached)
        self._refuse_if_blocked(judged)
        by_shard = self._by_shard(picks)
        outputs = store_picks(job, by_shard)
        shutil.rmtree(job.paths.prefixes(), ignore_errors=True)
        if not job.recipe.keep_raw:
            job.pins.release()
            raw_cache.release_idle(job, sorted(set(raw_cache.held_shards(job)) - {shard.key for shard in by_shard}))
        if failed := [each["error"] for each in by_shard.values() if "error" in each]:
            raise MolmoAssetsError(
                f"The selection is incomplete, and nothing was substituted.\n{self.context.failure(failed)}"
            )
        counts = {
            "episodes": len(picks),
            "houses": len({(pick.shard.config, pick.house) for pick in picks}),
            "shards": len(by_shard),
            "packages_scouted": sum(map(len, self.sampler.packages.values()))
            if job.recipe.select.balance
            else len(reached),
            "invalid": judged.total() - judged["valid"],
            "bytes": sum(package.size for package in {pick.package for pick in picks}),
            "bytes_fetched": self.context.bytes_read,
        }
        reasons = {reason: count for reason, count in judged.most_common() if reason != "valid"}
        shares = Counter(str(pick.value) for pick in picks if job.recipe.select.balance).most_common(_SHARES_NOTED)
        notes = {
            "reasons": reasons,
            **({"balance": dict(shares)} if shares else {}),
            **(Rejections(len(picks)) if picks else self._rejections()).note(),
        }
        return Outcome(counts, outputs, notes, warnings)

    def _picks_of(self, order: Sequence[PackageRef]) -> list[Pick]:
        """Each round judges what the last draw took on trust; the next replaces what proved invalid."""
        while True:
            picks = self.sampler.picks(order, lambda package_refs: self._in_turn(package_refs, self._scout))
            due = {
                (pick.shard, pick.package): None
                for pick in picks
                if not pick.is_judged and pick.shard not in self.errors
            }
            if not due:
                return picks
            self._judge(list(due))

    def _judge(self, due: list[PackageRef]) -> None:
        """Once an episode has been kept, the next batch is fetched while this one is judged."""
        while due and not self.has_kept:
            first, due = due[:PACKAGES_AT_ONCE], due[PACKAGES_AT_ONCE:]
            self._in_turn(first, partial(self._fetch_and_judge, self.context))
        self.job.pins.release()
        # Two batches that share a shard would wait for each other's lock, so neighbours are kept apart.
        in_order = list(in_batches(sorted(due, key=lambda each: each[0].key), *self._limits))
        half = (len(in_order) + 1) // 2
        by_turns = (each for place in range(half) for each in in_order[place::half])
        batches = {f"selection batch {number}": batch for number, batch in enumerate(by_turns, 1)}
        sizes = {key: sum(each.size for own in batch.values() for each in own) + 1 for key, batch in batches.items()}
        progress, waiting, most = self.context.progress, deque(batches), min(2, shards_at_once(self.job.recipe))
        progress.begin_shards(sizes, "batches")
        with Flight[Mapping[Shard, Sequence[str]]](1, is_threaded=min(most, len(batches)) > 1) as flight:
            while waiting or flight:
                if waiting and flight.has_room(most):
                    key = waiting.popleft()
                    batch = {shard: own for shard, own in batches[key].items() if shard not in self.errors}
                    flight.start(key, partial(self._judge_batch, key, batch), downloads=True)
                    continue
                for key, errors in flight.wait():
                    self._note(batches[key], errors)
                    progress.end_shard(key, succeeded=not any(errors.values()))

    def _judge_batch(self, key: str, batch: Wanted) -> Mapping[Shard, Sequence[str]]:
        context = replace(self.context, progress=self.context.progress.of_shard(key))
        try:
            return self._with_locks(batch, partial(self._fetch_and_judge, context))
        finally:
            self.job.pins.release()

    @property
    def _limits(self) -> tuple[int, int]:
        """Small beside the budget, since a batch is claimed at the size of all its cameras."""
        return PACKAGES_AT_ONCE, (self.job.recipe.disk_budget or 1 << 62) // 4

    def _with_locks(self, batch: Wanted, work: _Work) -> Mapping[Shard, Sequence[str]]:
        with self.job.locks(batch):
            return work(batch)

    def _note(self, batch: Wanted, errors: Mapping[Shard, Sequence[str]]) -> None:
        self.errors |= {shard: str(failure_of(own)) for shard, own in errors.items() if own}
        for shard in batch:
            self.sampler.forget(shard)

    def _in_turn(self, package_refs: Iterable[PackageRef], work: _Work) -> None:
        usable = (package_ref for package_ref in package_refs if package_ref[0] not in self.errors)
        # Once the recipe is known to fit, scouting need not pause so often to ask whether it should stop.
        is_streaming = work == self._scout and self.sampler.has_fitted
        for batch in in_batches(usable, *((PACKAGES_LOCKED, 1 << 62) if is_streaming else self._limits)):
            self._note(batch, self._with_locks(batch, work))
            # A balance scouts every shard, and adding up their rejections each time would take long.
            if not (self.job.recipe.select.balance and work == self._scout and self.sampler.has_fitted):
                self._stop_if_all_fail_alike()

    def _stop_if_all_fail_alike(self) -> None:
        if self.has_kept:
            return
        scouted, judged = self.sampler.rejections()
        self.has_kept = judged.kept > 0
        if any(each.calls_for_a_stop(self.job) for each in (scouted, judged)):
            self.sampler.require_a_fit()
            (self.job.state / "picks.json").unlink(missing_ok=True)
            raise MolmoAssetsError(self._rejections().explain(self.job, is_finished=False))

    def _rejections(self) -> Rejections:
        scouted, judged = self.sampler.rejections()
        judged.merge(replace(scouted, kept=0))
        return judged

    def _scout(self, wanted: Wanted) -> Mapping[Shard, Sequence[str]]:
        errors = scout_packages(self.context, wanted, self.sampler.episode_filter)
        if self.job.recipe.select.balance:  # It scouts all and takes few, so the bytes would pile up for nothing.
            shutil.rmtree(self.job.paths.prefixes(), ignore_errors=True)
        return errors

    def _fetch_and_judge(self, context: Context, wanted: Wanted) -> Mapping[Shard, Sequence[str]]:
        errors = (
            {}
            if self.job.is_folder
            else {s: f.errors for s, f in zip(wanted, fetch_packages(context, wanted), strict=True)}
        )
        whole = {shard: packages for shard, packages in wanted.items() if not errors.get(shard)}
        end_download_turn()
        judge_packages(context, whole)
        for shard, packages in whole.items():
            disproves_scouting(self.job, shard, packages)  # The next draw then scouts the shard anew.
        return errors

    def _judged(self, reached: Iterable[PackageRef]) -> Counter[str]:
        """How many of the episodes on the way were valid, or rejected for each reason."""
        packages = defaultdict(list)
        for shard, package in reached:
            packages[shard].append(package)
        rows = (
            row
            for shard, own in packages.items()
            for row in PackageTable(verdicts_file(self.job, shard), EPISODES).rows(own)
        )
        return Counter(row["reason"] or "valid" for row in rows)

    def _refuse_if_blocked(self, judged: Counter[str]) -> None:
        limit, invalid = self.job.recipe.validation.max_invalid, judged.total() - judged["valid"]
        if limit is not None and invalid > limit * judged.total():
            (self.job.state / "picks.json").unlink(missing_ok=True)
            raise MolmoAssetsError(
                f"The selection is blocked: {invalid} of the {judged.total()} episodes that it fetched are invalid, "
                f"above validate.max_invalid in {self.job.recipe.label}. Raise that limit to use the valid ones."
            )

    def _by_shard(self, picks: Sequence[Pick]) -> dict[Shard, dict[str, Any]]:
        taken: dict[Shard, list[Pick]] = defaultdict(list)
        for pick in picks:
            taken[pick.shard].append(pick)
        return {
            shard: {
                "packages": sorted({p.package.name for p in own}),
                "episodes": sorted(str(p.episode_id) for p in own),
            }
            if all(pick.is_judged for pick in own)
            else {"error": self.errors[shard]}
            for shard, own in taken.items()
        }
