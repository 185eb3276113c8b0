"""The two tasks of an export that run in workers: converting an episode, and packing samples."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from molmo_assets.digests import Checksum, checksum_of, fingerprint
from molmo_assets.episode import Episode
from molmo_assets.errors import MolmoAssetsError, explaining_os_errors
from molmo_assets.formats.base import Pack, Sample
from molmo_assets.formats.grouping import Kind, group_folder
from molmo_assets.formats.registry import load_format
from molmo_assets.formats.scratch import Scratch
from molmo_assets.formats.take import Footage, Take
from molmo_assets.quality.self_test import require_working_readers
from molmo_assets.quality.summary import Summaries, Summary
from molmo_assets.recipe.settings import Export
from molmo_assets.recipe.values import Cameras, cameras_for
from molmo_assets.robots import UNKNOWN_ROBOT
from molmo_assets.source.episodes import read_episode
from molmo_assets.source.layout import BatchFile
from molmo_assets.source.radym.layout import ClipFile

_UNNAMED = "@content@"


@dataclass(frozen=True)
class Conversion:
    file: BatchFile
    traj: int
    exports: Sequence[tuple[Export, Path]]
    """Each with its scratch folder."""
    cameras: Cameras | None
    """The recipe's own, for an export that names none."""
    cache: Path
    decoder: str = "auto"
    robot: str | None = None
    """The name for a robot that is not recognised."""


@dataclass(frozen=True)
class Converted:
    kind: Kind
    group: str
    samples: list[Sample]
    stats: Summaries
    filled_rows: int
    losses: set[str]


def convert_episode(task: Conversion) -> list[Converted | MolmoAssetsError]:
    """A result for each export. One export's error is not another's."""
    require_working_readers(of_radym=isinstance(task.file, ClipFile))
    try:
        with explaining_os_errors(task.file.path):
            with_points = any(load_format(export).needs_image_points for export, _ in task.exports)
            episode = read_episode(task.file, task.traj, task.cameras, with_points=with_points)
    except MolmoAssetsError as error:
        return [error] * len(task.exports)
    footage = Footage(is_shared=len(task.exports) > 1, decoder=task.decoder)
    return [_convert(episode, export, folder, task, footage) for export, folder in task.exports]


def take_for(
    episode: Episode, export: Export, fetched: Cameras | None, footage: Footage, robot: str | None = None
) -> Take:
    cameras = cameras_for(export.cameras, episode.robot) or cameras_for(fetched, episode.robot)
    if robot and episode.robot == UNKNOWN_ROBOT:
        episode = replace(episode, robot=robot)
    return load_format(export).take(episode, cameras, footage)


def _convert(
    episode: Episode, export: Export, folder: Path, task: Conversion, footage: Footage
) -> Converted | MolmoAssetsError:
    try:
        with explaining_os_errors(folder), closing(Scratch(folder / episode.key.id, task.cache)) as scratch:
            take = take_for(episode, export, task.cameras, footage, task.robot)
            samples = load_format(export).convert(take, scratch)
    except MolmoAssetsError as error:
        return error
    return converted(take, export, samples)


def converted(take: Take, export: Export, samples: list[Sample]) -> Converted:
    actions = take.action.values[:: take.stride if load_format(export).strides_actions else 1]
    vectors = {"action": actions, "state": take.state.values[:: take.stride]} if take.has_actions else {}
    stats = Summaries({name: Summary.of(values) for name, values in vectors.items()} | take.more_stats.by_name)
    return Converted(
        Kind.of(take), group_folder(take, export.group_by), samples, stats, take.action.filled_rows, take.losses
    )


@dataclass(frozen=True)
class Packing:
    export: Export
    samples: Sequence[Sample]
    stem: str
    staging: Path


@dataclass(frozen=True)
class Staged:
    pack: Pack
    files: dict[str, tuple[Path, Checksum]]
    """By final name: where the file waits."""


def pack_samples(task: Packing) -> Staged:
    """Puts a hash of the content into the files' names, so that a published name never changes its bytes."""
    with explaining_os_errors(task.staging):
        shutil.rmtree(task.staging, ignore_errors=True)
        pack = load_format(task.export).pack(task.samples, task.staging, f"{task.stem}-{_UNNAMED}")
        written = [(path, checksum_of(path)) for path in map(task.staging.joinpath, pack.files)]
    tag = fingerprint([checksum for _, checksum in written])[:8]
    named = orjson.dumps([pack.files, pack.homes, pack.facts]).replace(_UNNAMED.encode(), tag.encode())
    pack = Pack(*orjson.loads(named))
    return Staged(pack, dict(zip(pack.files, written, strict=True)))
