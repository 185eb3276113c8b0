"""`<export>`: lists the converted shards as one data set for each split, with its stats and checksums."""

from collections import Counter
from contextlib import suppress

from filelock import FileLock, Timeout

from molmo_assets.core.errors import MolmoAssetsError, UsageError, explaining_os_errors
from molmo_assets.core.keys import EXPORT_FILE
from molmo_assets.core.progress import Progress
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Step, by_size_and_time
from molmo_assets.formats.description import EPISODES_FILE
from molmo_assets.pipeline.exporting.owned_files import owned_splits, remove_unlisted
from molmo_assets.pipeline.exporting.publication import Publication
from molmo_assets.pipeline.exporting.upload import holds_a_complete_export, is_uploaded, upload_export
from molmo_assets.pipeline.planning import ShardPlan, plan, publish_step, states_of
from molmo_assets.recipe.settings import Export

GRACE_S = 24 * 3600
"""How long a refresh that nobody typed keeps the files that it replaces, for jobs that are reading them."""


def publish_export(job: Job, export: Export, progress: Progress, grace_s: float = 0) -> Receipt:
    """Lists whichever shards are ready, and says which are not. For `grace_s`, see `remove_unlisted`."""
    with explaining_os_errors(job.home.root), _lock(job, export):
        stage, shards = export.shards_asset, plan(job, check_files=False)
        for each in shards:
            if stage in each.done and not each.steps[stage].is_intact():
                del each.done[stage]
        if not any(stage in each.done for each in shards):
            raise MolmoAssetsError(f"No shard of export '{export.name}' is ready. Materialize {stage} first.")
        step = publish_step(job, export, states_of(shards))
        if export.to and _needs_uploading_again(job, export, step):
            step.forget()
        receipt = step.bring_up_to_date(lambda: _publish(job, export, shards, progress))
        for split in owned_splits(job, export):
            if split not in receipt.notes["splits"]:
                # It would go on passing for a match to the other splits, with older settings.
                for name in (EXPORT_FILE, EPISODES_FILE):
                    (job.paths.export_folder(export, split) / name).unlink(missing_ok=True)
            remove_unlisted(job, export, split, grace_s)
        return receipt


def remove_replaced_files(job: Job, grace_s: float) -> None:
    """For exports that are up to date, and so are not published again."""
    for export in job.recipe.exports:
        with suppress(Timeout), _lock(job, export).acquire(blocking=False):
            for split in owned_splits(job, export):
                remove_unlisted(job, export, split, grace_s, only_retired=True)


def _lock(job: Job, export: Export) -> FileLock:
    return job.home.lock(f"recipes/{job.recipe.name}/{export.name}")


def _destination(export: Export, split: str) -> str:
    return f"{(export.to or '').rstrip('/')}/{split}"


def _needs_uploading_again(job: Job, export: Export, step: Step) -> bool:
    """Whether it is published here, but its destination no longer matches."""
    earlier = step.receipt()
    if earlier is None or not step.is_intact():
        return False
    return not all(
        is_uploaded(job.paths.export_folder(export, split), _destination(export, split), recipe=job.recipe.name)
        for split in earlier.notes["splits"]
    )


def _publish(job: Job, export: Export, shards: list[ShardPlan], progress: Progress) -> Outcome:
    counts: Counter[str] = Counter()
    outputs, warnings, splits = [], [], []
    for split in sorted({each.shard.split for each in shards if export.shards_asset in each.done}):
        publication = Publication(job, export, split, [each for each in shards if each.shard.split == split])
        document = publication.write()
        counts.update(document["counts"])
        if export.to and not document["complete"] and holds_a_complete_export(_destination(export, split)):
            warnings.append(f"{_destination(export, split)} keeps its complete export until this one is complete too.")
        elif export.to:
            sent = upload_export(publication.folder, _destination(export, split), progress, recipe=job.recipe.name)
            counts.update({name: sent[name] for name in ("files_uploaded", "bytes_uploaded")})
        outputs += [publication.folder / name for name in (EXPORT_FILE, *publication.written)]
        warnings += [f"{export.name}/{split}: {warning}" for warning in document["warnings"]]
        splits.append(split)
    ready = sum(export.shards_asset in each.done for each in shards)
    if ready == len(shards) and counts["skipped"] and not counts["episodes"]:
        raise UsageError(f"{job.recipe.label}: transforms leave every episode out of '{export.name}'. Correct them.")
    totals = {**counts, "shards": ready, "shards_missing": len(shards) - ready}
    return Outcome(totals, by_size_and_time(*outputs), {"splits": splits}, warnings)
