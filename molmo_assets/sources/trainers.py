"""A trainer that reads a source's own files, and what the pipeline does to make them ready for it."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from molmo_assets.core.keys import Recording

if TYPE_CHECKING:  # `status` cannot afford them.
    from molmo_assets.core.stats import Summaries
    from molmo_assets.validation.checks import Rules

_BY_SOURCE = {"molmobot": "molmo_assets.sources.molmobot.trainer.folder"}

Lengths = dict[str, int]
"""Steps by the episode's name in its recording."""


@dataclass(frozen=True)
class Preparation:
    file: Recording
    mask: tuple[bool, ...]
    rules: "Rules"
    target: Path
    """The file itself, or its copy in another folder, where its videos are then linked."""


@dataclass(frozen=True)
class Prepared:
    lengths: Lengths
    stats: "Summaries"
    links: list[Path]


class NativeTrainer(ABC):
    """It reads folders of houses, one for each split."""

    index_name: ClassVar[str]
    stats_name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """Of the files in a house that it reads."""

    @abstractmethod
    def prepare(self, task: Preparation) -> Prepared:
        """Runs in a worker."""

    @abstractmethod
    def merge(self, folder: Path, shares: Iterable[Mapping[str, Any]]) -> list[str]:
        """Writes the folder's index and stats from those of its shards, and returns warnings."""

    @abstractmethod
    def indexed(self, folder: Path) -> Container[tuple[Path, int]]:
        """What the folder's index lists: each episode's recording, and its number there."""

    @abstractmethod
    def mask_problem(self, file: Recording, indexed: set[str]) -> str | None:
        """None if the recording's own mask passes exactly those episodes."""

    @abstractmethod
    def commands(self, folders: Sequence[Path]) -> list[str]:
        """That start it on those folders."""


def native_trainer(source_format: str) -> NativeTrainer | None:
    return import_module(_BY_SOURCE[source_format]).Trainer() if source_format in _BY_SOURCE else None


def native_trainers() -> list[NativeTrainer]:
    """For tidying a folder that the recipe may have filled from another source."""
    return [trainer for name in _BY_SOURCE if (trainer := native_trainer(name))]
