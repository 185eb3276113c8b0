"""`stream_steps`: steps straight from the hub or a folder."""

import io
import logging
import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from molmo_assets.core.episode import Episode, require_cameras
from molmo_assets.core.errors import MISFITS, BadEpisode, Reason, UsageError, suggest
from molmo_assets.core.keys import REPO_ID, ActionKey
from molmo_assets.io.hub.client import Hub
from molmo_assets.sources.molmobot.checks import checked_log, describe_batch
from molmo_assets.sources.molmobot.h5 import Trajectory, open_batch
from molmo_assets.sources.molmobot.houses import FolderHouse, House, HubHouse
from molmo_assets.sources.molmobot.layout import DEPTH_SUFFIX, RELEASE, BatchFile, find_batch_files
from molmo_assets.sources.molmobot.manifest import Release, choose_splits, in_parts, packages_of, require_parts
from molmo_assets.sources.molmobot.source import MolmoBot
from molmo_assets.sources.molmobot.vectors import episode_of
from molmo_assets.validation import checks
from molmo_assets.validation.checks import Rules
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.choice import choose_decoder
from molmo_assets.video.decoders import load_decoder
from molmo_assets.video.depth import check_depth_video
from molmo_assets.video.types import Clip, Decoder

StreamedStep = dict[str, Any]
_T = TypeVar("_T")
_log = logging.getLogger("molmo_assets")
_SKIPS_BEFORE_DOUBT = 20
_RULES = Rules(ignore_shipped_mask=True)
"""The mask that a file has now is applied, whoever wrote it."""


def stream_steps(
    source: str | os.PathLike[str] = RELEASE,
    *,
    config: str | Sequence[str] | None = None,
    split: str = "train",
    revision: str = "main",
    parts: int | Sequence[int] | None = None,
    cameras: str | Sequence[str] | None = None,
    action: ActionKey = "commanded_action",
    alignment: Literal["next", "raw"] = "next",
    shuffle: bool = False,
    seed: int = 0,
    decoder: str = "auto",
) -> Iterator[StreamedStep]:
    """Yields every step of every usable episode, a package at a time, writing nothing to disk.

    A step has `traj_info`, `step`, `action` and `state` (dicts by move group), and an RGB array for each
    camera. `cameras=None` gives every video, with depth as `<camera>_depth` in its stored encoding;
    `cameras=[]` decodes none. `alignment="next"` gives each state the action taken from it, so T - 2
    steps; "raw" gives the T rows as stored. `shuffle` orders the packages by `seed`. Episodes that their
    file's mask rejects are skipped, and so are broken ones, each with a warning in the log.
    `decoder` is auto, pyav, decord, nvdec or decord-gpu; the arrays are in host memory with each.
    """
    for name, given, choices in (("action", action, get_args(ActionKey)), ("alignment", alignment, ("next", "raw"))):
        if given not in choices:
            raise UsageError(f"{name}: '{given}' is not a choice. {suggest(str(given), choices)}")
    if cameras != [] or decoder != "auto":
        _log.info("%s", choose_decoder(decoder).why)
    MolmoBot.at(Path()).self_test()
    choice = _Choice(_listed(config), split, _listed(parts), _listed(cameras), seed if shuffle else None)
    if (folder := Path(source).expanduser()).is_dir():
        houses = _houses_in_folder(folder, choice)
    elif isinstance(source, str) and re.fullmatch(REPO_ID, source):
        houses = _houses_on_hub(source, revision, choice)
    else:
        raise UsageError(f"{source} is neither a folder nor a repo id such as {RELEASE}.")
    return _Streamer(choice.cameras, action, alignment == "raw", decoder).steps(houses)


def _listed(given: _T | Sequence[_T] | None) -> list[_T] | None:
    if given is None:
        return None
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


@dataclass(frozen=True)
class _Choice:
    configs: list[str] | None
    split: str
    parts: list[int] | None
    cameras: list[str] | None
    seed: int | None

    def ordered(self, items: list[_T]) -> list[_T]:
        if self.seed is not None:
            random.Random(self.seed).shuffle(items)
        return items


def _houses_on_hub(repo: str, revision: str, choice: _Choice) -> Iterator[House]:
    hub = Hub(repo)
    release = Release(hub, hub.commit(revision))
    if remark := hub.offline_remark(release.commit):
        _log.warning(remark)
    manifests = {pair: release.manifest(*pair) for pair in release.choose(choice.configs, [choice.split])}
    require_parts(choice.parts, {part for rows in manifests.values() for part in rows["part"].unique().to_pylist()})
    packages = [each for pair, rows in manifests.items() for each in packages_of(in_parts(rows, choice.parts), *pair)]
    shard = cache(release.shard)
    cameras = choice.cameras and [name.removesuffix(DEPTH_SUFFIX) for name in choice.cameras]
    for package in choice.ordered(packages):
        yield HubHouse(shard(package.config, package.split, package.shard_id), package, cameras)


