"""NVIDIA Lyra's Radym layout: `views/<view>/<field>/<key>.<ext>`. A sample is one episode from every view."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import orjson

from molmo_assets.core.episode import ImagePoints
from molmo_assets.core.errors import UsageError
from molmo_assets.formats import archives, latents
from molmo_assets.formats.base import Check, Finished, Format, Group, Sample, expect
from molmo_assets.formats.description import ListedEpisodes
from molmo_assets.formats.scratch import Blob, Scratch
from molmo_assets.recipe.settings import Export
from molmo_assets.transforms.views import CameraView, ExportedEpisode
from molmo_assets.video.container import probe
from molmo_assets.video.encode import exr_bytes, png_bytes
from molmo_assets.video.types import Clip

_EXTENSIONS = {"rgb": "mp4", "pose": "npz", "intrinsics": "npz", "caption": "txt", "latent": "pkl"}
_ZIPPED = {"depth": "exr", "flow": "exr", "mask": "png", "object_info": "json"}


class Radym(Format):
    keys = frozenset({"depth", "video", "latents"})
    needs = frozenset({"poses"})
    scanned = ("views/*/rgb/*.mp4",)
    conventions: ClassVar = {
        "views": "numbered in the order of `cameras`; only views that have depth get a depth folder",
        "pose": "camera to world",
        "object_info": "for each frame, {object: [[x, y], ...]} in exported pixels",
        "action": "action/<key>.npz, outside views/, has float32 `action` and `state`; row i belongs to frame i",
    }

    def __init__(self, settings: Export) -> None:
        super().__init__(settings)
        if settings.latents:
            latents.require_extra()
            if settings.latents.only:
                raise UsageError("latents.only: a Radym reader finds its clips by their videos. Remove the key.")

    def convert(self, exported: ExportedEpisode, scratch: Scratch) -> list[Sample]:
        key, fields = exported.episode.ref.id, []
        members: dict[str, Blob] = {}
        points = exported.episode.image_points() if exported.episode.image_points else None
        for number, view in enumerate(exported.views):
            blobs = self._fields(exported, view, points, scratch)
            members |= {_path(number, name, key): blob for name, blob in blobs.items()}
            fields.append(list(blobs))
        if exported.has_actions:
            vectors = archives.npz_bytes(
                action=exported.at_frames(exported.action), state=exported.at_frames(exported.state)
            )
            members[f"action/{key}.npz"] = scratch.put(vectors)
        return [Sample(key, scratch.put_members(members), facts={"fields": fields})]

    def _fields(
        self, exported: ExportedEpisode, view: CameraView, points: Sequence[ImagePoints] | None, scratch: Scratch
    ) -> dict[str, Blob]:
        def indexed(values: Any) -> Blob:
            return scratch.put(archives.npz_bytes(inds=np.arange(exported.frames), data=values.astype(np.float32)))

        def zipped(name: str, contents: Iterable[bytes]) -> Blob:
            members = ((f"{i:05d}.{_ZIPPED[name]}", content) for i, content in enumerate(contents))
            if name == "object_info":  # On a disk, zipfile's two seeks for each tiny member would cost the most.
                archives.write_zip(buffer := io.BytesIO(), members)
                return scratch.put(buffer.getvalue())
            archives.write_zip(path := scratch.new_path(), members)
            return Blob.of_file(path)

        video = view.video(scratch.new_path(), exported.fps, transcode=self.settings.video == "transcode")
        fields = {
            "rgb": Blob.of_file(video),
            "pose": indexed(np.linalg.inv(view.camera_from_world())),
            "intrinsics": indexed(np.asfortranarray(view.intrinsics())),  # The order is part of the released bytes.
            "caption": scratch.put(exported.caption(view).encode()),
        }
        if self.settings.depth and view.camera.has_depth:
            fields["depth"] = zipped("depth", (exr_bytes({"Z": depth}) for depth in view.depths()))
        if view.mask(0) is not None:
            fields["mask"] = zipped("mask", (png_bytes(m) for m in map(view.mask, view.times) if m is not None))
        if view.flow(0) is not None:
            flows = (flow for flow in map(view.flow, view.times) if flow is not None)
            fields["flow"] = zipped("flow", (exr_bytes({"U": flow[..., 0], "V": flow[..., 1]}) for flow in flows))
        if points is not None:
            fields["object_info"] = zipped("object_info", (_object_info(points[time], view) for time in view.times))
        if self.settings.latents:
            tensors = list((view.pictures_on_device(range(exported.frames)) or {}).values())
            clip = tensors or np.stack([frame.to_ndarray() for frame in view.pictures("rgb24")])
            (latent,) = latents.encode_clips(self.settings.latents, [clip])
            fields["latent"] = scratch.put(latents.torch_bytes(latent[None]))
        return fields

    def finish(self, group: Group) -> Finished:
        distinct = {tuple(map(tuple, facts["fields"])) for pack in group.packs() for facts, _ in pack.sample_facts}
        views = zip(*distinct, strict=True)
        shared = [sorted(set.intersection(*map(set, fields))) for fields in views]
        return Finished(facts={"fields_by_view": shared})

    def opening_code(self, folder: Path) -> str:
        return f"from molmo_assets import RadymDataset; data = RadymDataset({str(folder)!r})"

    def checks(self, folder: Path, group: Mapping[str, Any], episodes: ListedEpisodes) -> Iterator[Check]:
        yield Check([folder / "views"], partial(_check_views, folder / "views", len(group["cameras"])))
        for episode in episodes.to_check():
            frames = len(range(0, episode["steps"], self.settings.frame_stride))
            for view, fields in enumerate(group["fields_by_view"]):
                paths = {name: folder / _path(view, name, episode["episode_id"]) for name in ("rgb", *fields)}
                yield Check(list(paths.values()), partial(_check_clip, paths, frames))


def _path(view: int, field: str, key: str) -> str:
    return f"views/{view}/{field}/{key}.{_EXTENSIONS.get(field, 'zip')}"


def _object_info(points: Mapping[str, Mapping[str, Sequence[Sequence[float]]]], view: CameraView) -> bytes:
    """Stored points are fractions of the picture. Those that a crop removes are left out."""
    framing = view.framing
    (width, height), (left, top), (across, down) = framing.source, framing.corner, framing.scale.tolist()
    seen = {}
    for name, by_camera in points.items():
        pixels = (
            ((x * width - left) * across, (y * height - top) * down) for x, y in by_camera.get(view.camera.name, ())
        )
        seen[name] = [
            [round(x, 2), round(y, 2)] for x, y in pixels if 0 <= x <= view.size[0] and 0 <= y <= view.size[1]
        ]
    return orjson.dumps(seen)


def _check_views(views: Path, count: int) -> None:
    found = sorted(path.name for path in views.iterdir() if not path.name.startswith("."))
    expect("its content", found, sorted(map(str, range(count))))


def _check_clip(paths: Mapping[str, Path], frames: int) -> None:
    expect("the number of frames", probe(Clip(paths["rgb"])).frames, frames)
    for name, shape in {"pose": (frames, 4, 4), "intrinsics": (frames, 4)}.items():
        with np.load(paths[name]) as arrays:
            expect(f"the shape of {name}", arrays["data"].shape, shape)
            expect(f"inds of {name}", arrays["inds"].tolist(), list(range(frames)))
    for name in _ZIPPED.keys() & paths.keys():
        with zipfile.ZipFile(paths[name]) as archive:
            expect(f"the list of {name}", archive.namelist(), [f"{i:05d}.{_ZIPPED[name]}" for i in range(frames)])
