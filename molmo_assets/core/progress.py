"""How long-running work reports on itself, without knowing who is watching."""

from typing import Literal

Unit = Literal["bytes", "episodes", "files", "packages"]


class Progress:
    """Reports nothing; the command line draws bars instead. `advance` may be called from any thread."""

    def begin(self, activity: str, total: int, unit: Unit) -> None:
        pass

    def advance(self, amount: int = 1) -> None:
        pass

    def begin_shards(self, total: int) -> None:
        pass

    def end_shard(self, key: str, *, succeeded: bool) -> None:
        pass

    def say(self, sentence: str) -> None:
        pass
