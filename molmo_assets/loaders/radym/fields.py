"""The arrays of a `RadymDataset` sample, from one file each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import DTypeLike, NDArray

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.sources.radym.reader import INTRINSICS, POSE, Reader
from molmo_assets.sources.radym.storage import Storage, is_url, reading
from molmo_assets.video.pyav import as_picture
from molmo_assets.video.seeking import Timeline
from molmo_assets.video.types import Clip

Frames = Sequence[int]


@dataclass(frozen=True)
class Field:
    folder: str
    suffix: str
    read: Callable[[Reader, str, Frames], Any]
    other_root: str | None = None
    """In place of the collection's own tree."""


def open_timeline(storage: Storage, location: str) -> Timeline:
    """Timing the frames takes every packet, so a remote video is fetched whole."""
    with reading(location, Reason.VIDEO_MISSING):
        return Timeline.of(Clip(Path(location), storage.read(location) if is_url(location) else None, location))


def _pictures(reader: Reader, location: str, frames: Frames) -> NDArray[np.uint8]:
    reformatter, decoded = VideoReformatter(), reader.kept(open_timeline, location).frames(frames)
    with reading(location, Reason.VIDEO_DAMAGED):
        return _stacked(location, frames, ((index, as_picture(frame, reformatter)) for index, frame in decoded))


def _world_from_camera(reader: Reader, location: str, frames: Frames) -> NDArray[np.float32]:
    return reader.rows(location, frames, POSE).astype(np.float32)


def _camera_from_world(reader: Reader, location: str, frames: Frames) -> NDArray[np.float32]:
    with reading(location, Reason.CAMERA_INVALID):
        return np.linalg.inv(reader.rows(location, frames, POSE).astype(np.float64)).astype(np.float32)


def _intrinsics(reader: Reader, location: str, frames: Frames) -> NDArray[np.float32]:
    return reader.rows(location, frames, INTRINSICS).astype(np.float32)


def _depth(reader: Reader, location: str, frames: Frames) -> NDArray[np.float32]:
    return _stacked(location, frames, ((f, reader.depth(location, f)) for f in sorted(set(frames))), np.float32)


def _flow(reader: Reader, location: str, frames: Frames) -> NDArray[np.float32]:
    return _stacked(location, frames, ((f, reader.flow(location, f)) for f in sorted(set(frames))), np.float32)


def _mask(reader: Reader, location: str, frames: Frames) -> NDArray[Any]:
    return _stacked(location, frames, ((f, reader.mask(location, f)) for f in sorted(set(frames))))


def _object_info(reader: Reader, location: str, frames: Frames) -> list[Any]:
    return [reader.object_info(location, frame) for frame in frames]


def _caption(reader: Reader, location: str, _: Frames) -> str:
    return reader.caption(location)


def _latent(reader: Reader, location: str, _: Frames) -> NDArray[np.float32]:
    return reader.latent(location)


def _stacked(
    location: str, frames: Frames, found: Iterable[tuple[int, NDArray[Any]]], dtype: DTypeLike | None = None
) -> NDArray[Any]:
    """Puts each picture in every place that asks for it, so that nothing is held twice."""
    numbers, stack = np.asarray(frames), np.empty(0)
    for frame, picture in found:
        if not stack.size:
            stack = np.empty((len(frames), *picture.shape), dtype or picture.dtype)
        if picture.shape != stack.shape[1:] or not (dtype or picture.dtype == stack.dtype):
            raise BadEpisode(Reason.RESOLUTION, f"{location} changes its size or type of picture at frame {frame}.")
        for place in np.flatnonzero(numbers == frame):
            stack[place] = picture
    return stack


def standard_fields(depth_folder: str, depth_root: str | None, camera_root: str | None) -> dict[str, Field]:
    return {
        "rgb": Field("rgb", ".mp4", _pictures),
        "world_from_camera": Field("pose", ".npz", _world_from_camera, camera_root),
        "camera_from_world": Field("pose", ".npz", _camera_from_world, camera_root),
        "intrinsics": Field("intrinsics", ".npz", _intrinsics, camera_root),
        "depth": Field(depth_folder, ".zip", _depth, depth_root),
        "mask": Field("mask", ".zip", _mask),
        "flow": Field("flow", ".zip", _flow),
        "object_info": Field("object_info", ".zip", _object_info),
        "caption": Field("caption", ".txt", _caption),
        "latent": Field("latent", ".pkl", _latent),
    }


def custom_field(folder: str) -> Field:
    return Field(folder, "", _video_or_table)


def _video_or_table(reader: Reader, stem: str, frames: Frames) -> NDArray[Any]:
    """A video such as `hdmap`, or a table such as `ftheta_intrinsic`: the file that exists says which."""
    if reader.kept(Storage.exists, f"{stem}.npz"):
        return reader.rows(f"{stem}.npz", frames).astype(np.float32)
    if reader.kept(Storage.exists, f"{stem}.mp4"):
        return _pictures(reader, f"{stem}.mp4", frames)
    raise BadEpisode(Reason.VIDEO_MISSING, f"Neither {stem}.mp4 nor {stem}.npz exists.")
