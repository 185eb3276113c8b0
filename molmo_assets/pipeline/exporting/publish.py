"""`<export>`: lists the converted shards as one data set for each split, verifies it, and mirrors it."""

import gc
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from molmo_assets.compute.executor import Executor
from molmo_assets.core.errors import DamageFound, MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Step, by_size_and_time
from molmo_assets.formats.card import with_data
from molmo_assets.formats.registry import load_format
from molmo_assets.io.documents import write_document
from molmo_assets.pipeline.exporting import owned_files
from molmo_assets.pipeline.exporting.changes import verify_changes
from molmo_assets.pipeline.exporting.destinations import is_mirrored, mirror
from molmo_assets.pipeline.exporting.gathering import gather_files
from molmo_assets.pipeline.exporting.holding import Waiting, require_no_loss
from molmo_assets.pipeline.exporting.publication import Publication
from molmo_assets.pipeline.exporting.standing import standing_of
from molmo_assets.pipeline.exporting.sweeping import remove_retired, sweep, withdraw
from molmo_assets.pipeline.exporting.verify import Verification
from molmo_assets.pipeline.planning import ShardPlan, plan, publish_step, states_of
from molmo_assets.recipe.settings import Export

GRACE_S = 24 * 3600
"""How long a refresh that nobody typed keeps the files that it replaces, for jobs that are reading them."""


def publish_export(job: Job, export: Export, executor: Executor, progress: Progress, grace_s: float = 0) -> Receipt:
    """Lists whichever shards are ready, and says which are not. Raises Waiting if that would be a loss."""
    with explaining_os_errors(job.home.root), publishing_lock(job, export):
        stage, shards = export.shards_asset, _planned(job, export)
        if not any(stage in each.done for each in shards):
            raise MolmoAssetsError(f"No shard of export '{export.name}' is ready. Materialize {stage} first.")
        standing = standing_of(job, export, states_of(shards), are_intact=True)
        if standing.receipt and is_mirrored(job, export, standing.receipt.notes["splits"]):
            return standing.receipt
        step = standing.step
        if gather_files(job, export, shards, executor, progress):
            shards = _planned(job, export)
            step = publish_step(job, export, states_of(shards))
        step.forget()
        step.file("failure.json").unlink(missing_ok=True)
        try:
            return step.bring_up_to_date(lambda: _publish(job, export, shards, executor, progress, grace_s))
        except MolmoAssetsError as error:
            _note_failure(step, error)
            raise


def _planned(job: Job, export: Export) -> list[ShardPlan]:
    """It looks for this export's files alone."""
    stage, shards = export.shards_asset, plan(job, check_files=False)
    for each in shards:
        if stage in each.done and not each.steps[stage].is_intact():
            del each.done[stage]
    return shards


def remove_replaced_files(job: Job, grace_s: float) -> None:
    """For exports that are up to date, and so are not published again."""
    for export in job.recipe.exports:
        with suppress(Timeout), publishing_lock(job, export).acquire(blocking=False):
            for split in owned_files.owned_splits(job, export):
                remove_retired(job, export, split, grace_s)


def publishing_lock(job: Job, export: Export) -> FileLock:
    return job.home.lock(f"recipes/{job.recipe.name}/{export.name}")


@contextmanager
def _collecting_garbage_rarely() -> Iterator[None]:
    """Results are many small lists without cycles. Searching them for garbage took over half the time."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_collecting_garbage_rarely()
def _publish(
    job: Job, export: Export, shards: list[ShardPlan], executor: Executor, progress: Progress, grace_s: float
) -> Outcome:
    """Every part can be done again, and the receipt comes after the last, so an interrupt leaves nothing behind."""
    require_no_loss(job, export, shards)
    owned_files.adopt_published_files(job, export)
    counts, outputs, remarks, complete = Counter[str](), list[Path](), list[tuple[str, str]](), dict[str, bool]()
    commands, publications = list[str](), dict[str, Publication]()
    for split in job.export_splits(*(each.shard for each in shards if export.shards_asset in each.done)):
        own = [each for each in shards if split in job.export_splits(each.shard)]
        publication = publications[split] = Publication(job, export, split, own)
        document = publication.write()
        counts.update(document["counts"])
        outputs += [publication.folder / name for name in (EXPORT_FILE, *publication.written.loose)]
        remarks += [(f"{export.name}/{split}", warning) for warning in document["warnings"]]
        complete[split] = document["complete"]
        commands += [
            with_data(group["train_with"], publication.folder / group["folder"])
            for group in document["groups"]
            if group["train_with"] and (split == "train" or "train" not in job.recipe.source.splits)
        ]
    warnings = _once_for_each_kind(remarks)
    for split in sorted({*complete, *owned_files.owned_splits(job, export)}):
        if split not in complete:
            withdraw(job, export, split)
        warnings += sweep(job, export, split, grace_s, publications.get(split))
    ready = sum(export.shards_asset in each.done for each in shards)
    if ready == len(shards) and counts["skipped"] and not counts["episodes"]:
        raise UsageError(f"{job.recipe.label}: transforms leave every episode out of '{export.name}'. Correct them.")
    stamps = by_size_and_time(*outputs)
    report = Verification()
    for publication in () if job.out else publications.values():
        verify_changes(publication, report, executor, progress)
    if report.problems:
        raise DamageFound("\n".join([*report.sentences()[:19], "Run the recipe again, which rebuilds them."]))
    if export.to:
        warnings += mirror(job, export, complete, counts, progress)
    totals = {**counts, "shards": ready, "shards_missing": len(shards) - ready}
    notes = {
        "splits": list(complete),
        "scanned": load_format(export).scanned,
        "scanned_counts": {split: each.totals.sizes["scanned"] for split, each in publications.items()},
        "train_with": commands,
    }
    batches = [step for publication in publications.values() for step in publication.written.batches]
    return Outcome(totals, stamps, notes, warnings, batches)


def _once_for_each_kind(remarks: list[tuple[str, str]]) -> list[str]:
    """Warnings that differ only in their group's folder and their numbers are of one kind."""
    kinds = defaultdict(list)
    for place, sentence in remarks:
        kinds[re.sub(r"^\S+: |\d+", "", sentence)].append(f"{place}: {sentence}")
    return [
        f"{first} So it is in {len(more)} more of its folders: see {EXPORT_FILE}." if more else first
        for first, *more in kinds.values()
    ]


def _note_failure(step: Step, error: MolmoAssetsError) -> None:
    with suppress(OSError):  # As on a full disk. The first error is the one to show.
        noted = {"fingerprint": step.fingerprint, "error": str(error), "waits": isinstance(error, Waiting)}
        write_document(step.file("failure.json"), noted)
