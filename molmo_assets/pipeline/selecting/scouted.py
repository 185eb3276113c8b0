"""`scouted`: the episodes of a shard that the recipe chooses, found without fetching a video."""

import shutil
from dataclasses import replace
from pathlib import Path

from molmo_assets.catalog.package_table import PackageTable
from molmo_assets.catalog.tables import SCOUTED
from molmo_assets.core.errors import FatalError, MolmoAssetsError
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Receipt, Stamp, Step, by_content
from molmo_assets.engine.shards import Shard
from molmo_assets.io.documents import write_document
from molmo_assets.pipeline.fetching.fetch import Context, download_shard
from molmo_assets.pipeline.fetching.listing import chosen_packages, listed_packages
from molmo_assets.pipeline.planning import choice_fingerprints, shard_steps
from molmo_assets.pipeline.rejections import Rejections
from molmo_assets.pipeline.running import fits_some_shard, run_stage
from molmo_assets.pipeline.selecting.fair_sample import why_nothing_matches
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.selecting.holdout import held_out_of_chosen
from molmo_assets.pipeline.selecting.scouting import disproves_scouting, scout_packages
from molmo_assets.pipeline.upgrading.shards import upgrade_shard


def scout_shard(context: Context, shard: Shard) -> Receipt:
    job, before = context.job, context.bytes_read
    is_new = not job.picks and shard_steps(job, shard)["scouted"].receipt() is None
    why = why_nothing_matches(context) if is_new else None
    was_disordered = job.paths.full_scan_mark(shard).exists()

    def work(step: Step) -> Outcome:
        if why:
            raise FatalError(why)
        return _as_picked(context, shard, step) if job.picks else _by_filter(context, shard, step, before)

    receipt = run_stage(job, shard, "scouted", work)
    if job.paths.full_scan_mark(shard).exists() != was_disordered and (job.scouts_picks or not job.picks):
        # The mark is part of the fingerprint, so that other recipes choose again too.
        return replace(scout_shard(context, shard), counts=receipt.counts, reused=False)
    return receipt


def download_chosen(context: Context, shard: Shard) -> Receipt:
    """`downloaded`, which also puts the choice right if the packages are not as scouting saw them."""
    upgrade_shard(context, shard)  # First, since it may find that files which were removed are needed again.
    job, receipt = context.job, download_shard(context, shard)
    if not receipt.reused:
        upgrade_shard(context, shard)
    # Any recipe's download may show it, and the others then choose again.
    is_wrong = job.paths.scouted_file(shard).exists() and disproves_scouting(job, shard, chosen_packages(job, shard))
    if is_wrong and job.recipe.select.is_used and (job.scouts_picks or not job.picks):
        scout_shard(context, shard)
        receipt = download_shard(context, shard)
        return replace(receipt, counts=receipt.counts | {"bytes_fetched": context.bytes_read}, reused=False)
    return receipt


def compute_columns(context: Context, shard: Shard) -> Receipt:
    """`columns`, for a recipe without `select`. Where raw files were removed, it fetches no video."""
    job = context.job

    def work(_: Step) -> Outcome:
        packages, before = listed_packages(job, shard), context.bytes_read
        for _attempt in range(2):
            if errors := scout_packages(context, {shard: packages}, EpisodeFilter(job)):
                raise context.failure(errors[shard])
            if not disproves_scouting(job, shard, packages):
                break
        shutil.rmtree(job.paths.prefixes() / shard.key, ignore_errors=True)
        files = [job.paths.column_file(shard, name) for name in job.fingerprints.column_code]
        counts = {"packages": len(packages), "bytes": sum(file.stat().st_size for file in files)}
        return Outcome(counts | {"bytes_fetched": context.bytes_read - before}, dict.fromkeys(files, Stamp()))

    return run_stage(job, shard, "columns", work, needs=("manifest",))


def _by_filter(context: Context, shard: Shard, step: Step, before: int) -> Outcome:
    job, episode_filter = context.job, EpisodeFilter(context.job)
    packages = episode_filter.worth_scouting(shard, listed_packages(job, shard))
    if errors := scout_packages(context, {shard: packages}, episode_filter):
        raise context.failure(errors[shard])
    known = PackageTable(job.paths.scouted_file(shard), SCOUTED)
    found = episode_filter.candidates(shard, known, packages)
    episodes = [row["episode_id"] for rows in found.by_package.values() for row in rows]
    if found.misfits and not episodes and not fits_some_shard(job, "scouted", "chosen"):
        raise episode_filter.misfit(found.misfits[0], found.left_out)
    outcome = _choice(step, list(found.by_package), episodes, heldout=held_out_of_chosen(job, shard, episodes))
    outcome.counts |= {
        "packages": len(packages),
        "episodes": len(episodes) + found.left_out.counts.total(),
        "bytes": sum(package.size for package in packages if package.name in found.by_package),
        "bytes_fetched": context.bytes_read - before,
    }
    unreadable = [why for each in packages for why in known.notes[each.name]["unreadable"]]
    outcome.notes["left_out"] = dict(found.left_out.counts.most_common())
    found.left_out.merge(Rejections.among((), unreadable))
    outcome.notes |= found.left_out.note()
    outcome.outputs |= _shared_findings(job, shard) if packages else {}
    outcome.warnings += [f"{shard.key}: {why}" for why in unreadable]
    return outcome


def _as_picked(context: Context, shard: Shard, step: Step) -> Outcome:
    job, picks = context.job, (context.job.picks or {})[shard.key]
    if "error" in picks:
        raise MolmoAssetsError(f"The selection is incomplete. {picks['error']}")
    packages, before = (
        [each for each in listed_packages(job, shard) if each.name in picks["packages"]],
        context.bytes_read,
    )
    if job.scouts_picks and (
        errors := scout_packages(context, {shard: packages}, EpisodeFilter(job, set(picks["episodes"])))
    ):
        raise context.failure(errors[shard])
    outcome = _choice(step, **picks, heldout=held_out_of_chosen(job, shard, picks["episodes"]))
    outcome.counts["bytes"] = sum(package.size for package in packages)
    if job.scouts_picks and packages:
        outcome.counts["bytes_fetched"] = context.bytes_read - before
        outcome.outputs |= _shared_findings(job, shard)
    return outcome


def _shared_findings(job: Job, shard: Shard) -> dict[Path, Stamp]:
    columns = (job.paths.column_file(shard, name) for name in job.fingerprints.column_code)
    return dict.fromkeys((job.paths.scouted_file(shard), *columns), Stamp())


def _choice(step: Step, packages: list[str], episodes: list[str], **arrangement: object) -> Outcome:
    choice = {"packages": sorted(packages), "episodes": sorted(episodes)} | {
        name: each for name, each in arrangement.items() if each
    }
    write_document(step.file("choice.json"), choice)
    counts = {"chosen": len(episodes), "packages_chosen": len(packages)}
    return Outcome(
        counts, by_content(step.file("choice.json")), {"choice": choice_fingerprints(packages, episodes, **arrangement)}
    )
