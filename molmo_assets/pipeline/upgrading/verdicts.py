"""An earlier release's verdicts. Where the files are on disk they are judged again, with no picture decoded twice."""

from collections.abc import Sequence

from molmo_assets.catalog.package_table import PackageTable, package_of
from molmo_assets.catalog.tables import EPISODES
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.fetching.listing import chosen_packages
from molmo_assets.pipeline.planning import shard_steps, verdicts_file
from molmo_assets.pipeline.validating import judge_packages, write_verdicts
from molmo_assets.sources.molmobot.layout import DEPTH_SUFFIX
from molmo_assets.sources.packages import Package


def upgrade_verdicts(context: Context, shard: Shard) -> None:
    """The caller has the shard's lock."""
    job, steps = context.job, shard_steps(context.job, shard)
    step = steps["validation_mask"]
    if (receipt := step.receipt()) is None:
        return
    packages, known = chosen_packages(job, shard), PackageTable(verdicts_file(job, shard), EPISODES)
    outdated = known.outdated(packages)
    if outdated and steps["downloaded"].is_done():
        known = judge_packages(context, {shard: packages})[shard]
    elif not step.outdated_receipt():
        return
    elif known.lacking(packages) or _rejected_for_depth(known, outdated):
        return step.forget()
    step.record(write_verdicts(job, shard, step, known), receipt.seconds)


def settled_packages(job: Job, shard: Shard, known: PackageTable, packages: Sequence[Package]) -> set[Package]:
    """Those whose verdicts stand. Files that were removed are fetched again only if that may bring episodes back."""
    outdated = known.outdated(packages)
    removed = set(job.download_log(shard).missing(outdated, job.fetched_cameras)) if not job.is_folder else set()
    due = {*known.lacking(packages), *(set(outdated) - removed), *_rejected_for_depth(known, outdated)}
    return set(packages) - due


def _rejected_for_depth(known: PackageTable, packages: Sequence[Package]) -> list[Package]:
    names = {package_of(row) for row in known.rows(packages) if DEPTH_SUFFIX in (row["detail"] or "")}
    return [package for package in packages if package.name in names]
