"""Where a recipe stands, from its receipts alone."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from molmo_assets.engine.job import Job
from molmo_assets.io.documents import read_document
from molmo_assets.io.home import Home
from molmo_assets.pipeline.inspecting.status_cache import COUNTED, split_statuses
from molmo_assets.pipeline.planning import States, catalog_share, is_in_catalog, plan, publish_step, selection_step
from molmo_assets.pipeline.rejections import why_nothing_is_kept
from molmo_assets.recipe.settings import Export, Recipe


def recipe_status(home: Home, recipe: Recipe) -> dict[str, Any]:
    head = {"recipe": recipe.name, "source": recipe.source.repo or str(recipe.source.folder)}
    if (job := Job.find(home, recipe)) is None:
        return head | {"state": "not run", "shards": None}
    splits = split_statuses(job)
    shards = [states for split in splits for states in split.states]
    counts = sum((Counter(split.counts) for split in splits), Counter[str]())
    reasons = sum((Counter(split.reasons) for split in splits), Counter[str]())
    failures = [failure for split in splits for failure in split.failures]
    if not shards and (failure := read_document(selection_step(job).file("failure.json"))):
        is_current = failure["fingerprint"] == selection_step(job).fingerprint
        failures += [{"shard": "every shard", "stage": "selection", "error": failure["error"]}] * is_current
    is_judged = any(states["validation_mask"][1] for states in shards)
    if is_judged and not counts["kept"] and (why := why_nothing_is_kept(job, plan(job, check_files=False))):
        failures.append({"shard": "every shard", "stage": "validation_mask", "error": why})
    folders = sorted({name for split in splits for name in split.trainer_folders})
    exports = [_export(job, export, shards) for export in recipe.exports]
    is_merged = is_in_catalog(job, catalog_share(job, shards))
    is_done = is_merged and all(split.is_done for split in splits) and all(each["complete"] for each in exports)
    is_done &= not recipe.select.episodes or selection_step(job).is_done()
    return head | {
        "state": "failed" if failures else "up to date" if is_done else "incomplete",
        "commit": job.commit,
        "shards": len(shards),
        "stages": _shards_done_by_stage(shards),
        **{name: counts[name] for name in COUNTED},
        "chosen": counts["chosen"] if recipe.select.is_used else None,
        "reasons": dict(reasons.most_common()),
        "failures": failures,
        "trainer_folders": [str(job.trainer_folder / name) for name in folders if is_merged],
        "exports": exports,
    }


def _shards_done_by_stage(shards: Sequence[States]) -> dict[str, int]:
    done: dict[str, int] = {}
    for states in shards:
        for stage, (_, reached) in states.items():
            done[stage] = done.get(stage, 0) + (reached is not None)
    return done


def _export(job: Job, export: Export, shards: Sequence[States]) -> dict[str, Any]:
    step = publish_step(job, export, shards)
    receipt = step.receipt() if step.is_intact() else None
    folders = [str(job.paths.export_folder(export, split)) for split in receipt.notes["splits"]] if receipt else []
    is_complete = receipt is not None and not receipt.counts["shards_missing"]
    facts = {"name": export.name, "format": export.format, "complete": is_complete, "folders": folders, "to": export.to}
    return facts | (receipt.counts if receipt else {})
