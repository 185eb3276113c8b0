"""The interface of a format: convert an episode, pack samples into files, finish the folder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from molmo_assets.episode import Camera, Episode
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.quality.summary import Summaries
from molmo_assets.recipe.settings import Export
from molmo_assets.vectors import Vectors


@dataclass(frozen=True)
class Take:
    """An episode as one export sees it."""

    episode: Episode
    cameras: Sequence[Camera]
    fps: float
    action: Vectors
    state: Vectors


@dataclass(frozen=True)
class Sample:
    key: str
    """Unique in the export, and without a dot."""
    members: Blob
    """From `Scratch.put_members`."""
    bucket: str = ""
    """Samples share a file only with others of their bucket."""
    camera: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Small JSON values that `finish` will need."""


@dataclass(frozen=True)
class Pack:
    """What one call of `Format.pack` wrote."""

    files: list[str]
    """Relative to the folder that it was given."""
    homes: list[str]
    """For each sample, the one of `files` to look in first."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Small JSON values that `finish` will need."""


@dataclass(frozen=True)
class Packed:
    """A pack and its samples, as `finish` meets them again."""

    bucket: str
    facts: dict[str, Any]
    samples: list[dict[str, Any]]
    """Each sample's `facts`, with its `key`, `episode_id`, `instruction` and `steps`."""


@dataclass(frozen=True)
class Group:
    """Episodes of one robot, action layout and camera set, which share a folder."""

    folder: Path
    kind: Mapping[str, Any]
    """`robot`, `cameras`, `action_names`, `state_names` and `fps` (a list)."""
    stats: Summaries
    packs: Callable[[], Iterator[Packed]]


@dataclass(frozen=True)
class Finished:
    files: list[str]
    """What `finish` wrote, relative to the group's folder."""
    facts: dict[str, Any] = field(default_factory=dict)
    """For export.json."""
    warnings: list[str] = field(default_factory=list)


class Format(ABC):
    one_fps: ClassVar[bool] = False
    """Whether all episodes in a folder must have the same frame rate."""
    keys: ClassVar[frozenset[str]]
    """The export keys that it takes, beyond those that every format does."""
    conventions: ClassVar[Mapping[str, str]]

    def __init__(self, settings: Export) -> None:
        self.settings = settings

    @abstractmethod
    def convert(self, take: Take, scratch: Scratch) -> list[Sample]:
        """Runs in a worker, once for each episode. Raises BadEpisode to leave the episode out."""

    @abstractmethod
    def pack(self, samples: Sequence[Sample], folder: Path, stem: str) -> Pack:
        """Runs in a worker, on up to `samples_per_file` samples of one bucket. `stem` is unique to the call."""

    @abstractmethod
    def finish(self, group: Group) -> Finished:
        """Writes what lists the whole folder. It never opens a video."""
