"""Decoding on an NVIDIA GPU. H.264 is exact to the bit, so its pictures are the CPU's, or else an error."""

import ctypes
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, TypeVar

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from molmo_assets.video.bitstream import check_bitstream
from molmo_assets.video.framing import Framing
from molmo_assets.video.gpu.devices import GpuFault, judged_on_cpu
from molmo_assets.video.gpu.packets import Packets, packets_for_gpu
from molmo_assets.video.gpu.sessions import Concealed, Sessions, Surface
from molmo_assets.video.pyav import PyAVDecoder, decoded_frames
from molmo_assets.video.types import Clip

_T = TypeVar("_T")


class NvdecDecoder(PyAVDecoder):
    clips_at_once = 4

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self._sessions = Sessions(gpu)

    def stored_frames(self, clip: Clip) -> Iterator[av.VideoFrame]:
        if (prepared := self.prepare(clip)) is None:
            yield from decoded_frames(clip)
            return
        packets, first = prepared
        # The GPU's planes go into a frame of the CPU's, whose matrix, range and chroma position they so get.
        carrier, reformatter = _as_nv12(first), VideoReformatter()
        luma, chroma = _planes(carrier)
        with closing(self.planes(packets, first, _in_host_memory, on_device=False)) as every:
            for planes in every:
                luma[:], chroma[:] = planes[: first.height], planes[first.height :]
                yield reformatter.reformat(carrier, format=first.format.name, threads=1)

    def on_device(self, clip: Clip, framing: Framing, steps: int, times: Container[int]) -> dict[int, Any] | None:
        from molmo_assets.video.gpu.tensors import pictures_on_device

        return pictures_on_device(self, clip, framing, steps, times)

    def scan(self, clip: Clip, *, every_frame: bool, also: Sequence[int] = ()) -> None:
        """NVDEC leaves no frame out. None is copied to the host."""
        if (packets := packets_for_gpu(clip)) is None:
            return super().scan(clip, every_frame=every_frame, also=also)
        # A complaint may be about another thread's clip, so the CPU's verdict stands.
        with suppress(Concealed), judged_on_cpu(clip):
            for _ in self._sessions.surfaces(packets, on_device=True):
                pass

    def prepare(self, clip: Clip) -> tuple[Packets, av.VideoFrame] | None:
        """The packets, and the CPU's first frame. None for a clip that stays on the CPU."""
        if (packets := packets_for_gpu(clip)) is None:
            return None
        check_bitstream(clip)
        first = next(decoded_frames(clip), None)
        if first is None or first.interlaced_frame or first.format.name not in ("yuv420p", "yuvj420p"):
            return None
        return (packets, first) if (first.width, first.height) == packets.size else None

    def planes(
        self, packets: Packets, first: av.VideoFrame, read: Callable[[Surface], _T], *, on_device: bool
    ) -> Generator[_T, None, None]:
        """What `read` makes of each frame: an array or tensor of (height * 3 / 2, width)."""
        with judged_on_cpu(packets.clip), closing(self._sessions.surfaces(packets, on_device=on_device)) as surfaces:
            for index, surface in enumerate(surfaces):
                planes: Any = read(surface)
                if index == 0 and not np.array_equal(planes.cpu() if on_device else planes, _stacked(first)):
                    raise GpuFault(packets.clip.label, "its first picture differs")
                yield planes


def _in_host_memory(surface: Surface) -> NDArray[np.uint8]:
    rows, width = surface.shape
    content = (ctypes.c_uint8 * (rows * width)).from_address(surface.GetPtrToPlane(0))
    return np.frombuffer(content, np.uint8).reshape(rows, width)


def _as_nv12(frame: av.VideoFrame) -> av.VideoFrame:
    return frame.reformat(format="nv12", threads=1)


def _planes(nv12: av.VideoFrame) -> list[NDArray[np.uint8]]:
    padded: Any = nv12.planes
    return [np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : nv12.width] for plane in padded]


def _stacked(frame: av.VideoFrame) -> NDArray[np.uint8]:
    return np.vstack(_planes(_as_nv12(frame)))
