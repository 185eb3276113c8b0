"""Pictures for the latent encoder that never leave the GPU: decoded, turned to RGB, cropped and resized there."""

from collections.abc import Callable, Container, Generator
from contextlib import closing
from typing import Any, Protocol

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.framing import BT601_MATRICES, Framing
from molmo_assets.video.gpu.devices import GpuFault, first_line
from molmo_assets.video.gpu.packets import Packets
from molmo_assets.video.pyav import as_picture
from molmo_assets.video.types import Clip

Tensor = Any
COLOUR_TOLERANCE = 4
"""In levels of 255, for any pixel. FFmpeg's own conversion rounds coarsely."""
_BT601, _BT709 = (0.299, 0.114), (0.2126, 0.0722)
_RED_AND_BLUE_SHARES = {1: _BT709} | dict.fromkeys(BT601_MATRICES, _BT601)
"""By the code of the stream's matrix."""


class _GpuDecoder(Protocol):
    gpu: int

    def prepare(self, clip: Clip) -> tuple[Packets, av.VideoFrame] | None: ...

    def planes(
        self, packets: Packets, first: av.VideoFrame, read: Callable[[Any], Tensor], *, on_device: bool
    ) -> Generator[Tensor, None, None]: ...


def use_gpu(gpu: int) -> bool:
    """Models that load later follow to the same GPU. False if this torch has no CUDA."""
    if not torch.cuda.is_available():
        return False
    torch.cuda.set_device(gpu)
    return True


def pictures_on_device(
    decoder: _GpuDecoder, clip: Clip, framing: Framing, steps: int, times: Container[int]
) -> dict[int, Tensor] | None:
    """(height, width, 3) uint8, by time. None if they must come by way of the host."""
    if not use_gpu(decoder.gpu) or (prepared := decoder.prepare(clip)) is None:
        return None
    packets, first = prepared
    if first.colorspace not in _RED_AND_BLUE_SHARES or packets.size != framing.source:
        return None
    if len(packets.times) != steps:
        raise BadEpisode(Reason.FRAME_COUNT, f"{clip.label} does not decode to {steps} frames.")
    pictures = {}
    try:
        with closing(decoder.planes(packets, first, _copied, on_device=True)) as every:
            for time, planes in enumerate(every):
                if time == 0 and _distance(_as_rgb(planes, first), first) > COLOUR_TOLERANCE:
                    raise GpuFault(clip.label, "its colours differ")
                if time in times:
                    pictures[time] = _framed(_as_rgb(planes, first), framing)
    except RuntimeError as error:
        raise GpuFault(clip.label, first_line(error)) from error
    return pictures


def _copied(surface: Any) -> Tensor:
    planes = torch.from_dlpack(surface).clone()
    if planes.is_cuda:
        torch.cuda.current_stream(planes.device).synchronize()  # Before the decoder writes there again.
    return planes


def _as_rgb(planes: Tensor, like: av.VideoFrame) -> Tensor:
    """(3, height, width) floats. A colour sample is repeated over its four pixels, as FFmpeg does it."""
    luma = planes[: like.height].float()
    chroma = planes[like.height :].reshape(like.height // 2, like.width // 2, 2).float() - 128
    if like.color_range != ColorRange.JPEG:
        luma, chroma = (luma - 16) * (255 / 219), chroma * (255 / 224)
    towards_blue, towards_red = chroma.repeat_interleave(2, 0).repeat_interleave(2, 1).unbind(-1)
    red_share, blue_share = _RED_AND_BLUE_SHARES[like.colorspace]
    red, blue = luma + 2 * (1 - red_share) * towards_red, luma + 2 * (1 - blue_share) * towards_blue
    green = (luma - red_share * red - blue_share * blue) / (1 - red_share - blue_share)
    return torch.stack([red, green, blue]).clamp(0, 255)


def _distance(rgb: Tensor, frame: av.VideoFrame) -> float:
    return float(np.abs(rgb.permute(1, 2, 0).cpu().numpy() - as_picture(frame)).max())


def _framed(rgb: Tensor, framing: Framing) -> Tensor:
    (left, top), (width, height) = framing.corner, framing.kept
    kept = rgb[None, :, top : top + height, left : left + width]
    if framing.size != framing.kept:
        kept = torch.nn.functional.interpolate(kept, framing.size[::-1], mode="bicubic", antialias=True)
    return kept[0].round().clamp(0, 255).to(torch.uint8).permute(1, 2, 0)
