"""Where a recipe stands, without asking the hub."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.engine.job import Job
from molmo_assets.io.documents import read_document
from molmo_assets.io.home import Home
from molmo_assets.pipeline.exporting.standing import Standing, standing_of
from molmo_assets.pipeline.inspecting.status_cache import COUNTED, split_statuses, totals_of
from molmo_assets.pipeline.planning import States, catalog_share, is_in_catalog, plan, selection_step
from molmo_assets.pipeline.rejections import why_nothing_is_kept
from molmo_assets.recipe.settings import Export, Recipe

_MOST_PACKAGES_LOOKED_AT = 5000
"""For more, looking at every raw file takes too long. `plan` and `run` always do."""


def recipe_status(home: Home, recipe: Recipe, *, looks_at_folder: bool = False) -> dict[str, Any]:
    """`looks_at_folder` is for a source that may have changed since it was last listed."""
    remarks = list(_orphans(home, recipe))
    head = {"recipe": recipe.name, "source": recipe.source.repo or str(recipe.source.folder), "remarks": remarks}
    if (job := Job.find(home, recipe)) is None:
        if (home.root / "exports" / recipe.name).exists():
            remarks.append("Its exports are from an earlier `source`, or their records are lost. Run it.")
        return head | {"state": "not run", "shards": None}
    remarks += job.source_remarks
    is_small = sum(shard.packages for shard in job.listed) <= _MOST_PACKAGES_LOOKED_AT
    change = _change_in_folder(job) if looks_at_folder and job.is_folder and is_small else None
    splits = split_statuses(job)
    shards = [states for split in splits for states in split.states]
    counts, reasons = totals_of(splits)
    failures = [failure for split in splits for failure in split.failures]
    if not shards and (failure := read_document(selection_step(job).file("failure.json"))):
        is_current = failure["fingerprint"] == selection_step(job).fingerprint
        failures += [{"shard": "every shard", "stage": "selection", "error": failure["error"]}] * is_current
    is_judged = any(states["validation_mask"][1] for states in shards)
    if is_judged and not counts["kept"] and (why := why_nothing_is_kept(job, plan(job, check_files=False))):
        failures.append({"shard": "every shard", "stage": "validation_mask", "error": why})
    folders = sorted({name for split in splits for name in split.trainer_folders})
    standings = [(export, standing_of(job, export, shards)) for export in recipe.exports]
    exports = [_export(job, export, Standing(each.step, change) if change else each) for export, each in standings]
    failures += [
        {"shard": "every shard", "stage": export.name, "error": str(standing.why_not)}
        for export, standing in standings
        if standing.has_failed
    ]
    is_merged = is_in_catalog(job, catalog_share(job, shards))
    is_done = is_merged and all(split.is_done for split in splits) and all(each["up_to_date"] for each in exports)
    is_done &= not recipe.select.has_picks or selection_step(job).is_done()
    if is_done and sum(shard.packages for shard in job.shards) <= _MOST_PACKAGES_LOOKED_AT:
        is_done = not any(each.pending for each in plan(job))
        remarks += ["Raw files are missing or damaged. Run it."] * (not is_done)
    if recipe.select.from_:
        remarks += _about_the_list(job, counts["chosen"] - counts["kept"] if is_done else 0)
    if (holdout := recipe.select.holdout) and is_done and counts["held_out"] in (0, counts["kept"]):
        remarks.append(
            f"{'Every' if counts['held_out'] else 'No'} episode is held out: each {holdout.by} is drawn on its own, "
            "and there are few. Try another `select.seed` or `share`."
        )
    if change:
        is_done = False
        remarks += [change] * (not exports)
    prepared = [job.trainer_folder / name for name in folders if is_merged]
    return head | {
        "state": "failed" if failures else "up to date" if is_done else "incomplete",
        "commit": job.commit,
        "shards": len(shards),
        "stages": _shards_done_by_stage(shards),
        **{name: counts[name] for name in COUNTED},
        "chosen": counts["chosen"] if recipe.select.is_used else None,
        "held_out": counts["held_out"] if recipe.select.holdout else None,
        "reasons": dict(reasons.most_common()),
        "failures": failures,
        "trainer_folders": list(map(str, prepared)),
        "trainer_commands": job.trainer.commands(prepared) if job.trainer else [],
        "exports": exports,
    }


def _change_in_folder(job: Job) -> str | None:
    from molmo_assets.pipeline.fetching.snapshot import look_at_source  # Recipes of the hub must not pay for it.

    try:
        now = look_at_source(job.home, job.recipe, None, job, keep=False)
    except (MolmoAssetsError, OSError) as error:
        return str(error)
    return None if now.listed == job.listed else f"{job.recipe.source.folder} has changed since the last run."


def _about_the_list(job: Job, unusable: int) -> list[str]:
    path = job.recipe.select.from_
    if (found := selection_step(job).receipt()) is None:
        return [f"{path} is gone." if path and not path.exists() else f"It has not been run with {path} as it is now."]
    return found.warnings + [f"{unusable:,} of the episodes in {path} are invalid, or gone from their package."] * (
        unusable > 0
    )


def _orphans(home: Home, recipe: Recipe) -> Iterator[str]:
    for folder in sorted((home.root / "exports" / recipe.name).glob("[!.]*/")):
        if all(export.name != folder.name for export in recipe.exports):
            yield f"{folder} is of no export in the recipe now, so it is neither updated nor removed."


def _shards_done_by_stage(shards: Sequence[States]) -> dict[str, int]:
    done: dict[str, int] = {}
    for states in shards:
        for stage, (_, reached) in states.items():
            done[stage] = done.get(stage, 0) + (reached is not None)
    return done


def _export(job: Job, export: Export, standing: Standing) -> dict[str, Any]:
    receipt = standing.receipt
    folders = [str(job.paths.export_folder(export, split)) for split in receipt.notes["splits"]] if receipt else []
    is_complete = receipt is not None and not receipt.counts["shards_missing"]
    facts = {"name": export.name, "format": export.format, "complete": is_complete, "folders": folders, "to": export.to}
    facts["train_with"] = receipt.notes["train_with"] if receipt else []
    return (
        facts | {"up_to_date": not standing.why_not, "why_not": standing.why_not} | (receipt.counts if receipt else {})
    )


def abandoned_recipes(home: Home, known: Collection[str]) -> list[str]:
    """Those whose file is gone, but whose records, and so whose claims on raw files, are not."""
    return sorted(folder.name for folder in (home.state / "recipes").glob("*/") if folder.name not in known)
