"""Reads a Cosmos export as Cosmos does: each key's tar apart, paired by position."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from molmo_assets.formats import archives
from molmo_assets.formats.base import Check, Mismatch, expect
from molmo_assets.formats.cosmos.layout import EXTENSIONS, loose_path
from molmo_assets.formats.description import PER_PIXEL_KEYS
from molmo_assets.io.tars import read_tar
from molmo_assets.recipe.settings import Export
from molmo_assets.video.container import probe
from molmo_assets.video.types import Clip

_Lengths = tuple[int, int]
"""Of an episode's video and of its actions."""


def checks(
    folder: Path, group: Mapping[str, Any], episodes: Sequence[Mapping[str, Any]], settings: Export
) -> Iterator[Check]:
    expected = _Expected(len(group["action_names"]), settings.frame_stride)
    always = ["video", "metas", "camera", "action"] if expected.action_width else ["video", "metas", "camera"]
    held: dict[Path, dict[str, _Lengths]] = defaultdict(dict)
    for episode in episodes:
        for key, file in zip(episode["keys"], episode["files"], strict=True):
            held[Path(file)][key] = episode["steps"], episode["frames"]
    if settings.layout == "action":
        for file, samples in held.items():
            ((key, lengths),) = samples.items()
            videos = [folder / loose_path("video", f"{key}-{name.replace('.', '_')}") for name in group["cameras"]]
            yield Check([folder / file, *videos], partial(expected.check_annotation, folder, file, lengths))
        return
    if settings.layout == "folder":
        for key, lengths in (sample for samples in held.values() for sample in samples.items()):
            paths = {name: folder / loose_path(name, key) for name in EXTENSIONS}
            paths = {name: path for name, path in paths.items() if name in always or path.exists()}
            yield Check(list(paths.values()), partial(expected.check_files, paths, lengths))
        return
    for wdinfo in map(folder.joinpath, group["wdinfo"]):
        root = wdinfo.parent
        own = {file.name: samples for file, samples in held.items() if file.parts[-3] == root.name}
        yield Check([wdinfo], partial(_check_wdinfo, wdinfo, own))
        names = [*always, *root.name.split("-")[1:]]
        for tar, samples in own.items():
            paths = {name: root / name / tar for name in names}
            yield Check(list(paths.values()), partial(expected.check_tars, paths, samples))


def _check_wdinfo(path: Path, tars: Mapping[str, Mapping[str, _Lengths]]) -> None:
    wdinfo = json.loads(path.read_bytes())
    expect("data_list", sorted(wdinfo["data_list"]), sorted(tars))
    expect("total_key_count", wdinfo["total_key_count"], sum(map(len, tars.values())))


class _Expected:
    def __init__(self, action_width: int, stride: int) -> None:
        self.action_width, self.stride = action_width, stride

    def check_tars(self, paths: Mapping[str, Path], samples: Mapping[str, _Lengths]) -> None:
        trees: list[Iterable[Any]] = [samples, *map(read_tar, paths.values())]
        for position, (key, *members) in enumerate(zip_longest(*trees)):
            for name, member in zip(paths, members, strict=True):
                if (found := member and member[0]) != f"{key}.{EXTENSIONS[name]}":
                    raise Mismatch(f"{name}/{paths[name].name} has {found} at position {position}, where {key} belongs")
            contents = {name: content for name, (_, content) in zip(paths, members, strict=True)}
            metas = json.loads(contents["metas"])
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
        self.check_sample(paths["video"].stem, {name: path.read_bytes() for name, path in paths.items()}, lengths)

    def check_sample(self, key: str, contents: Mapping[str, bytes], lengths: _Lengths) -> tuple[int, int, int]:
        video, frames = probe(Clip(Path(key), contents["video"])), len(range(0, lengths[0], self.stride))
        actions = (len(range(0, lengths[1], self.stride)), self.action_width)
        expect(f"{key}: the number of frames", video.frames, frames)
        expect(f"{key}: the camera's shape", np.loadtxt(io.BytesIO(contents["camera"]), ndmin=2).shape, (frames, 11))
        if self.action_width:
            expect(f"{key}: the action's shape", np.load(io.BytesIO(contents["action"])).shape, actions)
        shape = frames, video.height, video.width
        for name in contents.keys() & PER_PIXEL_KEYS:
            expect(f"{key}: the {name}'s shape", archives.first_array_shape(io.BytesIO(contents[name]))[:3], shape)
        return shape
