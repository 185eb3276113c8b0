"""Whether the disks can hold what a run adds."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rich.filesize import decimal

from molmo_assets.core.errors import FatalError, UsageError
from molmo_assets.engine.job import Job
from molmo_assets.io.files import nearest_existing
from molmo_assets.pipeline.fetching.offline import shards_not_on_disk
from molmo_assets.pipeline.forecasting.forecast import Forecast, forecast
from molmo_assets.pipeline.forecasting.outlooks import survey
from molmo_assets.pipeline.forecasting.ranges import Range
from molmo_assets.pipeline.forecasting.rates import assumed_rates
from molmo_assets.pipeline.planning import plan, plan_shard, selection_step
from molmo_assets.pipeline.selecting.saved import SavedCatalog

_MOST_INFLATION = 2


@dataclass(frozen=True)
class Disk:
    folder: Path
    needed: Range
    free: int


def disks_of(job: Job, expected: Forecast, home: Path) -> list[Disk]:
    """A folder of the home may be a link to another disk."""
    by_device: dict[int, dict[Path, Range]] = defaultdict(dict)
    for folder, size in expected.new_bytes.items():
        by_device[_existing(home / folder.relative_to(job.home.root)).stat().st_dev][folder] = size
    disks = []
    for device, sizes in by_device.items():
        needed = Range.sum(sizes.values())
        if not job.recipe.keep_raw:  # Raw files go as the exports grow.
            raw = sizes.get(job.store.raw, Range()).least
            needed = replace(needed, least=max(raw, needed.least - raw))
        folder = home if _existing(home).stat().st_dev == device else next(iter(sizes))
        disks.append(Disk(folder, needed, _free(folder)))
    return disks


def shortages(job: Job, disks: list[Disk]) -> Iterator[str]:
    remedy = "choose fewer episodes, shards or cameras" + ", or set `keep_raw: false`" * (
        job.recipe.keep_raw and not job.is_folder
    )
    for disk in disks:
        least, most, free = (decimal(int(each)) for each in (disk.needed.least, disk.needed.most, disk.free))
        if disk.needed.least > disk.free:
            yield (
                f"{job.recipe.label} cannot fit on the disk: it needs at least {least} more in {disk.folder}, "
                f"and {free} is free. Free some space, use another --home, {remedy}."
            )
        elif disk.needed.most > disk.free:
            yield (
                f"The run may not fit on the disk: it needs {least} to {most} more in {disk.folder}, "
                f"and {free} is free."
            )


def require_room(job: Job) -> None:
    """Refuses only what cannot fit at the low end of its range."""
    recipe, rates = job.recipe, assumed_rates(job.recipe)
    growth = _MOST_INFLATION * (not job.is_folder) + sum(each.bytes.least for each in rates.exports.values())
    folders = job.store.raw, *(job.home.export(recipe.name, each.name) for each in recipe.exports)
    if growth * sum(shard.bytes for shard in job.listed) <= min(map(_free, folders)):
        return
    due = [each for each in plan(job, check_files=False) if each.pending]
    if not due and (not recipe.select.has_picks or selection_step(job).is_done()):
        return
    with suppress(UsageError):  # The stage that meets it says more.
        if not recipe.select.has_picks:
            absent = shards_not_on_disk(job, due)[0] if job.offline_remark else set()
            job = replace(job, listed=tuple(each.shard for each in due if each.shard.key not in absent))
        found = survey(job, SavedCatalog(job))
        plans = {shard: plan_shard(job, shard, foreseen=each.choice) for shard, each in found.outlooks.items()}
        disks = disks_of(job, forecast(job, found, plans, rates), job.home.root)
        if too_small := [each for each in disks if each.needed.least > each.free]:
            raise FatalError("\n".join(shortages(job, too_small)))


def _existing(folder: Path) -> Path:
    return nearest_existing(folder.resolve())


def _free(folder: Path) -> int:
    return shutil.disk_usage(_existing(folder)).free
