"""All of an episode's videos as tiles of one, which the page cuts apart again.

One video keeps the cameras in step. Each frame carries its step as a bar code, so the page reads which step it
shows from the picture itself, and never from a clock. It is VP9, since some browsers lack H.264, and none plays depth.
"""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any

import av
import numpy as np

from molmo_assets.core.errors import BadEpisode, MolmoAssetsError
from molmo_assets.sources.base import Remains
from molmo_assets.video.types import Clip, Picture
from molmo_assets.viewer.streams import Stream, View

RATE = 20
"""Frames a second in the file: a whole number of WebM's milliseconds each. The page sets the true speed."""
CODE_BITS, CODE_CELL = 20, 16
"""The bar code runs along the top: white is 1, and the low bit comes first."""

_BUDGET_BYTES = 3_000_000
_KEYFRAME_EVERY = 40  # A seek decodes from the last keyframe.
_BLOCK = 16
_BT601, _LIMITED_RANGE = 6, 1


@dataclass
class Tile:
    camera: str
    is_depth: bool
    box: tuple[int, int, int, int] | None = None
    """x, y, width and height in the film; None if the video cannot be opened."""
    problem: str | None = None
    lost: list[int] = field(default_factory=list)
    """Steps without a picture."""
    damaged: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Mosaic:
    tiles: list[Tile]
    steps: int
    webm: bytes


def make_mosaic(episode: Remains) -> Mosaic:
    views = []
    for camera in episode.cameras.values():
        views.append(View(camera.name, False, partial(Stream.open, camera.clip(), is_depth=False)))
        if camera.depth_video:
            views.append(View(camera.name, True, partial(Stream.open, Clip(camera.depth_video), is_depth=True)))
    return mosaic_of(views, episode.steps)


def mosaic_of(views: Iterable[View], steps: int) -> Mosaic:
    """With 0 steps, it is as long as the longest."""
    tiles, shown = [], []
    for view in views:
        tiles.append(tile := Tile(view.camera, view.is_depth))
        try:
            shown.append((tile, view.open()))
        except BadEpisode as error:
            tile.problem = error.sentence
    steps = steps or max((stream.frames for _, stream in shown), default=0)
    if not shown:
        return Mosaic(tiles, steps, b"")
    size = _lay_out(shown)
    webm = encode_film(_frames(shown, size, steps), size, steps)
    for tile, stream in shown:
        tile.damaged, tile.problem = stream.damaged, _problem(tile, stream, steps)
    return Mosaic(tiles, steps, webm)


def _lay_out(shown: Sequence[tuple[Tile, Stream]]) -> tuple[int, int]:
    """Gives each tile its box, on the encoder's blocks so that none bleeds into the next. Returns the film's size."""
    wide = math.ceil(max(stream.width for _, stream in shown) / _BLOCK) * _BLOCK
    high = math.ceil(max(stream.height for _, stream in shown) / _BLOCK) * _BLOCK
    columns = math.isqrt(len(shown))
    for place, (tile, stream) in enumerate(shown):
        tile.box = (place % columns * wide, CODE_CELL + place // columns * high, stream.width, stream.height)
    return max(columns * wide, CODE_BITS * CODE_CELL), CODE_CELL + math.ceil(len(shown) / columns) * high


def _frames(shown: Sequence[tuple[Tile, Stream]], size: tuple[int, int], steps: int) -> Iterator[Picture]:
    sources = [(tile, tile.box, stream.pictures()) for tile, stream in shown if tile.box]
    for step in range(steps):
        frame = np.zeros((size[1], size[0], 3), np.uint8)
        bits = step >> np.arange(CODE_BITS) & 1
        frame[:CODE_CELL, : CODE_BITS * CODE_CELL] = np.repeat(bits * 255, CODE_CELL)[:, None]
        for tile, (x, y, width, height), pictures in sources:
            if (picture := next(pictures, None)) is None:
                tile.lost.append(step)
            else:
                frame[y : y + height, x : x + width] = picture
        yield frame


def encode_film(frames: Iterable[Picture], size: tuple[int, int], steps: int) -> bytes:
    if "libvpx-vp9" not in av.codecs_available:
        raise MolmoAssetsError("This build of PyAV has no VP9 encoder. Install its wheel: pip install -U av")
    options = {"deadline": "realtime", "cpu-used": "8", "lag-in-frames": "0", "g": str(_KEYFRAME_EVERY), "threads": "1"}
    # As good as `qmin` if the budget allows.
    options |= {"qmin": "18", "b": str(min(_BUDGET_BYTES * 8 * RATE // steps, 20_000_000))}
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="webm", options={"fflags": "+bitexact"}) as container:
        stream: Any = container.add_stream("libvpx-vp9", RATE, options)
        (stream.codec_context.width, stream.codec_context.height), stream.codec_context.pix_fmt = size, "yuv420p"
        # Untagged, a browser would guess another matrix, and depth would not match its scale.
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT601, _LIMITED_RANGE
        for step, picture in enumerate(frames):
            frame = av.VideoFrame.from_numpy_buffer(picture, "rgb24").reformat(format="yuv420p", threads=1)
            frame.pts, frame.time_base = step, Fraction(1, RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def _problem(tile: Tile, stream: Stream, steps: int) -> str | None:
    lost = [step for step in tile.lost if step < stream.frames]
    faults = []
    if stream.frames != steps:
        faults.append(f"has {stream.frames} frames for {steps} steps, so it may be out of step")
    if lost:
        faults.append(f"gives no picture for {len(lost)} of its frames, from frame {lost[0]}")
    if stream.damaged:
        faults.append(f"is damaged at frame {stream.damaged[0]}, and frames near it may be wrong too")
    return f"{stream.clip.label} {'; it '.join(faults)}." if faults else None
