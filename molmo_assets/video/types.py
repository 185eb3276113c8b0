"""What every decoder offers."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from molmo_assets.core.clips import Clip as Clip

Picture = NDArray[np.uint8]
"""(height, width, 3), RGB."""


@dataclass(frozen=True)
class VideoInfo:
    frames: int
    width: int
    height: int
    fps: float
    is_trimmed: bool = False
    """Whether its file may hold other frames too: it is a stretch, or was cut without encoding, which hides them."""
    codec: str = "h264"


class Decoder(Protocol):
    """Each method raises BadEpisode for a video that is missing, unreadable or damaged."""

    clips_at_once: int
    """On how many threads one worker should scan."""

    def frames(self, clip: Clip, indices: Sequence[int] | None = None) -> Generator[Picture, None, None]:
        """The frames at `indices`, which ascend and may repeat; every frame for None."""

    def scan(self, clip: Clip, *, every_frame: bool, also: Sequence[int] = ()) -> None:
        """Decodes in search of damage: every frame, or a cheaper sample and those at `also`."""
