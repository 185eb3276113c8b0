"""The interface of a format: convert an episode, pack samples into files, finish the folder, check it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel

from molmo_assets.core.digests import Checksum
from molmo_assets.core.episode import Camera, Episode
from molmo_assets.core.errors import BadEpisode, Reason, UsageError
from molmo_assets.core.stats import Summaries
from molmo_assets.core.user_code import UserCodeError, explaining_user_code
from molmo_assets.core.vectors import AXES, RELATIVE_KEYS, Vectors
from molmo_assets.formats.description import ListedEpisodes
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.recipe.settings import Export, Settings, options_of
from molmo_assets.transforms.aligning import aligned_state
from molmo_assets.transforms.views import CameraView, ExportedEpisode, FrameCache
from molmo_assets.validation.checks import check_steps
from molmo_assets.video.container import probe
from molmo_assets.video.framing import Framing

PRIVATE_FOLDER = ".shards"
"""For files that only `finish` gives their public names. They lie outside the export, which others may upload."""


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
    sample_files: list[str]
    """For each sample, the one of `files` to look in first."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Small JSON values that `finish` will need."""
    checksums: dict[str, Checksum] = field(default_factory=dict)
    """Of the files that were summed as they were written."""


@dataclass(frozen=True)
class Part:
    """Some samples in a row of a pack, as `repack` meets them again."""

    files: Mapping[str, Path]
    """The pack's, and where they lie."""
    facts: Mapping[str, Any]
    samples: range


@dataclass(frozen=True)
class Packed:
    """A pack as `finish` meets it again."""

    bucket: str
    facts: dict[str, Any]
    samples: int
    sample_facts: Sequence[tuple[dict[str, Any], int]]
    """Its samples' `facts`, each with the number of samples that have them."""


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
    path_of: Callable[[str], Path]
    """Both are of a file that `pack` wrote into PRIVATE_FOLDER."""
    announce: Callable[[Iterable[str]], None]
    """For files that `finish` is about to write and a later one may not, so that an interrupt orphans none."""
    keep_batch: Callable[[str, object, Callable[[], "Finished"]], dict[str, Any]]
    """For files that grow with the export, which `finish` then leaves out of its result. It takes a name, all that the
    files depend on, and what writes them. That is not called while they stand as it left them. Returns its `facts`."""
    is_ordered: bool = False
    """Whether episodes must be numbered in the order of `packs`, whatever was published before."""


@dataclass(frozen=True)
class Finished:
    files: dict[str, Checksum | None] = field(default_factory=dict)
    """What `finish` wrote, relative to the group's folder; with its checksum, if that is known."""
    facts: dict[str, Any] = field(default_factory=dict)
    """For export.json."""
    warnings: list[str] = field(default_factory=list)
    place_of: Callable[[Mapping[str, Any], int], tuple[str, int]] | None = None
    """Where `finish` numbers the episodes: from a pack's facts and a position in it, the public file and the index.
    Those of position 0 must settle the pack's others."""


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


