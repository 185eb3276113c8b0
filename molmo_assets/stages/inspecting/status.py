"""Where a recipe stands, from its receipts alone."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from molmo_assets import __version__
from molmo_assets.digests import fingerprint
from molmo_assets.documents import read_document, write_document
from molmo_assets.home import Home
from molmo_assets.recipe.settings import Export, Recipe
from molmo_assets.stages.job import Job
from molmo_assets.stages.plan import catalog_share, is_in_catalog, plan, publish_step, publish_step_for, selection_step
from molmo_assets.stages.running import last_failure

_SETTLED_NS = 50_000_000
"""A folder that changes again within one tick of the file system's clock keeps its time."""


def recipe_status(home: Home, recipe: Recipe) -> dict[str, Any]:
    head = {"recipe": recipe.name, "source": recipe.source.repo or str(recipe.source.folder)}
    if (job := Job.find(home, recipe)) is None:
        return head | {"state": "not run", "shards": None}
    survey = _remembered_survey(job)
    exports = [_export(job, export, survey["published"][export.name]) for export in recipe.exports]
    is_merged = is_in_catalog(job, survey["catalog"])
    is_done = is_merged and survey["is_done"] and all(export["complete"] for export in exports)
    is_done &= not recipe.select.episodes or selection_step(job).is_done()
    return head | {
        "state": "up to date" if is_done else "failed" if survey["shown"]["failures"] else "incomplete",
        "commit": job.commit,
        **survey["shown"],
        "trainer_folders": [str(job.trainer_folder / name) for name in survey["folders"] if is_merged],
        "exports": exports,
    }


def _remembered_survey(job: Job) -> dict[str, Any]:
    """The release has over 20,000 receipts. Writing or removing one changes its folder's time, so those tell."""
    began, file = time.time_ns(), job.home.state / "status" / f"{job.recipe.name}.json"
    folders = job.state, job.store.state / "verdicts", job.store.state / "scouted"
    times = sorted(each for folder in folders for each in _folder_times(folder, 3))
    wanted = fingerprint(__version__, str(job.home.root), job.recipe.changed(), job.owns_raw, times)
    if (survey := read_document(file)) and survey["fingerprint"] == wanted:
        return survey
    survey = _survey(job) | {"fingerprint": wanted}
    with suppress(OSError):  # The home may be read-only.
        if began - max(times) > _SETTLED_NS:
            write_document(file, survey)
    return survey


def _folder_times(folder: Path | str, depth: int) -> Iterator[int]:
    with suppress(FileNotFoundError):
        yield os.stat(folder).st_mtime_ns  # noqa: PTH116
        if depth:
            with os.scandir(folder) as entries:
                below = [entry.path for entry in entries if entry.is_dir()]
            for path in below:
                yield from _folder_times(path, depth - 1)


def _survey(job: Job) -> dict[str, Any]:
    shards = plan(job, check_files=False)

    def receipts(stage: str) -> list[Any]:
        return [each.done[stage] for each in shards if stage in each.done]

    verdicts, reasons = receipts("validation_mask"), Counter[str]()
    for receipt in verdicts:
        reasons.update(receipt.notes["reasons"])
    counted = ("episodes", "valid", "invalid", "unreadable_files")
    shown = {
        "shards": len(shards),
        "stages": {stage: len(receipts(stage)) for stage in (shards[0].steps if shards else ())},
        **{name: sum(receipt.counts[name] for receipt in verdicts) for name in counted},
        "chosen": sum(each.counts["chosen"] for each in receipts("scouted")) if job.recipe.select.is_used else None,
        "reasons": dict(reasons.most_common()),
        "failures": [
            {"shard": each.shard.key, "stage": stage, "error": error}
            for each in shards
            for stage in each.pending
            if (error := last_failure(job, each, stage))
        ],
    }
    return {
        "shown": shown,
        "is_done": not any(each.pending for each in shards),
        "folders": sorted({name for index in receipts("trajectory_index") for name in index.notes["folders"]}),
        "catalog": catalog_share(job, shards),
        "published": {export.name: publish_step(job, export, shards).fingerprint for export in job.recipe.exports},
    }


def _export(job: Job, export: Export, wanted: str) -> dict[str, Any]:
    step = publish_step_for(job, export, wanted)
    receipt = step.receipt() if step.is_intact() else None
    folders = [str(job.export_folder(export, split)) for split in receipt.notes["splits"]] if receipt else []
    is_complete = receipt is not None and not receipt.counts["shards_missing"]
    facts = {"name": export.name, "format": export.format, "complete": is_complete, "folders": folders, "to": export.to}
    return facts | (receipt.counts if receipt else {})
