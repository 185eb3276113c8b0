"""The default decoder. It is the one that can see damage which H.264 conceals."""

from collections import Counter, deque
from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.container import open_video
from molmo_assets.video.framing import Framing
from molmo_assets.video.pyav_versions import ONE_THREAD
from molmo_assets.video.stretches import Track
from molmo_assets.video.types import Clip, Picture

STOP_AT_DAMAGE = {"err_detect": "explode"}


def decoded_frames(clip: Clip, *, strict: bool = False) -> Iterator[av.VideoFrame]:
    """Every frame in order, in its stored pixel format. `strict` is for a reader that uses each before the next."""
    with open_video(clip) as (container, stream):
        track = Track(clip, container, stream)
        packets: Iterable[av.Packet[Any]] = track.packets()
        if strict:
            stream.codec_context.options = _stopping_at_damage(clip, packets := list(packets))
        every: Iterable[av.VideoFrame] = chain.from_iterable(map(stream.codec_context.decode, chain(packets, [None])))
        every = confirmed(every, clip) if strict else every
        for index, frame in enumerate(frame for frame in every if track.has(frame.pts)):
            yield _undamaged(frame, clip, index)


def confirmed(frames: Iterable[av.VideoFrame], clip: Clip) -> Iterator[av.VideoFrame]:
    """B-frames come out before the frame that they are built on, and only that one is flagged. So they wait for it."""
    waiting: deque[av.VideoFrame] = deque()
    for frame in frames:
        if frame.is_corrupt and waiting:
            raise BadEpisode(Reason.VIDEO_DAMAGED, f"{clip.label} has a damaged picture at {frame.time:.2f} s.")
        waiting.append(frame)
        while waiting and (frame.is_corrupt or frame.pict_type != PictureType.B):
            yield waiting.popleft()
    yield from waiting


def decode_sparingly(codec: Any, packet: "av.Packet[Any] | None", times: Container[int | None]) -> list[av.VideoFrame]:
    """Skips a frame that is not at one of `times`, unless others are built on it."""
    # The AV1 decoder would keep to the first packet's setting for good.
    is_needed = packet is None or packet.pts in times or codec.codec.canonical_name == "av1"
    codec.skip_frame = "DEFAULT" if is_needed else "NONREF"
    return list(codec.decode(packet))


def as_picture(frame: av.VideoFrame, reformatter: VideoReformatter | None = None) -> Picture:
    """Depth is stored as RGB planes, which only need interleaving."""
    if frame.format.name != "gbrp":
        frame = (reformatter or VideoReformatter()).reformat(frame, format="rgb24", **ONE_THREAD)
    return np.ascontiguousarray(frame.to_ndarray(), dtype=np.uint8)


def _stopping_at_damage(clip: Clip, packets: "Sequence[av.Packet[Any]]") -> dict[str, str]:
    """Frames that show before the first keyframe lean on what was not read, which is no damage to a stretch."""
    is_open = clip.stretch and any((packet.pts or 0) < (packets[0].pts or 0) for packet in packets)
    return {} if is_open else dict(STOP_AT_DAMAGE)


def _undamaged(frame: av.VideoFrame, clip: Clip, index: int) -> av.VideoFrame:
    if frame.is_corrupt:
        raise BadEpisode(Reason.VIDEO_DAMAGED, f"{clip.label} has a damaged picture at frame {index}.")
    return frame


class PyAVDecoder:
    clips_at_once = 1

    def stored_frames(self, clip: Clip) -> Iterator[av.VideoFrame]:
        return decoded_frames(clip)

    def on_device(self, clip: Clip, framing: Framing, steps: int, times: Container[int]) -> dict[int, Any] | None:
        """Framed RGB tensors by time, from a decoder that can leave them on a GPU."""
        return None

    def frames(self, clip: Clip, indices: Sequence[int] | None = None) -> Generator[Picture, None, None]:
        # With one keyframe in 250, seeking saves little, and decoding in order cannot miscount.
        wanted = None if indices is None else Counter(indices)
        if wanted is not None and not wanted:
            return
        reformatter = VideoReformatter()
        for index, frame in enumerate(self.stored_frames(clip)):
            for _ in range(1 if wanted is None else wanted.pop(index, 0)):
                yield as_picture(frame, reformatter)
            if wanted is not None and not wanted:
                return
        if wanted:
            raise BadEpisode(Reason.FRAME_COUNT, f"{clip.label} has no frame {min(wanted)}.")

    def scan(self, clip: Clip, *, every_frame: bool, also: Sequence[int] = ()) -> None:
        with open_video(clip) as (container, stream):
            codec = stream.codec_context
            track = Track(clip, container, stream)
            packets = list(track.packets())
            # The loop filter only smooths pictures, which nobody looks at here.
            codec.options = {"skip_loop_filter": "all", **_stopping_at_damage(clip, packets)}
            times = sorted(packet.pts or 0 for packet in packets if track.shows(packet))
            index_at = {time: index for index, time in enumerate(times)}
            needed = set(times) if every_frame else {times[index] for index in also}
            for packet in (*packets, None):
                for frame in decode_sparingly(codec, packet, needed):
                    if track.has(frame.pts):
                        _undamaged(frame, clip, index_at.get(frame.pts or 0, 0))
                        needed.discard(frame.pts or 0)
        if needed:
            raise BadEpisode(Reason.VIDEO_DAMAGED, f"{clip.label} gives no picture for frame {index_at[min(needed)]}.")
