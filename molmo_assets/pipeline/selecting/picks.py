"""What `selection` hands to the shards: `Job.picks`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Stamp, by_size_and_time
from molmo_assets.engine.shards import Shard
from molmo_assets.io.documents import write_document


def store_picks(job: Job, picks: Mapping[Shard, Mapping[str, Any]]) -> dict[Path, Stamp]:
    by_key = {shard.key: own for shard, own in picks.items()}
    for split in {shard.split for shard in job.listed} - {shard.split for shard in picks}:
        # An export needs one partition to be published from, even as empty.
        by_key[next(shard.key for shard in job.listed if shard.split == split)] = {"packages": [], "episodes": []}
    write_document(job.state / "picks.json", {"fingerprint": job.selection_wanted, "shards": by_key})
    return by_size_and_time(job.state / "picks.json")
