"""`select.holdout`: which episodes go to the split `heldout`. It follows from each one's value and the seed alone."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from molmo_assets.catalog.package_table import PackageTable
from molmo_assets.catalog.tables import SCOUTED
from molmo_assets.core.digests import fingerprint
from molmo_assets.engine.job import Job
from molmo_assets.engine.shards import Shard
from molmo_assets.pipeline.selecting.columns import values_in
from molmo_assets.recipe.settings import Select


def is_held_out(select: Select, value: Any) -> bool:
    """No other value has a say, so the source and the quota can grow, and a larger share only adds values."""
    if select.holdout is None or value is None:
        return False
    digits = fingerprint("holdout", select.seed, value)
    return int(digits, 16) / (1 << 4 * len(digits)) < select.holdout.share


def held_out_among(job: Job, shard: Shard, episodes: pa.Table) -> set[str]:
    select = job.recipe.select
    if select.holdout is None or not job.holds_out_of(shard):
        return set()
    values = values_in(job, shard, episodes, select.holdout.by)
    return {episode_id for episode_id, value in values.items() if is_held_out(select, value)}


def held_out_of_chosen(job: Job, shard: Shard, chosen: Iterable[str]) -> list[str]:
    """By what scouting found."""
    if not job.holds_out_of(shard):
        return []
    return sorted(
        held_out_among(job, shard, PackageTable(job.paths.scouted_file(shard), SCOUTED).table).intersection(chosen)
    )
