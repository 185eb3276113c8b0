"""A recipe's partitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from molmo_assets.sources.packages import Package, shard_key


@dataclass(frozen=True)
class Shard:
    """A partition: a hub shard, or a bucket of a folder's houses."""

    config: str
    split: str
    id: int
    content: str
    """The shard's hash; empty if the repo lacks the file."""
    size: int
    manifest: str
    """Names the stored copy of the manifest that lists it."""
    rows: str
    """The fingerprint of its manifest rows, in the parts that the recipe chose."""
    packages: int
    bytes: int

    @property
    def key(self) -> str:
        return shard_key(self.config, self.split, self.id)


Wanted = Mapping[Shard, Sequence[Package]]
"""Some packages of some shards."""
