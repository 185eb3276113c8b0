"""A STAND-IN for NVIDIA's library, on the CPU. It tests our own logic, and proves nothing about hardware.

As the real one does, it takes packets by address, holds frames back, overwrites its buffers at each call, and conceals
damage with only a printf. STAND_IN_FAULT makes it misbehave, STAND_IN_GPUS counts its GPUs, and it logs to STAND_IN_LOG.
"""

import ctypes
import os
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import av
import numpy as np

from molmo_assets.video.gpu import devices as gpus

gpus.count_gpus = lambda: int(os.environ.get("STAND_IN_GPUS", 1))
cudaVideoCodec = Enum("cudaVideoCodec", "H264 HEVC")
Pixel_Format = Enum("Pixel_Format", "NV12 YUV444")


class PyNvVCException(Exception):
    pass


@dataclass(slots=True)
class PacketData:
    bsl_data: int = 0
    bsl: int = 0
    pts: int = 0


class DecodedFrame:
    format = Pixel_Format.NV12

    def __init__(self, buffer, timestamp, on_device):
        self._buffer, self._on_device, self.timestamp, self.shape = buffer, on_device, timestamp, buffer.shape

    def GetPtrToPlane(self, plane):
        assert plane == 0
        assert not self._on_device, "the host cannot read a device's pointer"
        return self._buffer.ctypes.data

    def __dlpack__(self, stream=None):
        return self._buffer.__dlpack__()

    def __dlpack_device__(self):
        return self._buffer.__dlpack_device__()


def _log(line):
    with Path(os.environ["STAND_IN_LOG"]).open("a") as log:
        log.write(f"{line}\n")


def CreateDecoder(gpuid=0, codec=cudaVideoCodec.H264, cudacontext=0, cudastream=0, usedevicememory=False):
    if not 0 <= gpuid < gpus.count_gpus():
        raise PyNvVCException("GPU ordinal out of range.")
    _log(f"decoder {gpuid}")
    return PyNvDecoder(usedevicememory)


class PyNvDecoder:
    def __init__(self, on_device):
        self._on_device, self._buffers, self._streams = on_device, [], 0
        self._begin()

    def _begin(self):
        self._codec, self._count = av.CodecContext.create("h264", "r"), 0
        self._codec.thread_count = 1

    def Decode(self, packetData):
        fault, frames, packet = os.environ.get("STAND_IN_FAULT"), [], None
        if fault == "crash":
            os._exit(70)
        if fault == "no memory":
            raise PyNvVCException("\nCUDA_ERROR_OUT_OF_MEMORY\nat some line")
        if packetData.bsl:
            content = ctypes.string_at(packetData.bsl_data, packetData.bsl)
            assert content.startswith((b"\0\0\1", b"\0\0\0\1")), "NVDEC needs start codes"
            packet = av.Packet(content)
            packet.pts = packetData.pts
        with suppress(av.FFmpegError):
            frames = self._codec.decode(packet)
        for buffer in self._buffers:
            buffer.fill(0)
        shown = [each for frame in frames for each in self._show(frame, fault)]
        if packet is None:
            _log("clip")
            self._streams += 1
            self._begin()
            shown = shown[:-1] if fault == "last frame missing" else shown
        for place, (planes, _) in enumerate(shown):
            if place == len(self._buffers):
                self._buffers.append(np.empty_like(planes))
            self._buffers[place][:] = planes
        return [DecodedFrame(self._buffers[place], time, self._on_device) for place, (_, time) in enumerate(shown)]

    def _show(self, frame, fault):
        if frame.format.name not in ("yuv420p", "yuvj420p"):
            raise PyNvVCException("Codec not supported on this GPU")
        if frame.is_corrupt or fault == "false alarm":
            ctypes.CDLL(None).printf(b"Decode Error occurred for picture %d\n", self._count)
        stored = frame.to_ndarray()
        chroma = stored[frame.height :].reshape(2, -1)[:: -1 if fault == "swapped colours" else 1]
        planes = np.vstack([stored[: frame.height], chroma.T.reshape(-1, frame.width)])
        self._count += 1
        is_seventh = self._count == 7
        if fault == "padded":
            planes = np.pad(planes, ((0, 12), (0, 0)))
        if is_seventh and (fault == "stale picture" or (fault == "stale when reused" and self._streams)):
            planes = self._last
        self._last = planes
        copies = {"frame missing": 0, "frame repeated": 2}.get(fault, 1) if is_seventh else 1
        return [(planes, frame.pts)] * copies
