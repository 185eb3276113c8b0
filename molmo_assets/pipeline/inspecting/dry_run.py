"""`plan`: what a run would fetch, convert and skip, and why. It reads no shard, and changes no recipe's state."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from molmo_assets.engine import raw_cache
from molmo_assets.engine.job import Job
from molmo_assets.pipeline.exporting.standing import standing_of
from molmo_assets.pipeline.fetching.offline import needs_the_hub
from molmo_assets.pipeline.forecasting.forecast import forecast, workers_of
from molmo_assets.pipeline.forecasting.outlooks import survey
from molmo_assets.pipeline.forecasting.rates import Rates, assumed_rates
from molmo_assets.pipeline.forecasting.room import disks_of, shortages
from molmo_assets.pipeline.planning import ShardPlan, plan_shard
from molmo_assets.pipeline.running import last_failure
from molmo_assets.pipeline.selecting.holdout import held_out_of_chosen
from molmo_assets.pipeline.selecting.saved import SavedCatalog


def dry_run(
    job: Job, saved: SavedCatalog | None = None, rates: Rates | None = None, true_home: Path | None = None
) -> dict[str, Any]:
    """`true_home` is where the run would work, if the job's own home only stands in for that."""
    select, found, rates = job.recipe.select, survey(job, saved), rates or assumed_rates(job.recipe)
    outlooks, plans = found.outlooks, {}
    shards, sizes, costs, totals = [], [], [], Counter[str]()
    for shard, outlook in outlooks.items():
        plans[shard] = planned = plan_shard(job, shard, foreseen=outlook.choice)
        needs_raw = "downloaded" not in planned.done and not job.is_folder
        missing = job.download_log(shard).missing(outlook.wanted, job.fetched_cameras) if needs_raw else []
        remote = [] if job.is_folder else job.download_log(shard).missing(outlook.unknown, cameras=())
        missing = missing if needs_the_hub(job, shard, missing, job.fetched_cameras) else []
        remote = remote if needs_the_hub(job, shard, remote, ()) else []
        entry = {
            "shard": shard.key,
            "stages": planned.pending,
            "why": _why(job, planned),
            "packages_to_scout": len(outlook.unknown),
            "packages_to_fetch": len(missing),
            "bytes_to_fetch": sum(package.size for package in missing),
            "bytes_unscouted": sum(package.size for package in remote),
        }
        shards.append(entry)
        totals.update(held_out=len(held_out_of_chosen(job, shard, outlook.successes)))
        totals.update({name: value for name, value in entry.items() if isinstance(value, int)})
        if missing or remote:
            costs.append(job.source.repo.cost(job.paths.manifest_file(shard), missing, remote))
        if not job.is_folder and (job.recipe.keep_raw or planned.pending):
            claim = raw_cache.claim_on(job, shard, (*outlook.wanted, *outlook.unknown))
            sizes.append(raw_cache.held_after(job, shard.key, claim))
    if job.recipe.keep_raw:
        sizes.append(raw_cache.held_bytes(job, leave_out={shard.key for shard in outlooks}))
    successes = [success for outlook in outlooks.values() for success in outlook.successes.values()]
    peak, warnings = _disk(job, sizes)
    expected = forecast(job, found, plans, rates)
    disks = disks_of(job, expected, true_home or job.home.root)
    warnings += [*found.warnings, *shortages(job, disks), *(saved.remarks() if saved and select.is_used else ())]
    return {
        "recipe": job.recipe.name,
        "source": job.store.origin,
        "commit": job.commit,
        "shards": shards,
        "work": dict(Counter(stage for entry in shards for stage in entry["stages"])),  # type: ignore[attr-defined]
        "shards_skipped": len(job.listed) - sum(bool(entry["stages"]) for entry in shards),
        **{name: totals[name] for name in ("packages_to_scout", "packages_to_fetch", "bytes_to_fetch")},
        "bytes_to_scout": [
            int(sum(cost.least_scouted_bytes for cost in costs)),
            int(sum(cost.most_scouted_bytes for cost in costs)),
        ],
        "bytes_unscouted": totals["bytes_unscouted"],
        "is_exact": not totals["packages_to_scout"],
        "peak_disk_bytes": peak,
        "hub_requests": 0 if job.is_folder else 1 + sum(cost.resolves for cost in costs),
        "range_requests": sum(cost.ranges for cost in costs),
        "ranges": {
            "bytes": expected.bytes.rounded(),
            "hub_requests": expected.hub_requests.rounded(),
            "range_requests": expected.range_requests.rounded(),
            "seconds": expected.seconds.rounded(),
        },
        "link_bytes_per_s": rates.link.rounded(),
        "is_link_measured": rates.is_link_measured,
        "workers": workers_of(job),
        "disks": [{"folder": str(each.folder), "bytes": each.needed.rounded(), "free": each.free} for each in disks],
        "episodes_known": len(successes),
        "failed_share": successes.count(False) / len(successes) if successes and not select.from_ else None,
        **({"held_out": totals["held_out"]} if select.holdout else {}),
        "left_out": dict(sum((outlook.left_out for outlook in outlooks.values()), Counter()).most_common()),
        "exports": [
            {
                "name": export.name,
                "up_to_date": not (why := standing_of(job, export).why_not),
                "why_not": why,
                "bytes": expected.exports[export.name].rounded(),
                "is_measured": rates.exports[export.name].is_measured,
            }
            for export in job.recipe.exports
        ],
        "warnings": [*job.source_remarks, *warnings],
    }


def _why(job: Job, planned: ShardPlan) -> str:
    if not planned.pending:
        return "it is up to date"
    if error := next(filter(None, (last_failure(job, planned, stage) for stage in planned.pending)), None):
        return f"it failed last time: {error}"
    if planned.is_outdated:
        return "an earlier release made it; only what a correction changes is redone"
    first, *later = planned.pending
    step = planned.steps[first]
    if first == "downloaded" and step.receipt():
        if job.recipe.keep_raw:
            return "some raw files are missing or damaged"
        return f"its raw files were removed, and {later[0]} needs them again"
    if step.receipt():
        return f"files of {first} are missing or damaged"
    if not planned.steps["manifest"].file("receipt.json").exists():
        return "it is new"
    if first == "manifest":
        return "it has changed at the source"
    has_run = first == "validation_mask" or step.file("receipt.json").exists()
    return f"{first} is not done for these settings" if has_run else f"{first} has not run yet"


def _disk(job: Job, sizes: Sequence[int]) -> tuple[int, list[str]]:
    """The most raw bytes on disk at once. Exports come on top."""
    recipe = job.recipe
    least = sum(sizes) if recipe.keep_raw else max(sizes, default=0)
    budget = recipe.disk_budget or math.inf
    # A quota's packages are all judged before the first is exported.
    peak = max(least, int(min(sum(sizes), budget))) if recipe.select.episodes else least
    warnings = []
    if least > budget:
        remedy = "Raise it, or set `keep_raw: false`" if recipe.keep_raw else "It must hold the largest shard"
        warnings.append(f"The raw files may need {decimal(least)}, which is more than disk_budget. {remedy}.")
    if not recipe.keep_raw and recipe.select.episodes and sum(sizes) > budget:
        warnings.append("The chosen packages do not all fit disk_budget, so the rest are fetched twice.")
    return peak, warnings
