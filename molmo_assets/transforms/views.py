"""An episode as one export sees it: its chosen cameras, cropped, resized and thinned, and its flat vectors."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.episode import Camera, Episode
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.core.stats import Summaries
from molmo_assets.core.vectors import Floats, Vectors
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.container import probe
from molmo_assets.video.cutting import copy_start
from molmo_assets.video.decoders import load_decoder
from molmo_assets.video.depth import check_depth_video, decode_depth
from molmo_assets.video.encode import RANDOM_READS, Codec, h264, write_video
from molmo_assets.video.framing import Framer, Framing
from molmo_assets.video.pyav import PyAVDecoder, as_picture, decoded_frames
from molmo_assets.video.types import Clip, Picture

SHARED_FRAME_BYTES = 320 << 20


class FrameCache:
    """Decodes one episode's videos. For several exports it keeps as many as fit, so that they share a decode."""

    def __init__(self, *, is_shared: bool = False, decoder: str = "auto", is_strict: bool = False) -> None:
        """A strict one decodes with PyAV, and stops at any damage that validation would find."""
        self.decoder, self._is_strict = decoder, is_strict
        self.decoded: set[Clip] = set()
        """The videos that have given all their frames."""
        self._room = SHARED_FRAME_BYTES if is_shared else 0
        self._kept: dict[Clip, list[av.VideoFrame]] = {}

    @cached_property
    def reader(self) -> PyAVDecoder:
        """decord gives only RGB, and exports need the stored planes: for it, PyAV reads."""
        found = load_decoder("pyav" if self.decoder.startswith("decord") else self.decoder)
        assert isinstance(found, PyAVDecoder)
        return found

    def frames(self, video: Clip, steps: int) -> Iterator[av.VideoFrame]:
        if video in self._kept:
            yield from self._kept[video]
            return
        held, size, count = [], 0, 0
        every = decoded_frames(video, strict=True) if self._is_strict else self.reader.stored_frames(video)
        for count, frame in enumerate(every, 1):
            size = size or steps * sum(plane.buffer_size for plane in frame.planes)
            if count > steps:
                break
            if size <= self._room:
                held.append(frame)
            yield frame
        if count != steps:
            raise BadEpisode(Reason.FRAME_COUNT, f"{video.label} does not decode to {steps} frames.")
        self.decoded.add(video)
        if held:
            self._kept[video], self._room = held, self._room - size


