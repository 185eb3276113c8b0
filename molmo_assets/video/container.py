"""Opens an mp4 file, and reads what its index says without decoding."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

import av
from av.container import InputContainer

from molmo_assets.core.errors import BadEpisode, Reason, is_machine_fault
from molmo_assets.video.orientation import is_upright
from molmo_assets.video.pyav_versions import ANY_METADATA, index_of
from molmo_assets.video.stretches import Track
from molmo_assets.video.types import Clip, VideoInfo

# FFmpeg decodes a picture on opening a file, to learn what the mp4 header already says.
_WITHOUT_DECODING = {"skip_frame": "all", "probesize": "32", "fpsprobesize": "0", "threads": "1"}


@contextmanager
def open_video(
    clip: Clip, *, to_decode: bool = True, file: IO[bytes] | None = None
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """With `file`, such as a tar's member, the clip only names it."""
    file = file if clip.content is None else io.BytesIO(clip.content)
    if file is None and not clip.path.is_file():
        raise BadEpisode(Reason.VIDEO_MISSING, f"{clip.label} does not exist.")
    source = file or str(clip.path.absolute())
    reason = Reason.VIDEO_UNREADABLE
    try:
        # Naming the format keeps FFmpeg from following a playlist that poses as a video.
        options = {"threads": "1"} if to_decode else _WITHOUT_DECODING
        with av.open(source, "r", format="mp4", options=options, **ANY_METADATA) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise BadEpisode(reason, f"{clip.label} holds no video that can be decoded.")
            stream = container.streams.video[0]
            stream.codec_context.options = {}
            stream.codec_context.thread_count = 1  # The executor runs a worker on each core.
            reason = Reason.VIDEO_DAMAGED
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        if is_machine_fault(error):
            raise
        raise BadEpisode(reason, f"{clip.label} is cut off or damaged ({error.strerror}).") from None


def probe(clip: Clip, file: IO[bytes] | None = None) -> VideoInfo:
    """Counts the frames, and checks that each one's bytes lie inside the file."""
    with open_video(clip, to_decode=False, file=file) as (container, stream):
        codec, file_size = stream.codec_context, container.size or 0
        entries = () if clip.stretch else index_of(container, stream)
        frames = _count_stretch(clip, container, stream) if clip.stretch else _count_whole(clip, entries, file_size)
        if not (codec.width and codec.height and stream.average_rate):
            raise BadEpisode(Reason.VIDEO_UNREADABLE, f"{clip.label} states no picture size or frame rate.")
        _require_upright(clip, file_size, file)
        is_trimmed = clip.stretch is not None or frames < len(entries)
        fps = float(stream.average_rate)
        return VideoInfo(frames, codec.width, codec.height, fps, is_trimmed, codec.codec.canonical_name)


def frame_times_s(clip: Clip) -> list[float]:
    """When each frame shows, by its file's clock."""
    with open_video(clip, to_decode=False) as (container, stream):
        track, tick_s = Track(clip, container, stream), float(stream.time_base or 0)
        return sorted((packet.pts or 0) * tick_s for packet in track.packets() if track.shows(packet))


def _count_whole(clip: Clip, entries: Any, file_size: int) -> int:
    frames = 0
    for entry in entries:
        if entry.size <= 0 or entry.pos < 0 or entry.pos + entry.size > file_size:
            raise BadEpisode(Reason.VIDEO_UNREADABLE, f"{clip.label} is cut off at frame {frames}.")
        frames += not entry.is_discard
    return frames


def _count_stretch(clip: Clip, container: InputContainer, stream: av.VideoStream) -> int:
    """The index lacks the times at which frames show, so this reads the packets. A cut spares earlier stretches."""
    assert clip.stretch
    track = Track(clip, container, stream)
    frames = sum(track.shows(packet) and not packet.is_corrupt for packet in track.packets())
    entries = index_of(container, stream)
    expected = (clip.stretch.end_s - clip.stretch.start_s) * (stream.average_rate or 0)
    if frames < round(expected) and len(entries) and entries[-1].pos + entries[-1].size > (container.size or 0):
        raise BadEpisode(Reason.VIDEO_UNREADABLE, f"{clip.label} is cut off at frame {frames}.")
    return frames


def _require_upright(clip: Clip, size: int, file: IO[bytes] | None) -> None:
    """Some readers obey the flag and others do not, so no intrinsics could be right for all of them."""
    file = file if clip.content is None else io.BytesIO(clip.content)
    with nullcontext(file) if file else clip.path.open("rb") as opened:
        if not is_upright(opened, size):
            raise BadEpisode(
                Reason.VIDEO_ROTATED,
                f"{clip.label} is flagged to be shown turned or mirrored. Encode it again, which makes it upright.",
            )
