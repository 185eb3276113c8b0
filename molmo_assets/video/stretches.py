"""Which of an open file's packets and frames are a clip's."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import av
from av.container import InputContainer

from molmo_assets.core.clips import Clip


class Track:
    """A clip in its open file. A frame belongs to a stretch if its time rounds to one of the stretch's frames."""

    def __init__(self, clip: Clip, container: InputContainer, stream: av.VideoStream) -> None:
        self._container, self._stream = container, stream
        self._ticks: range | None = None
        if clip.stretch:
            ticks_per_s = float(1 / (stream.time_base or 1))
            self._frame_ticks = math.ceil(ticks_per_s / float(stream.average_rate or ticks_per_s))
            start, end = (s * ticks_per_s - self._frame_ticks / 2 for s in (clip.stretch.start_s, clip.stretch.end_s))
            self._ticks = range(math.ceil(start), math.ceil(end))

    def has(self, time: int | None) -> bool:
        return self._ticks is None or (time is not None and time in self._ticks)

    def shows(self, packet: "av.Packet[Any]") -> bool:
        return not packet.is_discard and self.has(packet.pts)

    def packets(self) -> "Iterator[av.Packet[av.VideoStream]]":
        """All that decoding the clip takes, in stored order. The first is a keyframe, and may lie before a stretch."""
        if self._ticks is None:
            yield from self._onward()
            return
        later = []
        for packet in self._from_keyframe(self._ticks.start + self._frame_ticks - 1):
            if (packet.dts or 0) >= self._ticks.stop:
                return
            later.append(packet)
            # Frames after the end count only if one inside is stored after them, and so may be built on them.
            if (packet.pts or 0) < self._ticks.stop:
                yield from later
                later.clear()

    def _onward(self) -> "Iterator[av.Packet[av.VideoStream]]":
        return (packet for packet in self._container.demux(self._stream) if packet.size)

    def _from_keyframe(self, latest: int) -> "Iterator[av.Packet[av.VideoStream]]":
        """FFmpeg seeks by when a frame is stored, so it can land on a keyframe that shows too late."""
        margin = 0
        while True:
            self._container.seek(max(latest - margin, 0), stream=self._stream)
            packets = self._onward()
            if (first := next(packets, None)) is None:
                return packets
            if (first.is_keyframe and (first.pts or 0) <= latest) or margin >= latest:
                return chain([first], packets)
            margin = 2 * margin + self._frame_ticks
