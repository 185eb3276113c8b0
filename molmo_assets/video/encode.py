"""Pictures into files. Every encoder runs on one thread, so that its bytes never depend on the machine's load."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from numpy.typing import NDArray


@dataclass(frozen=True)
class Codec:
    name: str
    pixel_format: str
    options: Mapping[str, str]


def h264(keyframe_every: int) -> Codec:
    # Well above the source's quality (crf 25), so that a second generation adds little.
    return Codec("libx264", "yuv420p", {"crf": "18", "preset": "superfast", "g": str(keyframe_every)})


def av1(keyframe_every: int, crf: int) -> Codec:
    os.environ.setdefault("SVT_LOG", "1")  # Else it prints twenty lines for each video, past FFmpeg's log.
    options = {"crf": str(crf), "preset": "12", "g": str(keyframe_every), "svtav1-params": "lp=1"}
    return Codec("libsvtav1", "yuv420p", options)


RANDOM_READS = Codec(
    "libx264", "yuv420p", {"crf": "23", "preset": "superfast", "tune": "fastdecode", "g": "4", "bf": "0"}
)
"""For trainers that read one frame at a time, each of which takes decoding from the keyframe before it."""

_X265 = "lossless=1:bframes=0:keyint=8:open-gop=0:info=0:pools=none:frame-threads=1:log-level=none"
LOSSLESS_12_BIT = Codec("libx265", "gray12le", {"preset": "ultrafast", "x265-params": _X265})


@contextmanager
def keeping_priority() -> Iterator[None]:
    """As root, SVT-AV1 gives its caller real-time priority for good. Workers would then starve all else."""
    if sys.platform != "linux":
        yield
        return
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != before[0]:
            os.sched_setscheduler(0, *before)


def write_video(path: Path, frames: Iterable[av.VideoFrame], size: tuple[int, int], fps: float, codec: Codec) -> None:
    rate = Fraction(fps).limit_denominator(1000)
    with keeping_priority(), av.open(str(path), "w", format="mp4") as container:
        stream: Any = container.add_stream(codec.name, rate, {**codec.options, "threads": "1"})
        (stream.codec_context.width, stream.codec_context.height), stream.codec_context.pix_fmt = (
            size,
            codec.pixel_format,
        )
        for index, frame in enumerate(frames):
            # A decoded frame remembers its type, which the encoder would take for an order.
            frame.pts, frame.time_base, frame.pict_type = index, 1 / rate, PictureType.NONE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def png_bytes(labels: NDArray[np.uint8]) -> bytes:
    codec: Any = av.CodecContext.create("png", "w")
    codec.height, codec.width = labels.shape
    codec.pix_fmt = "gray"
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(labels), "gray")
    return b"".join(map(bytes, [*codec.encode(frame), *codec.encode(None)]))


def exr_bytes(channels: Mapping[str, NDArray[Any]]) -> bytes:
    import OpenEXR

    halves = {name: np.ascontiguousarray(values, dtype=np.float16) for name, values in channels.items()}
    buffer = io.BytesIO()
    with OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}, halves) as image:
        image.write(buffer)
    return buffer.getvalue()
