"""Copies a stretch out of an mp4 file that lies elsewhere, reading only the file's index and the stretch's bytes."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import av

from molmo_assets.core.clips import Clip, Stretch
from molmo_assets.core.errors import explaining_os_errors
from molmo_assets.video.container import open_video
from molmo_assets.video.stretches import Track

ReadRange = Callable[[int, int], Iterable[bytes]]
"""The bytes from a start up to an end."""

_HEADER_BYTES = 16
_LARGEST_INDEX_BYTES = 256 << 20


def read_index(read: ReadRange, size: int) -> dict[int, bytes]:
    """By their position, all the file's boxes, but of those with pictures only the header."""
    found, position = {}, 0
    header = b"".join(read(0, min(size, _HEADER_BYTES)))
    while len(header) >= 8:
        length, kind = int.from_bytes(header[:4], "big"), header[4:8]
        length = {0: size - position, 1: int.from_bytes(header[8:], "big")}.get(length, length)
        found[position], end = header, position + length
        if length < 8 or not kind.isalnum() or end > size or (kind != b"mdat" and length > _LARGEST_INDEX_BYTES):
            break
        start = end if kind == b"mdat" else position
        # The next box's header comes with the same request.
        content = b"".join(read(start, min(size, end + _HEADER_BYTES)))
        found[start], header, position = content, content[end - start :], end
    return found


def copy_stretch(read: ReadRange, size: int, index: dict[int, bytes], stretch: Stretch, target: Path) -> None:
    """The copy keeps the file's clock, so `stretch` is also its own. Raises BadEpisode for a damaged file."""
    sparse = target.with_name(f"{target.name}.sparse")
    clip = Clip(sparse, stretch=stretch)
    try:
        with sparse.open("wb", buffering=0) as file:
            file.truncate(size)
            for position, content in index.items():
                _put(file, position, [content])
            held, needed = range(0), _likely_bytes(clip, size)
            # The index does not tell when frames show, so only the packets themselves can say that it was enough.
            while needed and not (held.start <= needed.start and needed.stop <= held.stop):
                held = _hull([held, needed])
                _put(file, held.start, read(held.start, held.stop))
                needed = _packet_bytes(clip)
        _copy_packets(clip, target)
    finally:
        sparse.unlink(missing_ok=True)


def _put(file: IO[bytes], position: int, chunks: Iterable[bytes]) -> None:
    file.seek(position)
    file.writelines(chunks)


def _hull(spans: Iterable[range]) -> range:
    filled = [span for span in spans if span]
    return range(min(span.start for span in filled), max(span.stop for span in filled)) if filled else range(0)


def _likely_bytes(clip: Clip, size: int) -> range:
    assert clip.stretch
    with open_video(clip, to_decode=False) as (_, stream):
        if not len(entries := stream.index_entries):
            return range(0)
        ticks_per_s, half_frame_s = float(1 / (stream.time_base or 1)), 0.5 / float(stream.average_rate or 1)
        # With B-frames, the first frame is stored this long before it shows.
        delay = max(0, -entries[0].timestamp)
        start = math.floor((clip.stretch.start_s + half_frame_s) * ticks_per_s) - 2 * delay
        end = math.floor((clip.stretch.end_s - half_frame_s) * ticks_per_s)
        first, last = max(0, entries.search_timestamp(start)), entries.search_timestamp(end, any_frame=True)
        return _hull(range(each.pos, min(size, each.pos + each.size)) for each in entries[first : last + 1])


def _packet_bytes(clip: Clip) -> range:
    with open_video(clip, to_decode=False) as (container, stream):
        return _hull(range(p.pos or 0, (p.pos or 0) + p.size) for p in Track(clip, container, stream).packets())


def _copy_packets(clip: Clip, target: Path) -> None:
    with open_video(clip, to_decode=False) as (container, stream), explaining_os_errors(target):
        timescale = str((stream.time_base or 1).denominator)
        options = {"video_track_timescale": timescale, "movie_timescale": timescale, "fflags": "+bitexact"}
        with av.open(str(target), "w", format="mp4", options=options) as output:
            copy = output.add_stream_from_template(stream, opaque=True)
            for packet in Track(clip, container, stream).packets():
                if not packet.is_corrupt:  # The last one of a file that is cut off.
                    packet.stream = copy
                    output.mux(packet)
