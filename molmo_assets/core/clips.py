"""Where a camera's frames are stored."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stretch:
    """The part of a shared video file that is one episode's, by the file's own clock."""

    start_s: float
    """When its first frame shows."""
    end_s: float
    """When the frame after its last one would."""


@dataclass(frozen=True)
class Clip:
    """A video file, or its bytes when nothing is on disk."""

    path: Path
    content: bytes | None = None
    location: str | None = None
    """For errors, where the folder and the name alone would not tell videos apart."""
    stretch: Stretch | None = None
    """With one, the clip is only that part of the file, and its frames count from 0."""

    @property
    def label(self) -> str:
        file = self.location or f"{self.path.parent.name}/{self.path.name}"
        return f"{file} from {self.stretch.start_s:.2f} s to {self.stretch.end_s:.2f} s" if self.stretch else file
