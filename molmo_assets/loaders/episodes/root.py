"""One source of an EpisodeDataset, seen as units that can be shuffled."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from molmo_assets.catalog.tables import EPISODES, episode_rows
from molmo_assets.core.episode import Episode
from molmo_assets.core.errors import MolmoAssetsError, Reason
from molmo_assets.core.keys import EpisodeRef, Recording
from molmo_assets.core.user_code import UserCode
from molmo_assets.recipe.values import Cameras
from molmo_assets.sources.base import Source
from molmo_assets.validation.checks import FOR_ANY_RECIPE, Rules

_MASKS = (Reason.SHIPPED_MASK, Reason.EXISTING_MASK)


@dataclass(frozen=True)
class Listed:
    """An episode before it is read."""

    file: Recording
    traj: int
    ticks: int

    @property
    def ref(self) -> EpisodeRef:
        return self.file.key(self.traj)


@dataclass(frozen=True)
class Unlistable:
    """What should have held some episodes, and is damaged."""

    sentence: str
    ticks: int = 1


class Root(ABC):
    name: str
    """For messages."""
    identity: str
    """Changes with its episodes and their order."""
    sizes: NDArray[np.int64]
    """Each unit's ticks."""
    source: Source
    robot: str | None = None
    cameras: Cameras | None = None
    """Those that are on disk, if not all are."""
    transforms: Sequence[UserCode] = ()
    cached_units: int | None = None
    """For a root that is not on a disk: how many units its cache has room for."""
    remedy = "Copy it again"

    @property
    def ticks_per_episode(self) -> float:
        return float(self.sizes.mean())

    @abstractmethod
    def episodes(self, unit: int) -> Sequence[Listed | Unlistable]: ...

    def read(self, listed: Listed) -> Episode:
        return self.source.checked_episode(listed.file, listed.traj)

    @contextmanager
    def holding(self, unit: int) -> Iterator[None]:
        """Its files are on disk during the block, and those that are opened in it stay readable."""
        yield


def listed_in(source: Source, files: Iterable[Recording], where: str | None) -> Iterator[Listed | Unlistable]:
    """The episodes that no mask rejects, and that meet the condition."""
    if where:
        from molmo_assets.catalog.sql import Filter  # DuckDB is slow to import.

        condition = Filter(where)
    for file in files:
        described = source.describe(file, Rules(trusted_masks="rejections"))
        if described.error:
            if described.is_machine_fault:
                raise MolmoAssetsError(f"{file.path.parent.parent}: {described.error}")
            yield Unlistable(f"{file.config}/part{file.part}/{described.error}")
            continue
        verdicts = [each for each in described.episodes if each.reason not in _MASKS]
        if where:
            chosen = condition.matches(pa.Table.from_pylist(list(episode_rows(source.scout(file).verdicts)), EPISODES))
            verdicts = [each for each in verdicts if each.key.id in chosen]
        for each in verdicts:
            if each.valid and each.frames is None:
                each = source.judge(file, each, FOR_ANY_RECIPE, measured=False)
            ticks = max(1, each.frames or 0)
            yield (
                Listed(file, each.key.traj, ticks)
                if each.valid
                else Unlistable(f"{each.key.label}: {each.detail}", ticks)
            )


def spread_over(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced numbers below `count`."""
    chosen = min(count, most)
    return [(2 * place + 1) * count // (2 * chosen) for place in range(chosen)]
