"""Decoding with decord, as the official scripts and many trainers do."""

import io
from collections.abc import Generator, Sequence

import decord

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.container import probe
from molmo_assets.video.pyav import PyAVDecoder
from molmo_assets.video.types import Clip, Picture


class DecordDecoder:
    clips_at_once = 1

    def frames(self, clip: Clip, indices: Sequence[int] | None = None) -> Generator[Picture, None, None]:
        # decord has no AV1, and could reach a stretch only by decoding all before it.
        if clip.stretch or probe(clip).codec == "av1":
            return PyAVDecoder().frames(clip, indices)
        return self._read(clip, indices, decord.cpu())

    def _read(self, clip: Clip, indices: Sequence[int] | None, device: object) -> Generator[Picture, None, None]:
        count = probe(clip).frames
        wanted = range(count) if indices is None else indices
        if wanted and wanted[-1] >= count:
            missing = next(index for index in wanted if index >= count)
            raise BadEpisode(Reason.FRAME_COUNT, f"{clip.label} has no frame {missing}.")
        source = str(clip.path.absolute()) if clip.content is None else io.BytesIO(clip.content)
        try:
            reader = decord.VideoReader(source, device, num_threads=1)
            decoded = 0
            for index in wanted:
                # Never seek: decord can land on the wrong frame in video with B-frames.
                while decoded <= index:
                    frame = reader.next()
                    decoded += 1
                yield frame.asnumpy()
        except (decord.DECORDError, RuntimeError, StopIteration):
            raise BadEpisode(Reason.VIDEO_DAMAGED, f"{clip.label} cannot be decoded by decord.") from None

    def scan(self, clip: Clip, *, every_frame: bool, also: Sequence[int] = ()) -> None:
        """decord can leave no frame out on its way to the last, and reports only damage that stops it."""
        for _ in self.frames(clip, [probe(clip).frames - 1]):
            pass
