"""The tasks of an export that run in workers: converting an episode, and packing samples."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import orjson

from molmo_assets.core.digests import Checksum, checksum_of, fingerprint
from molmo_assets.core.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.core.keys import EpisodeRef
from molmo_assets.core.stats import Summaries, Summary
from molmo_assets.core.user_code import UserCode
from molmo_assets.formats.base import Pack, Part, Sample
from molmo_assets.formats.grouping import EpisodeSchema, group_folder
from molmo_assets.formats.registry import load_format
from molmo_assets.formats.scratch import Scratch
from molmo_assets.io.checksums import damage_in
from molmo_assets.recipe.settings import Export
from molmo_assets.recipe.values import Cameras, cameras_for
from molmo_assets.sources.base import Source
from molmo_assets.transforms.chain import transformed, with_robot
from molmo_assets.transforms.views import ExportedEpisode, FrameCache

_UNNAMED = "@content@"


@dataclass(frozen=True)
class Conversion:
    source: Source
    ref: EpisodeRef
    exports: Sequence[tuple[Export, Path]]
    """Each with its scratch folder."""
    cameras: Cameras | None
    """The recipe's own, for an export that names none."""
    cache: Path
    decoder: str = "auto"
    robot: str | None = None
    """The name for a robot that is not recognised."""
    transforms: Sequence[UserCode] = ()

    def read(self) -> Callable[[Export, FrameCache], ExportedEpisode]:
        """Reads and transforms the episode once, and gives the function that prepares it for an export."""
        stored = self.source.episode(self.ref)
        episode = transformed(with_robot(stored, self.robot), self.transforms)

        def prepare(export: Export, frame_cache: FrameCache) -> ExportedEpisode:
            cameras = cameras_for(export.cameras, stored.robot) or cameras_for(self.cameras, stored.robot)
            return load_format(export).prepare(episode, cameras, frame_cache)

        return prepare


@dataclass(frozen=True)
class Converted:
    kind: EpisodeSchema
    group: str
    samples: list[Sample]
    stats: Summaries
    filled_rows: int
    dropped_fields: set[str]
    as_exported: dict[str, int | str | None]
    """The columns of its row that a transform may have changed."""


def convert_episode(task: Conversion, frame_cache: FrameCache | None = None) -> list[Converted | MolmoAssetsError]:
    """A result for each export. One export's error is not another's."""
    task.source.self_test()
    try:
        with explaining_os_errors(task.ref.path):
            prepare = task.read()
    except MolmoAssetsError as error:
        return [error] * len(task.exports)
    frame_cache = frame_cache or FrameCache(is_shared=len(task.exports) > 1, decoder=task.decoder)

    def convert(export: Export, folder: Path) -> Converted | MolmoAssetsError:
        try:
            with explaining_os_errors(folder), closing(Scratch(folder / task.ref.id, task.cache)) as scratch:
                exported = prepare(export, frame_cache)
                return converted(exported, export, load_format(export).convert(exported, scratch))
        except MolmoAssetsError as error:
            return error

    return [convert(*each) for each in task.exports]


def converted(exported: ExportedEpisode, export: Export, samples: list[Sample]) -> Converted:
    actions = exported.action.values[:: exported.stride if load_format(export).strides_actions else 1]
    vectors = {"action": actions, "state": exported.state.values[:: exported.stride]} if exported.has_actions else {}
    stats = Summaries({name: Summary.of(values) for name, values in vectors.items()} | exported.more_stats.by_name)
    return Converted(
        EpisodeSchema.of(exported),
        group_folder(exported, export.group_by),
        samples,
        stats,
        exported.action.filled_rows,
        exported.dropped_fields,
        {
            "steps": len(exported.episode) + len(exported.episode.last_frames),
            "frames": len(exported.episode),
            "instruction": exported.episode.scene.instruction,
        },
    )


@dataclass(frozen=True)
class Packing:
    export: Export
    samples: Sequence[Sample]
    stem: str
    staging: Path


@dataclass(frozen=True)
class Repacking:
    export: Export
    parts: Sequence[Part]
    checksums: Mapping[Path, Checksum]
    """Of the parts' files."""
    stem: str
    staging: Path


@dataclass(frozen=True)
class Staged:
    pack: Pack
    files: dict[str, tuple[Path, Checksum]]
    """By final name: where the file waits."""


def pack_samples(task: Packing) -> Staged:
    return _staged(task, partial(load_format(task.export).pack, task.samples))


def repack_parts(task: Repacking) -> Staged:
    with explaining_os_errors(task.staging):
        for path, checksum in task.checksums.items():
            if not path.exists() or checksum_of(path) != checksum:  # Else damage would get a checksum that fits it.
                raise damage_in(path)
    return _staged(task, partial(load_format(task.export).repack, task.parts))


def _staged(task: Packing | Repacking, write: Callable[[Path, str], Pack]) -> Staged:
    """Puts a hash of the content into the files' names, so that a published name never changes its bytes."""
    with explaining_os_errors(task.staging):
        shutil.rmtree(task.staging, ignore_errors=True)
        pack = write(task.staging, f"{task.stem}-{_UNNAMED}")
        paths = {name: task.staging / name for name in pack.files}
        written = [(paths[name], pack.checksums.get(name) or checksum_of(paths[name])) for name in pack.files]
    tag = fingerprint([checksum for _, checksum in written])[:8]
    named = orjson.dumps([pack.files, pack.sample_files, pack.facts]).replace(_UNNAMED.encode(), tag.encode())
    pack = Pack(*orjson.loads(named))
    return Staged(pack, dict(zip(pack.files, written, strict=True)))
