"""What only the hub can give. Without it, such shards are named at once, and the others are worked on."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from molmo_assets.core.errors import MolmoAssetsError
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.io.hub.client import Hub
from molmo_assets.pipeline.fetching.fetch import address_of
from molmo_assets.pipeline.fetching.listing import every_package
from molmo_assets.pipeline.forecasting.outlooks import Outlook, survey
from molmo_assets.pipeline.planning import ShardPlan
from molmo_assets.pipeline.selecting.saved import SavedCatalog
from molmo_assets.pipeline.table import DOWNLOAD
from molmo_assets.sources.packages import Package


def needs_the_hub(job: Job, shard: Shard, packages: Sequence[Package], cameras: Collection[str] | None) -> bool:
    """For packages that the home lacks. False if `hf download` seems to have fetched their files."""
    if not packages:
        return False
    address = address_of(job, hub := _unasked_hub(job), shard)
    hub.local = replace(hub.local, only_glances=True)
    return not hub.local.has_any or bool(job.source.repo.absent_files(address, packages, cameras))


def shards_not_on_disk(job: Job, planned: Sequence[ShardPlan]) -> tuple[set[str], MolmoAssetsError | None]:
    """Their keys, and an error that says what to fetch."""
    assert job.commit
    hub, due = _unasked_hub(job), {each.shard for each in planned if DOWNLOAD.name not in each.done}
    absent: dict[str, set[str]] = {}
    for shard, outlook in _outlooks(job, due).items() if due else ():
        for packages, cameras in ((outlook.unknown, list[str]()), (outlook.wanted, job.fetched_cameras)):
            missing = job.download_log(shard).missing(packages, cameras)
            if needs_the_hub(job, shard, missing, cameras):
                files = job.source.repo.absent_files(address_of(job, hub, shard), missing, cameras)
                absent.setdefault(shard.key, set()).update(files)
    if not absent:
        return set(), None
    why = hub.explain_absence(job.commit, sorted(set().union(*absent.values())))
    return set(absent), MolmoAssetsError(f"{len(absent):,} of {len(job.shards):,} shards must wait, since {why}")


def _outlooks(job: Job, due: Collection[Shard]) -> dict[Shard, Outlook]:
    of_due = replace(job, listed=tuple(shard for shard in job.listed if shard in due))
    if not job.picks:
        return survey(of_due, SavedCatalog(job)).outlooks
    return {
        shard: Outlook([each for each in listed if each.name in job.picks[shard.key].get("packages", ())])
        for shard, listed in every_package(of_due)
    }


def _unasked_hub(job: Job) -> Hub:
    return Hub(str(job.recipe.source.repo), token=None, why_offline="Run again when the hub is in reach.")
