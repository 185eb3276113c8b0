"""A clip as a hardware decoder takes it: H.264 with start codes, in decoding order."""

import re
from dataclasses import dataclass

from av.bitstream import BitStreamFilterContext

from molmo_assets.video.container import open_video
from molmo_assets.video.types import Clip

_PROFILES = (66, 77, 100)  # Baseline, Main and High: 8 bits, and no 4:4:4.
_SIDES = range(64, 4097, 2)
_TIMES = range(1 << 31)  # PyNvVideoCodec cuts timestamps to 32 bits.
_SEQUENCE_HEADER = re.compile(rb"\x00\x00\x01[\x27\x47\x67](.+?)\x00\x00[\x00\x01]", re.DOTALL)


@dataclass(frozen=True)
class Packets:
    clip: Clip
    size: tuple[int, int]
    """Width and height."""
    header: bytes
    """Clips can share a decoder only if this is equal: it sets the size and the number of surfaces."""
    contents: list[bytes]
    times: list[int]


def packets_for_gpu(clip: Clip) -> Packets | None:
    """None for a clip that stays on the CPU: depth, a stretch, and whatever a GPU might refuse or get wrong."""
    if clip.stretch:
        return None
    with open_video(clip, to_decode=False) as (container, stream):
        size, setup = (stream.codec_context.width, stream.codec_context.height), stream.codec_context.extradata or b""
        is_h264 = stream.codec_context.name == "h264" and len(setup) > 4 and setup[0] == 1
        if not (is_h264 and setup[1] in _PROFILES and all(side in _SIDES for side in size)):
            return None
        stored = [packet for packet in container.demux(stream) if packet.size]
        times = [-1 if packet.pts is None or packet.is_discard else packet.pts for packet in stored]
        if not stored or len(set(times)) < len(times) or not all(time in _TIMES for time in times):
            return None
        start_codes = BitStreamFilterContext("h264_mp4toannexb", stream)
        contents = [b"".join(map(bytes, start_codes.filter(packet))) for packet in stored]
    # If the size changes in mid-video, NVDEC scales the pictures to the old one without a word.
    headers = {header for content in contents for header in _SEQUENCE_HEADER.findall(content)}
    return Packets(clip, size, headers.pop(), contents, times) if len(headers) == 1 else None
