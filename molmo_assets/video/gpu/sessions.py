"""PyNvVideoCodec's decoders, kept between clips: making one costs more than decoding a clip."""

import ctypes
import threading
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import PyNvVideoCodec as nvc

from molmo_assets.video.gpu.devices import GpuFault, first_line
from molmo_assets.video.gpu.packets import Packets
from molmo_assets.video.gpu.stdout_capture import Listener

Surface = Any
"""The library's frame: NV12, in a buffer that its decoder soon overwrites."""
_MOST_IDLE = 16


class Concealed(GpuFault):
    pass


class Sessions:
    """Any number of clips may be open at once, on any threads. Each has a decoder to itself."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._idle: list[tuple[object, Any]] = []
        self._lock = threading.RLock()  # The garbage collector can close a clip at any time.
        self._listener = Listener()

    def surfaces(self, packets: Packets, *, on_device: bool) -> Generator[Surface, None, None]:
        """Every frame in order, or a GpuFault. Copy each before asking for the next."""
        label, (width, height) = packets.clip.label, packets.size
        kind, due, count = (packets.header, on_device), sorted(packets.times), 0
        decoder = self._idle_one(kind) or self._new_one(label, on_device)
        try:
            for content, time in (*zip(packets.contents, packets.times, strict=True), (b"", 0)):
                for surface in self._decode(decoder, label, content, time):
                    if due[count : count + 1] != [surface.timestamp]:
                        raise GpuFault(label, f"another frame came in place of frame {count}")
                    if surface.format != nvc.Pixel_Format.NV12 or tuple(surface.shape) != (height * 3 // 2, width):
                        raise GpuFault(label, f"frame {count} has the wrong size or format")
                    count += 1
                    yield surface
        except GeneratorExit:
            with suppress(GpuFault):
                self._decode(decoder, label, b"", 0)  # Or its last frames would open the next clip.
                self._keep(kind, decoder)
            raise
        if count != len(due):
            raise GpuFault(label, f"it gave {count} of {len(due)} frames")
        self._keep(kind, decoder)  # One that has failed is never used again.

    def _decode(self, decoder: Any, label: str, content: bytes, time: int) -> list[Surface]:
        """An empty packet ends the stream, and brings out the frames that were held back."""
        packet = nvc.PacketData()
        if content:
            packet.bsl_data = ctypes.cast(ctypes.c_char_p(content), ctypes.c_void_p).value
            packet.bsl, packet.pts = len(content), time
        try:
            surfaces, complained = self._listener.call(lambda: decoder.Decode(packet))
        except Exception as error:  # The library's errors have no narrower base.
            raise GpuFault(label, first_line(error)) from error
        if complained:
            raise Concealed(label, "it reported a damaged picture")
        return list(surfaces)

    def _new_one(self, label: str, on_device: bool) -> Any:
        try:
            return nvc.CreateDecoder(gpuid=self._gpu, codec=nvc.cudaVideoCodec.H264, usedevicememory=on_device)
        except Exception as error:
            raise GpuFault(label, first_line(error)) from error

    def _idle_one(self, kind: object) -> Any:
        with self._lock:
            for entry in self._idle:
                if entry[0] == kind:
                    self._idle.remove(entry)
                    return entry[1]
        return None

    def _keep(self, kind: object, decoder: Any) -> None:
        with self._lock:
            self._idle = [*self._idle, (kind, decoder)][-_MOST_IDLE:]
