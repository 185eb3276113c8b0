"""Any frames of a video, from the nearest keyframes. They are exactly those that decoding in order gives."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile

import av
from av.container import InputContainer

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.container import open_video, probe
from molmo_assets.video.pyav import STOP_AT_DAMAGE, confirmed, decoded_frames
from molmo_assets.video.stretches import Track
from molmo_assets.video.types import Clip


@dataclass(frozen=True)
class Timeline:
    """What a video's packets say about its frames. It holds no open file."""

    clip: Clip
    times: Sequence[int]
    """Each frame's timestamp, ascending."""
    keyframe_times: Sequence[int]
    """Empty if timestamps do not tell the frames apart."""
    is_reordered: bool
    """Whether frames are stored in another order than they are shown in."""

    @classmethod
    def of(cls, clip: Clip) -> "Timeline":
        probe(clip)
        check_bitstream(clip)
        with open_video(clip, to_decode=False) as (container, stream):
            track = Track(clip, container, stream)
            packets = [(p.pts or 0, p.is_keyframe, track.shows(p)) for p in track.packets()]
        stored = [time for time, _, is_shown in packets if is_shown]
        are_distinct = len({time for time, _, _ in packets}) == len(packets)
        keyframes = sorted(time for time, is_keyframe, _ in packets if is_keyframe and are_distinct)
        return cls(clip, sorted(stored), keyframes, stored != sorted(stored))

    def frames(self, indices: Sequence[int], *, strict: bool = False) -> Iterator[tuple[int, av.VideoFrame]]:
        """Each wanted frame once, with its index."""
        wanted = set(indices)
        if beyond := [index for index in wanted if not 0 <= index < len(self.times)]:
            sentence = f"{self.clip.label} has {len(self.times)} frames, so no frame {min(beyond)}."
            raise BadEpisode(Reason.FRAME_COUNT, sentence)
        # Seeking stops at the first doubt. Decoding in order cannot miscount, and reports any true damage.
        in_order = enumerate(decoded_frames(self.clip, strict=strict))
        for index, frame in chain(self._by_seeking(sorted(wanted), strict), in_order):
            if index in wanted:
                wanted.remove(index)
                yield index, frame
            if not wanted:
                return
        raise BadEpisode(Reason.VIDEO_DAMAGED, f"{self.clip.label} gives no picture for frame {min(wanted)}.")

    def _by_seeking(self, indices: Sequence[int], strict: bool) -> Iterator[tuple[int, av.VideoFrame]]:
        with open_video(self.clip) as (container, stream):
            if stream.codec_context.has_b_frames and not self.is_reordered:
                return  # Some muxers stamp frames in their stored order, so the times may be false.
            stream.codec_context.options = dict(STOP_AT_DAMAGE) if strict else {}
            for count, group in self._runs(indices):
                if not count:
                    return
                try:
                    yield from self._run(container, stream, self.keyframe_times[count - 1], group, strict)
                except av.FFmpegError:
                    return

    def _runs(self, indices: Sequence[int]) -> list[tuple[int, list[int]]]:
        """Frames that one seek serves, and how many keyframes there are up to the first of them."""
        runs: list[tuple[int, list[int]]] = []
        reached = None
        for index in indices:
            # By the time shown, not the place stored: a frame stored after a keyframe may lean on earlier ones.
            count = bisect_right(self.keyframe_times, self.times[index])
            if not runs or (count != reached and index != runs[-1][1][-1] + 1):
                runs.append((count, []))
            runs[-1][1].append(index)
            reached = count
        return runs

    def _run(
        self,
        container: InputContainer,
        stream: av.VideoStream,
        keyframe_time: int,
        indices: Sequence[int],
        strict: bool,
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Those of the frames after one keyframe that come out undamaged and in their expected places."""
        wanted, codec = {self.times[index] for index in indices}, stream.codec_context
        # In H.264 nothing is built on a non-reference frame. In HEVC a higher layer may be.
        may_skip = self.is_reordered and codec.name == "h264"
        container.seek(keyframe_time, stream=stream)
        expected = bisect_right(self.times, keyframe_time - 1)

        def decoded() -> Iterator[av.VideoFrame]:
            for packet in dropwhile(lambda packet: packet.pts != keyframe_time, container.demux(stream)):
                codec.skip_frame = "NONREF" if may_skip and packet.size and packet.pts not in wanted else "DEFAULT"
                yield from (each for each in codec.decode(packet) if each.pts is not None and each.pts >= keyframe_time)

        for frame in confirmed(decoded(), self.clip) if strict else decoded():
            index = bisect_right(self.times, frame.pts or 0) - 1
            # With nothing skipped, a gap shows that the timestamps or the keyframe are false.
            if frame.is_corrupt or index < expected or (index > expected and not may_skip):
                return
            if frame.pts in wanted:
                yield index, frame
            if index >= indices[-1]:
                return
            expected = index + 1
