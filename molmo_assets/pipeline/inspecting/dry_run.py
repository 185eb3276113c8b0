"""`plan`: what a run would fetch, convert and skip, and why. It reads no shard, and changes no recipe's state."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.filesize import decimal

from molmo_assets.catalog.package_table import PackageTable
from molmo_assets.catalog.tables import EPISODES, SCOUTED
from molmo_assets.engine import raw_cache
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.exporting.standing import standing_of
from molmo_assets.pipeline.fetching.listing import every_package
from molmo_assets.pipeline.planning import ShardPlan, choice_fingerprints, plan_shard, selection_step, verdicts_file
from molmo_assets.pipeline.running import last_failure
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.selecting.holdout import held_out_of_chosen
from molmo_assets.pipeline.selecting.listed import ListSearch
from molmo_assets.pipeline.selecting.sampling import QuotaSampler
from molmo_assets.sources.packages import Package


@dataclass
class _Outlook:
    """One shard's packages, by what would happen to them."""

    wanted: list[Package] = field(default_factory=list)
    unknown: list[Package] = field(default_factory=list)
    """To be scouted, and perhaps then fetched."""
    successes: dict[str, bool | None] = field(default_factory=dict)
    """By id, of the episodes that are known to be chosen."""
    left_out: Counter[str] = field(default_factory=Counter)
    choice: list[str] | None = None


def dry_run(job: Job) -> dict[str, Any]:
    select, packages = job.recipe.select, dict(every_package(job))
    search = ListSearch(job) if select.from_ else None
    outlooks = _of_list(search) if search else _of_quota(job) if select.episodes else _of_filter(job, packages)
    shards, sizes, costs, totals = [], [], [], Counter[str]()
    for shard, outlook in outlooks.items():
        planned = plan_shard(job, shard, foreseen=outlook.choice)
        needs_raw = "downloaded" not in planned.done and not job.is_folder
        missing = job.download_log(shard).missing(outlook.wanted, job.fetched_cameras) if needs_raw else []
        remote = [] if job.is_folder else job.download_log(shard).missing(outlook.unknown, cameras=())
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
    warnings += search.warnings() if search else []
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
        "is_exact": not totals["packages_to_scout"] and (not select.has_picks or selection_step(job).is_done()),
        "peak_disk_bytes": peak,
        "hub_requests": 0 if job.is_folder else 1 + sum(cost.resolves for cost in costs),
        "range_requests": sum(cost.ranges for cost in costs),
        "episodes_known": len(successes),
        "failed_share": successes.count(False) / len(successes) if successes and not search else None,
        **({"held_out": totals["held_out"]} if select.holdout else {}),
        "left_out": dict(sum((outlook.left_out for outlook in outlooks.values()), Counter()).most_common()),
        "exports": [
            {"name": export.name, "up_to_date": not (why := standing_of(job, export).why_not), "why_not": why}
            for export in job.recipe.exports
        ],
        "warnings": [*job.source_remarks, *warnings],
    }


def _of_filter(job: Job, packages: dict[Shard, list[Package]]) -> dict[Shard, _Outlook]:
    episode_filter, outlooks = EpisodeFilter(job), {}
    for shard, listed in packages.items():
        outlooks[shard] = outlook = _Outlook(listed)
        judged = PackageTable(verdicts_file(job, shard), EPISODES).rows(listed)
        rejected, rows = {row["episode_id"]: row["reason"] for row in judged if not row["valid"]}, judged
        if job.recipe.select.is_used:
            scouted, listed = (
                PackageTable(job.paths.scouted_file(shard), SCOUTED),
                episode_filter.worth_scouting(shard, listed),
            )
            found = episode_filter.candidates(shard, scouted, listed)
            outlook.unknown, outlook.left_out = episode_filter.unscouted(shard, scouted, listed), found.left_out.counts
            outlook.wanted = [each for each in listed if each.name in found.by_package and each not in outlook.unknown]
            rows = [row for each in found.by_package.values() for row in each]
            if not outlook.unknown:
                outlook.choice = _choice(job, shard, found.by_package, [row["episode_id"] for row in rows])
        outlook.successes = {row["episode_id"]: row["success"] for row in rows if row["episode_id"] not in rejected}
        outlook.left_out.update(rejected[row["episode_id"]] for row in rows if row["episode_id"] in rejected)
    return outlooks


def _of_quota(job: Job) -> dict[Shard, _Outlook]:
    """As if every package that is not scouted yet gave its full share, so the run may need more."""
    sampler = QuotaSampler(job)
    outlooks: dict[Shard, _Outlook] = defaultdict(_Outlook)
    for split in sorted({shard.split for shard in job.listed}):
        for pick in sampler.picks(sampler.order(split), scout=lambda _: None):
            outlook = outlooks[pick.shard]
            own = outlook.wanted if pick.episode_id else outlook.unknown
            if pick.package not in own:
                own.append(pick.package)
            if pick.episode_id:
                outlook.successes[pick.episode_id] = pick.success
    sampler.require_a_fit()
    for shard, outlook in outlooks.items():
        if "episodes" in (picked := (job.picks or {}).get(shard.key, {})):
            outlook.choice = _choice(job, shard, **picked)
    return {shard: outlooks[shard] for shard in job.listed if shard in outlooks}


def _of_list(search: ListSearch) -> dict[Shard, _Outlook]:
    """As if the episodes that nothing places were in the last package, so the run may need less."""
    job, picks = search.job, search.picks()
    outlooks = {shard: _Outlook(unknown=packages) for shard, packages in search.unscouted()}
    for shard, own in picks.items():
        outlook = outlooks.setdefault(shard, _Outlook())
        outlook.wanted = [package for package in search.packages[shard] if package.name in own["packages"]]
        outlook.unknown = [package for package in outlook.unknown if package not in outlook.wanted]
        outlook.successes = dict.fromkeys(own["episodes"])
        outlook.choice = None if outlook.unknown else _choice(job, shard, **own)
    return {shard: outlooks[shard] for shard in job.listed if shard in outlooks}


def _choice(job: Job, shard: Shard, packages: Iterable[str], episodes: list[str], **more: object) -> list[str]:
    return choice_fingerprints(packages, episodes, **more, heldout=held_out_of_chosen(job, shard, episodes))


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
