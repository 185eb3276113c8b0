"""Depth as the release stores it: 16 bits in the red and green of a 4:4:4 video."""

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.video.container import open_video
from molmo_assets.video.types import Clip, Picture

NEAREST_M = 0.05
FARTHEST_M = 0.55
_LEVELS = 65534  # Level 0 means "no reading".

_METRES_AT_LEVEL = np.append(0, np.linspace(NEAREST_M, FARTHEST_M, _LEVELS + 1)).astype(np.float32)


def check_depth_video(clip: Clip) -> None:
    """YUV mixes the two bytes of a reading, which then decodes to other metres without any error."""
    with open_video(clip) as (_, stream):
        stored = stream.codec_context.format
    if stored and not stored.is_rgb:
        raise BadEpisode(
            Reason.DEPTH_INVALID,
            f"{clip.label} is stored as {stored.name}, which garbles depth. Use the original, which is RGB.",
        )


def decode_depth(picture: Picture) -> NDArray[np.float32]:
    """Metres, with 0 for no reading."""
    return _METRES_AT_LEVEL.take(picture[..., 0].astype(np.uint16) << 8 | picture[..., 1])


def encode_depth(depth_m: NDArray[np.floating]) -> Picture:
    in_range = (depth_m >= NEAREST_M) & (depth_m <= FARTHEST_M)
    share = (np.where(in_range, depth_m, NEAREST_M) - NEAREST_M) / (FARTHEST_M - NEAREST_M)
    levels = np.where(in_range, np.rint(share * _LEVELS) + 1, 0).astype(np.uint16)
    return np.stack([levels >> 8, levels & 255, np.zeros_like(levels)], axis=-1).astype(np.uint8)
