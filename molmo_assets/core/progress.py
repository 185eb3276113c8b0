"""How long-running work reports on itself, without knowing who is watching."""

from collections.abc import Mapping
from typing import Literal

Unit = Literal["bytes", "episodes", "files", "packages"]


class Progress:
    """Reports nothing; the command line draws bars instead. `advance` may be called from any thread."""

    def begin(self, activity: str, total: int, unit: Unit) -> None:
        pass

    def advance(self, amount: int = 1) -> None:
        pass

    def of_shard(self, key: str) -> "Progress":
        """For the work on one of several shards in flight."""
        return self

    def begin_shards(self, weights: Mapping[str, int], unit: str = "shards") -> None:
        """By key, each shard's share of the time. A selection's batches stand in for shards."""

    def end_shard(self, key: str, *, succeeded: bool) -> None:
        pass

    def say(self, sentence: str) -> None:
        pass
