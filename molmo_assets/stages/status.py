"""Where a recipe stands, from its receipts alone."""

from collections import Counter
from typing import Any

from molmo_assets.home import Home
from molmo_assets.recipe.settings import Recipe
from molmo_assets.stages.job import Job
from molmo_assets.stages.plan import ShardPlan, is_in_catalog, plan, publish_step, selection_step
from molmo_assets.stages.running import last_failure


def recipe_status(home: Home, recipe: Recipe) -> dict[str, Any]:
    head = {"recipe": recipe.name, "source": recipe.source.repo or str(recipe.source.folder)}
    if (job := Job.find(home, recipe)) is None:
        return head | {"state": "not run", "shards": None}
    shards = plan(job, check_files=False)
    is_merged = is_in_catalog(job, shards)
    verdicts = [each.done["validation_mask"] for each in shards if "validation_mask" in each.done]
    names = ("episodes", "valid", "invalid", "unreadable_files")
    episodes = {name: sum(receipt.counts[name] for receipt in verdicts) for name in names}
    reasons: Counter[str] = Counter()
    for receipt in verdicts:
        reasons.update(receipt.notes["reasons"])
    failures = [
        {"shard": each.shard.key, "stage": stage, "error": error}
        for each in shards
        for stage in each.pending
        if (error := last_failure(job, each, stage))
    ]
    exports = _exports(job, shards)
    is_done = is_merged and not any(each.pending for each in shards) and all(export["complete"] for export in exports)
    is_done &= not recipe.select.episodes or selection_step(job).is_done()
    chosen = sum(each.done["scouted"].counts["chosen"] for each in shards if "scouted" in each.done)
    indexes = [each.done["trajectory_index"] for each in shards if is_merged and "trajectory_index" in each.done]
    folders = {name for index in indexes for name in index.notes["folders"]}
    return head | {
        "state": "up to date" if is_done else "failed" if failures else "incomplete",
        "commit": job.commit,
        "shards": len(shards),
        "stages": {stage: sum(stage in each.done for each in shards) for stage in (shards[0].steps if shards else ())},
        **episodes,
        "chosen": chosen if recipe.select.is_used else None,
        "reasons": dict(reasons.most_common()),
        "failures": failures,
        "trainer_folders": [str(job.trainer_folder / name) for name in sorted(folders)],
        "exports": exports,
    }


def _exports(job: Job, shards: list[ShardPlan]) -> list[dict[str, Any]]:
    exports = []
    for export in job.recipe.exports:
        step = publish_step(job, export, shards)
        receipt = step.receipt() if step.is_intact() else None
        folders = [str(job.export_folder(export, split)) for split in receipt.notes["splits"]] if receipt else []
        is_complete = receipt is not None and not receipt.counts["shards_missing"]
        facts = {"name": export.name, "format": export.format, "complete": is_complete, "folders": folders}
        facts["to"] = export.to
        exports.append(facts | (receipt.counts if receipt else {}))
    return exports
