"""What every decoder offers."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from molmo_assets.errors import UsageError

Picture = NDArray[np.uint8]
"""(height, width, 3), RGB."""


@dataclass(frozen=True)
class Clip:
    """A video file, or its bytes when nothing is on disk."""

    path: Path
    content: bytes | None = None

    @property
    def label(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"


@dataclass(frozen=True)
class VideoInfo:
    frames: int
    width: int
    height: int
    fps: float


class Decoder(Protocol):
    """Each method raises BadEpisode for a video that is missing, unreadable or damaged."""

    def frames(self, clip: Clip, indices: Sequence[int] | None = None) -> Generator[Picture, None, None]:
        """The frames at `indices`, which ascend and may repeat; every frame for None."""

    def scan(self, clip: Clip, *, every_frame: bool, also: Sequence[int] = ()) -> None:
        """Decodes in search of damage: every frame, or a cheaper sample and those at `also`."""


def load_decoder(name: str) -> Decoder:
    if name in ("auto", "pyav"):
        from molmo_assets.video.pyav import PyAVDecoder

        return PyAVDecoder()
    if name == "decord":
        try:
            from molmo_assets.video.decord import DecordDecoder
        except ImportError:
            raise UsageError("decord is not installed: it has wheels for x86-64 only. Use pyav.") from None
        return DecordDecoder()
    raise UsageError(f"This version has no decoder '{name}'. Use pyav or decord.")