def _houses_in_folder(folder: Path, choice: _Choice) -> Iterator[House]:
    if not (files := list(find_batch_files(folder))):
        raise UsageError(f"{folder} holds no traj*.h5 files. Give a folder that holds houses.")
    pairs = choose_splits({(file.config, file.split) for file in files}, choice.configs, [choice.split], str(folder))
    files = [file for file in files if (file.config, file.split) in pairs]
    require_parts(choice.parts, {file.part for file in files})
    chosen = (file for file in files if choice.parts is None or file.part in choice.parts)
    yield from choice.ordered([FolderHouse(list(held)) for _, held in groupby(chosen, lambda file: file.path.parent)])


class _Streamer:
    def __init__(self, cameras: list[str] | None, action: str, is_raw: bool, decoder_name: str) -> None:
        self.cameras, self.action, self.is_raw = cameras, action, is_raw
        self.decoder_name = decoder_name
        self.has_yielded = False
        self.misfits: list[str] = []
        self.cameras_seen: set[str] = set()

    @cached_property
    def decoder(self) -> Decoder:
        """Loaded by the process that iterates, since CUDA does not survive a fork."""
        return load_decoder(self.decoder_name)

    def steps(self, houses: Iterable[House]) -> Iterator[StreamedStep]:
        for house in houses:
            for file in house.batch_files():
                try:
                    yield from self.of_file(house, file)
                except BadEpisode as why:
                    _log.warning("Skipped an h5 file of %s part %d: %s", file.config, file.part, why)
        self.doubt_the_arguments(after=1)

    def of_file(self, house: House, file: BatchFile) -> Iterator[StreamedStep]:
        (content,) = house.contents([file.path])
        with open_batch(file, None if content is None else io.BytesIO(content)) as batch:
            mask = batch.mask()
            for verdict in describe_batch(batch, _RULES):
                traj = verdict.key.traj
                if mask is None or (traj < len(mask) and mask[traj]):
                    try:
                        if verdict.reason:
                            raise BadEpisode(verdict.reason, str(verdict.detail).partition(": ")[2])
                        yield from self.of_episode(house, batch.trajectory(traj))
                    except BadEpisode as why:
                        self.skip(file, traj, why)

    def skip(self, file: BatchFile, traj: int, why: BadEpisode) -> None:
        sentence = f"{file.config} part {file.part} {file.about(traj, why.sentence)}"
        _log.warning("Skipped (%s) %s", why.reason, sentence)
        if not self.has_yielded and why.reason in (*MISFITS, Reason.VIDEO_MISSING):
            self.misfits.append(sentence)
            self.doubt_the_arguments(after=_SKIPS_BEFORE_DOUBT)

    def doubt_the_arguments(self, after: int) -> None:
        """A misspelt camera must not stream terabytes to yield nothing."""
        if not self.has_yielded and len(self.misfits) >= after:
            for name in (name for name in self.cameras or () if self.cameras_seen and name not in self.cameras_seen):
                raise UsageError(f"cameras: no episode so far has '{name}'. {suggest(name, self.cameras_seen)}")
            raise UsageError(f"No episode so far fits. {self.misfits[0]} Check `cameras`, `action` and `config`.")

    def of_episode(self, house: House, trajectory: Trajectory) -> Iterator[StreamedStep]:
        log = checked_log(trajectory, _RULES, house.has)
        actions = log.actions(self.action)
        clips = self.clips(house, episode_of(log))
        fields, key = trajectory.scene_fields, log.ref
        info = {name: value for name, value in fields.items() if name != "frozen_config"} | {
            "config": trajectory.frozen_config,
            "scene_id": f"part{key.part}_{key.house}",
            "traj_id": f"{key.batch}_ep{key.traj}",
            "episode_id": key.id,
        }
        with ExitStack() as stack:
            frames = {name: stack.enter_context(closing(self.decoder.frames(clip))) for name, clip in clips.items()}
            for step, row in enumerate(log.stored_actions[self.action] if self.is_raw else actions):
                pictures = {name: next(each, None) for name, each in frames.items()}
                for name in (name for name, picture in pictures.items() if picture is None):
                    raise BadEpisode(Reason.VIDEO_DAMAGED, f"{clips[name].label} gives no frame {step}.")
                self.has_yielded = True
                yield {"traj_info": info, "step": step, "action": row, "state": log.qpos[step], **pictures}

    def clips(self, house: House, episode: Episode) -> dict[str, Clip]:
        offered: dict[str, Path] = {}
        for camera in episode.cameras.values():
            offered |= dict(zip((camera.name, camera.name + DEPTH_SUFFIX), camera.videos, strict=False))
        names = list(offered) if self.cameras is None else self.cameras
        self.cameras_seen.update(offered)
        require_cameras(names, offered)
        checks.check_cameras(episode, names)
        for name in names:
            if not house.has(offered[name]):
                raise BadEpisode(Reason.VIDEO_MISSING, f"{Clip(offered[name]).label} does not exist.")
        paths = [offered[name] for name in names]
        clips = dict(zip(names, map(Clip, paths, house.contents(paths)), strict=True))
        for name, clip in clips.items():
            checks.check_frame_count(clip, episode)
            if name.endswith(DEPTH_SUFFIX):
                check_depth_video(clip)
            check_bitstream(clip)
        return clips
