"""Finds damage in H.264 data that a decoder can read straight past."""

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.container import open_video
from molmo_assets.video.stretches import Track
from molmo_assets.video.types import Clip


def check_bitstream(clip: Clip) -> None:
    """Catches every zero-filled hole, the usual trace of a crash or a bad copy, in any frame.

    FFmpeg often decodes such a hole to a wrong picture without a word. But encoders escape each run
    of zeros, so three zero bytes in a row never occur inside a unit.
    """
    with open_video(clip, to_decode=False) as (container, stream):
        header = stream.codec_context.extradata
        if stream.codec_context.name != "h264" or not header or len(header) < 5:
            return
        length_bytes = (header[4] & 3) + 1
        for count, packet in enumerate(Track(clip, container, stream).packets()):
            if not _units_are_whole(bytes(packet), length_bytes):
                raise BadEpisode(Reason.VIDEO_DAMAGED, f"{clip.label} has damaged picture data in packet {count}.")


def _units_are_whole(packet: bytes, length_bytes: int) -> bool:
    position = 0
    while position < len(packet):
        start = position + length_bytes
        position = start + int.from_bytes(packet[position:start], "big")
        if position == start or packet.find(b"\0\0\0", start, position) >= 0:
            return False
    return position == len(packet)
