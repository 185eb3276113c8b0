"""A Radym clip as an episode: cameras and a caption, with no robot, states or actions."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.episode import Camera, Episode, Scene, require_cameras
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.vectors import Floats, fits_float32
from molmo_assets.sources.radym.layout import RadymClip
from molmo_assets.sources.radym.reader import INTRINSICS, POSE, Reader
from molmo_assets.sources.radym.storage import Storage, reading
from molmo_assets.video.container import probe
from molmo_assets.video.types import Clip

_ZIPPED = {"depth": "exr", "mask": "png", "flow": "exr"}
_STORAGE = Storage()


def read_clip(clip: RadymClip, cameras: Sequence[str] | None = None) -> Episode:
    """With only the named views, or all for None. It decodes nothing, and raises BadEpisode if their files disagree."""
    steps, scene = read_outline(clip, cameras)
    chosen = {name: _camera(clip, name, steps) for name in _chosen(clip, cameras)}
    return Episode(ref=clip.episode_key, frames=range(steps), cameras=chosen, scene=scene)


def read_outline(clip: RadymClip, cameras: Sequence[str] | None = None) -> tuple[int, Scene]:
    """The number of frames, and the scene. Its instruction is the first caption that any view has."""
    first, *others = (clip.path(name, "rgb") for name in _chosen(clip, cameras))
    steps, fps = _frames_and_rate(first)
    for video in others:
        frames, rate = _frames_and_rate(video)
        if frames != steps:
            raise BadEpisode(Reason.FRAME_COUNT, f"{video} has {frames} frames, but {first} has {steps}.")
        if not np.isclose(rate, fps, rtol=0.01):
            raise BadEpisode(Reason.LENGTH_MISMATCH, f"{video} runs at {rate:.4g} fps, but {first} at {fps:.4g}.")
    captions = (_caption(clip, name) for name in (*_chosen(clip, cameras), *clip.views))
    return steps, Scene(instruction=next(filter(None, captions), None), step_ms=1000 / fps)


def require_depth_of_every_frame(clip: RadymClip, view: str, steps: int) -> None:
    path = str(clip.path(view, "depth"))
    _require_every_frame(path, Reader(_STORAGE, 0).zipped_frames(path, _ZIPPED["depth"]), steps, Reason.FRAME_COUNT)


def _caption(clip: RadymClip, view: str) -> str | None:
    path = str(clip.path(view, "caption"))
    return Reader(_STORAGE, 0).caption(path).strip() if _STORAGE.exists(path) else None


def _chosen(clip: RadymClip, cameras: Sequence[str] | None) -> Sequence[str]:
    require_cameras(cameras, clip.views)
    if not (chosen := list(clip.views) if cameras is None else cameras):
        raise BadEpisode(Reason.CAMERA_MISSING, "it has no cameras.")
    return chosen


def _frames_and_rate(video: Path) -> tuple[int, float]:
    with reading(str(video), Reason.VIDEO_UNREADABLE):
        info = probe(Clip(video, location=str(video)))
    return info.frames, info.fps


def _camera(clip: RadymClip, name: str, steps: int) -> Camera:
    reader = Reader(_STORAGE, len(_ZIPPED))
    poses = _every_row(reader, clip.path(name, "pose"), POSE, steps)
    if not np.allclose(poses[:, 3], [0, 0, 0, 1], atol=1e-3):
        raise BadEpisode(Reason.CAMERA_INVALID, f"{clip.path(name, 'pose')} has a pose that is not rigid.")
    intrinsics = _every_row(reader, clip.path(name, "intrinsics"), INTRINSICS, steps)
    zips = {field: path for field in _ZIPPED if _STORAGE.exists(path := str(clip.path(name, field)))}
    for field in (field for field in zips if field != "depth"):  # Unlike depth, these go into every export.
        found = reader.zipped_frames(zips[field], _ZIPPED[field]) | ({0} if field == "flow" else set())
        _require_every_frame(zips[field], found, steps, Reason.FRAME_COUNT)
    return Camera(
        name=name,
        video=clip.path(name, "rgb"),
        intrinsics=intrinsics,
        world_from_camera=poses,
        masks=partial(_labels, reader, zips["mask"]) if "mask" in zips else None,
        flow=partial(_flow, reader, zips["flow"]) if "flow" in zips else None,
        depths=partial(_depth_m, reader, zips["depth"]) if "depth" in zips else None,
        caption=_caption(clip, name),
    )


def _every_row(reader: Reader, path: Path, row_shape: tuple[int, ...], steps: int) -> Floats:
    table = reader.table(str(path), row_shape)
    _require_every_frame(str(path), set(table.frames.tolist()), steps, Reason.LENGTH_MISMATCH)
    if not fits_float32(table.rows):
        raise BadEpisode(Reason.NOT_FINITE, f"{path} holds a value that is not finite.")
    return table.rows.astype(np.float64)


def _require_every_frame(path: str, found: set[int], steps: int, reason: Reason) -> None:
    if odd := found ^ set(range(steps)):
        fault = "has a" if min(odd) in found else "lacks"
        raise BadEpisode(reason, f"{path} {fault} frame {min(odd)}, but the video has {steps} frames.")


def _depth_m(reader: Reader, path: str, frame: int) -> NDArray[np.float32]:
    """The sky is often stored as infinity, which is no reading."""
    stored = reader.depth(path, frame).astype(np.float32)
    return np.where(np.isfinite(stored) & (stored > 0), stored, np.float32(0))


def _flow(reader: Reader, path: str, frame: int) -> NDArray[np.float32]:
    return reader.flow(path, frame).astype(np.float32)


def _labels(reader: Reader, path: str, frame: int) -> NDArray[np.uint8]:
    stored = reader.mask(path, frame)
    if stored.ndim == 3 and (stored[..., :3] == stored[..., :1]).all():
        stored = stored[..., 0]
    if stored.ndim != 2 or stored.max() > 255:
        raise BadEpisode(Reason.VIDEO_UNREADABLE, f"frame {frame} of {path} is not one label from 0 to 255 a pixel.")
    return stored.astype(np.uint8)
