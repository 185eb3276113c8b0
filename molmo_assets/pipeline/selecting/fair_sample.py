"""Scouts across all of a source: a fair sample of its packages, or every one."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain

from rich.filesize import decimal

from molmo_assets.catalog.columns import column_fields
from molmo_assets.catalog.package_table import PackageTable
from molmo_assets.catalog.sql import Filter
from molmo_assets.catalog.tables import SCOUTED
from molmo_assets.core.digests import fingerprint
from molmo_assets.engine.job import Job, source_fingerprint
from molmo_assets.engine.shards import Shard, Wanted
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.hub.client import OutOfReach
from molmo_assets.pipeline.fetching.fetch import Context
from molmo_assets.pipeline.fetching.listing import every_package, in_batches
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.selecting.hints import values_that_exist
from molmo_assets.pipeline.selecting.sampling import PackageRef, in_fair_order
from molmo_assets.pipeline.selecting.saved import SavedCatalog
from molmo_assets.pipeline.selecting.scouting import PACKAGES_LOCKED, scout_packages

FAIR_SAMPLE = 500
"""Packages. So many miss a filter that one in a hundred would match less than once in a hundred times."""
FIRST_ROUND = 4
_PACKAGES_IN_A_ROW = 512
_IDENTIFYING = {"episode_id", "house", "package", "h5", "shard_id", "object_id", "receptacle_id", "content_hash"}
"""A filter on these is meant to match few, so a sample says nothing about it."""


def worth_scouting(job: Job, episode_filter: EpisodeFilter) -> list[PackageRef]:
    return [(shard, each) for shard, own in every_package(job) for each in episode_filter.worth_scouting(shard, own)]


def scout_across(
    context: Context, package_refs: Iterable[PackageRef], episode_filter: EpisodeFilter, *, keeps_heads: bool = True
) -> list[str]:
    """Takes the shards' locks itself. Returns the errors."""
    batches = in_batches(package_refs, PACKAGES_LOCKED, 1 << 62)
    return [
        error for each in batches for error in _scout_locked(context, each, episode_filter, keeps_heads=keeps_heads)
    ]


def scout_everything(context: Context) -> dict[str, int]:
    """`catalog scout`. A shard that fails does not stop the others."""
    job, errors = context.job, list[str]()
    episode_filter, done, total = EpisodeFilter(job), 0, sum(shard.packages for shard in job.listed)
    package_refs = ((shard, each) for shard, own in every_package(job) for each in own)
    for batch in in_batches(package_refs, _PACKAGES_IN_A_ROW, 1 << 62):
        errors += _scout_locked(context, batch, episode_filter, keeps_heads=False)
        done += sum(map(len, batch.values()))
        context.progress.say(f"[{done:,}/{total:,}] packages, {decimal(context.bytes_read)} fetched")
    if errors:
        raise context.failure(errors)
    return {"shards": len(job.listed), "packages": total, "bytes_fetched": context.bytes_read}


def _scout_locked(context: Context, batch: Wanted, episode_filter: EpisodeFilter, *, keeps_heads: bool) -> list[str]:
    with context.job.locks(batch):
        return list(chain(*scout_packages(context, batch, episode_filter, keeps_heads=keeps_heads).values()))


def tries_its_filter(job: Job) -> bool:
    """A source that is no larger than the sample is simply scouted."""
    select = job.recipe.select
    if select.where is None or select.rare or sum(each.packages for each in job.listed) <= FAIR_SAMPLE:
        return False
    return _IDENTIFYING.isdisjoint(Filter(select.where, column_fields(job.fingerprints.column_code)).columns)


def why_nothing_matches(context: Context) -> str | None:
    """Scouts only until the first match, and all of that serves the run. The caller has no shard's lock."""
    job = context.job
    if not tries_its_filter(job):
        return None
    tried = fingerprint(job.recipe.select.where, source_fingerprint(job.recipe), *job.fingerprints.catalog)
    # Without the hub there is no fair sample, and the shards that are on disk go on.
    with suppress(OutOfReach), job.home.lock(f"recipes/{job.recipe.name}/sample"):
        if read_document(mark := job.state / "matched.json") == {"filter": tried}:
            return None
        episode_filter = EpisodeFilter(job)
        if not _is_known_to_match(job, episode_filter):
            sample = in_fair_order(job, worth_scouting(job, episode_filter))[:FAIR_SAMPLE]
            start = 0
            while more := sample[start : 2 * start + FIRST_ROUND]:
                if errors := scout_across(context, more, episode_filter):
                    context.progress.say(f"Some of the sample for `select.where` cannot be read: {errors[0]}")
                if any(_matches(job, episode_filter, shard) for shard in {shard for shard, _ in more}):
                    break
                start += len(more)
            else:
                return _verdict(job, episode_filter, sample)
        write_document(mark, {"filter": tried})
    return None


def _is_known_to_match(job: Job, episode_filter: EpisodeFilter) -> bool:
    saved = SavedCatalog(job)
    for shard in job.listed:
        saved.adopt_with_lock(shard)
        if _matches(job, episode_filter, shard):
            return True
    return False


def _matches(job: Job, episode_filter: EpisodeFilter, shard: Shard) -> bool:
    file = job.paths.scouted_file(shard)
    return file.exists() and bool(episode_filter.matches(shard, PackageTable(file, SCOUTED)))


def _verdict(job: Job, episode_filter: EpisodeFilter, sample: Sequence[PackageRef]) -> str | None:
    """None if too little could be read, which the stages will then explain."""
    packages = episodes = 0
    for shard, own in next(in_batches(sample, FAIR_SAMPLE, 1 << 62), {}).items():
        scouted = PackageTable(job.paths.scouted_file(shard), SCOUTED)
        known = set(own).difference(episode_filter.unscouted(shard, scouted, own))
        packages, episodes = packages + len(known), episodes + len(scouted.rows(known))
    if not episodes or 2 * packages < FAIR_SAMPLE:
        return None
    return (
        f"{job.recipe.label} stopped early: `select.where` matches none of the {episodes:,} episodes in a fair sample "
        f"of {packages:,} packages.{values_that_exist(job)}\n"
        "Correct the filter. If it is right, `select.rare: true` searches all of the source."
    )
