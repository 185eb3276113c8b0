"""Copies the start of an H.264 clip, and encodes only the few frames that depend on what is cut off."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate
from pathlib import Path
from typing import Any

import av
from av.bitstream import BitStreamFilterContext
from av.video.frame import PictureType

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.container import open_video
from molmo_assets.video.pyav import decode_sparingly
from molmo_assets.video.remux import places_of
from molmo_assets.video.types import Clip

# With another number, the ending's parameter sets leave those of the copied frames in force.
_ENDING = {"crf": "16", "preset": "veryfast", "bf": "0", "threads": "1", "x264-params": "sps-id=1"}


def copy_start(clip: Clip, frames: int, target: Path, fps: int) -> bool:
    """False, and nothing written, if the clip is not of a kind that allows it."""
    if clip.stretch:
        return False
    with open_video(clip) as (container, stream):
        codec = stream.codec_context
        packets = [packet for packet in container.demux(stream) if packet.size]
        places = places_of(packets)
        # Up to here, the packets hold exactly the first frames, and so need no later ones.
        copied = max(
            (count for count, last in enumerate(accumulate(places[:frames], max), 1) if last == count - 1), default=0
        )
        if (codec.name, codec.pix_fmt) != ("h264", "yuv420p") or not copied:
            return False
        ending = list(_encoded(_decoded(codec, packets, places, range(copied, frames)), codec, fps))
        if copied + len(ending) != frames:
            raise BadEpisode(Reason.FRAME_COUNT, f"{clip.label} does not decode to {len(packets)} frames.")
        delay = max(index - place for index, place in enumerate(places))
        with av.open(str(target), "w", format="mp4") as output:
            kept = output.add_stream_from_template(stream, opaque=True)
            # Tools that join files take a packet's length from the rate in the stream's own header.
            restating = BitStreamFilterContext(f"h264_metadata=tick_rate={2 * fps}", stream, kept)
            start = [restated for packet in packets[:copied] for restated in restating.filter(packet)]
            for index, packet in enumerate([*start, *ending]):
                packet.pts, packet.dts = places[index] if index < copied else index, index - delay
                packet.stream, packet.time_base, packet.duration = kept, Fraction(1, fps), 1
                output.mux(packet)
    return True


def _decoded(codec: Any, packets: Sequence[Any], places: Sequence[int], wanted: range) -> Iterator[av.VideoFrame]:
    if not wanted:
        return
    times = {packet.pts for packet, place in zip(packets, places, strict=True) if place in wanted}
    first = max(i for i, packet in enumerate(packets) if i == 0 or (packet.is_keyframe and places[i] <= wanted.start))
    for packet in (*packets[first:], None):
        for frame in decode_sparingly(codec, packet, times):
            if frame.pts in times:
                times.remove(frame.pts)
                yield frame
        if not times:
            return


def _encoded(frames: Iterator[av.VideoFrame], source: Any, fps: int) -> Iterator[Any]:
    encoder: Any = av.CodecContext.create("libx264", "w")
    for name in ("width", "height", "pix_fmt", "color_range", "colorspace", "color_primaries", "color_trc"):
        setattr(encoder, name, getattr(source, name))
    encoder.options, encoder.framerate, encoder.time_base = dict(_ENDING), Fraction(fps), Fraction(1, fps)
    for index, frame in enumerate(frames):
        frame.pts, frame.time_base, frame.pict_type = index, encoder.time_base, PictureType.NONE
        yield from encoder.encode(frame)
    yield from encoder.encode(None) if encoder.is_open else ()
