"""`scouted`: the episodes of a shard that the recipe chooses, found without fetching a video."""

from dataclasses import replace

from molmo_assets.catalog.findings import Findings
from molmo_assets.catalog.tables import SCOUTED
from molmo_assets.documents import write_document
from molmo_assets.errors import MolmoAssetsError
from molmo_assets.stages.fetching.fetch import Supply, download_shard, failure_of
from molmo_assets.stages.fetching.listing import chosen_packages, listed_packages
from molmo_assets.stages.job import Shard
from molmo_assets.stages.plan import choice_fingerprints
from molmo_assets.stages.receipts import Outcome, Receipt, Stamp, Step, by_content
from molmo_assets.stages.rejections import Rejections
from molmo_assets.stages.running import fits_some_shard, run_stage
from molmo_assets.stages.selecting.choosing import Chooser
from molmo_assets.stages.selecting.scouting import finds_more_on_disk, scout_packages
from molmo_assets.stages.upgrading.shards import upgrade_shard


def scout_shard(supply: Supply, shard: Shard) -> Receipt:
    job, was_disordered = supply.job, supply.job.disorder_mark(shard).exists()
    receipt = run_stage(
        job, shard, "scouted", lambda step: (_as_picked if job.picks else _by_filter)(supply, shard, step)
    )
    if job.disorder_mark(shard).exists() != was_disordered and not job.picks:
        # The mark is part of the fingerprint, so that other recipes choose again too.
        return replace(scout_shard(supply, shard), counts=receipt.counts, reused=False)
    return receipt


def download_chosen(supply: Supply, shard: Shard) -> Receipt:
    """`downloaded`, which also puts the choice right if the packages hold more than scouting saw."""
    upgrade_shard(supply, shard)  # First, since it may find that files which were removed are needed again.
    job, receipt = supply.job, download_shard(supply, shard)
    if not receipt.reused:
        upgrade_shard(supply, shard)
    # Any recipe's download may show it, and the others then choose again.
    has_more = job.scouted_file(shard).exists() and finds_more_on_disk(job, shard, chosen_packages(job, shard))
    if has_more and job.recipe.select.is_used and not job.picks:
        scout_shard(supply, shard)
        receipt = download_shard(supply, shard)
        return replace(receipt, counts=receipt.counts | {"bytes_fetched": supply.bytes_read}, reused=False)
    return receipt


def _by_filter(supply: Supply, shard: Shard, step: Step) -> Outcome:
    job, chooser, before = supply.job, Chooser(supply.job), supply.bytes_read
    packages = chooser.worth_scouting(shard, listed_packages(job, shard))
    if errors := scout_packages(supply, {shard: packages}, chooser):
        raise failure_of(errors[shard])
    findings = Findings(job.scouted_file(shard), SCOUTED)
    found = chooser.candidates(shard, findings, packages)
    episodes = [row["episode_id"] for rows in found.by_package.values() for row in rows]
    if found.misfits and not episodes and not fits_some_shard(job, "scouted", "chosen"):
        raise chooser.misfit(found.misfits[0], found.left_out)
    outcome = _choice(step, list(found.by_package), episodes)
    outcome.counts |= {
        "packages": len(packages),
        "episodes": len(episodes) + found.left_out.counts.total(),
        "bytes": sum(package.size for package in packages if package.name in found.by_package),
        "bytes_fetched": supply.bytes_read - before,
    }
    unreadable = [why for each in packages for why in findings.notes[each.name]["unreadable"]]
    outcome.notes["left_out"] = dict(found.left_out.counts.most_common())
    found.left_out.merge(Rejections.among((), unreadable))
    outcome.notes |= found.left_out.note()
    outcome.outputs |= {findings.path: Stamp()} if packages else {}
    outcome.warnings += [f"{shard.key}: {why}" for why in unreadable]
    return outcome


def _as_picked(supply: Supply, shard: Shard, step: Step) -> Outcome:
    picks = (supply.job.picks or {})[shard.key]
    if "error" in picks:
        raise MolmoAssetsError(f"The selection is incomplete. {picks['error']}")
    outcome = _choice(step, picks["packages"], picks["episodes"])
    packages = (package for package in listed_packages(supply.job, shard) if package.name in picks["packages"])
    outcome.counts["bytes"] = sum(package.size for package in packages)
    return outcome


def _choice(step: Step, packages: list[str], episodes: list[str]) -> Outcome:
    choice = {"packages": sorted(packages), "episodes": sorted(episodes)}
    write_document(step.file("choice.json"), choice)
    counts = {"chosen": len(episodes), "packages_chosen": len(packages)}
    return Outcome(counts, by_content(step.file("choice.json")), {"choice": choice_fingerprints(packages, episodes)})
