"""The least that some work can cost: the libraries' own calls, and nothing around them."""

from collections.abc import Iterator
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter

from molmo_assets.video.jpeg import jpeg_bytes, planes_of


def frames(folder: Path, *, with_depth: bool = True, **options: str) -> Iterator[av.VideoFrame]:
    for video in sorted(folder.rglob("*.mp4")):
        if with_depth or "_depth" not in video.name:
            with av.open(str(video)) as container:
                codec = container.streams.video[0].codec_context
                codec.thread_count, codec.options = 1, dict(options)
                yield from container.decode(video=0)


def decode(folder: Path, *, loop_filter: bool = True) -> None:
    for _ in frames(folder) if loop_filter else frames(folder, skip_loop_filter="all"):
        pass


def decode_to_rgb(folder: Path) -> None:
    reformatter = VideoReformatter()
    for frame in frames(folder):
        (frame if frame.format.name == "gbrp" else reformatter.reformat(frame, format="rgb24", threads=1)).to_ndarray()


def reference_frames(folder: Path) -> Iterator[av.VideoFrame]:
    return frames(folder, with_depth=True, skip_loop_filter="all", skip_frame="noref")


def decode_to_jpeg(folder: Path) -> None:
    for frame in frames(folder, with_depth=False):
        jpeg_bytes(planes_of(frame), 90)
