"""An open episode's pictures, decoded as their steps come due."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.transforms.views import CameraView
from molmo_assets.video.depth import check_depth_video, decode_depth
from molmo_assets.video.framing import Framer
from molmo_assets.video.pyav import as_picture
from molmo_assets.video.seeking import Timeline
from molmo_assets.video.types import Clip


class Recent:
    """A video's latest pictures, by step."""

    def __init__(self, steps: Sequence[int], pictures: Iterator[NDArray[Any]]) -> None:
        self._coming = zip(steps, pictures, strict=False)
        self._held: dict[int, NDArray[Any]] = {}

    def stacked(self, steps: Sequence[int], *, is_sole_use: bool = False) -> NDArray[Any]:
        """`is_sole_use` says that no other sample shows these, so that one alone need not be copied."""
        while steps[-1] not in self._held:
            step, self._held[step] = next(self._coming)
            self._held = {step: picture for step, picture in self._held.items() if step >= steps[0]}
        if is_sole_use and len(steps) == 1:
            return np.ascontiguousarray(self._held[steps[0]])[None]
        return np.array([self._held[step] for step in steps])


@dataclass(frozen=True)
class Footage:
    """A video's index and bytes are checked when it is asked for, and its pictures as they are decoded."""

    seeks: bool = True
    """A reader that seeks can pass over damage that another meets. Then the two would not skip the same steps."""
    in_memory: bool = False
    """For files that a cache may evict."""

    def pictures(self, view: CameraView, steps: Sequence[int]) -> Recent:
        framed = map(Framer(view.framing, "rgb24"), self._frames(view.camera.clip(), view, steps))
        return Recent(steps, map(_without_copying, framed))

    def depths(self, view: CameraView, steps: Sequence[int]) -> Recent:
        if view.camera.depths:
            return Recent(steps, replace(view, times=[view.times[step] for step in steps]).depths())
        check_depth_video(clip := Clip(view.camera.videos[-1]))
        frames = self._frames(clip, view, steps)
        return Recent(steps, (view.framing.nearest(decode_depth(as_picture(frame))) for frame in frames))

    def _frames(self, clip: Clip, view: CameraView, steps: Sequence[int]) -> Iterator[av.VideoFrame]:
        timeline, times = Timeline.of(clip), [view.times[step] for step in steps]
        if (count := len(timeline.times)) != view.video_length:
            raise BadEpisode(
                Reason.FRAME_COUNT, f"{clip.label} has {count} frames, but should have {view.video_length}."
            )
        if self.in_memory and times:
            timeline = replace(timeline, clip=replace(clip, content=clip.path.read_bytes()))
        if not self.seeks:
            timeline = replace(timeline, keyframe_times=())
        return _each_in_turn(timeline, times)


def _each_in_turn(timeline: Timeline, times: Sequence[int]) -> Iterator[av.VideoFrame]:
    """A time repeats where `like` asks for a higher rate."""
    for (wanted, repeats), (time, frame) in zip(groupby(times), timeline.frames(times, strict=True), strict=False):
        if time != wanted:
            raise BadEpisode(Reason.VIDEO_DAMAGED, f"{timeline.clip.label} gives no picture for frame {wanted}.")
        yield from (frame for _ in repeats)


def _without_copying(frame: av.VideoFrame) -> NDArray[np.uint8]:
    """Its rows may be padded, which makes `to_ndarray` copy them in older releases."""
    plane: Any = frame.planes[0]
    return np.ndarray((frame.height, frame.width, 3), np.uint8, plane, strides=(plane.line_size, 3, 1))
