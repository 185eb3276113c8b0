"""Which shards cannot go on without the hub. They are named at once, and the others are worked on."""

from collections.abc import Sequence

from molmo_assets.catalog.package_table import PackageTable
from molmo_assets.catalog.tables import SCOUTED
from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline.fetching.fetch import address_of
from molmo_assets.pipeline.fetching.listing import every_package
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.pipeline.selecting.filtering import EpisodeFilter
from molmo_assets.pipeline.table import DOWNLOAD
from molmo_assets.sources.packages import Package


def shards_not_on_disk(job: Job, planned: Sequence[ShardPlan]) -> tuple[set[str], MolmoAssetsError | None]:
    """Their keys, and an error that says what to fetch."""
    assert job.recipe.source.repo and job.commit
    hub = Hub(job.recipe.source.repo, token=None, why_offline="Run again when the hub is in reach.")
    due, episode_filter = {each.shard for each in planned if DOWNLOAD.name not in each.done}, EpisodeFilter(job)
    absent = {}
    for shard, listed in every_package(job) if due else ():
        if shard in due and (files := _absent_files(job, hub, episode_filter, shard, listed)):
            absent[shard.key] = files
    if not absent:
        return set(), None
    why = hub.explain_absence(job.commit, sorted(set().union(*absent.values())))
    return set(absent), MolmoAssetsError(f"{len(absent):,} of {len(job.shards):,} shards must wait, since {why}")


def _absent_files(job: Job, hub: Hub, episode_filter: EpisodeFilter, shard: Shard, listed: list[Package]) -> set[str]:
    unknown: list[Package] = []
    if job.picks:
        listed = [each for each in listed if each.name in job.picks[shard.key].get("packages", ())]
    elif job.recipe.select.is_used:
        scouted = PackageTable(job.paths.scouted_file(shard), SCOUTED)
        listed = episode_filter.worth_scouting(shard, listed)
        unknown = episode_filter.unscouted(shard, scouted, listed)
        chosen = episode_filter.candidates(shard, scouted, listed).by_package if len(unknown) < len(listed) else {}
        listed = [each for each in listed if each.name in chosen]
    address, files = address_of(job, hub, shard), set[str]()
    for packages, cameras in ((unknown, list[str]()), (listed, job.fetched_cameras)):
        if missing := job.download_log(shard).missing(packages, cameras):
            files.update(job.source.repo.absent_files(address, missing, cameras))
    return files
