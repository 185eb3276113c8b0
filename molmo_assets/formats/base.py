"""The interface of a format: convert an episode, pack samples into files, finish the folder, check it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from molmo_assets.digests import Checksum
from molmo_assets.episode import Camera, Episode
from molmo_assets.errors import BadEpisode, Reason, UsageError
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.formats.take import Footage, Take, View
from molmo_assets.quality.summary import Summaries
from molmo_assets.recipe.settings import Export
from molmo_assets.vectors import RELATIVE_KEYS, Vectors, action_vectors, state_vectors
from molmo_assets.video.container import probe
from molmo_assets.video.decoder import Clip
from molmo_assets.video.framing import Framing

PRIVATE_FOLDER = ".shards"
"""For files that only `finish` gives their public names. export.json leaves it out."""


@dataclass(frozen=True)
class Sample:
    key: str
    """Unique in the export, and without a dot."""
    members: Blob
    """From `Scratch.put_members`."""
    bucket: str = ""
    """Samples share a file only with others of their bucket."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Small JSON values that `pack` or `finish` will need."""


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
    """A pack as `finish` meets it again."""

    bucket: str
    facts: dict[str, Any]
    samples: list[dict[str, Any]]
    """Each sample's `facts`, with its `key` and `episode_id`."""


@dataclass(frozen=True)
class Group:
    """Episodes of one robot, action layout and camera set, which share a folder."""

    folder: Path
    title: str
    split: str
    kind: Mapping[str, Any]
    """`robot`, `cameras`, `action_names`, `state_names` and `fps` (a list)."""
    attribution: Mapping[str, str | None]
    stats: Summaries
    packs: Callable[[], Iterator[Packed]]
    checksum_of: Callable[[str], Checksum]
    """Of a file that `pack` wrote."""


@dataclass(frozen=True)
class Finished:
    files: dict[str, Checksum | None] = field(default_factory=dict)
    """What `finish` wrote, relative to the group's folder; with its checksum, if that is known."""
    facts: dict[str, Any] = field(default_factory=dict)
    """For export.json."""
    warnings: list[str] = field(default_factory=list)
    places: dict[str, tuple[str, int]] = field(default_factory=dict)
    """By sample key, where `finish` numbers the episodes: the public file and the episode's index."""


@dataclass(frozen=True)
class Check:
    """A piece of `verify` that can run in a worker."""

    files: Sequence[Path]
    run: Callable[[], None]
    """Reads those files as the trainer would, and raises Mismatch if they would mislead it."""


class Mismatch(Exception):
    pass


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Mismatch(f"{what} is {str(found)[:120]}, but should be {str(wanted)[:120]}")


class Format(ABC):
    keys: ClassVar[frozenset[str]]
    """The export keys that it takes, beyond those that every format does."""
    conventions: ClassVar[Mapping[str, str]]
    one_fps: ClassVar[bool] = False
    """Whether all episodes in a folder must have the same frame rate."""
    strides_actions: ClassVar[bool] = True
    """Whether `frame_stride` drops actions along with their frames."""
    needs_image_points: ClassVar[bool] = False
    scanned: ClassVar[str | None] = None
    """A pattern for the files that a trainer finds by looking, and so would read even if they are not ours."""

    def __init__(self, settings: Export) -> None:
        """Raises UsageError, starting with the key at fault, for settings that it cannot follow."""
        self.settings = settings
        if self.strides_actions and settings.frame_stride > 1 and settings.action in RELATIVE_KEYS:
            raise UsageError("frame_stride: it would drop steps of a relative action. Use an absolute `action`.")

    @property
    def decodes(self) -> bool:
        """Whether converting decodes whole videos, and so gains from doing it beside another export."""
        settings = self.settings
        reshapes = settings.resize or settings.crop or settings.frame_stride > 1
        return bool(reshapes or settings.video == "transcode" or settings.depth or settings.latents)

    def take(self, episode: Episode, cameras: Sequence[str] | None, footage: Footage) -> Take:
        """Decodes nothing, so it also serves to find settings that do not fit before any work."""
        views = [
            self.view(episode, camera, footage, self.settings.resize) for camera in episode.choose_cameras(cameras)
        ]
        if not views:
            raise BadEpisode(Reason.CAMERA_MISSING, "it has no cameras.")
        if self.settings.depth and not any(view.camera.has_depth for view in views):
            views[0].require_depth()
        if not episode.stored_actions:
            nothing = Vectors(np.empty((episode.steps, 0)), (), ())
            loses_flow = self.settings.frame_stride > 1 and any(view.camera.flow for view in views)
            losses = {"Flow is left out, since it is not known across the frames that frame_stride skips."}
            return Take(episode, views, nothing, nothing, losses=losses if loses_flow else set())
        action, state = action_vectors(episode, self.settings.action), state_vectors(episode, self.settings.state)
        return Take(episode, views, action, state, losses={*action.warnings, *state.warnings})

    def view(self, episode: Episode, camera: Camera, footage: Footage, resize: tuple[int, int] | None) -> View:
        settings = self.settings
        multiple = 8 if settings.latents else 2
        video = probe(Clip(camera.video))
        framing = Framing.of(video, settings.crop, resize, multiple)
        return View(camera, framing, range(0, episode.steps, settings.frame_stride), footage, video.is_trimmed)

    @abstractmethod
    def convert(self, take: Take, scratch: Scratch) -> list[Sample]:
        """Runs in a worker, once for each episode. Raises BadEpisode to leave the episode out."""

    @abstractmethod
    def pack(self, samples: Sequence[Sample], folder: Path, stem: str) -> Pack:
        """Runs in a worker, on up to `samples_per_file` samples of one bucket. `stem` is unique to the call."""

    @abstractmethod
    def finish(self, group: Group) -> Finished:
        """Writes what lists the whole folder. It never opens a video."""

    def cautions(self, folder: Path, group: Mapping[str, Any]) -> list[str]:
        """What `verify` should say of a folder whose files are all as they were written."""
        return []

    @abstractmethod
    def checks(self, folder: Path, group: Mapping[str, Any], episodes: Sequence[Mapping[str, Any]]) -> Iterator[Check]:
        """`group` is the folder's entry in export.json, and `episodes` its rows in episodes.parquet."""
