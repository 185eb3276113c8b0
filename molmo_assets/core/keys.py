"""Names of episodes, actions, checks, decoders and files. Commands that start quickly need these, and not numpy."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from molmo_assets.core.digests import fingerprint

ActionKey = Literal["joint_pos", "joint_pos_rel", "commanded_action", "ee_pose", "ee_twist"]
VideoCheck = Literal["structure", "sampled", "full"]
DecoderName = Literal["auto", "pyav", "decord", "decord-gpu", "nvdec"]


@dataclass(frozen=True, order=True)
class EpisodeRef:
    """All six fields are needed: house, batch and trajectory numbers recur in other parts."""

    config: str
    split: str
    part: int
    house: str
    batch: str
    traj: int
    path: Path = field(default=Path(), compare=False)
    """Where its source finds it."""

    @property
    def id(self) -> str:
        return fingerprint(self.config, self.split, self.part, self.house, self.batch, self.traj)[:16]

    @property
    def label(self) -> str:
        return f"episode {self.id} ({self.config}/part{self.part}/{self.house} {self.batch} traj_{self.traj})".replace(
            "  ", " "
        )


EXPORT_FILE = "export.json"
RETIRED_FOLDER = ".retired"
"""Beside a file that a refresh has replaced: where it stays a while, for jobs that are already running."""

REPO_ID = r"\w[\w.-]*/\w[\w.-]*"


@dataclass(frozen=True)
class Recording:
    """What a source keeps one episode in, or several: a clip, or a file of trajectories."""

    path: Path
    config: str
    split: str
    part: int
    house: str

    @property
    def label(self) -> str:
        return self.house

    def about(self, traj: int, sentence: str) -> str:
        return f"{self.label}: {sentence}"

    def key(self, traj: int) -> EpisodeRef:
        return EpisodeRef(self.config, self.split, self.part, self.house, "", traj, self.path)
