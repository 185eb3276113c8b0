"""The two tasks of an export that run in workers: converting an episode, and packing samples."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from molmo_assets.episode import Episode
from molmo_assets.errors import BadEpisode, explaining_os_errors
from molmo_assets.files import fingerprint, sha256_of
from molmo_assets.formats.base import Pack, Sample, Take
from molmo_assets.formats.grouping import Kind, group_folder
from molmo_assets.formats.registry import load_format
from molmo_assets.formats.scratch import Scratch
from molmo_assets.quality.summary import Summaries, Summary
from molmo_assets.recipe.settings import Cameras, Export, cameras_for
from molmo_assets.source.h5 import open_batch
from molmo_assets.source.layout import BatchFile
from molmo_assets.vectors import action_vectors, state_vectors
from molmo_assets.video.container import probe
from molmo_assets.video.decoder import Clip

_UNNAMED = "@content@"


@dataclass(frozen=True)
class Conversion:
    file: BatchFile
    traj: int
    export: Export
    cameras: Cameras | None
    """The recipe's own, for an export that names none."""
    scratch: Path


@dataclass(frozen=True)
class Converted:
    kind: Kind
    group: str
    samples: list[Sample]
    stats: Summaries
    filled_rows: int


def convert_episode(task: Conversion) -> Converted | BadEpisode:
    try:
        with explaining_os_errors(task.scratch):
            with open_batch(task.file) as batch:
                episode = batch.trajectory(task.traj).episode()
            take = _take(episode, task.export, task.cameras)
            with closing(Scratch(task.scratch / episode.key.id)) as scratch:
                samples = load_format(task.export).convert(take, scratch)
    except BadEpisode as why:
        return why
    stats = Summaries({"action": Summary.of(take.action.values), "state": Summary.of(take.state.values)})
    return Converted(Kind.of(take), group_folder(take, task.export.group_by), samples, stats, take.action.filled_rows)


def _take(episode: Episode, export: Export, fetched: Cameras | None) -> Take:
    cameras = episode.choose_cameras(cameras_for(export.cameras, episode.robot) or cameras_for(fetched, episode.robot))
    fps = episode.scene.fps or probe(Clip(cameras[0].video)).fps
    return Take(episode, cameras, fps, action_vectors(episode, export.action), state_vectors(episode, export.state))


@dataclass(frozen=True)
class Packing:
    export: Export
    samples: Sequence[Sample]
    stem: str
    staging: Path


@dataclass(frozen=True)
class Staged:
    pack: Pack
    files: dict[str, tuple[Path, int, str]]
    """By final name: where the file waits, its size and its SHA-256."""


def pack_samples(task: Packing) -> Staged:
    """Puts a hash of the content into the files' names, so that a published name never changes its bytes."""
    with explaining_os_errors(task.staging):
        shutil.rmtree(task.staging, ignore_errors=True)
        pack = load_format(task.export).pack(task.samples, task.staging, f"{task.stem}-{_UNNAMED}")
        written = [(path, path.stat().st_size, sha256_of(path)) for path in map(task.staging.joinpath, pack.files)]
    tag = fingerprint([checksum for _, _, checksum in written])[:8]
    files, homes, facts = orjson.loads(
        orjson.dumps([pack.files, pack.homes, pack.facts]).replace(_UNNAMED.encode(), tag.encode())
    )
    return Staged(replace(pack, files=files, homes=homes, facts=facts), dict(zip(files, written, strict=True)))
