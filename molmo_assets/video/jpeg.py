"""JPEGs straight from a video's 4:2:0 planes, which are what a JPEG holds: no colour conversion is needed."""

from collections.abc import Sequence
from typing import Any

import av
import numpy as np
import simplejpeg
from av.video.reformatter import ColorRange
from numpy.typing import NDArray

from molmo_assets.video.framing import BT601_MATRICES, Framer, Framing

Plane = NDArray[np.uint8]
_BLACK, _SPANS = 16, (219, 224, 224)
"""Video uses only these levels of Y, Cb and Cr, and a JPEG all 255. Without the change, pictures turn pale."""


class JpegEncoder:
    def __init__(self, framing: Framing, quality: int) -> None:
        self._framing, self._quality = framing, quality
        self._framer = Framer(framing, "yuv420p", full_range=True)
        self._work: list[tuple[Plane, NDArray[np.uint16]]] = []

    def __call__(self, frame: av.VideoFrame) -> bytes:
        is_usual = frame.format.name == "yuv420p" and frame.colorspace in BT601_MATRICES
        is_framed = self._framing.changes_nothing and (frame.width, frame.height) == self._framing.size
        if is_usual and is_framed and frame.color_range != ColorRange.JPEG:
            return jpeg_bytes(_unpadded(self._at_full_range(_padded_planes(frame)), frame), self._quality)
        return jpeg_bytes(planes_of(self._framer(frame)), self._quality)

    def _at_full_range(self, planes: Sequence[Plane]) -> list[Plane]:
        """The very levels that FFmpeg's scaler gives, in half its time. The next call overwrites them."""
        if [levels.shape for levels, _ in self._work] != [plane.shape for plane in planes]:
            self._work = [(np.empty(p.shape, np.uint8), np.empty(p.shape, np.uint16)) for p in planes]
        for plane, (levels, wide), span in zip(planes, self._work, _SPANS, strict=True):
            wide[:] = plane.clip(np.uint8(_BLACK), np.uint8(_BLACK + span), out=levels)
            wide *= 255
            wide -= _BLACK * 255 - span // 2
            wide //= span
            levels[:] = wide
        return [levels for levels, _ in self._work]


def planes_of(frame: av.VideoFrame) -> list[Plane]:
    return _unpadded(_padded_planes(frame), frame)


def _padded_planes(frame: av.VideoFrame) -> list[Plane]:
    """With their padding they are contiguous, which numpy works through a quarter faster."""
    stored: Any = frame.planes
    return [np.frombuffer(plane, np.uint8).reshape(plane.height, -1) for plane in stored]


def _unpadded(padded: Sequence[Plane], frame: av.VideoFrame) -> list[Plane]:
    return [levels[:, : plane.width] for levels, plane in zip(padded, frame.planes, strict=True)]


def jpeg_bytes(planes: Sequence[Plane], quality: int) -> bytes:
    return bytes(simplejpeg.encode_jpeg_yuv_planes(*planes, quality=quality))
