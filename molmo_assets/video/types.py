"""What every decoder offers."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]
"""(height, width, 3), RGB."""


@dataclass(frozen=True)
class Clip:
    """A video file, or its bytes when nothing is on disk."""

    path: Path
    content: bytes | None = None
    location: str | None = None
    """For errors, where the folder and the name alone would not tell videos apart."""

    @property
    def label(self) -> str:
        return self.location or f"{self.path.parent.name}/{self.path.name}"


@dataclass(frozen=True)
class VideoInfo:
    frames: int
    width: int
    height: int
    fps: float
    is_trimmed: bool = False
    """Whether it hides some of its stored frames, as a cut without encoding leaves it. Not every reader hides them."""


class Decoder(Protocol):
    """Each method raises BadEpisode for a video that is missing, unreadable or damaged."""

    clips_at_once: int
    """On how many threads one worker should scan."""

    def frames(self, clip: Clip, indices: Sequence[int] | None = None) -> Generator[Picture, None, None]:
        """The frames at `indices`, which ascend and may repeat; every frame for None."""

    def scan(self, clip: Clip, *, every_frame: bool, also: Sequence[int] = ()) -> None:
        """Decodes in search of damage: every frame, or a cheaper sample and those at `also`."""
