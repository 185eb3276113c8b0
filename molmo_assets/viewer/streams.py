"""One colour or depth video as a picture for each step, however damaged it is."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.container import open_video
from molmo_assets.video.depth import FARTHEST_M, NEAREST_M, decode_depth
from molmo_assets.video.pyav import as_picture
from molmo_assets.video.stretches import Track
from molmo_assets.video.types import Clip, Picture

DEPTH_RAMP = ((255, 240, 130), (250, 150, 50), (215, 60, 100), (130, 50, 170), (45, 70, 170))
"""Evenly from nearest to farthest. None is near black, which means no reading."""

_LONGEST_SIDE = 640
_SHADES = 255
_RAMP_AT = np.linspace(1, _SHADES, len(DEPTH_RAMP))
_PALETTE = np.column_stack(
    [np.interp(np.arange(_SHADES + 1), _RAMP_AT, channel, left=0) for channel in np.transpose(DEPTH_RAMP)]
).astype(np.uint8)


@dataclass
class Stream:
    clip: Clip
    is_depth: bool
    frames: int
    width: int
    height: int
    """With `width`, the size on the page."""
    damaged: list[int] = field(default_factory=list)
    """Frames in which the decoder hid damage. `pictures` fills it."""

    @classmethod
    def open(cls, clip: Clip, *, is_depth: bool, longest_side: int = _LONGEST_SIDE) -> "Stream":
        with open_video(clip, to_decode=False) as (container, stream):
            track = Track(clip, container, stream)
            frames = sum(
                map(track.shows, track.packets()) if clip.stretch else (not e.is_discard for e in stream.index_entries)
            )
            if not (frames and stream.codec_context.width and stream.codec_context.height):
                raise BadEpisode(Reason.VIDEO_UNREADABLE, f"{clip.label} is empty.")
            scale = min(1, longest_side / max(stream.codec_context.width, stream.codec_context.height))
            return cls(
                clip,
                is_depth,
                frames,
                max(1, round(stream.codec_context.width * scale)),
                max(1, round(stream.codec_context.height * scale)),
            )

    def pictures(self) -> Iterator[Picture | None]:
        """Item t is frame t, or None if that is lost: a lost frame must not move the others."""
        reformatter, step = VideoReformatter(), 0
        for index, frame in self._numbered_frames():
            if index < step:
                continue
            yield from [None] * (index - step)
            if frame.is_corrupt:
                self.damaged.append(index)
            if self.is_depth:
                yield self._coloured(decode_depth(as_picture(frame, reformatter)))
            else:
                small = reformatter.reformat(frame, self.width, self.height, "rgb24", interpolation="AREA", threads=1)
                yield as_picture(small, reformatter)
            step = index + 1

    def _numbered_frames(self) -> Iterator[tuple[int, av.VideoFrame]]:
        with suppress(BadEpisode), open_video(self.clip) as (container, stream):
            packets: list[av.Packet[av.VideoStream]] = []
            track = Track(self.clip, container, stream)
            with suppress(av.FFmpegError):
                packets.extend(track.packets())
            times = sorted(packet.pts or 0 for packet in packets if track.shows(packet))
            if len(times) < self.frames and packets:
                # Frames are stored out of order, so of a cut file's last ones the places are unknown.
                times = [time for time in times if time <= (packets[-1].dts or 0)]
            index_at: dict[int | None, int] = {time: index for index, time in enumerate(times)}
            for packet in (*packets, None):
                with suppress(av.FFmpegError):
                    frames = stream.codec_context.decode(packet)
                    yield from ((index_at[frame.pts], frame) for frame in frames if frame.pts in index_at)

    def _coloured(self, depth_m: NDArray[Any]) -> Picture:
        depth_m = self._thinned(depth_m)
        shades = 1.5 + (depth_m.clip(NEAREST_M, FARTHEST_M) - NEAREST_M) * ((_SHADES - 1) / (FARTHEST_M - NEAREST_M))
        return _PALETTE.take(np.where(depth_m > 0, shades, 0).astype(np.uint8), axis=0)

    def _thinned(self, stored: NDArray[Any]) -> NDArray[Any]:
        # By nearest neighbour, since a blend of two depths is neither.
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for new, old in zip((self.height, self.width), stored.shape, strict=False)
        )
        return np.asarray(stored.take(rows, axis=0).take(columns, axis=1))


@dataclass
class Stills(Stream):
    """Colour pictures, or depths in metres, that are not stored as the source stores them."""

    arrays: Callable[[], Iterable[NDArray[Any]]] = list

    @classmethod
    def of(cls, clip: Clip, frames: int, arrays: Callable[[], Iterable[NDArray[Any]]]) -> "Stills":
        first = next(iter(arrays()))
        scale = min(1, _LONGEST_SIDE / max(first.shape[:2]))
        height, width = (max(1, round(side * scale)) for side in first.shape[:2])
        return cls(clip, first.ndim == 2, frames, width, height, arrays=arrays)

    def pictures(self) -> Iterator[Picture | None]:
        return map(self._coloured if self.is_depth else self._thinned, self.arrays())


class View(NamedTuple):
    camera: str
    is_depth: bool
    open: Callable[[], Stream]
    """Raises BadEpisode."""
