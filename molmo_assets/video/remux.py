"""Joins clips into one file by copying their packets, with new timestamps."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, zip_longest
from pathlib import Path

import av

from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.container import open_video
from molmo_assets.video.types import Clip

_TICKS_PER_FRAME = 1024


@dataclass(frozen=True)
class Coding:
    setup: str
    """Clips can share a file only if this is equal: it stands for the decoder's settings."""
    codec: str
    pixel_format: str
    frames: int
    delay: int
    """By how many frames decoding runs ahead of showing."""


def coding_of(clip: Clip) -> Coding:
    with open_video(clip) as (container, stream):
        packets = [packet for packet in container.demux(stream) if packet.size]
        if clip.stretch or not packets or not packets[0].is_keyframe or any(packet.is_discard for packet in packets):
            raise BadEpisode(Reason.VIDEO_UNREADABLE, f"{clip.label} is trimmed, so it needs `video: transcode`.")
        codec = stream.codec_context
        setup = fingerprint(codec.name, (codec.extradata or b"").hex())
        return Coding(setup, codec.codec.canonical_name, codec.pix_fmt or "", len(packets), _delay(packets))


def delay_of(clip: Clip, frames: range) -> int:
    with open_video(clip, to_decode=False) as (container, stream):
        return _delay(_packets(container, stream, frames))


def _delay(packets: "Sequence[av.Packet[av.VideoStream]]") -> int:
    return max(index - place for index, place in enumerate(places_of(packets)))


def _packets(
    container: "av.container.InputContainer", stream: av.VideoStream, frames: range | None
) -> "list[av.Packet[av.VideoStream]]":
    packets = (packet for packet in container.demux(stream) if packet.size)
    return list(islice(packets, frames.start, frames.stop) if frames else packets)


def join(
    target: Path,
    clips: Sequence[Clip],
    fps: int,
    delay: int,
    ticks_per_frame: int = _TICKS_PER_FRAME,
    *,
    frames: Sequence[range] = (),
) -> None:
    """Frame n of the result shows at exactly n / fps: counted in whole frames, time cannot drift.

    `frames` takes only a part of each clip, which must be whole clips of an earlier join.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    tick, before = Fraction(1, fps * ticks_per_frame), 0
    timescale = str(tick.denominator)
    options = {"video_track_timescale": timescale, "movie_timescale": timescale}
    with av.open(str(target), "w", format="mp4", options=options) as output:
        for clip, own in zip_longest(clips, frames):
            # Only the first clip describes the stream, which takes decoding a picture.
            with open_video(clip, to_decode=not output.streams) as (container, stream):
                packets = _packets(container, stream, own)
                joined = (
                    output.streams.video[0] if output.streams else output.add_stream_from_template(stream, opaque=True)
                )
            joined.time_base = tick
            joined.codec_context.bit_rate = 0  # Else the header tells which file the first clip came from.
            for index, (packet, place) in enumerate(zip(packets, places_of(packets), strict=True)):
                packet.pts = (before + place) * ticks_per_frame
                packet.dts = (before + index - delay) * ticks_per_frame
                packet.stream, packet.time_base, packet.duration = joined, tick, ticks_per_frame
                output.mux(packet)
            before += len(packets)


def places_of(packets: "Sequence[av.Packet[av.VideoStream]]") -> list[int]:
    """For each packet, which frame it shows."""
    place_at = {time: place for place, time in enumerate(sorted(packet.pts or 0 for packet in packets))}
    return [place_at[packet.pts or 0] for packet in packets]
