"""A crop and then a resize, applied alike to pictures, depth, points and intrinsics."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.vectors import Floats
from molmo_assets.video.pyav_versions import ONE_THREAD
from molmo_assets.video.types import VideoInfo

BT601_MATRICES = (2, 5, 6)
"""The codes of a stream's colour matrix. The release states none (2), which FFmpeg reads as BT.601."""


@dataclass(frozen=True)
class Framing:
    source: tuple[int, int]
    """Width and height, as are the other pairs."""
    corner: tuple[int, int]
    kept: tuple[int, int]
    size: tuple[int, int]

    @classmethod
    def of(
        cls, video: VideoInfo, crop: tuple[int, int, int, int] | None, resize: tuple[int, int] | None, multiple: int = 2
    ) -> "Framing":
        """`crop` is top, bottom, left, right; `resize` is height, width, with -1 to keep the shape."""
        top, bottom, left, right = crop or (0, 0, 0, 0)
        kept = video.width - left - right, video.height - top - bottom
        if min(kept) < 2:
            raise BadEpisode(
                Reason.RESOLUTION, f"the crop leaves nothing of its {video.height}x{video.width} pictures."
            )
        height, width = resize or kept[::-1]
        if width == -1:
            width = max(1, round(height * kept[0] / kept[1] / multiple)) * multiple
        if height == -1:
            height = max(1, round(width * kept[1] / kept[0] / multiple)) * multiple
        if width % multiple or height % multiple:
            raise BadEpisode(
                Reason.RESOLUTION, f"its pictures would be {height}x{width}; resize them to multiples of {multiple}."
            )
        return cls((video.width, video.height), (left, top), kept, (width, height))

    @property
    def changes_nothing(self) -> bool:
        return self.source == self.kept == self.size

    @cached_property
    def scale(self) -> Floats:
        return np.divide(self.size, self.kept)

    def pixels(self, points: Floats) -> Floats:
        """(..., 2) in the source's pixels, to the exported ones."""
        return (points - self.corner) * self.scale

    def intrinsics(self, source: Floats) -> Floats:
        """(T, 4): fx, fy, cx, cy."""
        return np.hstack([source[:, :2] * self.scale, self.pixels(source[:, 2:])])

    def nearest(self, values: NDArray[Any]) -> NDArray[Any]:
        """For depth and labels, where a blend of two neighbours would be neither."""
        if values.shape[1::-1] != self.source:
            found = "x".join(map(str, values.shape[:2]))
            raise BadEpisode(Reason.RESOLUTION, f"its {found} depth or labels do not match its colour pictures.")
        if self.changes_nothing:
            return values
        columns, rows = (
            start + (2 * np.arange(count) + 1) * span // (2 * count)
            for start, span, count in zip(self.corner, self.kept, self.size, strict=True)
        )
        return values[rows][:, columns]


class Framer:
    """Turns decoded frames into exported ones of one pixel format. It keeps its scaler between frames."""

    def __init__(self, framing: Framing, pixel_format: str, *, full_range: bool = False) -> None:
        self._framing = framing
        self._reformatter = VideoReformatter()
        self._options: dict[str, Any] = {"format": pixel_format, "interpolation": "BICUBIC", **ONE_THREAD}
        if pixel_format != "rgb24":
            colour_range = ColorRange.JPEG if full_range else ColorRange.MPEG
            self._options |= {"dst_color_range": colour_range, "dst_colorspace": Colorspace.ITU601}

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        framing = self._framing
        if (frame.width, frame.height) != framing.source:
            raise BadEpisode(Reason.RESOLUTION, "its pictures change size in mid-video.")
        if framing.kept != framing.source:
            # In RGB, since a colour sample of the stored form spans two pixels and cannot be cut between them.
            (left, top), (width, height) = framing.corner, framing.kept
            kept = frame.to_ndarray(format="rgb24", **ONE_THREAD)[top : top + height, left : left + width]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(kept, np.uint8), "rgb24")
        return self._reformatter.reformat(frame, *framing.size, **self._options)
