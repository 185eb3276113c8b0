"""What the pipeline fetches and judges at once, in any source: a package."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from molmo_assets.core.errors import MolmoAssetsError, UsageError

SPLITS = ("train", "val", "test")
HELDOUT = "heldout"
"""The split of the exports that `select.holdout` fills. No source has it."""


def split_folder(config: str, part: int, split: str) -> PurePosixPath:
    return PurePosixPath(config, f"part{part}", split)


def shard_key(config: str, split: str, shard_id: int) -> str:
    return f"{config}/{split}/{shard_id:05d}"


@dataclass(frozen=True, slots=True)
class Package:
    """A house or an episode on the hub, or an entry of a folder. Other parts use the same `path` again."""

    config: str
    split: str
    path: str
    shard_id: int
    offset: int
    size: int
    inflated_size: int
    """Only an estimate: the tar's size in some rows, the files' in others."""
    part: int

    @property
    def name(self) -> str:
        return f"part{self.part}/{self.path}"

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def folder(self) -> PurePosixPath:
        return split_folder(self.config, self.part, self.split)


def natural_order(name: str) -> list[tuple[int, str]]:
    """Sorts `house_2` before `house_10`."""
    return [(int(piece), "") if piece.isdecimal() else (-1, piece) for piece in re.split(r"(\d+)", name)]


class PackageFault(MolmoAssetsError):
    """One package cannot be had, which says nothing about the others of its shard."""

    def __init__(self, label: str, cause: str, *, is_damage: bool = False) -> None:
        remedy = "Run again; if it persists, report it" if is_damage else "Nothing of it was kept; report it"
        super().__init__(f"{label} {cause}. {remedy} to the repo's owners.")
        self.is_damage = is_damage
        """Whether a second download could mend it."""


class Unsettled(UsageError):
    """A folder that is still being written."""


class NotOffered(UsageError):
    """The source lacks what was asked for. `key` is the recipe's key for it."""

    def __init__(self, key: str, sentence: str) -> None:
        super().__init__(sentence)
        self.key = key
