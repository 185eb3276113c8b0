"""Decoding with a decord that was built with CUDA. Depth stays on the CPU."""

from collections.abc import Generator, Sequence
from contextlib import closing

import decord
import numpy as np

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.decord import DecordDecoder
from molmo_assets.video.framing import BT601_MATRICES
from molmo_assets.video.gpu.devices import GpuFault, first_line, judged_on_cpu
from molmo_assets.video.gpu.packets import packets_for_gpu
from molmo_assets.video.pyav import decoded_frames
from molmo_assets.video.types import Clip, Picture


class DecordGpuDecoder(DecordDecoder):
    def __init__(self, gpu: int) -> None:
        self._gpu = gpu

    def frames(self, clip: Clip, indices: Sequence[int] | None = None) -> Generator[Picture, None, None]:
        packets = packets_for_gpu(clip)
        first = next(decoded_frames(clip), None) if packets else None
        # The trial proves no other matrix.
        if first is None or first.format.name != "yuv420p" or first.colorspace not in BT601_MATRICES:
            yield from super().frames(clip, indices)
            return
        with judged_on_cpu(clip), closing(self._read(clip, indices, decord.gpu(self._gpu))) as pictures:
            try:
                for picture in pictures:
                    if np.shape(picture) != (first.height, first.width, 3):
                        raise GpuFault(clip.label, "a frame has the wrong size")
                    yield picture
            except BadEpisode as why:
                if why.reason != Reason.VIDEO_DAMAGED:
                    raise
                cause = why.__context__
                raise GpuFault(clip.label, first_line(cause if isinstance(cause, Exception) else why)) from None