@dataclass(frozen=True)
class CameraView:
    """One camera of an exported episode. All that it gives is in exported pixels, for the frames in `times`."""

    camera: Camera
    framing: Framing
    times: list[int]
    """The video's own numbers of the frames that are exported. At a higher rate than its own, they repeat."""
    video_length: int
    frame_cache: FrameCache
    is_trimmed: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.framing.size

    @property
    def keeps_every_pixel(self) -> bool:
        return self.framing.changes_nothing and len(self.times) == self.video_length

    @property
    def skips_frames(self) -> bool:
        return self.times[-1] - self.times[0] >= len(self.times)

    def rgb(self) -> Iterator[Picture]:
        """(H, W, 3) uint8."""
        return map(as_picture, self.pictures("rgb24"))

    def intrinsics(self) -> Floats:
        """(N, 4): fx, fy, cx, cy."""
        return self.framing.intrinsics(self.camera.intrinsics_for(*self.framing.source)[self.times])

    def camera_from_world(self) -> Floats:
        return self.camera.camera_from_world()[self.times]

    def source_frames(self) -> Iterator[av.VideoFrame]:
        """As decoded, before any crop or resize."""
        return self._frames(self.camera.clip())

    def pictures(self, pixel_format: str) -> Iterator[av.VideoFrame]:
        return map(Framer(self.framing, pixel_format), self.source_frames())

    def pictures_on_device(self, frames: Iterable[int]) -> dict[int, Any] | None:
        """RGB tensors by exported frame, for the latent encoder. None unless a GPU decodes this camera."""
        by_time = {self.times[frame]: frame for frame in frames}
        found = self.frame_cache.reader.on_device(self.camera.clip(), self.framing, self.video_length, by_time)
        return found and {by_time[time]: picture for time, picture in found.items()}

    def depths(self) -> Iterator[NDArray[np.float32]]:
        """Metres. A stored depth video is RGB, and never passes through YUV."""
        self.require_depth()
        if self.camera.depths:
            return map(self.framing.nearest, map(self.camera.depths, self.times))
        check_depth_video(video := Clip(self.camera.videos[-1]))
        check_bitstream(video)
        frames = self._frames(video)
        return (self.framing.nearest(decode_depth(as_picture(frame))) for frame in frames)

    def mask(self, time: int) -> NDArray[np.uint8] | None:
        return self.framing.nearest(self.camera.masks(time)) if self.camera.masks else None

    def flow(self, time: int) -> NDArray[Any] | None:
        """(H, W, 2), from this frame back to the one before. Flow over skipped frames is not known."""
        if self.camera.flow is None or self.skips_frames:
            return None
        return np.asarray(self.framing.nearest(self.camera.flow(time)) * self.framing.scale, dtype=np.float32)

    def require_depth(self) -> None:
        if not self.camera.has_depth:
            hint = "In MolmoBot-data, only wrist cameras do."
            raise BadEpisode(Reason.DEPTH_MISSING, f"its camera {self.camera.name} has no depth. {hint}")

    def video(self, spare_path: Path, fps: float, *, transcode: bool, keyframe_every: int = 32) -> Path:
        """The source's own file, if it will do. AV1 will not: trainers that take such files read them with decord."""
        if not (transcode or self.is_trimmed) and self.keeps_every_pixel and probe(self.camera.clip()).codec != "av1":
            return self.camera.video
        write_video(spare_path, self.pictures("yuv420p"), self.size, fps, h264(keyframe_every))
        return spare_path

    def exact_video(self, path: Path, fps: int, *, transcode: bool, codec: Codec = RANDOM_READS) -> Path:
        """With the exported frames and no others, for a trainer that reads them at random."""
        is_start = self.framing.changes_nothing and not self.is_trimmed and self.times[-1] == len(self.times) - 1
        if transcode or not (is_start and copy_start(self.camera.clip(), len(self.times), path, fps)):
            write_video(path, self.pictures("yuv420p"), self.size, fps, codec)
        return path

    def _frames(self, video: Clip) -> Iterator[av.VideoFrame]:
        every, wanted = self.frame_cache.frames(video, self.video_length), Counter(self.times)
        return (frame for time, frame in enumerate(every) for _ in range(wanted[time]))


@dataclass(frozen=True)
class ExportedEpisode:
    episode: Episode
    views: Sequence[CameraView]
    action: Vectors
    """A row for each step, at the episode's own rate. From a source without actions, it has no columns."""
    state: Vectors
    stride: int = 1
    more_stats: Summaries = field(default_factory=Summaries)
    """For a format to add to. They are merged over the export, beside those of `action` and `state`."""
    dropped_fields: set[str] = field(default_factory=set)
    """For a format to add to: a sentence on each thing of the source that it has to leave out."""

    @property
    def has_actions(self) -> bool:
        return bool(self.action.names)

    @property
    def frames(self) -> int:
        return len(self.views[0].times)

    @property
    def fps(self) -> float:
        if (fps := self.episode.scene.fps) is None:
            # A video states 66 ms as 15.15 fps. Taken as it is, that would not match the other episodes' rate.
            step_ms = 1000 / probe(self.views[0].camera.clip()).fps
            fps = 1000 / (round(step_ms) if math.isclose(step_ms, round(step_ms), rel_tol=1e-3) else step_ms)
        return fps / self.stride

    @property
    def instruction(self) -> str:
        return self.episode.scene.instruction or ""

    def caption(self, view: CameraView) -> str:
        return view.camera.caption or self.instruction

    def at_frames(self, vectors: Vectors) -> NDArray[np.float32]:
        """Row i belongs to exported frame i."""
        return vectors.values[:: self.stride].astype(np.float32)
