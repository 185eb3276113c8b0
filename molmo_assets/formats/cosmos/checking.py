"""Reads a Cosmos export as Cosmos does: each key's tar apart, paired by position."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np

from molmo_assets.formats import archives
from molmo_assets.formats.base import Check, Mismatch, expect
from molmo_assets.formats.cosmos.layout import EXTENSIONS, loose_path
from molmo_assets.formats.description import PER_PIXEL_KEYS, ListedEpisodes
from molmo_assets.io.tars import open_members
from molmo_assets.recipe.settings import Export
from molmo_assets.video.container import probe
from molmo_assets.video.types import Clip

_Lengths = tuple[int, int]
"""Of an episode's video and of its actions."""


def checks(folder: Path, group: Mapping[str, Any], episodes: ListedEpisodes, settings: Export) -> Iterator[Check]:
    expected = _Expected(len(group["action_names"]), settings.frame_stride)
    always = ["video", "metas", "camera", "action"] if expected.action_width else ["video", "metas", "camera"]
    if settings.layout == "shards":
        yield from _checks_of_tars(folder, group, episodes, expected, always)
        return
    for episode in episodes.to_check():
        lengths = episode["steps"], episode["frames"]
        for key, file in zip(episode["keys"], map(Path, episode["files"]), strict=True):
            if settings.layout == "action":
                videos = [folder / loose_path("video", f"{key}-{name.replace('.', '_')}") for name in group["cameras"]]
                yield Check([folder / file, *videos], partial(expected.check_annotation, folder, file, lengths))
            else:
                paths = {name: folder / loose_path(name, key) for name in EXTENSIONS}
                paths = {name: path for name, path in paths.items() if name in always or path.exists()}
                yield Check(list(paths.values()), partial(expected.check_files, paths, lengths))


def _checks_of_tars(
    folder: Path, group: Mapping[str, Any], episodes: ListedEpisodes, expected: "_Expected", always: list[str]
) -> Iterator[Check]:
    counts: dict[str, dict[str, int]] = defaultdict(dict)
    for file, count in episodes.samples_by_file.items():
        *_, bucket, _, tar = file.split("/")
        counts[bucket][tar] = count
    for wdinfo in map(folder.joinpath, group["wdinfo"]):
        yield Check([wdinfo], partial(_check_wdinfo, wdinfo, counts[wdinfo.parent.name]))
    for file, held in episodes.files_to_check():
        *_, bucket, _, tar = file.split("/")
        paths = {name: folder / bucket / name / tar for name in (*always, *bucket.split("-")[1:])}
        samples = {key: (episode["steps"], episode["frames"]) for key, episode in held}
        yield Check(list(paths.values()), partial(expected.check_tars, paths, samples))


def _check_wdinfo(path: Path, samples_by_tar: Mapping[str, int]) -> None:
    wdinfo = json.loads(path.read_bytes())
    expect("data_list", sorted(wdinfo["data_list"]), sorted(samples_by_tar))
    expect("total_key_count", wdinfo["total_key_count"], sum(samples_by_tar.values()))


class _Expected:
    def __init__(self, action_width: int, stride: int) -> None:
        self.action_width, self.stride = action_width, stride

    def check_tars(self, paths: Mapping[str, Path], samples: Mapping[str, _Lengths]) -> None:
        trees: list[Iterable[Any]] = [samples, *map(open_members, paths.values())]
        for position, (key, *members) in enumerate(zip_longest(*trees)):
            for name, member in zip(paths, members, strict=True):
                if (found := member and member[0]) != f"{key}.{EXTENSIONS[name]}":
                    raise Mismatch(f"{name}/{paths[name].name} has {found} at position {position}, where {key} belongs")
            contents = {name: content for name, (_, content) in zip(paths, members, strict=True)}
            metas = json.load(contents["metas"])
            frames = self.check_sample(key, contents, samples[key])
            expect(f"{key}: nb_frames, height and width", (metas["nb_frames"], metas["height"], metas["width"]), frames)

    def check_annotation(self, folder: Path, file: Path, lengths: _Lengths) -> None:
        stored = json.loads((folder / file).read_bytes())
        frames, steps = (len(range(0, length, self.stride)) for length in lengths)
        shapes = np.shape(stored["state"]), np.shape(stored["continuous_gripper_state"])
        expect("the shapes of its states", shapes, ((steps, 6), (steps,)))
        for path in (video["video_path"] for video in stored["videos"]):
            expect(f"the number of frames in {path}", probe(Clip(folder / path)).frames, frames)

    def check_files(self, paths: Mapping[str, Path], lengths: _Lengths) -> None:
        with ExitStack() as stack:
            contents = {name: stack.enter_context(path.open("rb")) for name, path in paths.items()}
            self.check_sample(paths["video"].stem, contents, lengths)

    def check_sample(self, key: str, contents: Mapping[str, IO[bytes]], lengths: _Lengths) -> tuple[int, int, int]:
        """Of a video it reads the index alone, and of pixels' arrays the header."""
        video, frames = probe(Clip(Path(key)), contents["video"]), len(range(0, lengths[0], self.stride))
        actions = (len(range(0, lengths[1], self.stride)), self.action_width)
        expect(f"{key}: the number of frames", video.frames, frames)
        expect(f"{key}: the camera's shape", np.loadtxt(contents["camera"], ndmin=2).shape, (frames, 11))
        if self.action_width:
            expect(f"{key}: the action's shape", np.load(io.BytesIO(contents["action"].read())).shape, actions)
        shape = frames, video.height, video.width
        for name in contents.keys() & PER_PIXEL_KEYS:
            expect(f"{key}: the {name}'s shape", archives.first_array_shape(contents[name])[:3], shape)
        return shape