class Format:
    """A plug-in writes `files`. The built-in formats replace the four steps that are built on it, from `convert` on."""

    needs: ClassVar[frozenset[str]] = frozenset()
    """What its source must offer: `actions`, `poses`, or both."""
    Options: ClassVar[type[BaseModel]] = Settings
    """A pydantic model of the export's `options`."""
    keys: ClassVar[frozenset[str]] = frozenset({"depth"})
    """The export keys that it takes, beyond those that every format does."""
    conventions: ClassVar[Mapping[str, str]] = {}
    one_fps: ClassVar[bool] = False
    """Whether all episodes in a folder must have the same frame rate."""
    strides_actions: ClassVar[bool] = True
    """Whether `frame_stride` drops actions along with their frames."""
    scanned: ClassVar[tuple[str, ...]] = ()
    """Patterns for the files that a trainer finds by looking, and so would read even if they are not ours."""
    hub_tag: str | None = None
    """The tag that its reader looks for on the hub."""

    def __init__(self, settings: Export) -> None:
        """Raises UsageError, starting with the key at fault, for settings that it cannot follow."""
        self.settings = settings
        self.options: Any = options_of(self.Options, settings.options, "options")
        if self.strides_actions and settings.frame_stride > 1 and settings.action in RELATIVE_KEYS:
            raise UsageError("frame_stride: it would drop steps of a relative action. Use an absolute `action`.")
        if settings.state == "aligned" and settings.action in AXES:
            raise UsageError(f"state: `aligned` is of joints, and {settings.action} is not. Use `action: joint_pos`.")

    @property
    def decodes(self) -> bool:
        """Whether converting decodes whole videos, and so gains from doing it beside another export."""
        settings = self.settings
        reshapes = settings.resize or settings.crop or settings.frame_stride > 1
        return bool(reshapes or settings.video == "transcode" or settings.depth or settings.latents)

    def prepare(self, episode: Episode, cameras: Sequence[str] | None, frame_cache: FrameCache) -> ExportedEpisode:
        """Decodes nothing, so it also serves to find settings that do not fit before any work."""
        views = [
            self.view(episode, camera, frame_cache, self.settings.resize) for camera in episode.choose_cameras(cameras)
        ]
        if not views:
            raise BadEpisode(Reason.CAMERA_MISSING, "it has no cameras.")
        if self.settings.depth and not any(view.camera.has_depth for view in views):
            views[0].require_depth()
        stride = self.settings.frame_stride
        if not episode.actions:
            nothing = Vectors(np.empty((len(episode), 0)), ())
            loses_flow = any(view.camera.flow and view.skips_frames for view in views)
            dropped = {"Flow is left out, since it is not known across frames that are skipped."}
            return ExportedEpisode(
                episode, views, nothing, nothing, stride, dropped_fields=dropped if loses_flow else set()
            )
        action = chosen_vectors(episode.actions, self.settings.action, "actions", Reason.ACTIONS_MISSING)
        if action.is_relative and stride > 1 and self.strides_actions:
            sentence = "`frame_stride` would drop steps of its relative action. Remove it, or keep actions absolute."
            raise BadEpisode(Reason.ACTIONS_MISSING, sentence)
        is_aligned = self.settings.state == "aligned"
        state = chosen_vectors(
            episode.states, "joints" if is_aligned else self.settings.state, "states", Reason.STATE_MISSING
        )
        state = aligned_state(state, action, episode.robot) if is_aligned else state
        check_steps(episode, {"action": action, "state": state})
        return ExportedEpisode(
            episode, views, action, state, stride, dropped_fields={*action.warnings, *state.warnings}
        )

    def view(
        self, episode: Episode, camera: Camera, frame_cache: FrameCache, resize: tuple[int, int] | None
    ) -> CameraView:
        settings = self.settings
        multiple = 8 if settings.latents else 2
        video = probe(camera.clip())
        framing = Framing.of(video, settings.crop, resize, multiple)
        times = [*episode.frames, *episode.last_frames][:: settings.frame_stride]
        return CameraView(camera, framing, times, episode.video_length, frame_cache, video.is_trimmed)

    def files(self, exported: ExportedEpisode) -> Mapping[str, bytes]:
        """One episode's files, by their path in the export. Each path holds the episode's id."""
        raise NotImplementedError("A format needs the method `files`.")

    def convert(self, exported: ExportedEpisode, scratch: Scratch) -> list[Sample]:
        """Runs in a worker, once for each episode. Raises BadEpisode to leave the episode out."""
        key, name = exported.episode.ref.id, self.settings.format
        with explaining_user_code(name, f"writing {exported.episode.ref.label}"):
            members = {path: scratch.put(content) for path, content in self.files(exported).items()}
        # Without the id, one episode's file would replace another's.
        if not members or any(key not in path or path[0] in "/." or "/." in path for path in members):
            raise UserCodeError(
                f"{name} gave the files {list(members)[:3]} for {exported.episode.ref.label}. Give at least one, each "
                "with `episode.ref.id` in its path, and with no part that starts with / or a dot."
            )
        return [Sample(key, scratch.put_members(members))]

    def pack(self, samples: Sequence[Sample], folder: Path, stem: str) -> Pack:
        """Runs in a worker, on up to `samples_per_file` samples of one bucket. `stem` is unique to the call."""
        files: list[str] = []
        sample_files = []
        for members in (sample.members.members() for sample in samples):
            for name, blob in members.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as file:
                    file.writelines(blob.chunks())
            files += members
            sample_files.append(next(iter(members)))
        return Pack(files, sample_files)

    @property
    def shares_files(self) -> bool:
        """Whether a file holds several episodes. The format then has `repack`."""
        return False

    def repack(self, parts: Sequence[Part], folder: Path, stem: str) -> Pack:
        """Runs in a worker. It gives what `pack` would for those samples."""
        raise NotImplementedError

    def finish(self, group: Group) -> Finished:
        """Writes what lists the whole folder. It never opens a video."""
        return Finished()

    def opening_code(self, folder: Path) -> str:
        """One line of Python that opens a group's folder."""
        return f"import pathlib; files = sorted(pathlib.Path({str(folder)!r}).rglob('*'))"

    def training_command(self, group: Mapping[str, Any]) -> str | None:
        """For a shell in which DATA is the group's folder. None if the format has no public trainer."""
        return None

    def training_notes(self, group: Mapping[str, Any]) -> list[str]:
        """What someone who trains on the group has to know, for its README."""
        return []

    def warnings(self, folder: Path, group: Mapping[str, Any]) -> list[str]:
        """What `verify` should say of a folder whose files are all as they were written."""
        return []

    def checks(self, folder: Path, group: Mapping[str, Any], episodes: ListedEpisodes) -> Iterator[Check]:
        """`group` is the folder's entry in export.json, and `episodes` its rows in episodes.parquet."""
        return iter(())


def chosen_vectors(offered: Mapping[str, Vectors], name: str, kind: str, reason: Reason) -> Vectors:
    if name not in offered:
        raise BadEpisode(reason, f"it has no {kind}/{name}, only {', '.join(offered) or 'none'}.")
    return offered[name]
