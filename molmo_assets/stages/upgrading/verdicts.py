"""An earlier release's verdicts. Where the files are on disk they are judged again, with no picture decoded twice."""

from collections.abc import Sequence

from molmo_assets.catalog.findings import Findings, package_of
from molmo_assets.catalog.tables import EPISODES
from molmo_assets.source.layout import DEPTH_SUFFIX, Package
from molmo_assets.stages.fetching.fetch import Supply
from molmo_assets.stages.fetching.listing import chosen_packages
from molmo_assets.stages.job import Job, Shard
from molmo_assets.stages.plan import shard_steps, verdicts_file
from molmo_assets.stages.validating.validate import judge_packages, write_verdicts


def upgrade_verdicts(supply: Supply, shard: Shard) -> None:
    """The caller has the shard's lock."""
    job, steps = supply.job, shard_steps(supply.job, shard)
    step = steps["validation_mask"]
    if (receipt := step.receipt()) is None:
        return
    packages, findings = chosen_packages(job, shard), Findings(verdicts_file(job, shard), EPISODES)
    outdated = findings.outdated(packages)
    if outdated and steps["downloaded"].is_done():
        findings = judge_packages(job, {shard: packages}, supply.executor, supply.progress)[shard]
    elif not step.outdated_receipt():
        return
    elif findings.lacking(packages) or _rejected_for_depth(findings, outdated):
        return step.forget()
    step.record(write_verdicts(job, shard, step, findings), receipt.seconds)


def settled_packages(job: Job, shard: Shard, findings: Findings, packages: Sequence[Package]) -> set[Package]:
    """Those whose verdicts stand. Files that were removed are fetched again only if that may bring episodes back."""
    outdated = findings.outdated(packages)
    removed = set(job.ledger(shard).missing(outdated, job.fetched_cameras)) if not job.is_folder else set()
    due = {*findings.lacking(packages), *(set(outdated) - removed), *_rejected_for_depth(findings, outdated)}
    return set(packages) - due


def _rejected_for_depth(findings: Findings, packages: Sequence[Package]) -> list[Package]:
    names = {package_of(row) for row in findings.rows(packages) if DEPTH_SUFFIX in (row["detail"] or "")}
    return [package for package in packages if package.name in names]
